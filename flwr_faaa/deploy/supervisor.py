"""The server's background work: admitting nodes, starting ServerApps and continuing a run."""

from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from logging import INFO, WARNING, getLogger
from multiprocessing.process import BaseProcess
from pathlib import Path

import httpx
from flwr.app import Message

from flwr_faaa.deploy.audit import AuditLog
from flwr_faaa.deploy.bundles import Bundle
from flwr_faaa.deploy.control import create_control_client
from flwr_faaa.deploy.directories import LOOPBACK, ServerDirectory, format_address
from flwr_faaa.deploy.last_run import (
    RUNNING,
    LastRun,
    load_last_bundle,
    load_last_run,
    save_new_run,
)
from flwr_faaa.deploy.provision import read_admitted_keys
from flwr_faaa.deploy.workers import WorkerPool
from flwr_faaa.flower.internals.control import SERVER_APP_TASK, RunOutcome, TaskQueueClient
from flwr_faaa.flower.internals.superlink import SuperLink, run_server_app

logger = getLogger(__name__)


class NodeSupervisor:
    """Keeps the SuperLink's nodes equal to the key files in the server's `nodes/`."""

    def __init__(self, directory: ServerDirectory, superlink: SuperLink) -> None:
        self._directory, self._superlink = directory, superlink
        self._audit_log = AuditLog(directory.audit_file)
        self._key_errors: list[str] = []
        self._online_names: set[str] = set()

    def synchronize_nodes(self) -> None:
        """Admit and revoke nodes, and log those that connected or disconnected."""
        names, errors = read_admitted_keys(self._directory)
        for error in set(errors) - set(self._key_errors):
            logger.warning("Not admitted: %s", error)
        self._key_errors = errors
        for key, node in self._superlink.get_nodes().items():
            if names.get(key) != node.name:
                self._superlink.revoke_node(key)
                self._log_event("revoked", node.name)
        for key in sorted(names.keys() - self._superlink.get_nodes(), key=names.__getitem__):
            self._superlink.admit_node(key, names[key])
            self._log_event("admitted", names[key])
        online_names = {n.name for n in self._superlink.get_nodes().values() if n.is_online}
        for name in sorted(online_names ^ self._online_names):
            self._log_event("online" if name in online_names else "offline", name)
        self._online_names = online_names

    def _log_event(self, event: str, name: str) -> None:
        logger.info("%s is %s.", name, event)
        self._audit_log.record_event(event, site=name)


@dataclass(frozen=True)
class _ActiveRun:
    run_id: int
    record: LastRun
    worker: BaseProcess


class RunSupervisor:
    """Runs one ServerApp at a time, and records how each ends.

    Args:
        directory: The server's directory.
        superlink: The SuperLink, which must be serving.
        endpoint: The `port` and `token` of its private listener.
    """

    def __init__(self, directory: ServerDirectory, superlink: SuperLink, endpoint: dict) -> None:
        self._directory, self._superlink, self._endpoint = directory, superlink, endpoint
        self._audit_log = AuditLog(directory.audit_file)
        self._address = format_address(LOOPBACK, endpoint["port"])
        self._pool = WorkerPool(__name__, "flwr_faaa.app.server")
        self._active_run: _ActiveRun | None = None

    def continue_last_run(self) -> None:
        """Submit the run, if any, that was in progress when the server last exited."""
        run = load_last_run(self._directory)
        if run is None or run.state != RUNNING:
            return
        if not run.output_directory:
            outcome = RunOutcome("failed", "The server exited, and this app has no checkpoints.")
            self._record_outcome(run, outcome)
            return
        logger.info("Continuing the run in %s.", run.output_directory)
        bundle = load_last_bundle(self._directory)
        node_count = min(bundle.run_config["num-clients"], len(self._directory.list_node_names()))
        has_started = Path(run.output_directory, "run.json").exists()
        with closing(create_control_client(self._directory, self._endpoint)) as client:
            client.start_run(bundle.content, {"resume": has_started, "num-clients": node_count})

    def advance_runs(self) -> None:
        """Record the outcome of the active run if it has ended, and start a pending one."""
        if run := self._active_run:
            exit_code = run.worker.exitcode  # read first: a worker reports before it exits
            outcome = self._superlink.get_outcome(run.run_id)
            if outcome is None and exit_code is None:
                return
            crash = RunOutcome("failed", f"The ServerApp's process exited with code {exit_code}.")
            self._record_outcome(run.record, outcome or crash)
            if outcome is None:
                client = create_control_client(self._directory, self._endpoint)
                with closing(client), suppress(httpx.HTTPStatusError):  # it has expired meanwhile
                    client.stop_run(run.run_id)
            self.stop_worker()
        if self._superlink.has_pending_run():
            self._start_pending_run()

    def stop_worker(self) -> None:
        """Kill the ServerApp's process. A run that has no outcome yet stays `running`."""
        self._pool.stop_workers()
        self._active_run = None

    def _start_pending_run(self) -> None:
        authority = self._directory.authority.read_bytes()
        secret = self._superlink.task_secret
        task_queue = TaskQueueClient(self._address, SERVER_APP_TASK, secret, authority)
        with closing(task_queue):
            task = task_queue.acquire_task()
        if task:
            bundle = Bundle(self._superlink.get_fab(task.run_id))
            record = save_new_run(self._directory, bundle)
            self._audit_log.record_run(task.run_id, bundle)
            arguments = (
                self._address,
                task.token,
                authority,
                partial(_log_message, self._audit_log),
            )
            worker = self._pool.start_worker(run_server_app, *arguments)
            self._active_run = _ActiveRun(task.run_id, record, worker)

    def _record_outcome(self, run: LastRun, outcome: RunOutcome) -> None:
        name = run.output_directory or run.app
        level = INFO if outcome.state == "completed" else WARNING
        logger.log(level, "Run %s: %s. %s", name, outcome.state, outcome.reason)
        replace(run, state=outcome.state, reason=outcome.reason).save(self._directory)
        self._audit_log.record_event(f"run-{outcome.state}", run=name, reason=outcome.reason)


def _log_message(audit_log: AuditLog, site: str, message: Message) -> None:
    event = "received" if message.metadata.reply_to_message_id else "sent"
    audit_log.record_message(event, site, message)
