"""What `periods="auto"` means: which arrays hold angles, judged from one round's replies.

Where both readings are possible, the result is chosen to be right under both if that can be done,
and otherwise the error asks for `periods`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flwr_faaa.aggregation.angles import TWO_PI, wrap_angle
from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.aggregation.periods import Period, select_angle_arrays
from flwr_faaa.aggregation.updates import FIDELITY, INSTABILITY, NOISE_VARIANCE, ClientUpdate
from flwr_faaa.errors import InputError

_QUANTUM_LINK_METRICS = (FIDELITY, INSTABILITY, NOISE_VARIANCE)
_PI = np.pi * (1 + 1e-3)  # π after rounding to any float dtype
_SMALL_DELTA = np.pi / 4


class InferredAngles(NamedTuple):
    """The inferred period of each array, and the model from which to measure deltas.

    `is_certain` is false if the replies would look the same if they held no angles.
    """

    periods: list[Period]
    base: Arrays
    is_certain: bool


@dataclass
class _ArrayReplies:
    """One array of the model, and each client's values for it."""

    base: np.ndarray
    values: list[np.ndarray]

    def __post_init__(self) -> None:
        self.low, self.high = (self.values[0].astype(np.float64) for _ in range(2))
        for value in self.values[1:]:
            np.minimum(self.low, value, out=self.low)
            np.maximum(self.high, value, out=self.high)

    @cached_property
    def is_changed(self) -> bool:
        return bool((self.low != self.base).any() or (self.high != self.base).any())

    @cached_property
    def is_far(self) -> np.ndarray:
        """Where some reply is more than π from the model, so that wrapping changes its delta."""
        return np.asarray((self.high - self.base > np.pi) | (self.base - self.low > np.pi))

    @cached_property
    def is_split(self) -> np.ndarray:
        """Where the replies are also more than π apart, as on either side of a branch cut."""
        return np.asarray(self.is_far & (self.high - self.low > np.pi))

    @cached_property
    def may_be_wrapped(self) -> bool:
        """Whether the replies are split, and each far one lies within [-π, π] or [0, 2π]."""
        return bool(self.is_split.any()) and all(
            np.abs(value).max() <= _PI or 0 <= value.min() <= value.max() <= 2 * _PI
            for value in self.values
            if np.abs(self._subtract_base(value)).max() > np.pi
        )

    @property
    def is_wrapped(self) -> bool:
        """Whether, in addition, wrapping makes every delta small."""
        return self.may_be_wrapped and all(
            np.abs(wrap_angle(self._subtract_base(value))).max() <= _SMALL_DELTA
            for value in self.values
        )

    def count_implausible_angles(self) -> int:
        """The replies with a delta beyond 2π that wrapping cannot have caused."""
        if not self.is_far.any():
            return 0
        return sum(
            bool(np.any((np.abs(self._subtract_base(v)) > TWO_PI) & ((v < -_PI) | (v > 2 * _PI))))
            for v in self.values
        )

    def select_base(self, are_phases: bool) -> np.ndarray:
        """Move the base to where the replies agree far from it: right for angles and otherwise."""
        is_moved = self.is_far & ~self.is_split
        if are_phases:  # a link wraps what it carries, so such a value belongs next to the model
            is_moved &= (self.low < -_PI) | (self.high > _PI)
        return np.where(is_moved, (self.low + self.high) / 2, self.base).astype(self.base.dtype)

    def _subtract_base(self, value: np.ndarray) -> np.ndarray:
        return np.subtract(value, self.base, dtype=np.float64)


def infer_angles(
    model: Arrays, updates: Sequence[ClientUpdate], expects_angles: bool
) -> InferredAngles:
    """Decide which arrays of `model` hold 2π angles.

    Args:
        model: The global model.
        updates: At least one valid update.
        expects_angles: Whether the strategy's keywords imply angles. Link telemetry does too.

    Raises:
        InputError: If the replies are ambiguous.
    """
    replies = {
        name: _ArrayReplies(array, [update.arrays[name] for update in updates])
        for name, array in model.items()
        if array.dtype.kind == "f" and array.size
    }
    if len(replies) > 1:
        replies = {name: array for name, array in replies.items() if array.is_changed}
    names = [name for name, array in replies.items() if array.is_wrapped]
    if expects_angles or any(key in u.metrics for u in updates for key in _QUANTUM_LINK_METRICS):
        names = select_angle_arrays(list(replies), wrapped_names=names)
        for name in names:
            if 2 * replies[name].count_implausible_angles() >= len(updates):
                raise _create_ambiguity_error(name, "moved by more than 2π in one round")
    elif len(replies) == 1 and not names:
        ((name, array),) = replies.items()
        if array.may_be_wrapped:
            raise _create_ambiguity_error(name, "has replies more than π apart, as if wrapped")

    are_phases = any(update.metrics.get(NOISE_VARIANCE) for update in updates)
    return InferredAngles(
        periods=[TWO_PI if name in names else None for name in model],
        base=model | {name: replies[name].select_base(are_phases) for name in names},
        is_certain=are_phases or any(replies[name].is_split.any() for name in names),
    )


def _create_ambiguity_error(name: str, observation: str) -> InputError:
    return InputError(
        f"The array {name!r} {observation}, so it is unclear whether it holds angles. Pass "
        "periods=None if it does not, or periods=2 * np.pi if it does."
    )
