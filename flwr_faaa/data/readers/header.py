"""Which row of a table names its columns."""

from collections import Counter
from collections.abc import Sequence

from flwr_faaa.data.names import normalize_name
from flwr_faaa.data.readers.base import ReadRequest
from flwr_faaa.data.readers.cells import is_missing, is_number, looks_like_dna

NumberedRow = tuple[int, list[str]]
"""A line number and its cells."""

LABEL_NAMES = frozenset({"label", "labels", "class", "classes", "class_label", "target"})
OTHER_LABEL_NAMES = frozenset({"y", "category", "outcome", "diagnosis", "species", "organism"})
SEQUENCE_NAMES = frozenset({"sequence", "sequences", "seq", "dna", "rna", "dna_sequence"})
_MAX_COMPARED_COLUMNS = 40


def count_used_cells(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that is not blank."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def estimate_width(rows: Sequence[NumberedRow]) -> int:
    """The most common number of used cells in the second half of `rows`, below any title."""
    widths = Counter(count_used_cells(cells) for _, cells in reversed(rows[len(rows) // 2 :]))
    return max(widths, key=widths.__getitem__, default=0)


def list_expected_names(request: ReadRequest) -> frozenset[str]:
    """The normalized names that mark a row as a header."""
    options = request.options
    names = [options.label_column, options.sequence_column, options.site_column]
    names += (options.feature_columns or "").split(",")
    names += request.schema.columns if request.schema else ()
    chosen = {
        normalize_name(name) for name in names if name and name.strip() and not is_number(name)
    }
    return LABEL_NAMES | OTHER_LABEL_NAMES | SEQUENCE_NAMES | chosen


def find_expected_names(cells: Sequence[str], expected_names: frozenset[str]) -> frozenset[str]:
    # Most cells of a wide table are numbers, which are not worth normalizing.
    texts = (cell for cell in set(cells) if cell.strip("0123456789.,-"))
    return expected_names.intersection(normalize_name(text.lstrip("#")) for text in texts)


def find_header(head: Sequence[NumberedRow], request: ReadRequest) -> tuple[int, bool]:
    """The index in `head` of the table's first row, and whether that row is a header."""
    if request.options.header_line:
        return 0, request.options.header_line > 0
    rows, width = [cells for _, cells in head], estimate_width(head)
    wide = [index for index, cells in enumerate(rows) if count_used_cells(cells) >= width]
    body = [] if request.is_version_1 else [rows[index] for index in wide]
    profile = _BodyProfile(body)
    expected_names = list_expected_names(request)
    found_names = [find_expected_names(cells, expected_names) for cells in rows]

    def rank_row(index: int) -> tuple[int, bool]:
        cells, names = rows[index], found_names[index]
        if count_used_cells(cells) < min(width, 2):
            names = frozenset()
        elif names and profile.holds_data(cells):
            # Columns may be named by numbers, but a class may also be called "target".
            others = (n for row, n in zip(rows, found_names, strict=True) if row != cells)
            if index != wide[0] or any(names & other_names for other_names in others):
                names = frozenset()
        return len(names), count_used_cells(cells) >= width

    best = max(range(len(rows)), key=rank_row)
    if rank_row(best)[0]:
        return best, True
    first = next((index for index in wide if profile.holds_data(rows[index])), None)
    if first is None:
        return wide[0], True
    if first == wide[0] and _enumerates_columns(rows[first]):
        return first, True
    if first > wide[0]:
        return wide[wide.index(first) - 1], True
    if first and is_row_name_header(rows[first - 1], rows[first:]):
        return first - 1, True
    # A short row of data above the first full one is an invalid row, not a title.
    while first and _BodyProfile([]).holds_data(rows[first - 1]):
        first -= 1
    return first, False


def is_row_name_header(header: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """Whether each row starts with a name that has no cell in `header`, as R writes tables."""
    if len(body) < 3 or any(len(cells) != len(header) + 1 for cells in body):
        return False
    row_names = [cells[0] for cells in body]
    if len(set(row_names)) < len(body) or any(map(is_number, header)):
        return False
    return any(cells[-1].strip() for cells in body)


def get_type_pattern(cells: Sequence[str]) -> list[tuple[bool, bool]]:
    """For each used cell, whether it is a number and whether it is DNA."""
    return [(is_number(cell), looks_like_dna(cell)) for cell in cells[: count_used_cells(cells)]]


def _enumerates_columns(cells: Sequence[str]) -> bool:
    """Whether this is 0, 1, 2, 3..., the header that pandas gives unnamed columns."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    return len(filled) > 3 and filled == list(map(str, range(len(filled))))


class _BodyProfile:
    """The values in each column of a table's first rows, against which one row is compared."""

    def __init__(self, rows: Sequence[Sequence[str]]) -> None:
        self._rows = rows
        width = min(max(map(len, rows), default=0), _MAX_COMPARED_COLUMNS)
        self._columns = [
            Counter(row[i].strip() for row in rows if i < len(row) and not is_missing(row[i]))
            for i in range(width)
        ]
        self._is_numeric = [
            2 * sum(n for cell, n in column.items() if is_number(cell)) >= column.total() > 0
            for column in self._columns
        ]

    def holds_data(self, cells: Sequence[str]) -> bool:
        """Whether `cells` resemble the other rows more than a header would."""
        filled = [cell for cell in cells if cell.strip()]
        if any(map(looks_like_dna, filled)):
            return True
        copy_count, votes = self._rows.count(cells), 0
        for cell, column, is_numeric in zip(cells, self._columns, self._is_numeric, strict=False):
            if is_missing(cell):
                continue
            if is_numeric:
                votes += 1 if is_number(cell) else -1
            elif column[cell.strip()] > copy_count:
                votes += 1
            elif 2 * len(column) <= column.total():
                votes -= 1
        return votes > 0 if votes else 2 * sum(map(is_number, filled[:20])) >= len(filled[:20])
