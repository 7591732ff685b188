"""Which parameters are angles, and with what period."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Literal

import numpy as np

from flwr_faaa.aggregation.angles import TWO_PI
from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.errors import InputError

Period = float | np.ndarray | Sequence[float | None] | None
Periods = Literal["auto"] | Period | Sequence[Period] | Mapping[str, Period]

_QUANTUM_NAME_PATTERN = re.compile(
    r"qnn|vqc|pqc|quantum|ansatz|circuit|(?<![a-z])q_?(layer|param|weight)"
    r"|(?<![a-z])(theta|angle|rotation)s?[_\d]*$"
)
_CLASSICAL_NAME_PATTERN = re.compile(r"bias|conv|linear|dense|norm|head|(?<![a-z])(fc|bn)|_net\b")
_MAX_LISTED_NAMES = 12


def is_auto(periods: Periods) -> bool:
    return isinstance(periods, str) and periods == "auto"


def resolve_periods(periods: Periods, arrays: Arrays) -> Arrays:
    """The period of each parameter: by array name, shape (size,), and `inf` where linear.

    Here "auto" gives 2π to the only float array, and raises `InputError` if there are several.
    """
    entries = get_period_entries(periods, arrays)
    return {name: _broadcast_entry(name, entries[name], array) for name, array in arrays.items()}


def get_period_entries(periods: Periods, arrays: Arrays) -> dict[str, Period]:
    """The part of `periods` that applies to each array."""
    float_names = [name for name, array in arrays.items() if array.dtype.kind == "f"]
    if isinstance(periods, str):
        if not is_auto(periods):
            raise InputError(f"periods={periods!r}: give a number, None, a list or a mapping.")
        select_angle_arrays(float_names)
        periods = TWO_PI
    entries: list
    if isinstance(periods, Mapping):
        entries = _match_patterns(periods, arrays)
    elif isinstance(periods, np.ndarray) and periods.ndim and len(arrays) == 1:
        entries = [periods]
    elif np.iterable(periods):
        entries = list(periods)
    else:
        entries = [periods if array.dtype.kind == "f" else None for array in arrays.values()]
    if len(entries) != len(arrays):
        raise InputError(
            f"periods has {len(entries)} entries, but the model has {len(arrays)} arrays "
            f"({_format_names(list(arrays))})."
        )
    return dict(zip(arrays, entries, strict=True))


def select_angle_arrays(names: list[str], wrapped_names: Sequence[str] = ()) -> list[str]:
    """Return `names` if it has one element at most; otherwise raise an error asking for `periods`.

    The error proposes only `wrapped_names`, and arrays that are named like a quantum layer.
    """
    if len(names) <= 1:
        return names
    proposed = [name for name in names if name in wrapped_names or _is_quantum_name(name)]
    entries = ", ".join(f"{name!r}: 2 * np.pi" for name in proposed or ["<name of an array>"])
    raise InputError(
        f"The model has several float arrays ({_format_names(names)}), and wrapping a classical "
        "layer would corrupt it. Pass periods=None if none holds angles. Otherwise name those that "
        f"do, {'probably ' if proposed else 'as in '}periods={{{entries}, '*': None}}."
    )


def _is_quantum_name(name: str) -> bool:
    name = name.lower()
    return bool(_QUANTUM_NAME_PATTERN.search(name)) and not _CLASSICAL_NAME_PATTERN.search(name)


def _format_names(names: list[str]) -> str:
    omitted = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {omitted} more" if omitted > 0 else "")


def _match_patterns(periods: Mapping[str, Period], arrays: Arrays) -> list[Period]:
    def is_match(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern)

    for pattern in periods:
        if not any(is_match(name, pattern) for name in arrays):
            raise InputError(
                f"periods: the pattern {pattern!r} matches none of the arrays "
                f"({_format_names(list(arrays))})."
            )
    entries = []
    for name, array in arrays.items():
        matches = [period for pattern, period in periods.items() if is_match(name, pattern)]
        if not matches and array.dtype.kind == "f":
            raise InputError(
                f"periods: no pattern matches the array {name!r}. Add '*': None to make the "
                "remaining arrays linear."
            )
        entries.append(matches[0] if array.dtype.kind == "f" else None)
    return entries


def _broadcast_entry(name: str, entry: Period, array: np.ndarray) -> np.ndarray:
    try:
        given = np.asarray(entry, dtype=np.float64)
        if given.size == array.size:
            periods = given.ravel()
        else:
            periods = np.broadcast_to(given, array.shape).ravel()
    except (TypeError, ValueError):
        raise InputError(
            f"periods: the entry for array {name!r} must be a number, None, or an array of "
            f"shape {array.shape}."
        ) from None
    if (periods <= 0).any():
        raise InputError(f"periods: the period of array {name!r} must be positive, or None.")
    return np.where(np.isnan(periods), np.inf, periods)  # NumPy converts None to NaN
