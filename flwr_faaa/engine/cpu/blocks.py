"""Kernel functions that load rows into a block of states, and differentiate that step."""

import math
from typing import Any

from flwr_faaa.engine.cpu.simd import (
    LANES,
    fma,
    inline,
    load,
    offset_pointer,
    splat,
    sqrt,
    store,
    sum_lanes,
    transpose,
)

TILE_SIZE = LANES * LANES


@inline
def copy_buffer(source: Any, target: Any, size: int) -> None:
    for vector in range(size // LANES):
        store(target, vector * LANES, load(source, vector * LANES))


@inline
def clear_buffer(target: Any, size: int) -> None:
    for vector in range(size // LANES):
        store(target, vector * LANES, splat(0.0))


@inline
def init_state(
    state: Any,
    size: int,
    width: int,
    amplitude_indices: Any,
    is_sequential: bool,
    inputs: Any,
    row_offsets: Any,
) -> bool:
    """Write |0⟩, or the rows as unit vectors. False if a row cannot be normalised.

    `is_sequential` says that amplitude i is column i, and that they fill whole vectors.
    """
    filled = len(amplitude_indices) * width if is_sequential else 0
    clear_buffer(offset_pointer(state, filled), size - filled)
    if not len(amplitude_indices):
        for lane in range(width):
            state[lane] = 1.0
        return True
    if not is_sequential:
        for lane in range(width):
            for entry in range(len(amplitude_indices)):
                state[amplitude_indices[entry, 0] * width + lane] = inputs[
                    row_offsets[lane] + amplitude_indices[entry, 1]
                ]
    elif width == 1:
        copy_buffer(offset_pointer(inputs, row_offsets[0]), state, filled)
    else:
        for tile in range(filled // TILE_SIZE):
            transpose(
                offset_pointer(inputs, tile * LANES),
                row_offsets,
                offset_pointer(state, tile * TILE_SIZE),
            )
    squared_norm, vector_count = splat(0.0), (filled or size) // LANES
    for vector in range(vector_count):
        squared_norm = fma(load(state, vector * LANES), load(state, vector * LANES), squared_norm)
    scale = splat(1.0) / sqrt(splat(sum_lanes(squared_norm)) if width == 1 else squared_norm)
    for vector in range(vector_count):
        store(state, vector * LANES, scale * load(state, vector * LANES))
    return sum_lanes(squared_norm) < 1e290 and sum_lanes(scale) < 1e145


@inline
def add_amplitude_gradients(
    adjoint_state: Any,
    width: int,
    amplitude_indices: Any,
    inputs: Any,
    row_offsets: Any,
    gradient: Any,
    first_row: int,
    row_count: int,
) -> None:
    """Add the derivative by rows that were loaded as unit vectors."""
    for lane in range(row_count):
        values, squared_norm, projection = offset_pointer(inputs, row_offsets[lane]), 0.0, 0.0
        for entry in range(len(amplitude_indices)):
            value = values[amplitude_indices[entry, 1]]
            squared_norm += value * value
            projection += value * adjoint_state[amplitude_indices[entry, 0] * width + lane]
        for entry in range(len(amplitude_indices)):
            index, column = amplitude_indices[entry, 0], amplitude_indices[entry, 1]
            orthogonal_part = (
                adjoint_state[index * width + lane] - values[column] * projection / squared_norm
            )
            gradient[first_row + lane, column] += 2.0 * orthogonal_part / math.sqrt(squared_norm)
