"""Arithmetic on the circle. A period of infinity marks a linear parameter."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

TWO_PI = 2 * np.pi
VANISHING_RESULTANT = 1e-6
_BLOCK_SIZE = 1 << 16  # keeps a block of replies in the CPU cache
_FLOAT32_THRESHOLD = 1 << 18

Rows = Sequence[np.ndarray] | np.ndarray
"""One flat array of shape (size,) per client."""


def wrap_angle(phase: np.ndarray) -> np.ndarray:
    """Map radians to (-π, π]. Values that are already in that range are returned exactly."""
    result = np.asarray(phase * (1 / TWO_PI))
    result -= 0.5
    np.ceil(result, out=result)
    result *= -TWO_PI
    result += phase
    return result


def compute_wrapped_delta(start: np.ndarray, end: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Return `end - start`, wrapped to within half a period wherever the period is finite."""
    delta = np.subtract(end, start, dtype=np.float64)
    return delta - _round_to_periods(delta, periods)


def unwrap_angles(values: np.ndarray, base: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Shift `values` by whole periods to within half a period of `base`; the others stay exact."""
    shift = _round_to_periods(np.subtract(values, base, dtype=np.float64), periods)
    return (values - shift).astype(values.dtype) if shift.any() else values


def _round_to_periods(delta: np.ndarray, periods: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(periods), periods, 0.0) * np.ceil(delta / periods - 0.5)


def iter_delta_blocks(values: Rows, origin: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a few rows of `values - origin` at a time, in one reused float64 buffer."""
    row_count = min(len(values), max(1, _BLOCK_SIZE // max(1, origin.size)))
    buffer = np.empty((row_count, origin.size))
    for first in range(0, len(values), row_count):
        block = values[first : first + row_count]
        for row, value in zip(buffer, block, strict=False):
            np.subtract(value, origin, out=row)
        yield slice(first, first + len(block)), buffer[: len(block)]


class PhaseMeans(NamedTuple):
    """The weighted means of each coordinate's wrapped phases, in radians from the origin."""

    circular: np.ndarray
    linear: np.ndarray
    is_undefined: np.ndarray
    max_abs_phase: float


def compute_phase_means(
    values: Rows, origin: np.ndarray, scale: np.ndarray, weights: np.ndarray
) -> PhaseMeans:
    """Eq. (2), and the linear mean, of `scale * (value - origin)`. The weights sum to 1."""
    sine, cosine, linear = np.zeros((3, origin.size))
    # NumPy's single-precision sine is twenty times as fast, with an error of about 1e-7 rad.
    dtype = np.float32 if len(values) * origin.size > _FLOAT32_THRESHOLD else np.float64
    cast_weights, max_abs_phase = weights.astype(dtype), 0.0
    for rows, phases, block_max in _iter_phase_blocks(values, origin, scale):
        max_abs_phase = max(max_abs_phase, block_max)
        linear += weights[rows] @ phases
        cast_phases = phases.astype(dtype, copy=False)
        sine += cast_weights[rows] @ np.sin(cast_phases)
        cosine += cast_weights[rows] @ np.cos(cast_phases, out=cast_phases)
    is_undefined = np.hypot(sine, cosine) < VANISHING_RESULTANT
    return PhaseMeans(np.arctan2(sine, cosine), linear, is_undefined, max_abs_phase)


def compute_dispersion(values: Rows, origin: np.ndarray, periods: np.ndarray) -> float:
    """The paper's ρ: the largest wrapped delta of any angle, in radians of phase."""
    if not np.isfinite(periods).any():
        return 0.0
    blocks = _iter_phase_blocks([v.ravel() for v in values], origin.ravel(), TWO_PI / periods)
    return max(block_max for _, _, block_max in blocks)


def _iter_phase_blocks(
    values: Rows, origin: np.ndarray, scale: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, float]]:
    needs_scaling = (scale != 1).any()
    for rows, phases in iter_delta_blocks(values, origin):
        if needs_scaling:
            phases *= scale
        if (max_abs := _compute_max_abs(phases)) >= np.pi:
            # Without fmod, rounding can leave a very large value outside (-π, π].
            phases = wrap_angle(phases if max_abs < 1e6 else np.fmod(phases, TWO_PI))
            max_abs = _compute_max_abs(phases)
        yield rows, phases, max_abs


def _compute_max_abs(phases: np.ndarray) -> float:
    return float(max(phases.max(), -phases.min()))


def compute_mean_delta(values: Rows, origin: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean of `value - origin`."""
    total = np.zeros(origin.size)
    for rows, deltas in iter_delta_blocks(values, origin):
        total += weights[rows] @ deltas
    return total
