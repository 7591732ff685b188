"""The operator's requests to a running server: submit, follow and stop runs."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
from filelock import FileLock

from flwr_faaa.deploy.access_control import OPERATOR_HEADER
from flwr_faaa.deploy.bundles import Bundle
from flwr_faaa.deploy.directories import LOOPBACK, NotRunningError, ServerDirectory
from flwr_faaa.deploy.last_run import load_last_bundle, load_last_run
from flwr_faaa.errors import FaaaError, InputError, JobFailedError, RunTimeoutError
from flwr_faaa.flower.internals.control import ControlClient

_SYNCHRONIZATION_TIMEOUT_SECONDS = 30.0


def create_control_client(directory: ServerDirectory, endpoint: dict[str, Any]) -> ControlClient:
    """A client of the private listener with this `port` and `token`."""
    url, headers = f"https://{LOOPBACK}:{endpoint['port']}", {OPERATOR_HEADER: endpoint["token"]}
    return ControlClient(url, headers, directory.create_ssl_context())


@contextmanager
def connect_to_server(directory: ServerDirectory) -> Iterator[ControlClient]:
    """A client of the server that is running from `directory`; else raises `NotRunningError`."""
    try:
        with closing(create_control_client(directory, directory.read_endpoint())) as client:
            yield client
    except httpx.TransportError as error:
        raise NotRunningError(directory) from error


def submit_run(directory: ServerDirectory, bundle: Bundle) -> None:
    """Start a run, and print its log until it ends. Raises unless it completes; Ctrl-C stops it."""
    with connect_to_server(directory) as client:
        with FileLock(directory.state / "submit.lock"):
            if client.list_unfinished_runs():
                raise InputError(
                    "A run is in progress. Wait, or end it with `flwr-faaa deploy stop`."
                )
            run_id = client.start_run(bundle.content)
        if offline := [name for name, online in client.get_online_flags().items() if not online]:
            print(f"Not connected yet: {', '.join(offline)}.", flush=True)
        _follow_run(directory, client, run_id)


def follow_active_run(
    directory: ServerDirectory, output_directory: Path, values: dict[str, Any]
) -> bool:
    """Follow the run in progress, as `submit_run` does, if it has this directory and these values.

    Returns:
        Whether there was such a run.
    """
    with connect_to_server(directory) as client:
        run_ids, run = client.list_unfinished_runs(), load_last_run(directory)
        if not (run_ids and run and run.output_directory == str(output_directory)):
            return False
        if values:
            from flwr_faaa.deploy.planning import changes_settings

            if changes_settings(load_last_bundle(directory).run_config, values):
                return False
        _follow_run(directory, client, run_ids[0])
    return True


def stop_runs(directory: ServerDirectory) -> int:
    """Stop every run in progress, and return their number. Their finished rounds are kept."""
    with connect_to_server(directory) as client:
        run_ids = client.list_unfinished_runs()
        for run_id in run_ids:
            client.stop_run(run_id)
    return len(run_ids)


def wait_for_admission(directory: ServerDirectory, name: str, is_admitted: bool) -> None:
    """Wait until the server, if it is running, has admitted or revoked the node `name`."""
    deadline = time.monotonic() + _SYNCHRONIZATION_TIMEOUT_SECONDS
    with suppress(NotRunningError), connect_to_server(directory) as client:
        while (name in client.get_online_flags()) != is_admitted:
            if time.monotonic() > deadline:
                raise RunTimeoutError(f"The server has not applied the change to {name}.")
            time.sleep(0.1)


def _follow_run(directory: ServerDirectory, client: ControlClient, run_id: int) -> None:
    try:
        _print_log(client.stream_log(run_id))
        outcome = client.get_outcomes()[run_id]
    except KeyboardInterrupt:
        client.stop_run(run_id)
        raise
    except httpx.TransportError:
        outcome = None
    if outcome is None:
        raise JobFailedError(
            "The server exited during the run. When it is started again, it continues from the "
            "last checkpoint; submit with --resume to follow it."
        )
    if outcome.state == "failed":
        raise JobFailedError(f"The run failed. {outcome.reason}")
    if outcome.state == "stopped":
        run = load_last_run(directory)  # the server stops a run whose process has crashed
        reason = run.reason if run and run.state == "failed" else ""
        raise JobFailedError(f"The run was stopped. {reason}".strip())


def _print_log(lines: Iterator[str]) -> None:
    """Print `lines` as they arrive, except the traceback of a `FaaaError`."""
    for line in lines:
        if "ServerApp raised an exception" in line:
            line += "".join(lines)
            if f"\n{FaaaError.__module__}." in line:
                return
        print(line, end="", flush=True)
