"""Conversions between a model's named arrays and one flat vector."""

import numpy as np

Arrays = dict[str, np.ndarray]


def flatten_arrays(arrays: Arrays) -> np.ndarray:
    """Concatenate the arrays in order, into a new float64 array of shape (size,)."""
    return np.concatenate([np.empty(0), *(array.ravel() for array in arrays.values())])


def unflatten_arrays(vector: np.ndarray, reference: Arrays) -> Arrays:
    """Split `vector`, of shape (size,), into the names, shapes and dtypes of `reference`."""
    arrays, end = {}, 0
    for name, array in reference.items():
        start, end = end, end + array.size
        arrays[name] = cast_like(vector[start:end], array)
    return arrays


def cast_like(values: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Give `values` the shape and dtype of `reference`, rounding for an integer dtype."""
    values = values if reference.dtype.kind == "f" else np.rint(values)
    return values.astype(reference.dtype).reshape(reference.shape)
