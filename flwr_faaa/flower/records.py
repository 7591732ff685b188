"""Reading Flower's records, from Message-API clients and from `NumPyClient`s alike."""

import copy
import io
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from tokenize import TokenError
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Message, Metadata, RecordDict
from flwr.common import Code

from flwr_faaa.aggregation.periods import Arrays
from flwr_faaa.aggregation.updates import ClientUpdate, is_number
from flwr_faaa.errors import InputError

FIT_ARRAYS, FIT_CONFIG = "fitins.parameters", "fitins.config"
EVALUATE_ARRAYS, EVALUATE_CONFIG = "evaluateins.parameters", "evaluateins.config"
FITTED_ARRAYS, FIT_METRICS = "fitres.parameters", "fitres.metrics"
FIT_COUNT, COUNT_KEY = "fitres.num_examples", "num_examples"
ARRAYS, METRICS, NUM_EXAMPLES = "arrays", "metrics", "num-examples"
_STATUS_RECORDS = ("fitres.status", "evaluateres.status")


def decode(data: bytes) -> np.ndarray:
    """View serialized NumPy bytes as a read-only array. Replies share headers, so parse once."""
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran_order, dtype = _parse_header(data[:start])
    return np.frombuffer(data, dtype, offset=start).reshape(
        shape, order="F" if fortran_order else "C"
    )


@lru_cache(maxsize=1024)
def _parse_header(header: bytes) -> tuple:
    stream = io.BytesIO(header)
    np.lib.format.read_magic(stream)
    try:
        return np.lib.format.read_array_header_1_0(stream)
    except (TokenError, SyntaxError, TypeError):
        raise ValueError("its header is damaged") from None


def to_arrays(record: ArrayRecord) -> Arrays:
    return {name: decode(array.data) for name, array in record.items()}


def to_record(arrays: Arrays) -> ArrayRecord:
    record = ArrayRecord()
    for name, array in arrays.items():
        dtype_name, header = _format_header(array.dtype, array.shape)
        data = header + array.ravel().data  # one copy; `tobytes` would make two
        record[name] = Array(dtype_name, array.shape, "numpy.ndarray", data)
    return record


@lru_cache(maxsize=1024)
def _format_header(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[str, bytes]:
    """Most of the time of `Array(ndarray)` on a small array goes into these two values."""
    stream = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return str(dtype), stream.getvalue()


def read_model(record: ArrayRecord, model: Arrays, strategy: object) -> Arrays:
    """The arrays that `strategy` returned, in the order of `model`, whose shapes they must have."""
    arrays = to_arrays(record)
    actual, expected = ({name: a.shape for name, a in each.items()} for each in (arrays, model))
    if actual != expected:
        while hasattr(strategy, "strategy"):
            strategy = strategy.strategy
        raise InputError(
            f"{type(strategy).__name__}.aggregate_train returned arrays with the shapes {actual}, "
            f"but the model has {expected}."
        )
    return {name: arrays[name] for name in model}


def create_message(content: RecordDict, metadata: Metadata) -> Message:
    """A message with the given metadata. Flower's type stubs omit this constructor."""
    return Message(content=content, metadata=metadata)  # type: ignore[call-overload]


def copy_message(message: Message) -> Message:
    """A copy whose content shares nothing mutable with `message`. Array bytes are not copied."""
    if message.has_error():
        return message
    content = message.content.copy()
    for name, original in message.content.items():
        content[name] = record = original.copy()
        for key, value in original.items():
            if isinstance(value, Array | list):
                record[key] = copy.copy(value)  # type: ignore[assignment]
    return create_message(content, message.metadata)


def name_by_position(tensors: Sequence[bytes], names: Sequence[str]) -> Arrays:
    """A `NumPyClient` sends a bare list, whose order is that of the model."""
    names = names if len(names) == len(tensors) else list(map(str, range(len(tensors))))
    return dict(zip(names, map(decode, tensors), strict=True))


def is_from_numpy_client(content: RecordDict) -> bool:
    return any(key in content for key in _STATUS_RECORDS)


def read_reply(reply: Message, client: str, names: Sequence[str], count_key: str) -> ClientUpdate:
    """Convert a training or evaluation reply of either API to an unvalidated update."""
    if reply.has_error():
        return ClientUpdate(client, failure=f"error {reply.error.code}: {reply.error.reason}")
    metrics: dict[str, object] = {}
    models: list[ArrayRecord] = []
    positional = False
    for key, record in reply.content.items():
        if isinstance(record, ArrayRecord):
            models.append(record)
            positional = key == FITTED_ARRAYS
        elif key not in _STATUS_RECORDS:
            metrics.update(record.items())
        elif record["code"] != Code.OK.value:
            return ClientUpdate(client, failure=f"the client reported: {record['message']!s}")
    count = metrics.pop(count_key if count_key in metrics else COUNT_KEY, None)
    if len(models) > 1:
        return ClientUpdate(client, failure=f"{len(models)} array records instead of one")
    try:
        if positional:
            # Flower encodes an empty list as one array without data.
            arrays = name_by_position([a.data for a in models[0].values() if a.data], names)
        else:
            arrays = to_arrays(models[0]) if models else {}
    except ValueError as error:
        return ClientUpdate(client, failure=f"unreadable array: {error}")
    return ClientUpdate(client, arrays, count, metrics)


def select_numeric(metrics: Mapping[str, object]) -> dict:
    """The metrics that a `MetricRecord` can hold."""
    return {key: value for key, value in metrics.items() if _is_numeric(value)}


def _is_numeric(value: object) -> bool:
    return is_number(value) or (isinstance(value, list) and all(map(is_number, value)))


def mean_metrics(
    reports: Iterable[tuple[Any, Mapping[str, object]]], skip: Sequence[str] = ()
) -> dict:
    """Average each numeric metric by size, over the clients that sent it."""
    reports, means = list(reports), {}
    for key in dict.fromkeys(key for _, metrics in reports for key in metrics if key not in skip):
        senders = [report for report in reports if _is_numeric(report[1].get(key))]
        values = [metrics[key] for _, metrics in senders]
        counts = np.array([count for count, _ in senders], float)
        if len({len(value) if isinstance(value, list) else None for value in values}) == 1:
            means[key] = (counts @ np.array(values, float) / counts.sum()).tolist()
    return means


def get_single_array_record(content: RecordDict) -> tuple[str, ArrayRecord]:
    """The key and value of a message's one `ArrayRecord`."""
    records = [(key, value) for key, value in content.items() if isinstance(value, ArrayRecord)]
    if len(records) != 1:
        raise ValueError(f"Expected one ArrayRecord in the message, but found {len(records)}.")
    return records[0]
