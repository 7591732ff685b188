"""A Flower grid whose nodes live in this process."""

from collections.abc import Iterable
from itertools import count

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from flwr_faaa.flower.internals import Run, create_run, set_message_identity
from flwr_faaa.flower.records import copy_message

_FIRST_NODE_ID = 100


class InProcessGrid(Grid):
    """Runs any `ClientApp`, with the node configs of Flower's own simulation.

    As over a network, the server and each node get their own copy of a message's content.

    Args:
        client_app: The app of every node.
        nodes: The number of nodes.
        run_config: The value of each node's `context.run_config`.
    """

    def __init__(self, client_app: ClientApp, nodes: int, run_config: dict | None = None) -> None:
        self._run = create_run()
        self._client_app = client_app
        self.contexts = {
            _FIRST_NODE_ID + index: Context(
                run_id=self._run.run_id,
                node_id=_FIRST_NODE_ID + index,
                node_config={"partition-id": index, "num-partitions": nodes},
                state=RecordDict(),
                run_config=dict(run_config or {}),
            )
            for index in range(nodes)
        }
        self._ids = map(str, count(1))
        self._queued: dict[str, Message] = {}

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        return list(self.contexts)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        for message in messages:
            message_ids.append(message_id := next(self._ids))
            set_message_identity(message, self._run.run_id, message_id)
            self._queued[message_id] = self._transfer_message(message)
        return message_ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        messages = [self._queued.pop(i) for i in message_ids if i in self._queued]
        return [
            self._transfer_message(
                self._client_app(message, self.contexts[message.metadata.dst_node_id])
            )
            for message in messages
        ]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        return self.pull_messages(self.push_messages(messages))

    def _transfer_message(self, message: Message) -> Message:
        return copy_message(message)


class SharedContentGrid(InProcessGrid):
    """For apps that never change a message after sending or receiving it, and so need no copy."""

    def _transfer_message(self, message: Message) -> Message:
        return message
