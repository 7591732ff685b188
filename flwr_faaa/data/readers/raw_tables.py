"""Delimited text and workbook sheets as numbered rows of text cells."""

import csv
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from flwr_faaa.data.limits import MAX_LENGTH, MAX_NUMBERS, MAX_ROWS, check_limit
from flwr_faaa.data.names import format_names
from flwr_faaa.data.readers.base import ReadRequest
from flwr_faaa.data.readers.cells import NumericCell, looks_like_dna
from flwr_faaa.data.readers.header import (
    NumberedRow,
    count_used_cells,
    estimate_width,
    find_expected_names,
    list_expected_names,
)
from flwr_faaa.data.readers.text import read_lines
from flwr_faaa.data.samples import format_number
from flwr_faaa.errors import InputError

HEAD_ROW_COUNT = 100
# A comma inside a file with another delimiter is usually a decimal mark, so it has low priority.
_DELIMITER_NAMES = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}


@dataclass(frozen=True)
class RawTable:
    description: str
    head: list[NumberedRow]
    """The first rows that are not empty, from `header-line` on."""
    iterate_rows: Callable[[int], Iterator[NumberedRow]]
    """Every row from a line number on."""
    delimiter: str | None = None


def _take_head(rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    return list(islice((row for row in rows if count_used_cells(row[1])), HEAD_ROW_COUNT))


def _split_lines(
    lines: Iterable[str], delimiter: str, first_line: int, *, strict: bool
) -> Iterator[NumberedRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"line {line} has a cell beyond the limit of {MAX_LENGTH:,} characters, or a quote "
                "that is never closed."
            ) from None
        raise InputError(f"line {line} has a quote that does not end with its cell.") from None


def open_delimited(path: Path, request: ReadRequest) -> RawTable:
    options = request.options

    def iterate_rows(first_line: int, delimiter: str, strict: bool) -> Iterator[NumberedRow]:
        lines = islice(read_lines(path, options.charset), first_line - 1, None)
        return _split_lines(lines, delimiter, first_line, strict=strict)

    chosen = "\t" if options.delimiter in ("tab", r"\t") else options.delimiter
    heads, errors, first_line = {}, [], max(options.header_line or 1, 1)
    for candidate in [chosen] if chosen else _DELIMITER_NAMES:
        try:
            heads[candidate] = _take_head(iterate_rows(first_line, candidate, False))
        except InputError as error:  # under the wrong delimiter, a wide row is one huge cell
            errors.append(error)
    if not heads:
        raise errors[0]
    delimiter = chosen or _choose_delimiter(heads, list_expected_names(request))
    description = f"text separated by {_DELIMITER_NAMES.get(delimiter, repr(delimiter))}"
    return RawTable(
        description, heads[delimiter], lambda line: iterate_rows(line, delimiter, True), delimiter
    )


def _choose_delimiter(heads: dict[str, list[NumberedRow]], expected_names: frozenset[str]) -> str:
    def score_delimiter(delimiter: str) -> tuple[bool, int, int]:
        head = heads[delimiter]
        width = estimate_width(head)
        # Sequences written in blocks of ten are one column.
        has_blocks = delimiter == " " and all(map(looks_like_dna, head[-1][1][:2] if head else []))
        if width < 2 or has_blocks:
            return False, 0, delimiter == ","
        name_count = max(len(find_expected_names(cells, expected_names)) for _, cells in head)
        return True, name_count, sum(count_used_cells(cells) >= width for _, cells in head)

    # Spaces also occur inside cells, so they count only where nothing else splits the rows.
    best = max(heads, key=lambda d: score_delimiter(d) if d != " " else (False,))
    if not score_delimiter(best)[0] and " " in heads and score_delimiter(" ")[0]:
        return " "
    return best


def open_workbook(path: Path, request: ReadRequest) -> RawTable:
    from python_calamine import CalamineError, CalamineWorkbook

    options, has_merges = (
        request.options,
        path.suffix.lower() != ".ods" and not request.is_version_1,
    )
    try:
        with CalamineWorkbook.from_path(path) as book:
            if options.sheet and options.sheet not in book.sheet_names:
                raise InputError(
                    f"no sheet {options.sheet!r}; it has {format_names(book.sheet_names)}."
                )
            names = [options.sheet] if options.sheet else book.sheet_names
            sheets = (book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names)
            tables = {s.name: _open_sheet(s, options.header_line or 1, has_merges) for s in sheets}
    except CalamineError as error:
        if "Cell limit" in str(error):
            raise InputError(
                f"a sheet's used range exceeds the limit of {MAX_NUMBERS:,} cells. Delete any "
                "stray cell far from the table (Ctrl+End goes to the last one)."
            ) from None
        raise InputError("not a workbook, or one that is damaged or has a password.") from None
    expected_names = list_expected_names(request)
    filled = [name for name, table in tables.items() if table.head]
    named = [
        name
        for name in filled
        if any(
            count_used_cells(cells) > 1 and find_expected_names(cells, expected_names)
            for _, cells in tables[name].head[:-1]
        )
    ]
    if len(choices := named or filled or names[:1]) != 1:
        raise InputError(f"the sheets {format_names(choices)} each hold a table. Set sheet.")
    return tables[choices[0]]


def _open_sheet(sheet: Any, first_line: int, has_merges: bool) -> RawTable:
    check_limit(sheet.height, MAX_ROWS + HEAD_ROW_COUNT, "rows")
    # A cell that is merged over several rows holds their common value in the first one only.
    merge_ends: dict[int, dict[int, int]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges and sheet.height else ():
        if bottom > top and 0 <= left - sheet.start[1] < sheet.width:
            merge_ends.setdefault(top + 1, {})[left - sheet.start[1]] = bottom + 1

    def iterate_rows(first_line: int) -> Iterator[NumberedRow]:
        merged: dict[int, tuple[int, str]] = {}
        for line, values in enumerate(sheet.iter_rows() if sheet.height else (), 1):
            cells = list(map(format_cell, values))
            for column, (last_line, text) in merged.items():
                cells[column] = text if line <= last_line else cells[column]
            merged |= {i: (end, cells[i]) for i, end in merge_ends.get(line, {}).items()}
            if line >= first_line:
                yield line, cells

    description = f"workbook, sheet {sheet.name!r}"
    return RawTable(description, _take_head(iterate_rows(first_line)), iterate_rows)


def format_cell(value: object) -> str:
    """The text of a typed cell. None, NaN and pandas' NA are empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if (text := str(value)) in ("None", "nan", "<NA>", "NaT"):
        return ""
    return NumericCell(format_number(float(value))) if isinstance(value, float) else text
