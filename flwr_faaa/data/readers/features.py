"""Deciding from a column's values whether it holds numbers, categories, or no feature."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from flwr_faaa.data.limits import MAX_CATEGORIES, MAX_LABEL_LENGTH, MAX_MAGNITUDE
from flwr_faaa.data.names import format_names, normalize_name
from flwr_faaa.data.options import DATA_VERSION
from flwr_faaa.data.readers import identifiers
from flwr_faaa.data.readers.base import AmbiguousColumnError
from flwr_faaa.data.readers.cells import (
    is_missing,
    is_number,
    is_placeholder,
    parse_number,
    remove_invisible,
)
from flwr_faaa.data.readers.columns import MixedColumn
from flwr_faaa.data.samples import format_number

ColumnKind = Literal["auto", "feature", "numeric", "categorical"]
"""What is known beforehand: nothing, that the column is a feature, or also its type."""

IDENTIFIER_REASON = "identifier"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_PATTERN = re.compile(
    rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}\b|(19|20)\d\d-\d\d$|\d\d?:\d\d"
    rf"|\d\d?[- ]{_MONTH}[- ]\d\d|{_MONTH} \d\d?,? \d{{4}}",
    re.IGNORECASE,
)
_QUANTITY_PATTERN = re.compile(
    r"([<>≤≥~]=?|[$€£¥])?\s?([+−-]?[\d.,]{1,30})\s?(%|[$€£¥]|[^\W\d_][\w/°]{0,11}|°\w?)?"
)
_SITE_NAMES = ("site", "client")
_MAX_ORDINAL_LEVELS = 20


@dataclass(frozen=True)
class Feature:
    """One interpreted column.

    Attributes:
        values: A number, a category's index or NaN for each row.
        categories: None for numbers.
        errors: For each reason, the indices of the rows that it makes invalid.
    """

    values: np.ndarray
    categories: tuple[str, ...] | None = None
    errors: dict[str, np.ndarray] = field(default_factory=dict)


def interpret_column(
    name: str,
    column: MixedColumn,
    is_kept: np.ndarray,
    kind: ColumnKind,
    is_first: bool = False,
    labels: np.ndarray | None = None,
    data_version: int = DATA_VERSION,
) -> Feature | str:
    """The feature in `column`, or the reason to exclude it.

    Args:
        name: The column's name.
        column: Its cells.
        is_kept: A mask of the rows that count as evidence.
        kind: Only `auto` can exclude the column.
        is_first: Whether it is the table's first column, where identifiers are usual.
        labels: Each row's label, if the rows are for training.
        data_version: The setting of that name. Below 3, all that looks like an identifier is one.

    Raises:
        AmbiguousColumnError: If the column could be an identifier or a measurement.
    """
    numbers, codes, texts = column.numbers, column.codes, column.texts
    counts = np.bincount(codes[is_kept] + 1, minlength=len(texts) + 1)[1:].tolist() if texts else []
    present = numbers[is_kept & ~np.isnan(numbers)]
    words = {text: n for text, n in zip(texts, counts, strict=True) if n}
    words = {text: n for text, n in words.items() if not is_placeholder(text)}
    word_count = sum(words.values())
    if kind == "categorical":
        return _to_categories(column, is_kept)
    unit_values = (
        _strip_shared_unit(list(words), column.decimal_mark) if words and not present.any() else {}
    )
    if unit_values:
        lookup = np.array([*(unit_values.get(text, np.nan) for text in texts), np.nan])
        numbers = np.where(codes < 0, numbers, lookup[codes])
        present, words, word_count = numbers[is_kept & ~np.isnan(numbers)], {}, 0

    if kind == "auto" and len(present) > word_count:
        if identifiers.are_compact_dates(present):
            return "dates"
        if identifiers.are_numeric_identifiers(name, present, is_first):
            present_labels = None if labels is None else labels[is_kept & ~np.isnan(numbers)]
            if data_version < 3 or _confirm_identifier(name, present, present_labels):
                return IDENTIFIER_REASON
    elif kind == "auto" and not word_count and not normalize_name(name):
        return "empty"
    if kind == "numeric" or not words or _has_stray_text(words, present):
        return _to_numbers(name, numbers, codes, [text in words for text in texts], column)

    feature = _to_categories(column, is_kept)
    if kind != "auto":
        return feature
    levels, row_count = feature.categories or (), word_count + len(present)
    if 2 * sum(n for text, n in words.items() if _DATE_PATTERN.match(text.strip())) > row_count:
        return "dates"
    if identifiers.has_identifier_name(name, len(levels), row_count):
        return IDENTIFIER_REASON
    if identifiers.are_text_identifiers(levels, row_count):
        return "names, codes or free text"
    if len(levels) > MAX_CATEGORIES:
        return f"more than {MAX_CATEGORIES} categories"
    if len(levels) == 1 and normalize_name(name) in _SITE_NAMES:
        return "the site's name"
    return feature


def _confirm_identifier(name: str, values: np.ndarray, labels: np.ndarray | None) -> bool:
    role = identifiers.resolve_identifier_role(name, values, labels)
    if role == "ambiguous":
        raise AmbiguousColumnError(
            f"column {format_names([name])} holds whole numbers in order, so it could be a "
            "measurement, or an identifier that would leak the label. Set feature-columns, with "
            "or without it; or, to leave it out, end its name with '_id'."
        )
    return role == "identifier"


def _strip_shared_unit(texts: list[str], decimal_mark: str) -> dict[str, float]:
    """The value of each text, if all are numbers with the same unit or currency, such as 5 %."""
    values, units = {}, set()
    for text in texts:
        match = _QUANTITY_PATTERN.fullmatch(text.strip())
        value = parse_number(match[2], decimal_mark) if match else None
        if not match or value is None or (match[1] or "$") not in "$€£¥":
            return {}
        values[text] = value
        units.add((match[1], match[3]))
    return values if len(units) == 1 else {}


def _has_stray_text(words: dict[str, int], numbers: np.ndarray) -> bool:
    """Whether a column with text is meant as numbers, so that the text makes its rows invalid."""
    word_count = sum(words.values())
    if any(map(is_number, words)) and (len(numbers) or all(map(is_number, words))):
        return len(numbers) + sum(n for t, n in words.items() if is_number(t)) > 0.9 * word_count
    level_count = len(words) + len(np.unique(numbers))
    if level_count <= _MAX_ORDINAL_LEVELS and min(words.values()) >= 5:
        return False  # levels such as 0, 1, 2, 3+
    if len(numbers) >= 9 * word_count or (len(words) <= 3 and len(numbers) >= word_count):
        return True
    # Such as <0.5, or 5 mg beside 2 g: measurements, which must not be left out unnoticed.
    matches = (_QUANTITY_PATTERN.fullmatch(text.strip()) for text in words)
    is_measured = (m and (m[1] or not m[0].isalnum()) for m in matches)
    return level_count > _MAX_ORDINAL_LEVELS and all(is_measured)


def _to_numbers(
    name: str, numbers: np.ndarray, codes: np.ndarray, is_word: list[bool], column: MixedColumn
) -> Feature:
    errors = {}
    if any(is_word):
        reason = f"column {name!r} is not a number with the decimal mark {column.decimal_mark!r}"
        errors[reason] = np.flatnonzero(np.array([*is_word, False])[codes])
    if (is_too_large := np.abs(numbers) > MAX_MAGNITUDE).any():
        reason = f"column {name!r} exceeds the limit of {MAX_MAGNITUDE:g}"
        errors[reason] = np.flatnonzero(is_too_large)
    return Feature(numbers, errors=errors)


def _to_categories(column: MixedColumn, is_kept: np.ndarray) -> Feature:
    """Categories are compared without case, extra whitespace or a final period."""
    numbers, codes = column.numbers, column.codes
    is_number_cell = ~np.isnan(numbers)
    distinct, inverse = np.unique(numbers[is_number_cell], return_inverse=True)
    names = [None if is_missing(text) else _normalize_category(text) for text in column.texts]
    codes[is_number_cell] = len(names) + inverse
    names += [*map(format_number, distinct.tolist()), None]
    categories = sorted({names[code] for code in np.unique(codes[is_kept]).tolist()} - {None})
    indices = {name: index for index, name in enumerate(categories)}
    return Feature(
        np.array([indices.get(name, np.nan) for name in names])[codes], tuple(categories)
    )


def _normalize_category(text: str) -> str:
    plain = unicodedata.normalize("NFKC", remove_invisible(text)).strip().rstrip(".")
    return normalize_name(plain).replace("_", " ")[:MAX_LABEL_LENGTH]
