"""A SuperLink inside this process, and the worker that runs its ServerApp."""

import secrets
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from queue import Queue
from typing import Any

from flwr.app import Message
from flwr.common import constant
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NodeStatus
from flwr.supercore.logger import mirror_output_to_queue
from flwr.superlink.cli.flower_superlink import SuperLinkLifespan
from flwr.superlink.config_loader import SuperLinkLifespanConfig, load_control_authn_plugin
from flwr.superlink.grid import HttpGrid
from flwr.superlink.main import create_app
from flwr.superlink.runtime import run_serverapp

from flwr_faaa.flower.internals.control import RunOutcome, to_run_outcome


@dataclass(frozen=True)
class AdmittedNode:
    """A node that may connect."""

    node_id: int
    name: str
    is_online: bool


class SuperLink:
    """Flower's ASGI `app` with TLS and node authentication. The caller starts the ServerApps.

    Its state is in memory: Flower cannot continue a run after a restart, but checkpoints can.

    Attributes:
        task_secret: Required to acquire a task, and with it the messages of a run.
    """

    def __init__(self, host: str, port: int, authority: Path, certificate: Path, key: Path) -> None:
        self.task_secret = secrets.token_bytes(32)
        config = SuperLinkLifespanConfig(
            host=host,
            port=port,
            insecure=False,
            certificates=(authority.read_bytes(), certificate.read_bytes(), key.read_bytes()),
            ssl_ca_certfile=str(authority.resolve()),
            ssl_certfile=str(certificate),
            ssl_keyfile=str(key),
            enable_supernode_auth=True,
            runtime_dependency_install=False,
            database=FLWR_IN_MEMORY_DB_NAME,
            isolation=constant.ISOLATION_MODE_PROCESS,
            fleet_api_type=constant.TRANSPORT_TYPE_GRPC_RERE,
            authn_plugin=load_control_authn_plugin(),
            control_address=f"{host}:0",
            fleet_api_address=None,
            health_server_address=None,
            superexec_auth_secret=self.task_secret,
            event_log_plugin=None,
            fleet_event_log_plugin=None,
            enable_event_log=False,
            artifact_provider=None,
            simulation=False,
        )
        self.app = create_app(config, SuperLinkLifespan)
        self._state = self.app.state.linkstate_factory.state()

    def get_nodes(self) -> dict[bytes, AdmittedNode]:
        """The admitted nodes by PEM public key."""
        return {
            node.public_key: AdmittedNode(node.node_id, node.name, node.status == NodeStatus.ONLINE)
            for node in self._state.get_node_info()
            if node.status != NodeStatus.UNREGISTERED
        }

    def admit_node(self, public_key: bytes, name: str) -> None:
        self._state.create_node(
            owner_aid=constant.NOOP_FLWR_AID,
            owner_name=constant.NOOP_ACCOUNT_NAME,
            public_key=public_key,
            heartbeat_interval=constant.HEARTBEAT_DEFAULT_INTERVAL,
            name=name,
        )

    def revoke_node(self, public_key: bytes) -> None:
        """Reject the node's further requests, and fail the messages that await its reply."""
        # Flower would otherwise never admit this key again.
        node_id = self._state.node_public_key_to_node_id.pop(public_key)
        self._state.delete_node(constant.NOOP_FLWR_AID, node_id)

    def has_pending_run(self) -> bool:
        return bool(self._state.get_run_info(statuses=[constant.Status.PENDING]))

    def get_fab(self, run_id: int) -> bytes:
        (run,) = self._state.get_run_info(run_ids=[run_id])
        return self._state.get_fab(run.fab_hash).content

    def get_outcome(self, run_id: int) -> RunOutcome | None:
        return to_run_outcome(self._state.get_run_status({run_id})[run_id])


def run_server_app(
    address: str, token: str, authority: bytes, on_message: Callable[[str, Message], None]
) -> None:
    """Run a task's ServerApp and exit the process, as `flwr-serverapp` does.

    Args:
        address: The SuperLink's Runtime API, as `host:port`.
        token: The task's token.
        authority: The PEM certificate that signed the SuperLink's.
        on_message: Called with the node's name and each message to it or from it.
    """
    node_names: dict[int, str] = {}
    recipients: dict[str, str] = {}

    class ObservedGrid(HttpGrid):
        def get_nodes(self) -> Iterable[Any]:
            nodes = super().get_nodes()
            node_names.update((node.node_id, node.name) for node in nodes)
            return nodes

        def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
            messages = list(messages)
            message_ids = list(super().push_messages(messages))
            for message_id, message in zip(message_ids, messages, strict=False):
                if message_id:
                    recipients[message_id] = node_names.get(message.metadata.dst_node_id, "")
                    on_message(recipients[message_id], message)
            return message_ids

        def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
            replies = list(super().pull_messages(message_ids))
            for reply in replies:
                on_message(recipients.pop(reply.metadata.reply_to_message_id, ""), reply)
            return replies

    vars(sys.modules[run_serverapp.__module__])["HttpGrid"] = ObservedGrid
    log_queue: Queue[str | None] = Queue()
    mirror_output_to_queue(log_queue)
    run_serverapp(address, log_queue, token, False, authority, runtime_dependency_install=False)
