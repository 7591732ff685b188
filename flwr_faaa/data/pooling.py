"""The statistics of all clients' rows together, from their summaries alone."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flwr_faaa.data.schema import FeatureSchema
from flwr_faaa.data.summary import DataSummary, Moments
from flwr_faaa.errors import InputError


class ClientMoments(NamedTuple):
    """One client's moments in a shared order of features. Withheld entries are zero."""

    row_count: int
    value_counts: np.ndarray
    """For each feature, the rows that have a value; zero if its moments are withheld."""
    mean: np.ndarray
    variance: np.ndarray
    covariance: np.ndarray | None


class PooledMoments(NamedTuple):
    value_counts: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    within_variance: np.ndarray
    """The mean of the clients' variances."""
    between_covariance: np.ndarray | None
    """The covariance of the clients' means."""
    within_covariance: np.ndarray | None
    """The mean of the covariance matrices that clients sent."""


def select_moments(summary: DataSummary, indices: np.ndarray) -> ClientMoments | None:
    """The moments of the features at `indices` of `summary`, if it has any."""
    if summary.moments is None or not summary.row_count:
        return None
    size = len(summary.moments.mean)
    if indices.max(initial=-1) >= size:
        raise InputError(f"A client sent moments of only {size} features.")
    missing_counts = np.array([summary.missing_counts.get(i, 0) for i in indices.tolist()])
    return _convert_moments(summary.moments, indices, summary.row_count, missing_counts)


def select_target_moments(summary: DataSummary) -> ClientMoments | None:
    """The moments of the continuous target of `summary`, if it has any."""
    if summary.target_moments is None:
        return None
    return _convert_moments(summary.target_moments, np.arange(1), summary.row_count, np.zeros(1))


def _convert_moments(
    moments: Moments, indices: np.ndarray, row_count: int, missing_counts: np.ndarray
) -> ClientMoments:
    mean, variance = (np.array(v, float)[indices] for v in (moments.mean, moments.variance))
    value_counts = np.where(np.isnan(mean), 0, np.maximum(row_count - missing_counts, 0))
    covariance = None
    if moments.covariance:
        covariance = np.array(moments.covariance)[np.ix_(indices, indices)]
    return ClientMoments(
        row_count, value_counts, np.nan_to_num(mean), np.nan_to_num(variance), covariance
    )


def pool_moments(
    clients: Sequence[ClientMoments | None], *, has_covariance: bool = False
) -> PooledMoments | None:
    """The moments over all clients that sent any: spread within plus spread between clients."""
    senders = [client for client in clients if client is not None]
    if not senders:
        return None
    row_counts = np.array([client.row_count for client in senders])
    value_counts = np.array([client.value_counts for client in senders])
    weights, fractions = row_counts / row_counts.sum(), value_counts / row_counts[:, None]
    totals = np.maximum(value_counts.sum(axis=0), 1) / row_counts.sum()

    def average(values: np.ndarray) -> np.ndarray:
        return weights @ (fractions * values) / totals

    means = np.array([client.mean for client in senders])
    mean = average(means)
    offsets = (means - mean) * (value_counts > 0)
    within_variance = average(np.array([client.variance for client in senders]))
    variance = within_variance + average(offsets**2)
    between = within = None
    if has_covariance:
        between = (offsets.T * weights) @ offsets
        matrices = [(c.row_count, c.covariance) for c in senders if c.covariance is not None]
        if matrices:
            within = sum(n * matrix for n, matrix in matrices) / sum(n for n, _ in matrices)
    return PooledMoments(value_counts.sum(axis=0), mean, variance, within_variance, between, within)  # type: ignore[arg-type]


def pool_target_moments(summaries: Sequence[DataSummary]) -> tuple[float, float] | None:
    """The mean and variance of a continuous target, or None if every client withheld them."""
    pooled = pool_moments([select_target_moments(summary) for summary in summaries])
    return None if pooled is None else (float(pooled.mean[0]), float(pooled.variance[0]))


def pool_column_counts(
    summaries: Sequence[DataSummary], schema: FeatureSchema
) -> tuple[Counter[int], dict[int, Counter[str]]]:
    """By index of the columns of `schema`: the missing values, and the rows of each category."""
    missing_counts: Counter[int] = Counter()
    category_counts = {column: Counter[str]() for column in schema.categorical_columns}
    for summary in summaries:
        if summary.missing_counts or summary.category_counts:
            order = schema.find_columns(summary.feature_schema, "one client").tolist()
            for column, index in enumerate(order):
                missing_counts[column] += summary.missing_counts.get(index, 0)
                if column in category_counts:
                    category_counts[column].update(summary.category_counts.get(index, {}))
    return +missing_counts, category_counts
