"""What one cell of text means: a sequence, a name, a number or a missing value."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from flwr_faaa.data.readers.base import InvalidRowError
from flwr_faaa.errors import InputError

NA_TOKENS = frozenset({"", "na", "n/a", "#n/a", "nan", "<na>"})
_MISSING_TOKENS = NA_TOKENS | {"n.a.", "n.d.", "null", "\\n", "nat", "?", ".", "--", "–", "—"}
_SPREADSHEET_ERROR_PATTERN = re.compile(r"#[A-Z/0]+[!?]")
_PLACEHOLDER_WORDS = frozenset({"-", "none", "nil", "nd", "missing", "unknown", "tbd"})

_NON_IUPAC_PATTERN = re.compile("[^ACGTURYSWKMBDHVNXacgturyswkmbdhvnx.-]")
_BASE_TRANSLATION = str.maketrans("UX.-", "TNNN")
_WHOLE_NUMBER_PATTERN = re.compile(r"(-?\d+)(\.0+(e\+0+)?|,00?)")
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other}'’\s]\d{{3}})+)([{mark}]\d*)?(e[+-]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


class NumericCell(str):
    """A number that the file stored as one, so that the decimal mark does not apply to it."""


def is_missing(cell: str) -> bool:
    """Whether `cell` is empty, or a token that is never a value."""
    text = cell.strip()
    return text.lower() in _MISSING_TOKENS or bool(_SPREADSHEET_ERROR_PATTERN.fullmatch(text))


def is_placeholder(cell: str) -> bool:
    """Whether `cell` is missing, or a word that means so among numbers but can name a category."""
    return is_missing(cell) or cell.strip().lower() in _PLACEHOLDER_WORDS


def clean_sequence(cell: str, *, requires_bases: bool = True) -> str:
    """Upper-case DNA without whitespace. U becomes T; a gap or a masked base (X) becomes N."""
    text = "".join(cell.split())
    if not text.strip(".-") or text.lower() in NA_TOKENS:
        raise InvalidRowError("the sequence is missing")
    if match := _NON_IUPAC_PATTERN.search(text):
        raise InvalidRowError(
            f"{match[0]!r} at position {match.start() + 1} is not a DNA or RNA letter"
        )
    if not requires_bases and "X" in text.upper():
        raise InvalidRowError("data-version=1 reads no masked base (X)")
    sequence = text.upper().translate(_BASE_TRANSLATION)
    # Words such as TBD are spelled in IUPAC letters, but mostly in the ambiguous ones.
    ambiguous = sequence.encode().translate(None, b"ACGT")
    base_count = len(sequence) - len(ambiguous)
    is_word = len(sequence) <= 10 and base_count < len(ambiguous.replace(b"N", b""))
    if requires_bases and (is_word or not base_count):
        raise InvalidRowError("the sequence is a placeholder, or has no known base")
    return sequence


def looks_like_dna(cell: str) -> bool:
    letters = "".join(cell.split()).upper()
    return len(letters) >= 4 and sum(map(letters.count, "ACGTUN")) >= 0.85 * len(letters)


def clean_name(cell: str) -> str:
    """A label or site. Spreadsheets and NumPy write the class 1 as 1.0."""
    text = unicodedata.normalize("NFC", cell.strip())
    return match[1] if (match := _WHOLE_NUMBER_PATTERN.fullmatch(text)) else str(text)


def remove_invisible(text: str) -> str:
    """`text` without formatting characters, such as a zero-width space, and with plain spaces."""
    if text.isascii():
        return text
    categories = zip(text, map(unicodedata.category, text), strict=True)
    return "".join(" " if kind == "Zs" else char for char, kind in categories if kind != "Cf")


def parse_number(cell: str, mark: str) -> float | None:
    """The value of `cell` with the decimal mark `mark` and any thousands separators, or None."""
    if isinstance(cell, NumericCell):
        return float(cell)
    text = remove_invisible(cell).strip().replace("−", "-")
    if not _NUMBER_PATTERNS[mark].fullmatch(text):
        return _BOOLEAN_VALUES.get(text.lower())
    try:
        return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    """Whether `cell` is a number under either decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def find_decimal_mark(rows: Iterable[tuple[object, Sequence[str]]], *, expects_point: bool) -> str:
    """The decimal mark of the first number that has only one reading.

    Args:
        rows: Pairs of a line number and cells.
        expects_point: Whether 1.234 is a fraction if no number decides. 1,234 never is.
    """
    ambiguous_line = None
    for line, cells in rows:
        for cell in cells:
            if ("." not in cell and "," not in cell) or isinstance(cell, NumericCell):
                continue
            if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(cell.strip()):
                if ambiguous_line is None and not (expects_point and "." in cell):
                    ambiguous_line = line
                continue
            for mark in ".,":
                if parse_number(cell, mark) is not None:
                    return mark
    if ambiguous_line is not None:
        raise InputError(
            f"line {ambiguous_line} has a number like 1,234 or 1.234, and nothing in the file "
            "shows whether that is a fraction or thousands. Set decimal to '.' or ','."
        )
    return "."
