"""`flwr run` on a simulation SuperLink that the test starts and ends itself."""

import json
import os
import signal
import subprocess
import sysconfig
import time
from contextlib import contextmanager, suppress

import httpx
import pytest
from processes import find_free_port


def create_environment():
    """The environment, as if this virtual environment had been activated."""
    return os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}


class Simulator:
    def __init__(self, environment):
        self.environment = environment

    def flwr(self, *arguments, cwd=None):
        process = subprocess.run(
            ["flwr", *arguments],
            cwd=cwd,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=1800,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def run(self, app, run_config="", nodes=5):
        """The run's status and log. `flwr run` exits with 0 even when the app fails."""
        federation = f"num-supernodes={nodes} client-resources-num-cpus=1"
        settings = ["--run-config", run_config] if run_config else []
        log = self.flwr(
            "run", ".", "--stream", "--federation-config", federation, *settings, cwd=app
        )
        runs = json.loads(self.flwr("list", "--format", "json"))["runs"]
        return max(runs, key=lambda run: run["pending-at"])["status"], log


@contextmanager
def simulator(directory):
    """Left to itself, `flwr run` would start this SuperLink as a daemon that outlives the test."""
    pytest.importorskip("ray", reason="Ray has no build past Python 3.14")
    port = find_free_port()
    environment = create_environment() | {
        "FLWR_HOME": str(directory / "flwr-home"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(port),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ADDRESS": "local",
    }
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1"]
    command += ["--port", str(port), "--control-api-address", f"127.0.0.1:{find_free_port()}"]
    with (directory / "superlink.log").open("w") as log:
        superlink = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        _wait_until_healthy(port)
        yield Simulator(environment)
    finally:
        superlink.terminate()
        with suppress(subprocess.TimeoutExpired):
            superlink.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(superlink.pid, signal.SIGKILL)


def _wait_until_healthy(port):
    for _ in range(600):
        with suppress(httpx.TransportError):
            if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                return
        time.sleep(0.2)
    raise TimeoutError("The SuperLink did not start.")
