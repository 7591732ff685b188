"""Which node is which client."""

from collections.abc import Iterable, Mapping
from logging import INFO, WARNING
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from pydantic import ValidationError

from flwr_faaa.app import messages
from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.server.dispatcher import (
    DEFAULT_TIMEOUT_SECONDS,
    MessageDispatcher,
    poll_until_timeout,
)
from flwr_faaa.errors import InputError, RunTimeoutError

GRACE_PERIOD_SECONDS = 90.0
"""How long a run with a quorum waits for the rest. Flower refuses a killed node for 60 s."""
_REJOIN_TIMEOUT_SECONDS = 60.0
_LOG_DELAY_SECONDS = 2.0


class FingerprintChangedError(InputError):
    """A client's rows, link or secret differ from those with which the run started."""


class ClientRegistry:
    """The clients of a run, by partition id.

    Args:
        grid: The nodes.
        job: The JOB record of the first query, which has no spec.
        stored_clients: Those of the run that is being resumed.
    """

    def __init__(
        self, grid: Grid, job: Mapping[str, Any], stored_clients: Iterable[ClientInfo] = ()
    ) -> None:
        self.grid, self._job = grid, job
        self.clients = {client.index: client for client in stored_clients}
        self.node_names: dict[int, str] = {}
        self.simulated_node_count: int | None = None
        self._dispatcher = MessageDispatcher(grid, self.node_names)
        self._client_indices: dict[int, int | None] = {}
        self._connected_nodes: set[int] = set()
        self._absent_clients: set[int] = set()

    def wait_for_clients(self, expected_count: int, quorum: int, server_round: int = 1) -> None:
        """Register nodes until all are there or, after the grace period, until `quorum` are."""
        quorum_time, is_logged = None, False
        for elapsed_seconds in poll_until_timeout(DEFAULT_TIMEOUT_SECONDS):
            for node, reply in self._query_new_nodes(DEFAULT_TIMEOUT_SECONDS).items():
                try:
                    self._register_client(node, reply, server_round)
                except InputError as error:
                    raise type(error)(f"Cannot start: {error}") from None
            count = len(self._map_connected_clients())
            if count >= (self.simulated_node_count or expected_count):
                return
            if count >= quorum and not self.simulated_node_count:
                quorum_time = elapsed_seconds if quorum_time is None else quorum_time
                if elapsed_seconds - quorum_time >= GRACE_PERIOD_SECONDS:
                    log(WARNING, "Starting with %d of %d clients.", count, expected_count)
                    return
            if elapsed_seconds > _LOG_DELAY_SECONDS and not is_logged:
                is_logged = True
                log(INFO, "Waiting for %d clients (num-clients) to connect.", expected_count)
        raise RunTimeoutError(
            f"Only {count} of {expected_count} clients connected in an hour; quorum = {quorum}."
        )

    def get_connected_nodes(self, server_round: int) -> dict[int, int]:
        """The node of each connected client. A new node joins the run in `server_round`."""
        for node, reply in self._query_new_nodes(_REJOIN_TIMEOUT_SECONDS).items():
            try:
                self._register_client(node, reply, server_round)
            except InputError as error:
                log(WARNING, "Ignoring a node: %s", error)
        nodes = self._map_connected_clients()
        for index in sorted(self._absent_clients & nodes.keys()):
            log(INFO, "%s has rejoined.", self.clients[index].name)
        self._absent_clients = self.clients.keys() - nodes.keys()
        return nodes

    def query_clients(self, job: Mapping[str, Any]) -> dict[int, Mapping[str, Any]]:
        """The RESULTS record of each connected client's reply to `job`. Any error is raised."""
        clients = {node: index for index, node in self._map_connected_clients().items()}
        results: dict[int, Mapping[str, Any]] = {}
        for node, reply in self._query_nodes(list(clients), job, DEFAULT_TIMEOUT_SECONDS).items():
            if reply.has_error():
                is_timeout = reply.error.code == messages.TIMEOUT_ERROR_CODE
                error_class = RunTimeoutError if is_timeout else InputError
                raise error_class(f"Cannot start: {self.node_names[node]}: {reply.error.reason}")
            results[clients[node]] = reply.content.config_records.get(messages.RESULTS, {})
        return results

    def _map_connected_clients(self) -> dict[int, int]:
        pairs = self._client_indices.items()
        return {i: node for node, i in pairs if i is not None and node in self._connected_nodes}

    def _query_new_nodes(self, timeout: float) -> dict[int, Message]:
        connected = list(self.grid.get_node_ids())
        self._connected_nodes = set(connected)
        # A node that was refused is queried again when it reconnects.
        self._client_indices = {
            node: index
            for node, index in self._client_indices.items()
            if index is not None or node in self._connected_nodes
        }
        new_nodes = [node for node in connected if node not in self._client_indices]
        self._client_indices |= dict.fromkeys(new_nodes)
        return self._query_nodes(new_nodes, self._job, timeout) if new_nodes else {}

    def _query_nodes(
        self, nodes: list[int], job: Mapping[str, Any], timeout: float
    ) -> dict[int, Message]:
        contents = dict.fromkeys(nodes, RecordDict({messages.JOB: ConfigRecord(dict(job))}))
        return self._dispatcher.send_and_collect(contents, MessageType.QUERY, timeout)

    def _register_client(self, node: int, reply: Message, server_round: int) -> None:
        info = self._read_client_info(node, reply)
        known = self.clients.get(info.index)
        if info.simulated_node_count is None:
            self._check_unique(info)
        if known and known.fingerprint != info.fingerprint:
            raise FingerprintChangedError(
                f"the data or link of {known.name} changed since the run started."
            )
        info.first_round = known.first_round if known else server_round
        if known and not info.class_counts:  # a private client sends them only once
            info.class_counts = known.class_counts
        if not known and server_round > 1:
            log(INFO, "%s has joined.", info.name)
        is_in_order = known or not self.clients or info.index > next(reversed(self.clients))
        self.clients[info.index] = info
        if not is_in_order:
            self.clients = dict(sorted(self.clients.items()))
        self._client_indices[node], self.node_names[node] = info.index, info.name
        self.simulated_node_count = info.simulated_node_count

    def _read_client_info(self, node: int, reply: Message) -> ClientInfo:
        if reply.has_error():
            raise InputError(f"{self._dispatcher.format_names([node])}: {reply.error.reason}")
        try:
            text = reply.content[messages.RESULTS][messages.CLIENT_INFO]
            return ClientInfo.model_validate_json(str(text))
        except (KeyError, ValidationError):
            name = self._dispatcher.format_names([node])
            raise InputError(f"{name} does not run this release's ClientApp.") from None

    def _check_unique(self, info: ClientInfo) -> None:
        connected = self._map_connected_clients()
        for other in self.clients.values():
            same_index, same_name = info.index == other.index, info.name == other.name
            is_rejoining = same_index and same_name and other.index not in connected
            if (same_index or same_name) and not is_rejoining:
                raise InputError(
                    f"Two nodes have the same partition-id or name: {other.name} "
                    f"({other.index}) and {info.name} ({info.index})."
                )
