"""The launcher that keeps a SuperNode connected, beside its site's data file."""

import json
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from itertools import filterfalse
from logging import INFO
from pathlib import Path
from typing import Any

import httpx
from flwr.common import log

from flwr_faaa.app.client.options import NodeOptions
from flwr_faaa.app.settings import Settings
from flwr_faaa.channel.topology import load_topology
from flwr_faaa.config.plugins import is_plugin
from flwr_faaa.config.sources import normalize_keys
from flwr_faaa.data import check_site_file, create_dataset
from flwr_faaa.deploy.client_worker import (
    ALLOWED_APPS_KEY,
    ANY_APP,
    MessageHandler,
    parse_allowed_apps,
)
from flwr_faaa.deploy.directories import (
    LOOPBACK,
    NodeDirectory,
    format_address,
    write_private,
    write_toml,
)
from flwr_faaa.deploy.health import fetch_node_state
from flwr_faaa.deploy.workers import WorkerPool
from flwr_faaa.errors import InputError, RunTimeoutError
from flwr_faaa.flower.internals import supernode, update_console_handler
from flwr_faaa.flower.internals.control import CLIENT_APP_TASK, TaskQueueClient
from flwr_faaa.quantum.backends import check_backend, is_paid

AUTH_RETRY_TIMEOUT_SECONDS = 90.0
"""Flower rejects a node as a duplicate for up to 60 s after it was killed."""

_WORKER_GRACE_SECONDS = 2.0  # for a worker to name its queued device jobs
_PRIVACY_CAP_KEYS = ("max-epsilon", "max-total-epsilon", "max-delta")


def build_node_config(
    directory: NodeDirectory, overrides: dict[str, Any]
) -> tuple[dict[str, Any], frozenset[str]]:
    """Merge `[config]` of `node.toml` with `overrides`.

    Returns:
        Flower's node config, with absolute paths, and the entries of `allowed-apps`.
    """
    config = normalize_keys(directory.read_settings()["config"]) | overrides
    config = {key: _to_scalar(value) for key, value in config.items()}
    allowed_apps = parse_allowed_apps(str(config.pop(ALLOWED_APPS_KEY, "")))
    if ANY_APP in allowed_apps and (caps := [k for k in _PRIVACY_CAP_KEYS if k in config]):
        raise InputError(
            f"{ALLOWED_APPS_KEY}={ANY_APP} lets the operator run code that ignores {caps[0]}. "
            "List the digests of the apps that you have reviewed instead."
        )
    if not config.get("data") and not allowed_apps:
        raise InputError(f"Name this node's data with --data, or in {directory.settings_file}.")
    for key in filter(config.get, ("data", "links")):
        if (path := Path(str(config[key])).expanduser()).exists():
            config[key] = str(path.absolute())
        elif key == "data" and not is_plugin(key, str(config[key])):
            raise InputError(f"The data file {config['data']} does not exist.")
    # Not the node's key, which the operator has seen.
    secret_file = directory.state / "secret"
    if not secret_file.exists():
        write_private(secret_file, secrets.token_hex(32).encode())
    paths = {
        "secret-file": secret_file,
        "ledger": directory.state / "ledger",
        "state-directory": directory.state,
    }
    return {key: str(path) for key, path in paths.items()} | config, allowed_apps


def _to_scalar(value: Any) -> Any:
    """Flower's node config has neither arrays nor tables."""
    if isinstance(value, list):
        return ",".join(value)
    return json.dumps(value) if isinstance(value, dict) else value


def check_node_config(config: dict[str, Any]) -> str:
    """Read everything that `config` names, so that errors show before a run; return a summary."""
    options = NodeOptions.parse(config, "node config")
    if options.data is None:
        return f"No data file: this node runs only the apps in {ALLOWED_APPS_KEY}."
    # A private run, because a node with a limit on ε rejects any other.
    settings = options.override_settings(Settings.from_flat({"dp-epsilon": 1}))
    load_topology(settings.channel)
    for name in filterfalse(is_paid, settings.backend.backends):
        check_backend(name, settings.backend, num_qubits=1)
    if settings.data.is_plugin:
        create_dataset(settings.data)
    else:
        check_site_file(options.data, options)
    return f"{options.data} can be read."


def run_node(
    directory: NodeDirectory, config: dict[str, Any], allowed_apps: frozenset[str]
) -> None:
    """Run a SuperNode until SIGINT or SIGTERM, and start it again when its server restarts.

    Set `directory.get_environment()` before this module is imported. The other arguments are the
    results of `build_node_config`.
    """
    update_console_handler(timestamps=True, colored=False)
    config_file = directory.state / "node-config.toml"
    write_toml(config_file, config)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        with suppress(RunTimeoutError):  # reports a wrong key or certificate before the preload
            fetch_node_state(directory)
        pool, rejected_seconds = WorkerPool("flwr_faaa.deploy.preload"), 0.0
        while rejected_seconds < AUTH_RETRY_TIMEOUT_SECONDS:
            _wait_for_server(directory)
            start_time = time.monotonic()
            exit_code = _run_supernode(directory, config_file, allowed_apps, pool)
            time.sleep(2)
            duration = time.monotonic() - start_time
            was_rejected = exit_code != 0 and duration < AUTH_RETRY_TIMEOUT_SECONDS
            rejected_seconds = rejected_seconds + duration if was_rejected else 0.0
        raise RunTimeoutError(
            f"The server keeps refusing {directory.key}. Either another node is using that key, "
            "or the two clocks differ by more than 5 s."
        )


def _wait_for_server(directory: NodeDirectory) -> None:
    previous_cause = None
    while True:
        try:
            fetch_node_state(directory)
            return
        except RunTimeoutError as error:
            if str(error) != previous_cause:
                log(INFO, "Waiting for %s", previous_cause := str(error))
        time.sleep(1)


def _run_supernode(
    directory: NodeDirectory, config_file: Path, allowed_apps: frozenset[str], pool: WorkerPool
) -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    write_toml(directory.endpoint_file, {"port": port})
    # Without a secret, any local user could acquire a task, read its message and reply to it.
    task_secret, secret_file = secrets.token_bytes(32), directory.state / "task-secret"
    write_private(secret_file, task_secret)
    flags = {
        "--superlink": directory.read_settings()["server"],
        "--root-certificates": directory.authority,
        "--auth-supernode-private-key": directory.key,
        "--node-config": config_file,
        "--host": LOOPBACK,
        "--port": port,
        "--isolation": "process",
        "--superexec-auth-secret-file": secret_file,
    }
    command = [sys.executable, "-m", supernode.__name__]
    process = subprocess.Popen(command + [f"{flag}={value}" for flag, value in flags.items()])
    address, last_run_id = format_address(LOOPBACK, port), None
    try:
        with closing(TaskQueueClient(address, CLIENT_APP_TASK, task_secret)) as task_queue:
            while process.poll() is None:
                time.sleep(0.1)
                with suppress(httpx.HTTPError):  # the SuperNode is starting, or has just exited
                    if task := task_queue.acquire_task():
                        handler = MessageHandler(
                            directory, allowed_apps, task.run_id != last_run_id
                        )
                        pool.start_worker(supernode.run_client_task, address, task.token, handler)
                        last_run_id = task.run_id
        return process.returncode
    finally:
        pool.stop_workers(_WORKER_GRACE_SECONDS)
        # Not SIGKILL: a node that deactivates itself can reconnect at once.
        process.terminate()
        process.wait()
