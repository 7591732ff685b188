"""The run as a strategy sees it: node ids are client indices, and replies are normalised."""

from collections.abc import Iterable
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import Grid

from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.app import messages
from flwr_faaa.errors import InputError
from flwr_faaa.flower import records
from flwr_faaa.flower.internals import create_unchecked_record, get_record_values


class GridView(Grid):
    """A grid whose nodes are `client_indices`. Only the server sends messages."""

    def __init__(self, grid: Grid, client_indices: list[int]) -> None:
        self._grid, self._client_indices = grid, client_indices
        self._index_set = set(client_indices)

    @property
    def run(self) -> Any:
        return self._grid.run

    def get_node_ids(self) -> list[int]:
        return list(self._client_indices)

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self._grid.create_message(*args, **kwargs)

    def _reject_call(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError("A strategy returns its messages from configure_train, and sends none.")

    set_run = push_messages = pull_messages = send_and_receive = _reject_call

    def read_requests(self, requests: Iterable[Message]) -> dict[int, dict[str, Any]]:
        """By client and by name, the arrays and config of a strategy's message."""
        contents: dict[int, dict[str, Any]] = {}
        for request in requests:
            client = request.metadata.dst_node_id
            arrays = _select_records(request.content, ArrayRecord)
            if client in contents or client not in self._index_set or len(arrays) != 1:
                raise InputError(
                    f"The strategy's message to node {client} is invalid: each node of the grid "
                    "can get one message, with one ArrayRecord."
                )
            contents[client] = {messages.ARRAYS: arrays[0]}
            if configs := _select_records(request.content, ConfigRecord):
                contents[client][messages.CONFIG] = configs[0]
        return contents

    def create_reply(self, update: ClientUpdate, message_type: str) -> Message:
        """A reply from `update.client` with one MetricRecord, and any arrays in one ArrayRecord."""
        metrics = records.select_numeric(update.metrics)
        metrics[messages.NUM_EXAMPLES] = update.num_examples
        content: dict[str, Any] = {messages.METRICS: create_unchecked_record(MetricRecord, metrics)}
        if update.arrays:
            content[messages.ARRAYS] = records.to_record(update.arrays)
        metadata = Metadata(0, "", int(update.client), 0, "", "", 0.0, 0.0, message_type)
        return records.create_message(create_unchecked_record(RecordDict, content), metadata)


def _select_records[Record](content: RecordDict, record_class: type[Record]) -> list[Record]:
    """Unlike `content.array_records` and its siblings, this validates no record again."""
    return [
        record for record in get_record_values(content).values() if isinstance(record, record_class)
    ]
