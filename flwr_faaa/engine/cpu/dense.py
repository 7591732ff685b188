"""Kernel functions for many small states that all pass through the same gates.

The gates are applied once, to the basis vectors, and the resulting matrix to the rows. For the
gradient, the rows' outer products of adjoint state and state are summed, and the gates inverted
once, on that sum. A matrix is a sequence of blocks, each holding eight of its columns as rows.
"""

from typing import Any

import numpy as np

from flwr_faaa.engine.cpu.blocks import TILE_SIZE, clear_buffer
from flwr_faaa.engine.cpu.simd import (
    LANES,
    fma,
    get_pointer,
    inline,
    load,
    offset_pointer,
    splat,
    store,
    transpose,
)

_TILE_ROWS = np.arange(0, TILE_SIZE, LANES)


@inline
def write_basis_vectors(state: Any, size: int, block: int) -> None:
    clear_buffer(state, size)
    for lane in range(LANES):
        state[block * TILE_SIZE + lane * (LANES + 1)] = 1.0


@inline
def _add_product(
    out: Any, columns: Any, vectors: Any, size: int, bins: Any, skipped_bin: float
) -> None:
    """Add eight `vectors`, weighted by the lanes of `columns`, to `out` outside `skipped_bin`."""
    for first in (0, 4):  # all eight would take every register of AVX2
        half = offset_pointer(vectors, first * LANES)
        a, b, c, d = load(half, 0), load(half, 8), load(half, 16), load(half, 24)
        for index in range(size // LANES):
            if get_pointer(bins)[index & (len(bins) - 1)] != skipped_bin:
                weights = offset_pointer(columns, index * LANES + first)
                total = fma(splat(weights[0]), a, load(out, index * LANES))
                total = fma(splat(weights[2]), c, fma(splat(weights[1]), b, total))
                store(out, index * LANES, fma(splat(weights[3]), d, total))


@inline
def multiply_matrix(matrix: Any, state: Any, out: Any, size: int, bins: Any) -> None:
    clear_buffer(out, size)
    for block in range(size // TILE_SIZE):
        columns = offset_pointer(matrix, block * size)
        _add_product(out, columns, offset_pointer(state, block * TILE_SIZE), size, bins, np.nan)


@inline
def add_outer_products(
    matrix: Any,
    adjoint_state: Any,
    state: Any,
    scratch: Any,
    size: int,
    bins: Any,
    skipped_bin: float,
) -> None:
    """The adjoint state must be zero in `skipped_bin`, which is NaN for none."""
    for block in range(size // TILE_SIZE):
        transpose(offset_pointer(state, block * TILE_SIZE), get_pointer(_TILE_ROWS), scratch)
        _add_product(
            offset_pointer(matrix, block * size), adjoint_state, scratch, size, bins, skipped_bin
        )
