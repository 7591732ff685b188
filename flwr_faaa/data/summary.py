"""Everything that a client tells the server about its rows, so that all clients encode alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, model_validator

from flwr_faaa.data.encoders.image import compute_contrast_amplitudes
from flwr_faaa.data.encoders.sequence import compute_kmer_amplitudes
from flwr_faaa.data.limits import MAX_CATEGORIES, MAX_PCA_FEATURES
from flwr_faaa.data.options import ANGLE_MAPS, DATA_VERSION, EncodingOptions
from flwr_faaa.data.samples import Modality, Samples, TaskName, to_category_codes
from flwr_faaa.data.schema import FeatureSchema
from flwr_faaa.errors import InputError

MIN_ROWS_FOR_MEAN = 10
"""The distinct rows that a mean must cover."""
MIN_GROUP_ROWS = 5
"""The distinct rows that must share a category, or differ from a feature's usual value."""
MAX_OUTLIER_FRACTION = 0.1
_OUTLIER_DEVIATIONS = 12  # median absolute deviations: 8 standard deviations of a normal variable


class Moments(BaseModel):
    """Statistics of each feature over one client's rows; None where they are withheld."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: tuple[float | None, ...]
    variance: tuple[NonNegativeFloat | None, ...]
    covariance: tuple[tuple[float, ...], ...] = ()

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = {len(self.variance), len(self.covariance) or len(self.mean)}
        if sizes.union(map(len, self.covariance)) != {len(self.mean)}:
            raise ValueError("the moments differ in size")
        return self


class DataSummary(BaseModel):
    """The shape of one client's training rows, and the statistics that the encoding needs."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    modality: Modality
    feature_shape: tuple[NonNegativeInt, ...]
    columns: tuple[str, ...] = ()
    categorical_columns: tuple[NonNegativeInt, ...] = ()
    excluded_columns: dict[str, str] = {}
    row_count: NonNegativeInt
    task: TaskName | None = None
    classes: tuple[str, ...] = ()
    data_version: int = DATA_VERSION
    private: bool = False

    # A private summary leaves the remaining fields empty.
    class_counts: dict[str, NonNegativeInt] = {}
    target_moments: Moments | None = None
    moments: Moments | None = None
    missing_counts: dict[int, NonNegativeInt] = {}
    """By column index, for the columns that have missing values."""
    category_counts: dict[int, dict[str, NonNegativeInt]] = {}
    """By column index, for the categories that at least `MIN_GROUP_ROWS` distinct rows have."""

    @property
    def feature_schema(self) -> FeatureSchema:
        return FeatureSchema(
            self.modality,
            self.feature_shape,
            self.columns,
            frozenset(self.categorical_columns),
            self.excluded_columns,
        )


def summarise(
    samples: Samples,
    options: EncodingOptions,
    *,
    private: bool = False,
    data_version: int = DATA_VERSION,
) -> DataSummary:
    """Describe a client's training rows for `fit_encoder`.

    Args:
        samples: The training rows.
        options: The encoding, which determines the moments that are needed.
        private: Withhold all statistics but the number of rows.
        data_version: The setting of that name. With 1, outliers and rare values count in moments.
    """
    class_counts = samples.class_counts if samples.task else {}
    feature_shape = samples.feature_shape
    if private and samples.modality == "dna":
        # The exact length is one sample's; the register depends on its power of two only.
        feature_shape = (1 << (feature_shape[0] - 1).bit_length(),)
    summary = DataSummary(
        modality=samples.modality,
        feature_shape=feature_shape,
        columns=samples.columns,
        categorical_columns=tuple(samples.categories),
        excluded_columns=dict(samples.excluded_columns),
        row_count=len(samples),
        task=samples.task,
        classes=tuple(class_counts),
        data_version=data_version,
        private=private,
    )
    if private:
        return summary
    statistics: dict[str, object] = {"class_counts": class_counts}
    if samples.modality == "numbers":
        missing_counts = np.isnan(samples.values).sum(axis=0).tolist()
        statistics["missing_counts"] = {i: n for i, n in enumerate(missing_counts) if n}
        statistics["category_counts"] = _count_categories(samples)
        statistics["moments"] = _summarize_table(samples, options, is_robust=data_version > 1)
    elif options.encoding in (*ANGLE_MAPS, "angle"):
        statistics["moments"] = _summarize_amplitudes(samples, options, is_robust=data_version > 1)
    if samples.task == "regression":
        statistics["target_moments"] = _summarize_target(samples)
    return summary.model_copy(update=statistics)


