"""Means and paired differences over seeds, with 95 % intervals."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


class Estimate(NamedTuple):
    """A value with the bounds of its interval, which are NaN for a single sample."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        interval = "" if np.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.value:{spec}}{interval}"

    def scale_by(self, factor: float) -> "Estimate":
        """The estimate in a unit that is `factor` times smaller; `factor` is positive."""
        return Estimate(*(factor * bound for bound in self))


def compute_half_width(samples: np.ndarray) -> np.ndarray:
    """Half of Student's interval for the mean along the first axis; NaN for one sample."""
    if len(samples) < 2:
        return np.full(samples.shape[1:], np.nan)
    return stdtrit(len(samples) - 1, 0.975) * samples.std(axis=0, ddof=1) / np.sqrt(len(samples))


def estimate_mean(samples: ArrayLike) -> Estimate:
    """The mean of one-dimensional `samples`, with Student's interval; NaN without samples."""
    values = np.asarray(samples, dtype=float)
    mean = float(values.mean()) if values.size else np.nan
    half_width = float(compute_half_width(values))
    return Estimate(mean, mean - half_width, mean + half_width)


def estimate_variance_change(samples: np.ndarray, reference: np.ndarray) -> Estimate:
    """The variance of `samples` minus that of `reference`, in per cent, by a paired bootstrap."""
    from scipy import stats  # this import takes half a second, and only `reproduce` needs it

    def compute_change(first: np.ndarray, second: np.ndarray, axis: int = -1) -> np.ndarray:
        return 100 * (first.var(axis=axis) / np.maximum(second.var(axis=axis), 1e-18) - 1)

    pair, rng = (samples, reference), np.random.default_rng(0)
    result = stats.bootstrap(pair, compute_change, paired=True, method="percentile", rng=rng)
    return Estimate(float(compute_change(*pair)), *map(float, result.confidence_interval))
