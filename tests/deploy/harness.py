"""A federation of real processes, started with the commands that a user types."""

import json
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from deploy.fault_app.fault_injection import get_marker_path
from processes import TIMEOUT_SECONDS, find_free_port, wait_until

from flwr_faaa.data.bundled import load_bundled
from flwr_faaa.deploy.bundles import build_bundle
from flwr_faaa.deploy.control import connect_to_server
from flwr_faaa.deploy.directories import NotRunningError, ServerDirectory
from flwr_faaa.deploy.provision import create_federation
from flwr_faaa.experiment import simulate
from flwr_faaa.results.record import RunRecord

NAMES = ["lab-a", "lab-b", "lab-c"]
COMMAND = shutil.which("flwr-faaa", path=sysconfig.get_path("scripts")) or "flwr-faaa"
FAULT_APP = Path(__file__).with_name("fault_app")


def write_site_files(directory):
    """A CSV file of the bundled set's rows for each site, each of a different size."""
    directory.mkdir()
    samples = load_bundled()[0]
    rows = [f"{row},{label}" for row, label in zip(samples.values, samples.labels, strict=True)]
    for index, name in enumerate(NAMES):
        site_rows = rows[index::3][:: 20 + 5 * index]
        (directory / f"{name}.csv").write_text("\n".join(["sequence,label", *site_rows]))
    return directory


def format_assignments(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def assert_same_as_simulation(output_directory, settings, has_shots=False):
    real, simulated = RunRecord.load(output_directory), simulate(settings)
    assert not real.summary["simulated"]
    np.testing.assert_equal(real.model.parameters, simulated.model.parameters)
    # A simulation scores the last model on the server, with other shots than the nodes draw.
    assert has_shots or real.summary["confusion"] == simulated.summary["confusion"]
    for column in ("round", "client", "weight", "fidelity", "held-out-accuracy"):
        assert [row[column] for row in real.clients] == [row[column] for row in simulated.clients]


def run_deploy(*arguments):
    """Run `flwr-faaa deploy ...` until it exits."""
    return subprocess.run(
        [COMMAND, "deploy", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )


class Process:
    """A command in its own session, with its output in a file."""

    def __init__(self, command, log_path, cwd=None):
        self._log_path, self.descendants = log_path, []
        with log_path.open("w") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=subprocess.STDOUT,
                cwd=cwd,
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log_path.read_text()

    def wait_for_output(self, text):
        def contains_text():
            has_exited = self.popen.poll() is not None
            assert text in self.log or not has_exited, self.log
            return text in self.log

        wait_until(contains_text, f"{text!r} in {self._log_path}")

    def wait(self):
        return self.popen.wait(TIMEOUT_SECONDS)

    def wait_for_success(self):
        assert self.wait() == 0, self.log
        return self.log

    def terminate(self):
        self._list_descendants()
        self.popen.terminate()
        return self.wait()

    def kill(self):
        """Send SIGKILL to this process alone."""
        self._list_descendants()
        self.popen.kill()
        self.wait()

    def kill_with_descendants(self):
        self.kill()
        for process in self.descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _list_descendants(self):
        if self.popen.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self.descendants = psutil.Process(self.popen.pid).children(recursive=True)


class Federation:
    """Starts servers and nodes on request, and kills all of them on exit."""

    def __init__(self, directory, host="127.0.0.1"):
        self.directory, self.port = directory, find_free_port()
        self.root = directory / "federation"
        self.data = write_site_files(directory / "data")
        self.server = ServerDirectory(self.root / "server")
        self.processes = {}
        self._all_processes = []
        create_federation(self.root, NAMES, host, self.port)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._all_processes:
            process.kill_with_descendants()

    def start_process(self, name, command, cwd=None):
        log_path = self.directory / f"{len(self._all_processes)}-{name}.log"
        self.processes[name] = Process(command, log_path, cwd)
        self._all_processes.append(self.processes[name])
        return self.processes[name]

    def start_server(self, prefix=()):
        command = [*prefix, COMMAND, "deploy", "server", self.server.path]
        process = self.start_process("server", command)
        process.wait_for_output("Serving on port")
        return process

    def start_node(self, name, settings=None, prefix=()):
        """By default the node allows the app in `FAULT_APP`."""
        defaults = {
            "data": self.data / f"{name}.csv",
            "allowed-apps": build_bundle(FAULT_APP).digest,
        }
        arguments = [self.root / name, *format_assignments(defaults | (settings or {}))]
        return self.start_process(name, [*prefix, COMMAND, "deploy", "node", *arguments])

    def start_all(self):
        for name in NAMES:
            self.start_node(name)
        self.start_server()
        self.wait_for_nodes()

    def submit_run(self, output_directory, settings, *options, prefix=()):
        arguments = [self.server.path, *format_assignments(settings), *options]
        arguments += ["--out", output_directory] if output_directory else []
        return self.start_process("submit", [*prefix, COMMAND, "deploy", "submit", *arguments])

    def submit_with_faults(self, output_directory, settings):
        return self.submit_run(output_directory, settings, "--app", FAULT_APP)

    def get_marker(self, name, server_round, kind):
        return get_marker_path(self.data, name, server_round, kind)

    def clear_markers(self):
        for marker in self.data.glob("*.marker"):
            marker.unlink()

    def wait_until_training(self, name, server_round):
        marker = self.get_marker(name, server_round, "started")
        submit = self.processes["submit"]
        wait_until(lambda: marker.exists() or submit.popen.poll() is not None, marker.name)
        assert marker.exists(), submit.log

    def list_online_nodes(self):
        with suppress(NotRunningError), connect_to_server(self.server) as client:
            return [name for name, is_online in client.get_online_flags().items() if is_online]
        return []

    def wait_for_nodes(self, names=NAMES):
        wait_until(lambda: self.list_online_nodes() == names, f"{names} to be online")

    def read_audit_log(self, name):
        lines = (self.root / name / "state" / "audit.log").read_text().splitlines()
        return [json.loads(line) for line in lines]
