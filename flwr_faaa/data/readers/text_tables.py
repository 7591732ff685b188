"""From numbered rows of text to a header and chunks of columns."""

from collections import Counter
from collections.abc import Iterator, Sequence

from flwr_faaa.data.readers.base import ReadResult
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.cells import find_decimal_mark, is_missing, is_number, looks_like_dna
from flwr_faaa.data.readers.header import (
    NumberedRow,
    count_used_cells,
    estimate_width,
    find_header,
    get_type_pattern,
    is_row_name_header,
)
from flwr_faaa.data.readers.raw_tables import RawTable
from flwr_faaa.data.readers.roles import Roles, TableHead
from flwr_faaa.data.readers.tables import Chunk, read_columns
from flwr_faaa.errors import InputError

_CHUNK_CELLS = 20_000
_MIN_CHUNK_ROWS, _MAX_CHUNK_ROWS = 64, 512


def read_text_table(table: RawTable, builder: SampleBuilder) -> ReadResult:
    request = builder.request
    if not table.head:
        raise InputError("no rows.")
    first_index, has_header = find_header(table.head, request)
    first_line, header = table.head[first_index]
    body = table.head[first_index + has_header :]
    if not body:
        raise InputError(f"no rows below the header on line {first_line}.")
    for line, cells in table.head[:first_index]:
        if get_type_pattern(cells) == get_type_pattern(body[0][1]):
            raise InputError(
                f"line {line} looks like data, but the header is below it, on line {first_line}. "
                f"Move the header up, or set header-line={first_line} to skip what is above."
            )
    unit = builder.unit = "line" if table.delimiter else "row"
    builder.notes.append(("Format", table.description))
    builder.notes.append(("Header", f"{unit} {first_line}" if has_header else "none"))
    if first_index:
        builder.notes.append(("Skipped title", f"above {unit} {first_line}"))
    if has_header and _starts_with_units(body):
        builder.notes.append(("Skipped units", f"{unit} {body[0][0]}"))
        body = body[1:]

    names = _get_names(header, body, table.delimiter) if has_header else _number_columns(body)
    if not request.is_version_1:  # only a first column without a name is an index
        names[1:] = [name or f"column {number}" for number, name in enumerate(names[1:], 2)]
    head = TableHead(names, [cells for _, cells in body], has_header)
    roles = head.assign_roles(request)
    mark = _choose_decimal_mark(table, body, roles, builder)
    rows = table.iterate_rows(body[0][0])
    chunks = _iterate_chunks(rows, header if has_header else [], len(names), roles, builder)
    return read_columns(head, roles, chunks, builder, mark)


def _starts_with_units(body: Sequence[NumberedRow]) -> bool:
    """Whether the first row has words in at least two columns where all others have numbers."""
    first, *others = (cells for _, cells in body[:10])
    if len(others) < 3 or any(is_number(cell) or looks_like_dna(cell) for cell in first):
        return False
    is_numeric = map(all, zip(*(map(is_number, cells) for cells in others), strict=False))
    pairs = zip(first, is_numeric, strict=False)
    return sum(flag and not is_missing(cell) for cell, flag in pairs) >= 2


def _get_names(header: list[str], body: Sequence[NumberedRow], delimiter: str | None) -> list[str]:
    rows = [cells for _, cells in body]
    width = count_used_cells(header)
    if not delimiter:  # a merged header cell leaves the columns to its right unnamed
        width = max(width, estimate_width(body))
    names = [name.strip() for name in header[:width]]
    if len(names[0]) > 1:
        names[0] = names[0].removeprefix("#").lstrip()  # a header written as a comment
    if delimiter and is_row_name_header(header, rows):
        # With commas, one more cell per row can also come from an unquoted decimal comma.
        row_names = [cells[0].strip().zfill(20) for cells in rows]
        if delimiter != "," or row_names == sorted(row_names) or not is_number(rows[0][0]):
            return ["", *names]
    return names


def _number_columns(body: Sequence[NumberedRow]) -> list[str]:
    """The last column may be blank in most rows, so the number of delimiters decides."""
    ((cell_count, _),) = Counter(len(cells) for _, cells in reversed(body)).most_common(1)
    width = max(count_used_cells(cells) for _, cells in body if len(cells) == cell_count)
    return [str(number) for number in range(1, width + 1)]


def _choose_decimal_mark(
    table: RawTable, body: Sequence[NumberedRow], roles: Roles, builder: SampleBuilder
) -> str:
    indices = list(roles.features)
    if roles.label is not None and not builder.request.is_version_1:
        labels = (cells[roles.label] for _, cells in body if roles.label < len(cells))
        if any(is_number(cell) and ("." in cell or "," in cell) for cell in labels):
            indices.append(roles.label)
    mark: str = builder.options.decimal
    if mark == "auto" and not indices:
        return "."
    if mark == "auto":
        # A workbook or a file of whole numbers never decides it, and so is read twice.
        rows = (
            (line, [cells[index] for index in indices if index < len(cells)])
            for line, cells in table.iterate_rows(body[0][0])
            if "." in (text := "".join(cells)) or "," in text
        )
        mark = find_decimal_mark(rows, expects_point=table.delimiter != ";")
    builder.notes.append(("Decimal mark", repr(mark)))
    return mark


def _iterate_chunks(
    rows: Iterator[NumberedRow], header: list[str], width: int, roles: Roles, builder: SampleBuilder
) -> Iterator[Chunk]:
    used_indices = (roles.label, roles.site, roles.sequence, *roles.features)
    min_width = max(index for index in used_indices if index is not None) + 1
    if not builder.request.labelled and roles.label == min_width - 1:
        min_width -= 1
    chunk_size = min(max(_CHUNK_CELLS // width, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
    skipped_counts: Counter[str] = Counter()
    lines: list[int] = []
    chunk: list[list[str]] = []
    for line, cells in rows:
        if not (cells and cells[0].strip()) and not any(map(str.strip, cells)):
            skipped_counts["Skipped empty rows"] += 1
            continue
        if cells == header:  # files joined end to end
            skipped_counts["Skipped repeated headers"] += 1
            continue
        if len(cells) != width:
            if count_used_cells(cells) > width or len(cells) < min_width:
                reason = f"it has {len(cells)} cells, but the table has {width} columns"
                builder.reject_rows([len(builder.locations) + len(chunk)], reason)
            cells = cells[:width] + [""] * (width - len(cells))
        lines.append(line)
        chunk.append(cells)
        if len(chunk) == chunk_size:
            yield lines, list(zip(*chunk, strict=True))
            lines, chunk = [], []
    if chunk:
        yield lines, list(zip(*chunk, strict=True))
    builder.notes.extend((heading, f"{count:,}") for heading, count in skipped_counts.items())
