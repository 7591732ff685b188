"""Noisy statistics of a client's training rows, from which the server fits the encoder and task."""

import logging
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveFloat

from flwr_faaa.data import DataSummary, Samples
from flwr_faaa.data.encoders.fitting import merge_client_schemas
from flwr_faaa.data.limits import MAX_CATEGORIES
from flwr_faaa.data.samples import to_category_codes
from flwr_faaa.data.summary import Moments
from flwr_faaa.errors import InputError
from flwr_faaa.privacy.accounting import PrivacyCost
from flwr_faaa.privacy.histograms import compute_histogram, estimate_moments, get_histogram_size
from flwr_faaa.privacy.mechanism import GaussianMechanism, compute_threshold

type PrivacyUnit = Literal["record", "client"]

_MIN_SHARE, _MAX_SHARE = 0.02, 0.4
_COLUMNS_PER_LABEL = 4  # the label's part of the budget is that of a quarter of the columns
# All clients' rows over the noise of their summed histograms: what suffices, and what is useless.
_TARGET_SIGNAL_TO_NOISE, _MIN_SIGNAL_TO_NOISE = 40.0, 7.0
_TARGET_THRESHOLD_FRACTION = 0.125  # of the largest client's rows

_logger = logging.getLogger(__name__)


class PrivateStatistics(BaseModel):
    """One client's reply. Columns go by their index at that client.

    Attributes:
        deviation: The standard deviation of the noise in `histograms`.
        target_deviation: That in `target_histogram`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    deviation: PositiveFloat = 1.0
    target_deviation: PositiveFloat = 1.0
    histograms: dict[int, list[float]] = {}
    category_counts: dict[int, dict[str, NonNegativeInt]] = {}
    class_counts: dict[str, NonNegativeInt] = {}
    target_histogram: list[float] = []


def release_statistics(
    samples: Samples, unit: PrivacyUnit, cost: PrivacyCost, mechanism: GaussianMechanism
) -> PrivateStatistics:
    """Histograms of a table's columns and of a continuous target, and counts of common names.

    No threshold hides a name that a whole client has, so `unit="client"` releases none.
    """
    column_count = samples.feature_shape[0] if samples.modality == "numbers" else 0
    deviation, label_deviation = _compute_deviations(column_count, len(samples), unit, cost.mu)
    delta = cost.delta / (len(samples.categories) + 1)
    histograms, category_counts, class_counts, target_histogram = {}, {}, {}, []
    for column in range(column_count):
        values = samples.values[:, column]
        if (names := samples.categories.get(column)) is None:
            histograms[column] = mechanism.add_noise(compute_histogram(values), deviation).tolist()
        elif unit == "record":
            counts = np.bincount(to_category_codes(values) + 1, minlength=len(names) + 1)[1:]
            exact = dict(zip(names, counts.tolist(), strict=True))
            noisy = mechanism.release_counts(exact, deviation, delta)
            common = sorted(noisy, key=noisy.__getitem__, reverse=True)[:MAX_CATEGORIES]
            category_counts[column] = {name: noisy[name] for name in common}
    if samples.task == "regression":
        exact_histogram = compute_histogram(np.asarray(samples.labels))
        target_histogram = mechanism.add_noise(exact_histogram, label_deviation).tolist()
    elif unit == "record":
        class_counts = mechanism.release_counts(samples.class_counts, label_deviation, delta)
    return PrivateStatistics(
        deviation=deviation,
        target_deviation=label_deviation,
        histograms=histograms,
        category_counts=category_counts,
        class_counts=class_counts,
        target_histogram=target_histogram,
    )


def choose_statistics_share(
    summaries: Sequence[DataSummary], unit: PrivacyUnit, budget: PrivacyCost, has_classes: bool
) -> float:
    """The fraction of `budget` to spend on statistics, given only the shape of each client's data.

    Args:
        has_classes: Whether the server knows two classes without asking the clients.
    """
    schema, row_counts = merge_client_schemas(summaries), [s.row_count for s in summaries]
    column_count = schema.feature_shape[0] if schema.modality == "numbers" else 0
    is_regression = any(summary.task == "regression" for summary in summaries)
    # These are the deviations with the whole budget; a share s multiplies them by 1 / √s.
    deviations = np.array(
        [_compute_deviations(column_count, n, unit, budget.mu) for n in row_counts]
    )
    column_noise, label_noise = np.linalg.norm(deviations, axis=0) / sum(row_counts)
    column_threshold, label_threshold = (
        compute_threshold(deviation, budget.delta) / max(row_counts) for deviation in deviations[0]
    )
    shares = [0.0]
    if column_count and (column_noise * _MIN_SIGNAL_TO_NOISE) ** 2 < _MAX_SHARE:
        shares.append((column_noise * _TARGET_SIGNAL_TO_NOISE) ** 2)
    if is_regression:
        shares.append((label_noise * _TARGET_SIGNAL_TO_NOISE) ** 2)
    if unit == "record" and schema.categorical_columns and column_threshold**2 < _MAX_SHARE:
        shares.append((column_threshold / _TARGET_THRESHOLD_FRACTION) ** 2)
    if unit == "record" and not is_regression:
        if not has_classes:
            shares.append((label_threshold / _TARGET_THRESHOLD_FRACTION) ** 2)
        elif label_threshold**2 < _MIN_SHARE:  # a client may hold a class that the server lacks
            shares.append(_MIN_SHARE)
    return round(float(np.clip(max(shares), _MIN_SHARE, _MAX_SHARE)), 3) if max(shares) else 0.0


def add_pooled_statistics(
    summaries: Sequence[DataSummary], statistics: Sequence[PrivateStatistics]
) -> list[DataSummary]:
    """`summaries` with each client's categories, and the moments of all clients' rows together."""
    schema, target_moments = merge_client_schemas(summaries), None
    row_counts = [summary.row_count for summary in summaries]
    if any(summary.task == "regression" for summary in summaries):
        replies = [(s.target_histogram, s.target_deviation) for s in statistics]
        if (target := _pool_histograms(replies, row_counts)) is None:
            raise InputError(
                "The privacy noise hides the scale of the regression target. Raise dp-epsilon or "
                "dp-statistics-share, use dp-unit=record, or train on more rows."
            )
        target_moments = Moments(mean=target[:1], variance=target[1:])
    if schema.modality != "numbers":
        return [s.model_copy(update={"target_moments": target_moments}) for s in summaries]

    orders = [schema.find_columns(s.feature_schema, "a client").tolist() for s in summaries]
    clients = list(zip(summaries, statistics, orders, strict=True))
    columns = sorted(set(range(schema.feature_shape[0])) - schema.categorical_columns)
    estimates = {
        column: _pool_histograms(
            [(s.histograms.get(order[column], []), s.deviation) for _, s, order in clients],
            row_counts,
        )
        for column in columns
    }
    found = {column: moments for column, moments in estimates.items() if moments}
    is_scaled = 2 * len(found) >= len(columns)
    if not is_scaled:
        _logger.warning(
            "The privacy noise hides the scale of most columns, so none is standardised. Fewer "
            "feature-columns, more rows or a larger dp-epsilon will learn better."
        )
    completed = []
    for summary, client_statistics, order in clients:
        pairs: list[tuple] = [(None, None)] * summary.feature_shape[0]
        for column, moments in found.items():
            pairs[order[column]] = moments
        means, variances = zip(*pairs, strict=True)
        fields = {
            "moments": Moments(mean=means, variance=variances) if is_scaled else None,
            "target_moments": target_moments,
            "category_counts": client_statistics.category_counts,
        }
        completed.append(summary.model_copy(update=fields))
    return completed


def _compute_deviations(
    column_count: int, row_count: int, unit: PrivacyUnit, mu: float
) -> tuple[float, float]:
    """The noise of each column's counts, and of the label's, that together cost `mu`."""
    sensitivity = 1.0 if unit == "record" else math.sqrt(2) * max(row_count, 1)
    label_weight = max(1.0, column_count / _COLUMNS_PER_LABEL)
    deviation = sensitivity * math.sqrt(column_count + label_weight) / mu
    return deviation, deviation / math.sqrt(label_weight)


def _pool_histograms(
    replies: Sequence[tuple[list[float], float]], row_counts: Sequence[int]
) -> tuple[float, float] | None:
    """The moments from each client's histogram and deviation, without those that are absent."""
    size = get_histogram_size()
    valid = [(*r, n) for r, n in zip(replies, row_counts, strict=True) if len(r[0]) == size]
    if not valid:
        return None
    histograms, deviations, counts = zip(*valid, strict=True)
    return estimate_moments(np.sum(histograms, axis=0), math.hypot(*deviations), sum(counts))
