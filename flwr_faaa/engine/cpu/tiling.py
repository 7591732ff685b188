"""Applies the trained rotations of a large state to one cache-sized tile at a time.

A tile is a coset (see `ir.cosets`). It is copied to a contiguous buffer, because addresses that
differ by powers of two would evict each other.
"""

from typing import Any, NamedTuple

import numpy as np

from flwr_faaa.engine.cpu.blocks import copy_buffer
from flwr_faaa.engine.cpu.rotations import apply_rotations, run_adjoint_pass
from flwr_faaa.engine.cpu.simd import inline, noinline, offset_pointer
from flwr_faaa.engine.ir.cosets import (
    Span,
    extend_basis,
    list_sums,
    pack_parities,
    partition_rotations,
)
from flwr_faaa.engine.ir.scheduling import Schedule

MIN_INDEX_BITS = 19
"""Smaller states and their adjoints stay in the last-level cache."""

_TILE_BITS = 14
_RUN_BITS = 6  # contiguous values
_TILE_LENGTH, _RUN_LENGTH = 1 << _TILE_BITS, 1 << _RUN_BITS
_RUNS_PER_TILE = _TILE_LENGTH // _RUN_LENGTH
BUFFER_SIZE = 2 * _TILE_LENGTH


class _IndexedMasks(NamedTuple):
    x: int
    z: int
    position: int


def plan_segments(schedule: Schedule, index_bits: int) -> np.ndarray:
    """Reorder the trained rotations in place, with masks in the coordinates of their tiles.

    Returns a row for each segment: its first rotation, its end, the offset of each contiguous run
    in a tile, and the origin of each tile. It has no rows if the state needs no tiles.
    """
    start, trained = schedule.encoding_length, schedule.rotations[schedule.encoding_length :]
    if index_bits < MIN_INDEX_BITS or schedule.is_reordered or not len(trained):
        return np.empty((0, 0), np.int64)
    units, segments, original = [1 << bit for bit in range(index_bits)], [], trained.copy()
    masks = [_IndexedMasks(x, z, i) for i, (x, z, *_) in enumerate(original.tolist())]
    for basis, part in partition_rotations(masks, units[:_RUN_BITS], _TILE_BITS):
        tile = Span(extend_basis(basis, units, _TILE_BITS))
        vectors = extend_basis(tile.basis, units, index_bits)
        records = original[[rotation.position for rotation in part]]
        records["x"] = [tile.compute_coordinates(rotation.x) for rotation in part]
        records["z"] = [pack_parities(vectors, rotation.z) for rotation in part]
        schedule.rotations[start : start + len(part)] = records
        offsets = list_sums(vectors[_RUN_BITS:_TILE_BITS]) + list_sums(vectors[_TILE_BITS:])
        segments.append([start, start + len(part), *offsets])
        start += len(part)
    return np.array(segments, np.int64)


@inline
def _copy_tile(segment: Any, tile: int, state: Any, buffer: Any, is_gather: bool) -> None:
    for run in range(_RUNS_PER_TILE):
        in_state = offset_pointer(state, segment[2 + _RUNS_PER_TILE + tile] ^ segment[2 + run])
        in_buffer = offset_pointer(buffer, run * _RUN_LENGTH)
        if is_gather:
            copy_buffer(in_state, in_buffer, _RUN_LENGTH)
        else:
            copy_buffer(in_buffer, in_state, _RUN_LENGTH)


@noinline
def apply_segments(segments: Any, rotations: Any, factors: Any, state: Any, buffer: Any) -> None:
    """Apply every segment. `buffer` holds `BUFFER_SIZE` values."""
    size, width = np.int64(_TILE_LENGTH), np.int64(1)
    for index in range(len(segments)):
        segment = segments[index]
        for tile in range(len(segment) - 2 - _RUNS_PER_TILE):
            _copy_tile(segment, tile, state, buffer, np.True_)
            apply_rotations(
                rotations, factors, buffer, size, width, segment[0], segment[1], tile * size
            )
            _copy_tile(segment, tile, state, buffer, np.False_)


@noinline
def invert_segments(
    segments: Any,
    rotations: Any,
    factors: Any,
    slots: Any,
    state: Any,
    adjoint_state: Any,
    buffer: Any,
) -> None:
    """`run_adjoint_pass` over every segment."""
    size, width = np.int64(_TILE_LENGTH), np.int64(1)
    adjoint_buffer = offset_pointer(buffer, size)
    for reverse_index in range(len(segments)):
        segment = segments[len(segments) - 1 - reverse_index]
        start, stop = segment[0], segment[1]
        for tile in range(len(segment) - 2 - _RUNS_PER_TILE):
            _copy_tile(segment, tile, state, buffer, np.True_)
            _copy_tile(segment, tile, adjoint_state, adjoint_buffer, np.True_)
            run_adjoint_pass(
                rotations,
                factors,
                slots,
                buffer,
                adjoint_buffer,
                size,
                width,
                start,
                stop,
                tile * size,
            )
            _copy_tile(segment, tile, state, buffer, np.False_)
            _copy_tile(segment, tile, adjoint_state, adjoint_buffer, np.False_)
