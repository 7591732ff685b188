"""A model's predictions for a file, as CSV."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from flwr_faaa.data import read_inputs
from flwr_faaa.data.options import SampleOptions
from flwr_faaa.errors import InputError
from flwr_faaa.files import format_csv_columns, read_json
from flwr_faaa.models.trained import TrainedModel
from flwr_faaa.results.record import FORMAT, SUMMARY_FILE

_BLOCK_ROWS = 16384


def read_label_column_number(path: Path) -> str:
    """The `label-column` of the run at `path` if it is a number, which no header shows; else ""."""
    try:
        summary = read_json(path.expanduser() / SUMMARY_FILE, FORMAT)
    except InputError:  # a model file alone has no settings
        return ""
    label_column = str(summary.get("settings", {}).get("label-column"))
    return label_column if label_column.isdecimal() else ""


def predict_file(model: TrainedModel, path: Path, read_values: Mapping[str, Any]) -> Iterator[str]:
    """Yield the table in pieces: one row for each row in `path`, with its label if it has one."""
    task = "classification" if model.spec.task.classes else "regression"
    options = SampleOptions.parse({"task": task, **read_values})
    samples = read_inputs(path, model.spec.encoder, options, labelled=False)
    for first in range(0, len(samples), _BLOCK_ROWS):
        block = samples.take(slice(first, first + _BLOCK_ROWS))
        table: dict[str, Any] = {"row": range(first + 1, first + len(block) + 1)}
        if block.labels is not None:
            table["label"] = block.labels.tolist()
        columns = model.task.decode_outputs(model.compute_outputs(block))
        table |= {name: column.tolist() for name, column in columns.items()}
        yield format_csv_columns(table, header=not first)
