"""The checks and limits that every row passes, whatever its format."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping, MutableSequence, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from flwr_faaa.data import limits
from flwr_faaa.data.limits import check_limit
from flwr_faaa.data.names import find_respelling, format_names
from flwr_faaa.data.readers.base import InvalidRowError, Note, ReadRequest, ReadResult
from flwr_faaa.data.readers.cells import clean_name, clean_sequence, remove_invisible
from flwr_faaa.data.readers.columns import TextColumn
from flwr_faaa.data.readers.labels import check_classes, parse_labels
from flwr_faaa.data.samples import Samples
from flwr_faaa.errors import InputError

_MAX_LISTED_ROWS = 20

_logger = logging.getLogger("flwr_faaa.data")


class SampleBuilder:
    """Tracks which rows of one file are invalid or skipped, and builds `Samples` from the rest.

    A reader calls `add_locations` for each chunk of rows, then `set_labels` and `set_sites`, and
    last `build_result`. Rows are identified by their index in that order.

    Args:
        origin: How warnings refer to the file.
        request: What the caller expects.
        can_skip: False for arrays in memory, whose rows must all be used.
    """

    def __init__(self, origin: object, request: ReadRequest, can_skip: bool = True) -> None:
        self.origin, self.request, self.options = origin, request, request.options
        self.can_skip = can_skip and request.labelled
        self.unit = "line"
        self.locations: MutableSequence[Any] = []
        self.notes: list[Note] = []
        self.labels: np.ndarray | None = None
        self._sites: np.ndarray | None = None
        self._errors: dict[int, str] = {}
        self._skipped_rows: defaultdict[str, list[int]] = defaultdict(list)
        self._base_count = 0

    def update_options(self, **values: object) -> None:
        """Override settings for reading that the file's format determines."""
        self.options = self.options.model_copy(update=values)
        self.request = replace(self.request, options=self.options)

    def add_locations(self, locations: Iterable[object]) -> None:
        """Register rows by their line number, row number or file name."""
        self.locations.extend(locations)
        check_limit(len(self.locations), limits.MAX_ROWS, "rows")

    def clean_sequences(self, cells: Sequence[str]) -> Sequence[str]:
        """Validate the sequences of the rows that were registered last."""
        first_row, joined = len(self.locations) - len(cells), "".join(cells)
        if not all(cells) or not joined.isascii() or joined.encode().translate(None, b"ACGT"):
            cells = [self._clean_sequence(row, cell) for row, cell in enumerate(cells, first_row)]
        lengths = list(map(len, cells))
        if (max_length := max(lengths, default=0)) > limits.MAX_LENGTH:
            raise InputError(
                f"{self.unit} {self.locations[first_row + lengths.index(max_length)]}: more than "
                f"the limit of {limits.MAX_LENGTH:,} bases in one sequence."
            )
        self._base_count += sum(lengths)
        check_limit(self._base_count, limits.MAX_BASES, "bases in all")
        return cells

    def _clean_sequence(self, row: int, cell: str) -> str:
        if cell and cell.isascii() and not cell.encode().translate(None, b"ACGT"):
            return cell
        try:
            return clean_sequence(cell, requires_bases=not self.request.is_version_1)
        except InvalidRowError as error:
            self.reject_rows([row], str(error))
            return ""

    def reject_rows(self, rows: Iterable[int], reason: str) -> None:
        """Mark `rows` as invalid: an error, unless `skip-bad-rows` is set."""
        for row in rows:
            self._errors.setdefault(int(row), reason)

    def skip_rows(self, rows: Iterable[int], heading: str) -> None:
        """Leave out `rows` that are no samples, with a warning under `heading`."""
        self._skipped_rows[heading].extend(map(int, rows))

    def get_kept_mask(self) -> np.ndarray:
        """For each row, whether it is neither invalid nor skipped so far."""
        is_kept = np.ones(len(self.locations), bool)
        for rows in (self._errors, *self._skipped_rows.values()):
            is_kept[list(rows)] = False
        return is_kept

    def set_labels(self, column: TextColumn | None, decimal_mark: str = ".") -> None:
        """Interpret the labels. Rows to predict need none, so faulty ones are then dropped."""
        if self.request.fixed_label is not None:
            self.labels = np.full(len(self.locations), self.request.fixed_label)
        if column is None or self.labels is not None:
            return
        texts, codes, is_kept = column.texts, column.codes, self.get_kept_mask()
        counts = np.bincount(codes[is_kept], minlength=len(texts)).tolist()
        text_counts = {text: n for text, n in zip(texts, counts, strict=True) if n}
        try:
            parsed = parse_labels(text_counts, self.request, decimal_mark)
        except InputError:
            if self.request.labelled:
                raise
            return
        if not self.request.labelled and len(parsed.values) < len(text_counts):
            return

        def find_rows(selected: Any) -> np.ndarray:
            return np.flatnonzero(np.array([t in selected for t in texts], bool)[codes] & is_kept)

        for row in find_rows(parsed.errors).tolist():
            self.reject_rows([row], parsed.errors[texts[codes[row]]])
        self.skip_rows(find_rows(parsed.totals), "Skipped totals")
        unlabelled = find_rows(parsed.unlabelled)
        if self.can_skip and 2 * len(unlabelled) <= is_kept.sum():
            tokens = sorted(filter(None, map(str.strip, parsed.unlabelled)))
            detail = f" ({format_names(tokens)})" if tokens else ""
            self.skip_rows(unlabelled, f"Skipped rows without a label{detail}")
        else:
            self.reject_rows(unlabelled, "the label is missing")
        default = np.nan if parsed.task == "regression" else ""
        self.labels = np.array([parsed.values.get(text, default) for text in texts])[codes]

    def set_sites(self, column: TextColumn | None) -> None:
        if column is None or not self.request.labelled:
            return
        texts, codes = column.texts, column.codes
        names = [clean_name(t if self.request.is_version_1 else remove_invisible(t)) for t in texts]
        lengths, max_length = np.array(list(map(len, names)))[codes], limits.MAX_LABEL_LENGTH
        self.reject_rows(np.flatnonzero(lengths == 0), "the site is missing")
        too_long = np.flatnonzero(lengths > max_length)
        self.reject_rows(too_long, f"the site exceeds {max_length} characters")
        check_limit(len(set(names)), limits.MAX_CLIENTS, "sites")
        if not self.request.is_version_1 and (pair := find_respelling(sorted(set(names)))):
            raise InputError(
                f"the sites {format_names(pair)} look like one, spelled in two ways. Correct one."
            )
        self._sites = np.array([name[:max_length] for name in names])[codes]

    def select_rows(self) -> np.ndarray:
        """The mask of the final rows. Raises `InputError` for an invalid row that must be used."""
        if not self.locations:
            raise InputError("no rows.")
        self._report_rows()
        is_kept = self.get_kept_mask()
        if self.labels is None or self.labels.dtype.kind == "f":
            return is_kept
        if self.options.classes and self.request.labelled:
            is_kept &= np.isin(self.labels, self.options.selected_classes)
        try:
            check_classes(
                np.unique(self.labels[is_kept]).tolist(), int(is_kept.sum()), self.request
            )
        except InputError:
            if self.request.labelled:
                raise
            self.labels = None
        return is_kept

    def build_result(
        self,
        values: np.ndarray,
        is_kept: np.ndarray,
        columns: tuple[str, ...] = (),
        categories: Mapping[int, tuple[str, ...]] | None = None,
        excluded_columns: Mapping[str, str] | None = None,
    ) -> ReadResult:
        """Combine `values`, which has only the rows of the mask `is_kept`, with their labels."""
        labels, sites = (None if a is None else a[is_kept] for a in (self.labels, self._sites))
        samples = Samples(values, labels, columns, categories or {}, excluded_columns or {})
        return ReadResult(samples, sites, tuple(self.notes))

    def build_sequences(
        self, sequences: Sequence[str], excluded_columns: Mapping[str, str] | None = None
    ) -> ReadResult:
        is_kept = self.select_rows()
        values = np.array(sequences, dtype=object)[is_kept]
        return self.build_result(values, is_kept, excluded_columns=excluded_columns)

    def _report_rows(self) -> None:
        skipped = {row for rows in self._skipped_rows.values() for row in rows}
        errors = sorted(item for item in self._errors.items() if item[0] not in skipped)
        row_count = len(self.locations) - len(skipped)
        described = [
            f"{self.unit} {self.locations[r]}: {why}" for r, why in errors[:_MAX_LISTED_ROWS]
        ]
        if errors and not (self.can_skip and self.options.skip_bad_rows):
            raise InputError(f"{described[0]}.{self._format_advice(len(errors), row_count)}")
        if len(errors) == row_count:
            raise InputError(f"no row is usable; {described[0]}." if errors else "no rows.")
        if errors:
            self._warn("Skipped rows", len(errors), described)
        for heading, rows in self._skipped_rows.items():
            if rows:
                listed = [f"{self.unit} {self.locations[row]}" for row in rows[:_MAX_LISTED_ROWS]]
                self._warn(heading, len(rows), listed)

    def _format_advice(self, error_count: int, row_count: int) -> str:
        summary = f" {error_count:,} of {row_count:,} rows are invalid." if error_count > 1 else ""
        if not self.can_skip:
            return summary
        if 2 * error_count < row_count:
            return f"{summary} Correct the file, or set skip-bad-rows=true."
        return (
            f"{summary} Check the settings for reading, such as label-column and feature-columns."
        )

    def _warn(self, heading: str, count: int, listed: list[str]) -> None:
        omitted = f"; and {count - len(listed):,} more" if count > len(listed) else ""
        text = f"{count:,}: {'; '.join(listed)}{omitted}"
        self.notes.append((heading, text))
        _logger.warning("%s: %s: %s", self.origin, heading, text)
