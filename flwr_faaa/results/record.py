"""A finished run, in memory and as the files of its directory."""

import csv
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from flwr_faaa.errors import InputError
from flwr_faaa.files import format_csv_rows, read_json, write_atomically, write_json
from flwr_faaa.models.trained import FILE_NAME, TrainedModel
from flwr_faaa.results.metrics import get_primary_metric

FORMAT = 2
SUMMARY_FILE = "summary.json"
_TEXT_COLUMNS = ("client", "left-out", "limited", "gpu")

type Row = dict[str, Any]


@dataclass(frozen=True, repr=False)
class RunRecord:
    """The result of a run.

    Attributes:
        summary: The final scores and the settings, as in summary.json.
        rounds: A row per round, as in rounds.csv.
        clients: A row per client and round, as in clients.csv.
        model: The trained global model.
        directory: Where the run is stored, if it is.
    """

    summary: dict[str, Any]
    rounds: list[Row]
    clients: list[Row]
    model: TrainedModel
    directory: Path | None = None

    def __repr__(self) -> str:
        name = get_primary_metric(self.summary).name
        return f"RunRecord({name}={self.summary[name]}, directory={self.directory})"

    @property
    def accuracy(self) -> float:
        """The final test accuracy, from 0 to 1; NaN if it was not measured."""
        accuracy = self.summary.get("accuracy")
        return math.nan if accuracy is None else accuracy

    @property
    def settings(self) -> dict[str, Any]:
        return self.summary["settings"]

    def save(self, directory: Path) -> None:
        """The summary goes last: a directory that has one is complete."""
        write_atomically(directory / "rounds.csv", format_csv_rows(self.rounds))
        write_atomically(directory / "clients.csv", format_csv_rows(self.clients))
        self.model.save(directory / FILE_NAME)
        write_json(directory / SUMMARY_FILE, {"format": FORMAT} | self.summary)

    @classmethod
    def load(cls, directory: str | Path, *, allow_plugin: bool = False) -> Self:
        """Read a finished run. Using a model that is a `python:` plugin needs `allow_plugin`."""
        directory = Path(directory).expanduser()
        if not (directory / SUMMARY_FILE).is_file():
            raise InputError(f"{directory} holds no finished run: it has no {SUMMARY_FILE}.")
        return cls(
            read_json(directory / SUMMARY_FILE, FORMAT),
            _read_rows(directory / "rounds.csv", ()),
            _read_rows(directory / "clients.csv", _TEXT_COLUMNS),
            TrainedModel.load(directory, allow_plugin=allow_plugin),
            directory,
        )


def _read_rows(path: Path, text_columns: tuple[str, ...]) -> list[Row]:
    def parse_cell(column: str, cell: str) -> object:
        if column in text_columns:
            return cell
        return int(cell) if cell.isdecimal() else float(cell)

    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [
                {k: parse_cell(k, v) for k, v in row.items() if v} for row in csv.DictReader(file)
            ]
        if all("round" in row for row in rows):
            return rows
    except (ValueError, AttributeError, csv.Error):
        pass
    raise InputError(f"{path} was changed after the run. `run --resume` writes it again.")
