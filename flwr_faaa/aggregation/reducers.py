"""How the clients' deltas combine into one: the `Reducer` interface and its implementations."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from flwr_faaa.aggregation.angles import TWO_PI, compute_phase_means
from flwr_faaa.aggregation.updates import to_float_or_nan
from flwr_faaa.errors import InputError

_BLOCK_SIZE = 1 << 18  # values sorted at a time, which bounds the temporary arrays
_TIE_TOLERANCE = 1e-9


@runtime_checkable
class Reducer(Protocol):
    """The `reducer` of `FAAA`. It is called for the angles, and again for the linear parameters."""

    def reduce_deltas(
        self, deltas: np.ndarray, weights: np.ndarray, periods: np.ndarray
    ) -> np.ndarray:
        """Return the step to add to the global model, of shape (size,).

        Args:
            deltas: Shape (clients, size). Each client's parameters minus the global model's,
                wrapped to within half a period.
            weights: Shape (clients,); non-negative, with a sum of 1.
            periods: Shape (size,); `inf` marks a linear parameter.
        """


@dataclass(frozen=True)
class Mean:
    """The weighted circular mean of angles, and the weighted mean of linear parameters."""

    def reduce_deltas(
        self, deltas: np.ndarray, weights: np.ndarray, periods: np.ndarray
    ) -> np.ndarray:
        step, is_angle = weights @ deltas, np.isfinite(periods)
        if is_angle.any():
            scale = TWO_PI / periods[is_angle]
            means = compute_phase_means(deltas[:, is_angle], np.zeros(len(scale)), scale, weights)
            step[is_angle] = np.where(means.is_undefined, 0.0, means.circular) / scale
        return step


@dataclass(frozen=True)
class Median:
    """The weighted median of each coordinate. With equal weights it is `numpy.median`."""

    def reduce_deltas(
        self, deltas: np.ndarray, weights: np.ndarray, periods: np.ndarray
    ) -> np.ndarray:
        return _average_central_mass(deltas, weights, 0.5 - _TIE_TOLERANCE, is_median=True)


@dataclass(frozen=True)
class TrimmedMean:
    """The weighted mean of each coordinate, without `fraction` of the weight at either end."""

    fraction: float = 0.2

    def __post_init__(self) -> None:
        if not 0 <= to_float_or_nan(self.fraction) < 0.5:
            raise InputError(f"fraction must be at least 0 and below 0.5, not {self.fraction!r}.")

    def reduce_deltas(
        self, deltas: np.ndarray, weights: np.ndarray, periods: np.ndarray
    ) -> np.ndarray:
        return _average_central_mass(deltas, weights, self.fraction, is_median=False)


REDUCERS: dict[str, Reducer] = {"mean": Mean(), "median": Median(), "trimmed-mean": TrimmedMean()}


def resolve_reducer(reducer: Reducer | str) -> Reducer:
    """Look `reducer` up if it is a name, and check that it implements `Reducer`."""
    resolved = REDUCERS.get(reducer) if isinstance(reducer, str) else reducer
    if not isinstance(resolved, Reducer) or isinstance(resolved, type):
        raise InputError(
            f"reducer must be one of {', '.join(REDUCERS)}, or an object with a reduce_deltas "
            f"method, not {reducer!r}."
        )
    return resolved


def _average_central_mass(
    deltas: np.ndarray, weights: np.ndarray, fraction: float, is_median: bool
) -> np.ndarray:
    """Average each column between its weighted quantiles `fraction` and 1 - `fraction`."""
    result = np.empty(deltas.shape[1])
    column_count = max(1, _BLOCK_SIZE // len(deltas))
    for start in range(0, len(result), column_count):
        block = np.ascontiguousarray(deltas[:, start : start + column_count].T)
        order = np.argsort(block, axis=1)
        upper = np.clip(np.cumsum(weights[order], axis=1), fraction, 1 - fraction)
        mass = np.diff(upper, axis=1, prepend=fraction)
        # Rounding in the cumulative sum must not let a trimmed outlier contribute.
        is_kept = mass > _TIE_TOLERANCE * (1 - 2 * fraction) + 1e-12
        mass = is_kept if is_median else mass * is_kept
        values = np.take_along_axis(block, order, axis=1)
        result[start : start + column_count] = np.sum(mass * values, axis=1) / mass.sum(axis=1)
    return result