def resolve_task(summaries: Sequence[DataSummary]) -> TaskName:
    """The task of all clients that have labels, or `InputError` if they disagree."""
    tasks = {summary.task for summary in summaries if summary.task}
    if len(tasks) > 1:
        raise InputError(
            "Some clients read their labels as classes, and others as a continuous target. "
            "Set task to classification or regression."
        )
    return tasks.pop() if tasks else "classification"


def has_rare_values(samples: Samples) -> bool:
    """Whether a column of the table has a few cells that its exact mean would reveal."""
    rows = _find_distinct_rows(samples)
    if samples.modality != "numbers" or len(rows) < MIN_ROWS_FOR_MEAN:
        return False
    values = samples.values[rows]
    return bool(_is_rare((values != _compute_low_medians(values)).sum(axis=0)).any())


def _is_rare(row_counts: np.ndarray) -> np.ndarray:
    return (row_counts > 0) & (row_counts < MIN_GROUP_ROWS)


def _find_distinct_rows(samples: Samples) -> np.ndarray:
    """Copies of a row do not hide it, so thresholds count distinct rows only."""
    return np.unique(samples.digests, return_index=True)[1]


def _count_categories(samples: Samples) -> dict[int, dict[str, int]]:
    if not samples.categories:
        return {}
    distinct_rows, category_counts = _find_distinct_rows(samples), {}
    for column, names in samples.categories.items():
        bins = to_category_codes(samples.values[:, column]) + 1
        counts = np.bincount(bins, minlength=len(names) + 1)[1:]
        common = np.flatnonzero(np.bincount(bins[distinct_rows])[1:] >= MIN_GROUP_ROWS)
        common = common[np.argsort(-counts[common], kind="stable")[:MAX_CATEGORIES]]
        category_counts[column] = dict(sorted((names[i], int(counts[i])) for i in common))
    return category_counts


def _summarize_table(samples: Samples, options: EncodingOptions, is_robust: bool) -> Moments | None:
    distinct_rows = _find_distinct_rows(samples)
    if len(distinct_rows) < MIN_ROWS_FOR_MEAN:
        return None
    values, row_counts = samples.values, np.full(samples.feature_shape, len(samples))
    if is_robust:
        values, row_counts = _clean_columns(values, distinct_rows, list(samples.categories))
    has_covariance = _can_send_covariance(options, len(distinct_rows), values.shape[1])
    moments = _compute_moments(samples, values.__getitem__, values.shape[1], has_covariance)
    return _create_moments(*moments, row_counts / len(samples))


def _summarize_target(samples: Samples) -> Moments | None:
    distinct_rows = _find_distinct_rows(samples)
    if len(distinct_rows) < MIN_ROWS_FOR_MEAN:
        return None
    values, row_counts = _clean_columns(np.asarray(samples.labels)[:, None], distinct_rows, [])
    return _create_moments(values.mean(axis=0), values.var(axis=0), row_counts / len(samples))


def _summarize_amplitudes(
    samples: Samples, options: EncodingOptions, is_robust: bool
) -> Moments | None:
    distinct_rows = _find_distinct_rows(samples)
    if len(distinct_rows) < MIN_ROWS_FOR_MEAN:
        return None
    is_dna = samples.modality == "dna"
    size = 4**options.k if is_dna else samples.values[0].size
    transform: Callable[[np.ndarray], np.ndarray] = compute_contrast_amplitudes
    if is_dna:
        transform = partial(compute_kmer_amplitudes, k=options.k)
    is_disclosed = np.ones(size, bool)
    if is_robust and is_dna:
        distinct = samples.take(distinct_rows)
        blocks = (transform(distinct.values[rows]) for rows in distinct.iterate_blocks(size))
        is_disclosed = ~_is_rare(np.sum([(block > 0).sum(axis=0) for block in blocks], axis=0))
    has_covariance = _can_send_covariance(options, len(distinct_rows), size)
    moments = _compute_moments(
        samples, lambda rows: transform(samples.values[rows]) * is_disclosed, size, has_covariance
    )
    return _create_moments(*moments, np.ones(size))


