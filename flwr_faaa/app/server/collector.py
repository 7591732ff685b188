"""The training exchange, with a deadline and a quorum, in real or in virtual time."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from flwr.app import Message, MessageType

from flwr_faaa.aggregation.updates import to_float_or_nan
from flwr_faaa.app import messages
from flwr_faaa.app.options import RoundOptions
from flwr_faaa.app.server.dispatcher import DEFAULT_TIMEOUT_SECONDS, Content, MessageDispatcher
from flwr_faaa.app.server.registry import ClientRegistry
from flwr_faaa.app.server.state import PendingUpdate
from flwr_faaa.channel.transmission import LINK_SECONDS
from flwr_faaa.errors import JobFailedError, RunTimeoutError
from flwr_faaa.flower.internals import ErrorCode
from flwr_faaa.flower.records import read_reply

# The errors of a paid client that stop the run, where any other client's reply is left out.
_ERROR_CLASSES = {
    ErrorCode.CLIENT_APP_RAISED_EXCEPTION: JobFailedError,
    ErrorCode.CLIENT_APP_CRASHED: JobFailedError,
    ErrorCode.NODE_UNAVAILABLE: RunTimeoutError,
    messages.TIMEOUT_ERROR_CODE: RunTimeoutError,
}


class ReplyCollector(ABC):
    """Sends training messages, and decides in which round each reply arrives.

    Args:
        registry: The clients and their grid.
        options: The deadline and the quorum.
        reply_timeout: The real seconds that a client's training may take.
        now: The run's clock.
        pending_updates: Replies that a checkpoint holds.
    """

    def __init__(
        self,
        registry: ClientRegistry,
        options: RoundOptions,
        reply_timeout: float,
        now: float,
        pending_updates: Iterable[PendingUpdate],
    ) -> None:
        self.now = now
        self.pending = {pending.client: pending for pending in pending_updates}
        self._registry, self._options, self._reply_timeout = registry, options, reply_timeout
        self._dispatcher = MessageDispatcher(registry.grid, registry.node_names)
        self._pending_by_node: dict[int, PendingUpdate] = {}

    def exchange(
        self, server_round: int, requests: Mapping[int, tuple[Content, PendingUpdate]]
    ) -> list[PendingUpdate]:
        """Send each node its request, and return the updates that arrive in this round."""
        contents = {node: content for node, (content, _) in requests.items()}
        longest_round = (self._options.round_deadline or 0) + 2 * self._reply_timeout
        ttl = longest_round * (self._options.max_staleness + 1)
        for node in self._dispatcher.send(contents, MessageType.TRAIN, ttl, str(server_round)):
            pending = requests[node][1]
            self.pending[pending.client] = self._pending_by_node[node] = pending
        self.now = self._wait_for_round_end()
        arrived = [index for index, p in self.pending.items() if p.arrival_time <= self.now]
        return [self.pending.pop(index) for index in sorted(arrived)]

    @abstractmethod
    def _wait_for_round_end(self) -> float:
        """Collect replies, set their arrival times, and return the time at which the round ends."""

    def _get_quorum_time(self) -> float:
        usable = [p for p in self.pending.values() if p.update and not p.update.failure]
        times, quorum = sorted(p.arrival_time for p in usable), self._options.quorum
        return times[quorum - 1] if len(times) >= quorum else math.inf

    def _read_replies(self, replies: Mapping[int, Message]) -> list[PendingUpdate]:
        received = [self._pending_by_node.pop(node) for node in replies]
        for pending, reply in zip(received, replies.values(), strict=True):
            client = self._registry.clients[pending.client]
            if client.is_paid and reply.has_error() and reply.error.code in _ERROR_CLASSES:
                raise _ERROR_CLASSES[reply.error.code](
                    f"Round {pending.server_round} is unfinished, because of {client.name}: "
                    f"{str(reply.error.reason).rstrip('.')}. Resuming sends the round again, and "
                    "reuses the jobs that are already paid for."
                )
            pending.update = read_reply(reply, str(pending.client), (), messages.NUM_EXAMPLES)
        return received


class RealTimeCollector(ReplyCollector):
    """On real nodes a reply arrives when the server receives it."""

    def _wait_for_round_end(self) -> float:
        start_time = time.monotonic()
        deadline = self._options.round_deadline or self._reply_timeout
        timeout = deadline + max(self._reply_timeout, DEFAULT_TIMEOUT_SECONDS)
        for elapsed_seconds, replies in self._dispatcher.iterate_replies(timeout):
            for pending in self._read_replies(replies):
                pending.arrival_time = self.now
            if elapsed_seconds >= deadline and self._get_quorum_time() <= self.now:
                break
        return self.now + time.monotonic() - start_time


class VirtualTimeCollector(ReplyCollector):
    """In a simulation a reply arrives after its link time, however long it took to compute."""

    def _wait_for_round_end(self) -> float:
        for _, replies in self._dispatcher.iterate_replies(math.inf):
            for pending in self._read_replies(replies):
                seconds = to_float_or_nan(
                    pending.update and pending.update.metrics.get(LINK_SECONDS)
                )
                pending.arrival_time = self.now + (seconds if 0 <= seconds < math.inf else 0.0)
        last_arrival = max([self.now, *(p.arrival_time for p in self.pending.values())])
        deadline = self.now + (self._options.round_deadline or math.inf)
        return min(last_arrival, max(deadline, self._get_quorum_time()))
