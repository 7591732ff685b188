"""Recognizing a column that numbers or names the rows.

Files are often sorted by class, so such a column would leak the label.
"""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np

from flwr_faaa.data.limits import MAX_MAGNITUDE
from flwr_faaa.data.names import normalize_name

# A name is never enough: the values must also be whole numbers or text.
_ID_NAME_PATTERN = re.compile(r"|#|unnamed:_\d+|(.*[_.-])?(id|uuid)|id[_.-].*")
_ENTITY_NAME_PATTERN = re.compile(r"(sample|patient|subject|row)_?(id|no\.?|number|name)?|name")
# These words decide only about a column whose values already look like identifiers.
_QUANTITY_PATTERN = re.compile(
    r"t|(time|year|yr|quarter|month|week|day|hour|hr|minute|second|sec|age|period|duration"
    r"|dose|dosage|concentration|temp|temperature|pressure|speed|voltage|frequency|wavelength"
    r"|distance|depth|height|length|width|size|area|volume|weight|mass|altitude|mileage|odometer"
    r"|price|cost|income|salary|revenue|amount|total|count|population|score|cycle|generation)s?"
    r"|ms|mg|kg|ml|mm|cm|km|nm|hz"
)
_IDENTIFIER_WORDS = frozenset(
    {
        *("id", "index", "idx", "no", "nr", "num", "number", "serial", "key", "code", "barcode"),
        *("row", "rownames", "line", "record", "entry", "obs", "case", "ref", "accession", "mrn"),
        *("sample", "specimen", "patient", "subject", "participant", "timestamp", "date"),
    }
)
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_CODE_PATTERN = re.compile(r"(\D*)\d+")
_MIN_ROWS = 8  # fewer values show no pattern
_MIN_NUMBERED_GROUPS = 32  # more than the days of a month
_MAX_AGE = 120
_MIN_CODE, _MIN_UNIX_TIME = 1e5, 1e9
_MIN_EXPLAINED_VARIANCE = 0.1
_MAX_GROUP_COUNT = 10  # a column with more distinct values can name patients or samples


def has_identifier_name(name: str, distinct_count: int, row_count: int) -> bool:
    """Whether `name` marks whole numbers or text with `distinct_count` values as identifiers."""
    key = normalize_name(re.sub(r"(?<=[a-z])(?=I[dD]$)", "_", name))
    is_varied = distinct_count > _MAX_GROUP_COUNT or distinct_count == row_count
    return bool(
        _ID_NAME_PATTERN.fullmatch(key) or (is_varied and _ENTITY_NAME_PATTERN.fullmatch(key))
    )


def are_text_identifiers(texts: Sequence[str], row_count: int) -> bool:
    """Whether the distinct `texts` of `row_count` rows are names, codes or free text."""
    if len(texts) <= _MAX_GROUP_COUNT:
        return len(texts) == row_count > 5
    # Codes such as P001 repeat when a patient has several rows.
    prefixes = {match and match[1] for match in map(_CODE_PATTERN.fullmatch, texts)}
    is_numbered = len(prefixes) == 1 and None not in prefixes and len(texts) >= _MIN_NUMBERED_GROUPS
    return is_numbered or 2 * len(texts) > row_count


def are_numeric_identifiers(name: str, values: np.ndarray, is_first_column: bool) -> bool:
    """Whether `values`, in the file's order and without NaN, number the rows."""
    row_count = len(values)
    if not row_count or (values != np.rint(values)).any():
        return False
    ordered = np.sort(values)
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    if max(-distinct[0], distinct[-1]) > MAX_MAGNITUDE:
        return False
    if has_identifier_name(name, len(distinct), row_count):
        return True
    if row_count < _MIN_ROWS:
        return False
    steps = values[1:] - values[:-1]
    # A counter that restarts, as in joined files. Hours, days and doses cycle through fewer values.
    if np.count_nonzero(steps == 1) >= 0.9 * len(steps) and len(distinct) >= max(
        _MIN_NUMBERED_GROUPS, row_count / 20
    ):
        return True
    if len(distinct) < 0.85 * row_count:
        return _are_group_identifiers(name, values, distinct)
    if (steps == steps[0]).all() or _avoids_collisions(distinct, row_count):
        return True
    if _is_ordered(steps) or (is_first_column and _is_ordered_as_text(values)):
        # A table may be sorted by a measurement, whose values then cluster.
        return bool(is_first_column or _is_uniform(distinct) or distinct[0] >= _MIN_CODE)
    return _are_random_codes(distinct)


