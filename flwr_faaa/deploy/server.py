"""The launcher of the SuperLink, with TLS, node authentication and access control."""

import logging
import os
import secrets
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import uvicorn

from flwr_faaa.deploy.access_control import OFFLINE, ONLINE, AccessControlMiddleware
from flwr_faaa.deploy.certificates import compute_key_fingerprint
from flwr_faaa.deploy.directories import LOOPBACK, ServerDirectory, format_address, write_toml
from flwr_faaa.deploy.provision import read_admitted_keys
from flwr_faaa.deploy.supervisor import NodeSupervisor, RunSupervisor
from flwr_faaa.errors import InputError
from flwr_faaa.flower.internals import update_console_handler
from flwr_faaa.flower.internals.superlink import SuperLink

_POLL_INTERVAL_SECONDS = 0.25

logger = logging.getLogger(__name__)


def run_server(directory: ServerDirectory) -> None:
    """Serve until SIGINT or SIGTERM. Set `directory.get_environment()` before importing this."""
    settings = directory.read_settings()
    if errors := read_admitted_keys(directory)[1]:
        raise InputError("\n".join(errors))
    _configure_logging()
    with (
        _open_listener(settings["listen"], settings["port"]) as public,
        _open_listener(LOOPBACK, 0) as private,
    ):
        port, token = private.getsockname()[1], secrets.token_hex(32)
        superlink = SuperLink(
            LOOPBACK, port, directory.authority, directory.certificate, directory.key
        )

        def get_node_states() -> dict[str, str]:
            return {
                compute_key_fingerprint(key): ONLINE if node.is_online else OFFLINE
                for key, node in superlink.get_nodes().items()
            }

        config = uvicorn.Config(
            AccessControlMiddleware(superlink.app, (LOOPBACK, port), token, get_node_states),
            ssl_certfile=directory.certificate,
            ssl_keyfile=directory.key,
            ws="none",
            proxy_headers=False,
            access_log=False,
            log_config=None,
            # A submitter's log stream stays open for as long as its run does.
            timeout_graceful_shutdown=2,
        )
        server, nodes = uvicorn.Server(config), NodeSupervisor(directory, superlink)
        nodes.synchronize_nodes()  # before the first request, or a node would seem revoked
        runs = RunSupervisor(directory, superlink, endpoint := {"port": port, "token": token})

        def supervise() -> None:
            try:
                while not (server.started or server.should_exit):
                    time.sleep(0.05)
                if not server.should_exit:
                    runs.continue_last_run()
                    # Only now, so that no other run can be submitted ahead of the continued one.
                    write_toml(directory.endpoint_file, endpoint)
                    logger.info("Serving on port %d.", settings["port"])
                while not server.should_exit:
                    nodes.synchronize_nodes()
                    runs.advance_runs()
                    time.sleep(_POLL_INTERVAL_SECONDS)
            finally:
                server.should_exit = True
                runs.stop_worker()

        with ThreadPoolExecutor(1) as executor, suppress(KeyboardInterrupt):
            supervision = executor.submit(supervise)
            try:
                server.run(sockets=[public, private])
            finally:
                server.should_exit = True
            supervision.result()


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s: %(message)s"))
    for name in ("flwr_faaa.deploy", "uvicorn"):
        logging.getLogger(name).addHandler(handler)
        logging.getLogger(name).setLevel(logging.INFO)
    # At INFO, the SuperLink logs every poll of every node, by id.
    level = os.environ.get("FLWR_LOG_LEVEL", "WARNING").upper()
    update_console_handler(level, timestamps=True, colored=False)


def _open_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        address = format_address(host, port)
        raise InputError(f"Cannot listen on {address}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