def _can_send_covariance(options: EncodingOptions, distinct_count: int, size: int) -> bool:
    # The range of a covariance matrix from few rows is the span of those rows.
    has_enough_rows = distinct_count >= 2 * size + MIN_ROWS_FOR_MEAN
    return has_enough_rows and options.encoding in ANGLE_MAPS and size <= MAX_PCA_FEATURES


def _clean_columns(
    values: np.ndarray, distinct_rows: np.ndarray, categorical_columns: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Replace every cell that must not affect its column's moments by the mean of the others.

    These are missing values, outliers, and the few cells that differ from an otherwise constant
    column. A column with too few cells left, or of categories, becomes zero.

    Returns:
        The new values, of shape (rows, columns), and the number of cells kept in each column.
    """
    deviations = np.abs(values - _compute_low_medians(values[distinct_rows]))
    distinct = deviations[distinct_rows]
    bounds = _compute_outlier_bounds(distinct)
    bounds[((distinct > 0) & (distinct <= bounds)).sum(axis=0) < MIN_GROUP_ROWS] = 0
    is_kept = deviations <= bounds
    is_kept[:, categorical_columns] = False
    # The threshold counts rare cells too, so that withholding does not reveal that there are any.
    is_kept[:, (~np.isnan(distinct)).sum(axis=0) < MIN_ROWS_FOR_MEAN] = False
    row_counts = is_kept.sum(axis=0)
    means = values.sum(axis=0, where=is_kept) / np.maximum(row_counts, 1)
    return np.where(is_kept, values, means), row_counts


def _compute_outlier_bounds(deviations: np.ndarray) -> np.ndarray:
    """For each column, the distance from its median beyond which a cell is an outlier."""
    # Without the zeros, the scale of a mostly constant column is that of its other values.
    bounds = _compute_low_medians(np.where(deviations > 0, deviations, np.nan))
    bounds *= _OUTLIER_DEVIATIONS
    # Many different distant values are a subpopulation, such as another class, and not errors.
    is_distant = deviations > bounds
    for column in np.flatnonzero(is_distant.mean(axis=0) > MAX_OUTLIER_FRACTION):
        distant = np.unique(deviations[is_distant[:, column], column])
        if len(distant) >= MIN_GROUP_ROWS:
            bounds[column] = _OUTLIER_DEVIATIONS * np.median(distant)
    return bounds


def _compute_low_medians(values: np.ndarray) -> np.ndarray:
    """The lower median of each column, ignoring NaN."""
    counts = (~np.isnan(values)).sum(axis=0)
    return np.sort(values, axis=0)[(counts - 1) // 2, np.arange(values.shape[1])]


def _compute_moments(
    samples: Samples, get_features: Callable[[slice], np.ndarray], size: int, has_covariance: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The means of `size` features, and their covariance matrix or only their variances."""
    mean = np.zeros(size)
    for rows in samples.iterate_blocks(size):
        mean += get_features(rows).sum(axis=0) / len(samples)
    spread = np.zeros((size, size) if has_covariance else size)
    for rows in samples.iterate_blocks(size):
        centered = get_features(rows) - mean
        squares = centered.T @ centered if has_covariance else (centered**2).sum(axis=0)
        spread += squares / len(samples)
    return mean, spread


def _create_moments(mean: np.ndarray, spread: np.ndarray, kept_fractions: np.ndarray) -> Moments:
    """Correct the spread for the cells that were replaced by the mean, and withhold empty ones."""
    is_withheld = kept_fractions == 0
    corrections = 1 / np.where(is_withheld, 1, kept_fractions)
    has_covariance = spread.ndim == 2
    spread = spread * (
        np.sqrt(np.outer(corrections, corrections)) if has_covariance else corrections
    )
    variance = spread.diagonal() if has_covariance else spread
    return Moments(
        mean=_withhold(mean, is_withheld),
        variance=_withhold(variance, is_withheld),
        covariance=spread.tolist() if has_covariance else (),
    )


def _withhold(values: np.ndarray, is_withheld: np.ndarray) -> list[float | None]:
    return np.ma.masked_array(values, is_withheld).tolist()