def resolve_identifier_role(
    name: str, values: np.ndarray, labels: np.ndarray | None
) -> Literal["identifier", "measurement", "ambiguous"]:
    """What a column is that passed `are_numeric_identifiers`, as a rising measurement also does.

    Args:
        name: The column's name, or its number in a file without a header.
        values: In the file's order, without NaN.
        labels: The label of each value's row, if the file has labels.
    """
    words = [word.lower() for word in _WORD_PATTERN.findall(name)]
    if has_identifier_name(name, len(np.unique(values)), len(values)):
        return "identifier"
    if any(map(_QUANTITY_PATTERN.fullmatch, words)):
        is_timestamp = "time" in words and values.min() >= _MIN_UNIX_TIME
        return "identifier" if is_timestamp else "measurement"
    is_leading_code = name == "1" and np.median(values) >= _MIN_CODE
    if labels is None or is_leading_code or not _IDENTIFIER_WORDS.isdisjoint(words):
        return "identifier"
    steps = np.diff(values)
    steps = steps[steps != 0]
    if not _is_ordered(steps):
        return "identifier"
    is_counter = np.mean(np.abs(steps) == 1) >= 0.9
    return "identifier" if is_counter and not _has_label_trend(values, labels) else "ambiguous"


def _has_label_trend(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether `labels` depend on `values`, in a file that is not sorted by label."""
    row_count, centered = len(values), values - values.mean()
    if labels.dtype.kind == "f":
        is_sorted = _is_ordered(np.diff(labels))
        groups = np.searchsorted(np.quantile(labels, [0.25, 0.5, 0.75]), labels)
    else:
        groups = np.unique(labels, return_inverse=True)[1]
        # Joined files, such as a training and a test split, repeat the blocks of classes.
        is_sorted = bool(np.count_nonzero(np.diff(groups)) < 4 * (groups.max() + 1))
    counts = np.bincount(groups)
    explained = (np.bincount(groups, centered) ** 2 / np.maximum(counts, 1)).sum()
    # Without a trend, row_count times the explained fraction is χ² with len(counts) - 1 degrees.
    chance_fraction = (len(counts) + 6 * np.sqrt(2 * len(counts))) / row_count
    threshold = max(_MIN_EXPLAINED_VARIANCE, chance_fraction)
    return bool(not is_sorted and explained > threshold * (centered @ centered))


def are_compact_dates(values: np.ndarray) -> bool:
    """Whether all `values` are dates written as YYYYMMDD."""
    if not len(values) or values.min() < 19000101 or values.max() > 21001231:
        return False
    months, days = values // 100 % 100, values % 100
    return bool(np.isin(months, range(1, 13)).all() and np.isin(days, range(1, 32)).all())


def _are_group_identifiers(name: str, values: np.ndarray, distinct: np.ndarray) -> bool:
    """Whether `values` number patients or samples that have several rows each."""
    if len(distinct) < _MIN_NUMBERED_GROUPS:
        return False
    if np.count_nonzero(values[1:] != values[:-1]) >= len(distinct):
        return _are_random_codes(distinct)
    run_starts = np.flatnonzero(np.diff(values, prepend=np.nan))
    # A table sorted by age has runs too, but they are few and differ in length.
    has_equal_runs = np.ptp(np.diff(run_starts)) == 0
    is_plausible = has_equal_runs or len(distinct) > _MAX_AGE or distinct[0] >= _MIN_CODE
    return bool(is_plausible and are_numeric_identifiers(name, values[run_starts], False))


def _are_random_codes(distinct: np.ndarray) -> bool:
    """Whether the values are long, uniformly distributed and not rounded."""
    if distinct[-1] <= 1e4:
        return False
    decade = 10 ** np.ceil(np.log10(distinct[-1]))
    fills_decade = distinct[0] < 0.2 * decade and distinct[-1] > 0.9 * decade
    is_long = fills_decade or np.median(distinct) >= 1e6
    return bool(is_long and _is_uniform(distinct) and np.mean(distinct % 10 == 0) < 0.5)


def _avoids_collisions(distinct: np.ndarray, row_count: int) -> bool:
    """Whether far fewer values repeat than the birthday problem predicts for measurements."""
    step = np.gcd.reduce(np.minimum(np.diff(distinct), 2.0**62).astype(np.int64))
    # The median gap of n draws from m values is about m ln(2) / n, and n²/2m pairs collide.
    median_gap = np.median(np.diff(distinct)) / step
    expected_count = row_count * np.log(2) / (2 * median_gap)
    return bool(expected_count >= 7 and row_count - len(distinct) <= expected_count / 10)


def _is_ordered(steps: np.ndarray) -> bool:
    """Whether most steps have one sign, by more than 4.5 standard deviations of a shuffled file."""
    excess = abs(np.mean(np.sign(steps))) / 2
    return bool(excess >= max(0.25, 4.5 / np.sqrt(12 * len(steps))))


def _is_ordered_as_text(values: np.ndarray) -> bool:
    magnitudes = np.maximum(np.abs(values), 1)
    return _is_ordered(np.diff(magnitudes / 10 ** np.floor(np.log10(magnitudes))))


def _is_uniform(distinct: np.ndarray) -> bool:
    """A Kolmogorov-Smirnov test at the 1 % level."""
    positions = (distinct - distinct[0]) / (distinct[-1] - distinct[0])
    distance = np.abs(positions - np.linspace(0, 1, len(distinct))).max()
    return bool(distance < 1.63 / np.sqrt(len(distinct)))
