"""Messages that the server has sent, until their replies arrive."""

import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from logging import INFO
from typing import Any

from flwr.app import DEFAULT_TTL, Error, Message, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from flwr_faaa.flower.internals import ErrorCode, create_unchecked_record

type Content = Mapping[str, Any]
"""The records of a message, by name."""

DEFAULT_TIMEOUT_SECONDS = 3600.0  # Flower's own limit on a round
_INITIAL_LOG_INTERVAL_SECONDS = 60.0
_RESTART_CHECK_SECONDS = 5.0


def poll_until_timeout(timeout: float) -> Iterator[float]:
    """Yield the elapsed seconds until `timeout`. Flower's own loop sleeps 3 s between polls."""
    start_time, interval = time.monotonic(), 0.005
    while True:
        elapsed_seconds = time.monotonic() - start_time
        yield elapsed_seconds
        if elapsed_seconds >= timeout:
            return
        time.sleep(interval)
        interval = min(2 * interval, 0.1)


class MessageDispatcher:
    """Unlike `Grid.send_and_receive`, it can collect a reply in a later round.

    Args:
        grid: Where the messages go.
        node_names: Names for the log, by node id; the caller may add to it later.
    """

    def __init__(self, grid: Grid, node_names: Mapping[int, str]) -> None:
        self._grid, self._node_names = grid, node_names
        self._unanswered: dict[str, Message] = {}
        self._last_restart_check = time.monotonic()

    def send(
        self, contents: Mapping[int, Content], message_type: str, ttl: float, group_id: str = ""
    ) -> list[int]:
        """Send each node its content, and return the nodes whose message Flower accepted."""
        ttl = max(ttl, DEFAULT_TTL)
        outgoing = [
            Message(
                create_unchecked_record(RecordDict, content),
                node,
                message_type,
                ttl=ttl,
                group_id=group_id,
            )
            for node, content in contents.items()
        ]
        ids = self._grid.push_messages(outgoing) if outgoing else ()
        accepted = {key: message for key, message in zip(ids, outgoing, strict=False) if key}
        self._unanswered |= accepted
        return [message.metadata.dst_node_id for message in accepted.values()]

    def iterate_replies(self, timeout: float) -> Iterator[tuple[float, dict[int, Message]]]:
        """Yield the elapsed seconds and the new replies by node, until all or `timeout`."""
        next_log_time = _INITIAL_LOG_INTERVAL_SECONDS
        for elapsed_seconds in poll_until_timeout(timeout):
            yield elapsed_seconds, self._pull_replies() if self._unanswered else {}
            if not self._unanswered:
                return
            if elapsed_seconds >= next_log_time:
                next_log_time *= 2
                names = self.format_names(m.metadata.dst_node_id for m in self._unanswered.values())
                log(INFO, "Still waiting for %s after %.0f s.", names, elapsed_seconds)

    def send_and_collect(
        self, contents: Mapping[int, Content], message_type: str, timeout: float
    ) -> dict[int, Message]:
        """Send each node its content, and return the replies that arrive within `timeout`."""
        self.send(contents, message_type, timeout)
        batches = self.iterate_replies(timeout)
        replies = {node: reply for _, batch in batches for node, reply in batch.items()}
        self._unanswered.clear()
        return replies

    def format_names(self, nodes: Iterable[int]) -> str:
        """The sites' names, else those under which the nodes were admitted, else their ids."""
        names = {node.node_id: node.name for node in self._grid.get_nodes()} | {**self._node_names}
        return ", ".join(sorted(names.get(node) or f"node {node}" for node in nodes))

    def _pull_replies(self) -> dict[int, Message]:
        # Checked first, so that a reply that was sent just before a restart still counts.
        lost = self._find_messages_lost_in_restart()
        # The SuperLink signs the error of a lost node itself, so match by the message id.
        pulled = self._grid.pull_messages(list(self._unanswered))
        replies = lost | {reply.metadata.reply_to_message_id: reply for reply in pulled}
        return {self._unanswered.pop(key).metadata.dst_node_id: r for key, r in replies.items()}

    def _find_messages_lost_in_restart(self) -> dict[str, Message]:
        """Flower reports a lost node only if polled while it is offline, and else never replies."""
        if time.monotonic() < self._last_restart_check + _RESTART_CHECK_SECONDS:
            return {}
        self._last_restart_check = time.monotonic()
        start_times = {
            node.node_id: datetime.fromisoformat(node.last_activated_at).timestamp()
            for node in self._grid.get_nodes()
            if node.last_activated_at
        }
        error = Error(ErrorCode.NODE_UNAVAILABLE, "the node restarted before it replied")
        return {
            key: Message(error, reply_to=message)
            for key, message in self._unanswered.items()
            if start_times.get(message.metadata.dst_node_id, 0) > message.metadata.created_at
        }
