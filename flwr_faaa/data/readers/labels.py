"""From the text of the labels to classes or a continuous target."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from flwr_faaa.data import limits
from flwr_faaa.data.names import check_class_spelling, format_names
from flwr_faaa.data.readers.base import AmbiguousTaskError, MissingLabelsError, ReadRequest
from flwr_faaa.data.readers.cells import (
    NA_TOKENS,
    clean_name,
    is_missing,
    is_number,
    is_placeholder,
    parse_number,
    remove_invisible,
)
from flwr_faaa.data.samples import TaskName
from flwr_faaa.errors import InputError

_TOTAL_PATTERN = re.compile(r"(.+ )?(sub-?)?totals?:?", re.IGNORECASE)
_MIN_CLASS_ROWS = 5
_MAX_UNQUESTIONED_CLASSES = 10
_MAX_USUAL_CLASSES = 20


class IdentifierLabelsError(MissingLabelsError):
    """The labels name the rows. Class names go to the server, and identifiers must not."""


@dataclass
class ParsedLabels:
    """What each distinct text of a label column means."""

    values: dict[str, str | float] = field(default_factory=dict)
    unlabelled: set[str] = field(default_factory=set)
    totals: set[str] = field(default_factory=set)
    errors: dict[str, str] = field(default_factory=dict)
    task: TaskName = "classification"


def parse_labels(counts: Mapping[str, int], request: ReadRequest, mark: str) -> ParsedLabels:
    """Interpret the labels of one file.

    Args:
        counts: The number of rows with each text.
        request: Gives the task, and how strictly text is read.
        mark: The decimal mark of a continuous target.
    """
    options, parsed = request.options, ParsedLabels()
    is_checked = options.label_text != "verbatim"
    removes_invisible = is_checked and not request.is_version_1
    names = {t: clean_name(remove_invisible(t) if removes_invisible else t) for t in counts}
    if request.is_version_1:
        missing = {t for t, n in names.items() if not n or (is_checked and n.lower() in NA_TOKENS)}
        parsed.errors = dict.fromkeys(missing, "the label is missing")
    else:
        _find_unlabelled(parsed, names, counts, is_checked)
    skipped = parsed.unlabelled | parsed.totals | parsed.errors.keys()
    names = {text: name for text, name in names.items() if text not in skipped}

    if options.task == "regression" or not (request.is_version_1 or options.classes):
        numbers = {text: parse_number(text, mark) for text in names}
        _parse_numeric_labels(parsed, numbers, counts, request)
    if parsed.task == "classification":
        for text, name in names.items():
            if is_checked and min(name) < " ":
                parsed.errors[text] = "the label holds a line break or another control character"
            elif len(name) > limits.MAX_LABEL_LENGTH:
                parsed.errors[text] = f"the label exceeds {limits.MAX_LABEL_LENGTH} characters"
            elif text not in parsed.errors:
                parsed.values[text] = name.lower() if options.label_text == "lower-case" else name
    return parsed


def _find_unlabelled(
    parsed: ParsedLabels, names: Mapping[str, str], counts: Mapping[str, int], is_checked: bool
) -> None:
    """A placeholder marks a row without a label, unless it is common enough to be a class."""
    parsed.unlabelled = {text for text, name in names.items() if not name}
    if not is_checked:
        return
    row_count = sum(counts.values())
    placeholders = {text: name for text, name in names.items() if name and is_placeholder(name)}
    others = [name for text, name in names.items() if name and text not in placeholders]
    are_numbers = all(map(is_number, others))
    for text, name in placeholders.items():
        is_common = counts[text] >= 0.1 * row_count
        # `none` beside `mild` is a grade; `None` beside `mild` is what Python writes for no value.
        has_same_case = any(other[0].isupper() == name[0].isupper() for other in others)
        is_word = not is_missing(name) and name != "-" and has_same_case
        if (name == "-" and "+" in others) or (is_word and is_common and not are_numbers):
            continue
        if is_common and name.isalpha() and name.lower() in ("na", "nan") and not are_numbers:
            parsed.errors[text] = (
                f"the label {name!r} means missing, unless it is a class (label-text=verbatim)"
            )
        else:
            parsed.unlabelled.add(text)
    if row_count > 2 * len(names):
        singletons = (text for text in names if counts[text] == 1)
        parsed.totals = {text for text in singletons if _TOTAL_PATTERN.fullmatch(names[text])}


def _parse_numeric_labels(
    parsed: ParsedLabels,
    numbers: Mapping[str, float | None],
    counts: Mapping[str, int],
    request: ReadRequest,
) -> None:
    task = request.options.task
    value_counts: Counter[float] = Counter()
    for text, number in numbers.items():
        if number is not None and abs(number) <= limits.MAX_MAGNITUDE:
            value_counts[number] += counts[text]
    words = [text for text, number in numbers.items() if number not in value_counts]
    word_count = sum(counts[text] for text in words)
    are_numbers = value_counts.total() > 0 and value_counts.total() >= 9 * word_count
    if task == "regression" or (
        task == "auto" and are_numbers and infer_task(value_counts) == "regression"
    ):
        parsed.task = "regression"
        parsed.values = {
            text: n for text, n in numbers.items() if n is not None and n in value_counts
        }
        parsed.errors |= dict.fromkeys(words, "the target is not a finite number (see task)")
    elif are_numbers and word_count < _MIN_CLASS_ROWS and request.options.label_text != "verbatim":
        for text in words:
            parsed.errors[text] = (
                f"the label {format_names([text])} is not a number like the others "
                "(see label-text=verbatim)"
            )


def infer_task(value_counts: Mapping[float, int]) -> TaskName:
    """Whether numeric labels are classes or a continuous target, from the rows with each value.

    Raises:
        AmbiguousTaskError: If they could be either.
        IdentifierLabelsError: If they number the rows.
    """
    values, counts = np.array(list(value_counts)), np.array(list(value_counts.values()))
    distinct_count, rows_per_value = len(values), counts.mean()
    if (values != np.rint(values)).any():
        if distinct_count <= 2 or (distinct_count <= 5 and rows_per_value >= 2):
            return "classification"
        if distinct_count > _MAX_USUAL_CLASSES or rows_per_value < 2:
            return "regression"
    else:
        density = distinct_count / (np.ptp(values) + 1)
        if distinct_count <= _MAX_UNQUESTIONED_CLASSES:
            return "classification"
        if rows_per_value < 1.1 and density > 0.9:
            raise IdentifierLabelsError(
                "the labels number the rows, like identifiers. Set label-column or task."
            )
        is_enumeration = values.min() in (0, 1) and density > 0.9
        is_balanced = counts.min() >= max(2, counts.max() / 10)
        if (distinct_count <= _MAX_USUAL_CLASSES and rows_per_value >= 4) or (
            is_enumeration and is_balanced and distinct_count <= limits.MAX_CLASSES
        ):
            return "classification"
        if distinct_count > 100 or rows_per_value < 2 or (density < 0.7 and rows_per_value < 5):
            return "regression"
    raise AmbiguousTaskError(
        f"the labels are {distinct_count} different numbers, which could be classes or a "
        "continuous target. Set task to classification or regression."
    )


def check_classes(classes: list[str], row_count: int, request: ReadRequest) -> None:
    """Raise `InputError` if the `classes` of `row_count` rows are identifiers or respellings."""
    is_checked = request.options.label_text != "verbatim"
    are_identifiers = len(classes) == row_count > _MIN_CLASS_ROWS
    if not request.is_version_1 and len(classes) > _MAX_UNQUESTIONED_CLASSES:
        are_identifiers = row_count < 2.5 * len(classes)
    is_test_file = request.labelled and request.schema is not None
    if is_checked and are_identifiers and not is_test_file:
        raise IdentifierLabelsError(
            f"{row_count:,} rows have {len(classes):,} different labels, like identifiers. Set "
            "label-column, or label-text=verbatim if they are classes."
        )
    if len(classes) > limits.MAX_CLASSES:
        raise InputError(
            f"more than the limit of {limits.MAX_CLASSES} classes. If the labels are identifiers, "
            "set label-column; if they are measurements, set task=regression."
        )
    if is_checked and request.labelled and not request.is_version_1:
        check_class_spelling(classes)
