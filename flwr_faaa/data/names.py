"""Comparing, ordering and printing the names of columns, classes and sites."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from flwr_faaa.errors import InputError

_DECIMAL_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)")


def normalize_name(name: str) -> str:
    """`name` without the case and spacing that vary between copies of a table."""
    return "_".join(unicodedata.normalize("NFC", name).casefold().split())


def argsort_names(names: Sequence[str]) -> np.ndarray:
    """The natural order of `names`: x2 before x10, so that a spectrum stays contiguous."""
    keys = [normalize_name(name) for name in names]
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), key) for key in keys]
    return np.lexsort([keys, padded])


def format_names(names: Iterable[str], max_count: int = 8) -> str:
    """`names` for a message, truncated so that none can be a whole sample."""
    names = list(names)
    shown = (repr(name if len(name) <= 30 else name[:12] + "…") for name in names[:max_count])
    omitted_count = len(names) - max_count
    return ", ".join(shown) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def is_decimal(name: str) -> bool:
    """Whether `name` is a plain decimal number, such as `01` or `-0.5`."""
    return _DECIMAL_PATTERN.fullmatch(name) is not None


def find_respelling(names: Iterable[str]) -> tuple[str, str] | None:
    """Two of `names` that differ only in case, separators, final punctuation or number format."""
    first_spellings: dict[str | float, str] = {}
    for name in names:
        text = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:")
        # A hyphen is a separator between words only: `ER-` and `-1` keep theirs.
        key = re.sub(r"[\s_]+|(?<=[^\W\d])-(?=\w)", "", text)
        other = first_spellings.setdefault(float(key) if is_decimal(key) else key, name)
        if other != name:
            return other, name
    return None


def check_class_spelling(classes: Iterable[str]) -> None:
    """Raise `InputError` if two of `classes` are spellings of one class."""
    if pair := find_respelling(classes):
        differs_in_case = pair[0].lower() == pair[1].lower()
        remedy = "Set label-text=lower-case" if differs_in_case else "Correct one"
        raise InputError(
            f"the classes {format_names(pair)} look like one, spelled in two ways. "
            f"{remedy} to merge them, or set label-text=verbatim to keep both."
        )
