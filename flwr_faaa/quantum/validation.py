"""Argument checks that the networks and the kernel share."""

from contextlib import suppress
from numbers import Integral
from typing import Any

import numpy as np
from qiskit_machine_learning import QiskitMachineLearningError

from flwr_faaa.errors import InputError

_FLOAT64 = np.dtype(float)


class ShapeError(InputError, QiskitMachineLearningError):
    """An array has the wrong shape. Code written for Qiskit's networks catches it too."""

    __str__ = InputError.__str__


def validate_shots(shots: Any) -> None:
    """Raise `InputError` unless `shots` is a positive integer or None."""
    if shots is not None and not (isinstance(shots, Integral) and int(shots) > 0):
        raise InputError(f"`shots` must be a positive integer or None, not {shots!r}.")


def to_float_array(values: Any) -> np.ndarray:
    """`values` as C-contiguous float64, which simulators require. None gives an empty array."""
    if type(values) is np.ndarray and values.dtype is _FLOAT64:
        return np.asarray(values, order="C")
    values = values.todense() if hasattr(values, "todense") else values
    with suppress(ValueError, TypeError):
        if not np.iscomplexobj(values):
            return np.asarray(() if values is None else values, _FLOAT64, "C")
    # NumPy's own message would quote a value, and errors may be sent to a server.
    raise InputError("Inputs, weights and gradients must be rectangular arrays of real numbers.")


def validate_input_shape(shape: tuple[int, ...], input_count: int) -> None:
    """Raise `ShapeError` unless the last dimension of `shape` is `input_count`."""
    if not shape or shape[-1] != input_count:
        raise ShapeError(
            f"The inputs' last dimension must be {input_count}, the number of input "
            f"parameters, but their shape is {tuple(shape)}."
        )
