"""Parquet files, read with pyarrow."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from flwr_faaa.data.limits import MAX_ROWS, check_limit
from flwr_faaa.data.readers.base import ReadResult
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.raw_tables import HEAD_ROW_COUNT, format_cell
from flwr_faaa.data.readers.roles import TableHead
from flwr_faaa.data.readers.tables import Chunk, read_columns
from flwr_faaa.errors import InputError

_BATCH_ROWS = 4096


def read_parquet(path: Path, builder: SampleBuilder) -> ReadResult:
    import pyarrow as pa
    import pyarrow.parquet as pq

    builder.unit = "row"
    builder.notes.append(("Format", "Parquet"))
    try:
        with pq.ParquetFile(path) as file:
            check_limit(file.metadata.num_rows, MAX_ROWS, "rows")
            first_batch = next(file.iter_batches(HEAD_ROW_COUNT), None)
            if first_batch is None:
                raise InputError("no rows.")
            # pandas stores its index as a column, which is unnamed in a CSV file.
            names = ["" if n.startswith("__index_level_") else n for n in file.schema_arrow.names]
            rows = list(zip(*map(_convert_to_texts, first_batch.columns), strict=True))
            head = TableHead(names, rows, has_header=True)
            roles = head.assign_roles(builder.request)
            for index in (roles.label, roles.site, roles.sequence, *roles.features):
                if index is not None and pa.types.is_nested(file.schema_arrow.types[index]):
                    raise InputError(
                        f"column {head.format_columns([index])} holds lists or structures. Give "
                        "each feature a column of its own, or set feature-columns."
                    )
            return read_columns(head, roles, _iterate_chunks(file), builder)
    except (pa.ArrowException, OverflowError):
        raise InputError("not a Parquet file, or one that is damaged or truncated.") from None


def _iterate_chunks(file: Any) -> Iterator[Chunk]:
    first_row = 1
    for batch in file.iter_batches(_BATCH_ROWS):
        yield range(first_row, first_row + len(batch)), list(map(_convert_column, batch.columns))
        first_row += len(batch)


def _convert_column(column: Any) -> list[str] | np.ndarray:
    import pyarrow as pa

    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy(zero_copy_only=False)
    return _convert_to_texts(column)


def _convert_to_texts(column: Any) -> list[str]:
    return list(map(format_cell, column.to_pylist()))
