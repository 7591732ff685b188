"""A client's reply, and its validation."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays

FIDELITY = "fidelity"
LATENCY = "latency"
INSTABILITY = "instability"
NOISE_VARIANCE = "noise-variance"
STALENESS = "staleness"

TELEMETRY = (FIDELITY, LATENCY, INSTABILITY, NOISE_VARIANCE)
REAL_KINDS = "fiub"  # the values of `dtype.kind` that can be averaged
MAX_MAGNITUDE = 1e100  # squares and sums of smaller values stay finite
_SAFE_SQUARED_NORM = 1e9  # below it, an array is valid in any float dtype without a second pass
_UPPER_LIMITS = {FIDELITY: 1.0} | dict.fromkeys((*TELEMETRY[1:], STALENESS), MAX_MAGNITUDE)


@dataclass(frozen=True)
class ClientUpdate:
    """One reply, not yet validated. `failure` says why it holds no model, if it does not."""

    client: str
    arrays: Arrays = field(default_factory=dict)
    num_examples: Any = None
    metrics: Mapping[str, object] = field(default_factory=dict)
    failure: str = ""

    @property
    def has_examples(self) -> bool:
        """Whether the reply succeeded, with a positive and finite example count."""
        return not self.failure and 0 < to_float_or_nan(self.num_examples) < MAX_MAGNITUDE


def is_number(value: object) -> bool:
    # The abstract class comes last because checking against it is slow.
    return isinstance(value, (float, int, Real)) and not isinstance(value, bool)


def to_float_or_nan(value: object) -> float:
    if type(value) is float:
        return value
    return float(value) if is_number(value) else math.nan  # type: ignore[arg-type]


def validate_updates(
    updates: Sequence[ClientUpdate], model: Arrays
) -> tuple[list[ClientUpdate], dict[str, str]]:
    """Return the valid updates, and the rejection reason of each other client."""
    reasons = [(update, get_rejection_reason(update, model)) for update in updates]
    valid = [update for update, reason in reasons if not reason]
    return valid, {update.client: reason for update, reason in reasons if reason}


def get_rejection_reason(update: ClientUpdate, model: Arrays) -> str | None:
    """Why `update` cannot be aggregated into `model`, or None if it can."""
    if not update.has_examples:
        return update.failure or f"no examples (the count is {update.num_examples!r})"
    for key, upper in _UPPER_LIMITS.items():
        if key in update.metrics and not 0 <= to_float_or_nan(update.metrics[key]) <= upper:
            expected = "from 0 to 1" if key == FIDELITY else "that is finite and at least 0"
            return f"{key} is {update.metrics[key]!r}, not a number {expected}"
    if not update.arrays or update.arrays.keys() != model.keys():
        return f"wrong arrays: {list(update.arrays)} instead of {list(model)}"
    for name, expected_array in model.items():
        if problem := _get_array_problem(update.arrays[name], expected_array):
            return f"array {name!r} {problem}"
    return None


def _get_array_problem(array: np.ndarray, expected: np.ndarray) -> str | None:
    if array.shape != expected.shape:
        return f"has shape {array.shape} instead of {expected.shape}"
    if array.dtype.kind not in REAL_KINDS:
        return f"holds {array.dtype}, not real numbers"
    are_floats = array.dtype.kind == expected.dtype.kind == "f"
    if are_floats and float(np.vdot(array, array)) < _SAFE_SQUARED_NORM:
        return None
    low, high = float(array.min(initial=0)), float(array.max(initial=0))
    if not (math.isfinite(low) and math.isfinite(high)):
        return "holds a non-finite value"
    if expected.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            is_exact = np.array_equal(array.astype(expected.dtype), array)
        return None if is_exact else f"holds values that the model's {expected.dtype} cannot"
    limit = min(float(np.finfo(expected.dtype).max), MAX_MAGNITUDE)
    return "holds a value that is too large" if max(-low, high) > limit else None


def get_content_key(update: ClientUpdate) -> tuple:
    """A sort key. Node ids and arrival order change between runs, and would change the rounding."""
    arrays = update.arrays
    return (
        b"".join([arrays[name].ravel()[:32].tobytes() for name in sorted(arrays)]),
        update.num_examples,
        *[update.metrics.get(key, -1) for key in TELEMETRY],
        update.client,
    )
