"""A mock of IBM's REST API on loopback, for the real qiskit-ibm-runtime client."""

import json
import sqlite3
import threading
import time
import zlib
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from urllib.parse import parse_qs, urlsplit

import jwt
import numpy as np
import pytest
from ibm_quantum_schemas.common import CompressedTensorModel
from ibm_quantum_schemas.executor.version_2_0 import ParamsModel, QuantumProgramResultModel
from qiskit.primitives import StatevectorSampler
from qiskit_ibm_runtime.quantum_program.converters import quantum_program_from_2_0

from flwr_faaa.quantum.backends import runtime_client

DEVICE = "ibm_loopback"
TOKEN = "test-api-key"
ACCOUNT_ID = "a1b2c3account"
CRN = f"crn:v1:bluemix:public:quantum-computing:us-east:a/{ACCOUNT_ID}:instance::"
QUEUED, COMPLETED, CANCELLED = ({"status": name} for name in ("Queued", "Completed", "Cancelled"))

_SNAPSHOT = files("qiskit_ibm_runtime.fake_provider") / "backends" / "manila"


def make_failure(reason):
    return {"status": "Failed", "reason": reason, "reason_code": 1520}


@dataclass
class Job:
    id: str
    payload: dict
    state: dict

    def to_json(self):
        program = {"id": self.payload["program_id"]}
        fields = {key: self.payload[key] for key in ("backend", "tags")}
        return {"id": self.id, "state": self.state, "program": program, **fields}

    def compute_result(self):
        """Noiseless samples, seeded by the parameter values: equal jobs give equal results."""
        params = self.payload["params"]
        program, _ = quantum_program_from_2_0(ParamsModel.model_validate(params))
        (item,) = program.items
        rng = np.random.default_rng(zlib.crc32(item.circuit_arguments.tobytes()))
        pub = (item.circuit, item.circuit_arguments, program.shots)
        registers = StatevectorSampler(seed=rng).run([pub]).result()[0].data
        tensors = {
            name: CompressedTensorModel.from_numpy(bits.to_bool_array(order="little"))
            for name, bits in registers.items()
        }
        echoed = {k: params["quantum_program"][k] for k in ("passthrough_data", "semantic_role")}
        return QuantumProgramResultModel(
            data=[{"results": tensors, "metadata": {}}], metadata={"chunk_timing": []}, **echoed
        ).model_dump(mode="json")


class IBMService:
    """Attributes that a test sets:

    job_states: The state of the job with each 0-based index; by default `default_state`.
    errors: HTTP statuses by (route, 0-based index of the request), returned instead of serving.
    lost_responses: The same, but returned after the request has taken effect.
    """

    def __init__(self):
        self.jobs = []
        self.default_state, self.job_states = COMPLETED, {}
        self.errors, self.lost_responses = {}, {}
        self.is_usage_limit_reached = False
        self.qpu_seconds_per_job = 0
        self.request_counts = Counter()
        self.callbacks = defaultdict(list)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _RequestHandler)
        self._server.service = self

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def get_environment(self):
        """The variables that point Runtime, and its token service, at this server alone."""
        url = f"http://127.0.0.1:{self._server.server_port}"
        return {
            "QISKIT_IBM_TOKEN": TOKEN,
            "QISKIT_IBM_INSTANCE": CRN,
            "QISKIT_IBM_URL": f"{url}/experimental",  # Runtime rewrites any other URL
            "IAM_URL": url,
            "QISKIT_FUNCTIONS_EXPERIMENTAL": "1",  # skips the search for the account's instances
            "USAGE_DATA_OPT_OUT": "True",
            "no_proxy": "127.0.0.1",
        }

    def handle_request(self, method, url, body):
        segments = url.path.strip("/").split("/")[1:]
        job = next((job for job in self.jobs if job.id in segments), None)
        names = ["ID" if s == DEVICE or (job and s == job.id) else s for s in segments]
        route = f"{method} {'/'.join(names)}"
        key = (route, self.request_counts[route])
        self.request_counts[route] += 1
        for callback in self.callbacks[route]:
            callback(job)
        error = {"errors": [{"message": f"Instance {CRN} has no quota left"}]}
        if key in self.errors:
            return self.errors[key], error
        response = self._serve(route, job, parse_qs(url.query), body)
        return (self.lost_responses[key], error) if key in self.lost_responses else response

    def _serve(self, route, job, query, body):
        match route:
            case "POST token":
                claims = {"iat": int(time.time()), "exp": int(time.time()) + 3600}
                return 200, {"access_token": jwt.encode(claims, "0" * 32)}
            case "GET backends":
                return 200, {"devices": [{"name": DEVICE}]}
            case "GET backends/ID/configuration":
                configuration = json.loads((_SNAPSHOT / "conf_manila.json").read_text())
                return 200, configuration | {"backend_name": DEVICE}
            case "GET backends/ID/properties":
                return 200, json.loads((_SNAPSHOT / "props_manila.json").read_text())
            case "GET backends/ID/status":
                return 200, {"state": True, "status": "active", "length_queue": 0}
            case "GET instances/usage":
                return 200, {"usage_limit_reached": self.is_usage_limit_reached}
            case "POST jobs":
                state = self.job_states.get(len(self.jobs), self.default_state)
                self.jobs.append(Job(f"job-{len(self.jobs)}", json.loads(body), state))
                return 200, self.jobs[-1].to_json()
            case "GET jobs":
                matches = [j.to_json() for j in self.jobs if j.payload["tags"] == query["tags"]]
                return 200, {"jobs": matches, "count": len(matches)}
            case "GET jobs/ID":
                return 200, job.to_json()
            case "GET jobs/ID/results":
                return 200, job.compute_result() if job.state == COMPLETED else {}
            case "GET jobs/ID/metrics":
                usage = {"status": "complete", "qpu_charge_time_seconds": self.qpu_seconds_per_job}
                return 200, {"usage": usage}
            case "POST jobs/ID/cancel" if job.state == QUEUED:
                job.state = CANCELLED
                return 200, {}
            case "POST jobs/ID/cancel":
                return 409, {}
        return 404, {}


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, document = self.server.service.handle_request(
            self.command, urlsplit(self.path), body
        )
        content = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True, name="service")
def start_service(monkeypatch):
    monkeypatch.setattr(runtime_client, "INITIAL_BACKOFF_SECONDS", 0.01)
    with IBMService() as service:
        for name, value in service.get_environment().items():
            monkeypatch.setenv(name, value)
        yield service


def read_ledger_totals(directory):
    """The number of entries, and the sum of their shots."""
    with closing(sqlite3.connect(directory / "jobs.sqlite")) as database:
        return database.execute("SELECT COUNT(*), SUM(shots) FROM jobs").fetchone()
