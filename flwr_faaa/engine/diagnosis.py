"""Kernels only report that something was not finite; this finds out what."""

from typing import NoReturn

import numpy as np

from flwr_faaa.errors import InputError


def raise_non_finite_error(
    inputs: np.ndarray,
    weights: np.ndarray,
    amplitude_columns: np.ndarray | None = None,
    output_gradients: np.ndarray | None = None,
) -> NoReturn:
    """Raise an error that names a position, never a value: it may be sent to a server."""
    for name, values in (
        ("inputs", inputs),
        ("weights", weights),
        ("output gradients", output_gradients),
    ):
        if values is not None and not np.isfinite(values).all():
            index = np.argwhere(~np.isfinite(values))[0].tolist()
            raise InputError(f"The {name} must be finite, but entry {index} is NaN or infinite.")
    if amplitude_columns is not None and len(amplitude_columns):
        magnitudes = np.abs(inputs[:, amplitude_columns]).max(axis=1)
        if len(invalid_rows := np.flatnonzero((magnitudes < 1e-140) | (magnitudes > 1e140))):
            raise InputError(
                f"Row {invalid_rows[0]} cannot be normalised to a state: "
                "its amplitudes are all zero, or too small or too large to square."
            )
    raise InputError(
        "An angle of the circuit, or its derivative, is not finite for these inputs and weights. "
        "Check the domains of its expressions, such as log, arcsin and division."
    )
