"""Reconciles the global model with replies whose arrays differ from it, as FedAvg allows."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.aggregation.updates import MAX_MAGNITUDE, REAL_KINDS, ClientUpdate

_Layout = frozenset[tuple[str, tuple[int, ...]]]


class ReconciledRound(NamedTuple):
    """A round's inputs, with non-finite constants replaced by 0.

    Attributes:
        base: The finite model from which deltas are measured, with the replies' layout.
        constants: By array name, a mask of the constant entries, and their values.
    """

    base: Arrays
    updates: Sequence[ClientUpdate]
    constants: dict[str, tuple[np.ndarray, np.ndarray]]

    def restore_constants(self, model: Arrays) -> Arrays:
        return model | {
            name: np.where(mask, values, model[name])
            for name, (mask, values) in self.constants.items()
        }


def reconcile_round(
    model: Arrays, updates: Sequence[ClientUpdate], allow_any_layout: bool
) -> ReconciledRound:
    """Choose the names, shapes and dtypes that the round aggregates.

    The layout is the model's if any reply has it. Otherwise it is the most common one among the
    replies that hold a subset of the model's arrays, or among all if `allow_any_layout` is true.
    """
    groups: dict[_Layout, list[Arrays]] = defaultdict(list)
    for update in updates:
        arrays = update.arrays
        if (
            update.has_examples
            and arrays
            and all(a.dtype.kind in REAL_KINDS for a in arrays.values())
        ):
            groups[_get_layout(arrays)].append(arrays)
    model_layout = _get_layout(model)
    if model_layout in groups:
        replies, names = groups[model_layout], list(model)
    elif layouts := [layout for layout in groups if allow_any_layout or layout < model_layout]:
        replies = groups[max(layouts, key=lambda layout: (len(groups[layout]), sorted(layout)))]
        names = min(map(list, replies))
    else:
        return ReconciledRound(model, updates, {})

    base, constants = {}, {}
    for name in names:
        values = [arrays[name] for arrays in replies]
        base[name] = array = _select_base_array(model.get(name), values)
        if array.dtype.kind == "f" and not (is_regular := _is_regular(array)).all():
            match_count = sum(_is_same(value, array).astype(int) for value in values)
            constants[name] = (~is_regular & (2 * match_count >= len(values)), array)
            base[name] = np.where(is_regular, array, 0)
    if constants:
        updates = [_replace_constants(update, constants) for update in updates]
    return ReconciledRound(base, updates, constants)


def _get_layout(arrays: Arrays) -> _Layout:
    return frozenset([(name, array.shape) for name, array in arrays.items()])


def _select_base_array(current: np.ndarray | None, values: list[np.ndarray]) -> np.ndarray:
    """The model's array in the replies' dtype or, if the model has no such array, their median."""
    counts = Counter(value.dtype for value in values)
    if current is None or current.shape != values[0].shape:
        current = np.asarray(np.sort(values, axis=0)[(len(values) - 1) // 2])
        if current.dtype.kind == "f":  # only -inf, as in an additive mask, can be a constant
            current = np.where(_is_regular(current) | np.isneginf(current), current, 0)
    own_dtype = current.dtype
    dtype = max(counts, key=lambda dtype: (counts[dtype], dtype == own_dtype, dtype.str))
    if dtype.kind != "f":
        dtype = own_dtype if own_dtype.kind == "f" else np.promote_types(own_dtype, dtype)
    with np.errstate(over="ignore"):
        return current.astype(dtype, copy=False)


def _is_regular(array: np.ndarray) -> np.ndarray:
    return np.abs(array) <= np.float64(MAX_MAGNITUDE)


def _is_same(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first == second) | (np.isnan(first) & np.isnan(second))


def _replace_constants(
    update: ClientUpdate, constants: dict[str, tuple[np.ndarray, np.ndarray]]
) -> ClientUpdate:
    arrays = dict(update.arrays)
    for name, (mask, values) in constants.items():
        array = arrays.get(name)
        if array is not None and array.shape == mask.shape and array.dtype.kind == "f":
            arrays[name] = np.where(mask & _is_same(array, values), 0, array)
    return replace(update, arrays=arrays)
