"""The compiled kernels: evolve states, differentiate an evolution, and contract cached states.

A stored state is an array of some components, and is passed by its address so that the rows of a
batch need not be contiguous. The caller keeps those arrays alive.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import typeof, types
from numba.extending import intrinsic

from flwr_faaa.engine.cpu.simd import (
    LANES,
    align_pointer,
    compile_kernel,
    fma,
    get_pointer,
    inline,
    load,
    noinline,
    offset_pointer,
    splat,
    store,
    sum_lanes,
)
from flwr_faaa.engine.density.program import STEP_DTYPE, KernelProgram

MODE_EVOLVE, MODE_EVOLVE_ADJOINT, MODE_DIFFERENTIATE = range(3)

_TILE = 256
_ROW = 16
_CONTRACTION_WIDTH = 1024  # components of four states that stay in the L1 cache
_MAX_UNCHECKPOINTED_BYTES = 4 << 20


class KernelPass(NamedTuple):
    """The steps from `start` to `stop`, and the dimensions of the workspace."""

    mode: int
    start: int
    stop: int
    state_length: int
    segment_length: int
    """The steps between two checkpoints."""
    max_factor_count: int


class KernelBuffers(NamedTuple):
    """One row for each state, except that `angles` may have one row for all."""

    angles: np.ndarray
    addresses: np.ndarray
    source_indices: np.ndarray
    """The component of the full state that each stored value is."""
    target_indices: np.ndarray
    targets: np.ndarray
    """Receives the components `target_indices` of the evolved states."""
    target_gradients: np.ndarray
    angle_gradients: np.ndarray
    """Accumulates the gradient by the angles."""
    source_gradients: np.ndarray
    """Receives the gradient by the stored values, unless it has no columns."""


def choose_segment_length(step_count: int, state_length: int) -> int:
    """Noise cannot be inverted stably, so the backward pass recomputes from √steps checkpoints."""
    if 8 * step_count * state_length <= _MAX_UNCHECKPOINTED_BYTES:
        return max(1, step_count)
    return math.isqrt(step_count) + 1


def get_workspace_size(program: KernelProgram, kernel_pass: KernelPass) -> int:
    """The number of float64 values that one call of the evolution kernel needs."""
    state_count = 1
    if kernel_pass.mode == MODE_DIFFERENTIATE:
        segment_count = (kernel_pass.stop - kernel_pass.start) // kernel_pass.segment_length + 1
        state_count += segment_count + kernel_pass.segment_length
    scratch_size = (4 + LANES + kernel_pass.max_factor_count + 1) * _TILE
    return (
        state_count * kernel_pass.state_length + scratch_size + 2 * len(program.entry_rows) + LANES
    )


def _cast_address(_: Any, address: Any) -> Any:
    pointer_type = types.CPointer(types.float64)

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer_type))

    return pointer_type(types.int64), generate


def _advance_pointer(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda _c, builder, _s, v: builder.gep(v[0], [v[1]])


_to_pointer: Any = intrinsic(_cast_address)
_offset_indices: Any = intrinsic(_advance_pointer)


@inline
def _fill_zeros(pointer: Any, start: int, stop: int) -> None:
    for offset in range(start, stop, LANES):
        store(pointer, offset, splat(0.0))


@inline
def _load_tile(state: Any, offsets: Any, is_permuted: bool, tile: Any) -> None:
    if is_permuted:
        for index in range(0, _TILE, 4):
            tile[index], tile[index + 1] = state[offsets[index]], state[offsets[index + 1]]
            tile[index + 2], tile[index + 3] = state[offsets[index + 2]], state[offsets[index + 3]]
    else:
        for index in range(0, _TILE, _ROW):
            store(tile, index, load(state, offsets[index]))
            store(tile, index + LANES, load(state, offsets[index] + LANES))


@inline
def _store_tile(state: Any, offsets: Any, is_permuted: bool, tile: Any) -> None:
    if is_permuted:
        for index in range(_TILE):
            state[offsets[index]] = tile[index]
    else:
        for index in range(0, _TILE, _ROW):
            store(state, offsets[index], load(tile, index))
            store(state, offsets[index] + LANES, load(tile, index + LANES))


@inline
def _multiply_tile(
    program: Any, matrix: int, values: Any, source: Any, target: Any, offsets: Any
) -> None:
    """target = matrix · source, with `offsets` the unpermuted table of the target."""
    starts = _offset_indices(get_pointer(program.row_starts), _ROW * matrix)
    columns, entry = get_pointer(program.entry_columns), starts[0]
    for row in range(_ROW):
        low = high = splat(0.0)
        stop = starts[row + 1]
        while entry < stop:
            value, offset = splat(values[entry]), _ROW * columns[entry]
            low = fma(value, load(source, offset), low)
            high = fma(value, load(source, offset + LANES), high)
            entry += 1
        store(target, offsets[_ROW * row], low)
        store(target, offsets[_ROW * row] + LANES, high)


@inline
def _multiply_transposed(
    program: Any,
    matrix: int,
    values: Any,
    source: Any,
    target: Any,
    state: Any,
    sums: Any,
    has_sums: bool,
) -> None:
    """target = matrixᵀ · source. With `has_sums`, add source · stateᵀ to the entries' `sums`."""
    starts = _offset_indices(get_pointer(program.column_starts), _ROW * matrix)
    order, rows = get_pointer(program.column_order), get_pointer(program.entry_rows)
    first = position = starts[0]
    for column in range(_ROW):
        low = high = splat(0.0)
        state_low, state_high = load(state, _ROW * column), load(state, _ROW * column + LANES)
        stop = starts[column + 1]
        while position < stop:
            entry = order[position]
            value, offset = splat(values[entry]), _ROW * rows[entry]
            source_low, source_high = load(source, offset), load(source, offset + LANES)
            low, high = fma(value, source_low, low), fma(value, source_high, high)
            if has_sums:
                index = LANES * (entry - first)
                total = fma(source_low, state_low, load(sums, index))
                store(sums, index, fma(source_high, state_high, total))
            position += 1
        store(target, _ROW * column, low)
        store(target, _ROW * column + LANES, high)


@noinline
def _build_matrix(
    program: Any, index: int, angles: Any, values: Any, derivatives: Any, products: Any
) -> None:
    """Set the values of a step's factors and product, and leave the partial products as tiles."""
    step, starts = program.steps[index], get_pointer(program.row_starts)
    terms, columns = get_pointer(program.entry_terms), get_pointer(program.entry_columns)
    _fill_zeros(products, 0, _TILE)
    for row in range(_ROW):
        products[(_ROW + 1) * row] = 1.0
    for factor in range(step.first_factor, step.product):
        column = program.angle_columns[factor]
        angle = angles[column] if column >= 0 else 0.0
        cosine, sine = math.cos(angle), math.sin(angle)
        for entry in range(starts[_ROW * factor], starts[_ROW * (factor + 1)]):
            cosine_term, sine_term = terms[3 * entry + 1], terms[3 * entry + 2]
            values[entry] = terms[3 * entry] + cosine * cosine_term + sine * sine_term
            derivatives[entry] = cosine * sine_term - sine * cosine_term
        target = offset_pointer(products, _TILE)
        _multiply_tile(
            program, factor, values, products, target, get_pointer(program.offset_tables)
        )
        products = target
    rows = get_pointer(program.entry_rows)
    for entry in range(starts[_ROW * step.product], starts[_ROW * (step.product + 1)]):
        values[entry] = products[_ROW * rows[entry] + columns[entry]]


@inline
def _get_next_tile(base: int, tile_mask: int) -> int:
    return ((base | tile_mask) + 1) & ~tile_mask


@inline
def _get_offset_tables(program: Any, step: Any) -> Any:
    tables = get_pointer(program.offset_tables)
    return (
        _offset_indices(tables, _TILE * step.source_table),
        _offset_indices(tables, _TILE * step.target_table),
    )


@noinline
def _apply_step(
    program: Any, index: int, values: Any, source: Any, target: Any, tiles: Any
) -> None:
    """`target` may be `source`."""
    step = program.steps[index]
    source_offsets, target_offsets = _get_offset_tables(program, step)
    is_permuted, base = step.source_table != step.target_table, 0
    _fill_zeros(source, step.source_length, step.target_length)
    while base < step.target_length:
        _load_tile(offset_pointer(source, base), source_offsets, is_permuted, tiles)
        _multiply_tile(
            program, step.product, values, tiles, offset_pointer(target, base), target_offsets
        )
        base = _get_next_tile(base, step.tile_mask)


@noinline
def _apply_adjoint(
    program: Any, index: int, values: Any, adjoint: Any, state: Any, has_sums: bool, tiles: Any
) -> None:
    """Move `adjoint` before the step. With `has_sums`, also sum the gradient by its matrix."""
    step, result = program.steps[index], offset_pointer(tiles, _TILE)
    state_tile, sums = offset_pointer(tiles, 2 * _TILE), offset_pointer(tiles, 4 * _TILE)
    source_offsets, target_offsets = _get_offset_tables(program, step)
    is_permuted, base = step.source_table != step.target_table, 0
    while base < step.target_length:
        _load_tile(offset_pointer(adjoint, base), target_offsets, False, tiles)
        if has_sums:
            _load_tile(offset_pointer(state, base), source_offsets, is_permuted, state_tile)
            _multiply_transposed(
                program, step.product, values, tiles, result, state_tile, sums, True
            )
        else:
            _multiply_transposed(program, step.product, values, tiles, result, tiles, sums, False)
        _store_tile(offset_pointer(adjoint, base), source_offsets, is_permuted, result)
        base = _get_next_tile(base, step.tile_mask)


@noinline
def _differentiate_step(
    program: Any,
    index: int,
    angles: Any,
    values: Any,
    adjoint: Any,
    state: Any,
    gradients: Any,
    tiles: Any,
) -> None:
    """Move `adjoint` before the step, whose input was `state`, and add to its angles' gradients."""
    step, starts = program.steps[index], get_pointer(program.row_starts)
    if program.angle_columns[step.first_factor] < 0:
        _apply_adjoint(program, index, values, adjoint, state, False, tiles)
        return
    rows, columns = get_pointer(program.entry_rows), get_pointer(program.entry_columns)
    sums, products = offset_pointer(tiles, 4 * _TILE), offset_pointer(tiles, (4 + LANES) * _TILE)
    derivatives = offset_pointer(values, len(program.entry_rows))
    first, stop = starts[_ROW * step.product], starts[_ROW * (step.product + 1)]
    _fill_zeros(sums, 0, LANES * (stop - first))
    _apply_adjoint(program, index, values, adjoint, state, True, tiles)

    # Backpropagate the gradient by the product through its factors.
    _build_matrix(program, index, angles, values, derivatives, products)
    gradient, spare = tiles, offset_pointer(tiles, _TILE)
    _fill_zeros(gradient, 0, _TILE)
    for entry in range(first, stop):
        gradient[_ROW * rows[entry] + columns[entry]] = sum_lanes(
            load(sums, LANES * (entry - first))
        )
    for factor in range(step.product - 1, step.first_factor - 1, -1):
        product = offset_pointer(products, _TILE * (factor - step.first_factor))
        total = splat(0.0)
        for entry in range(starts[_ROW * factor], starts[_ROW * (factor + 1)]):
            row, column = _ROW * rows[entry], _ROW * columns[entry]
            low = load(gradient, row) * load(product, column)
            both = fma(load(gradient, row + LANES), load(product, column + LANES), low)
            total = fma(splat(derivatives[entry]), both, total)
        gradients[program.angle_columns[factor]] += sum_lanes(total)
        if factor > step.first_factor:
            _multiply_transposed(program, factor, values, gradient, spare, gradient, sums, False)
            gradient, spare = spare, gradient


@inline
def _scatter_state(source: Any, indices: Any, state: Any, state_length: int) -> None:
    _fill_zeros(state, 0, state_length)
    pointer = get_pointer(indices)
    for position in range(len(indices)):
        state[pointer[position]] = source[position]


@inline
def _gather_state(state: Any, indices: Any, target: Any) -> None:
    pointer = get_pointer(indices)
    for position in range(len(indices)):
        target[position] = state[pointer[position]]


@inline
def _get_row(matrix: Any, row: int) -> Any:
    return offset_pointer(get_pointer(matrix), row * matrix.shape[1])


@inline
def _differentiate_state(
    program: Any,
    kernel_pass: Any,
    buffers: Any,
    row: int,
    angles: Any,
    values: Any,
    states: Any,
    tiles: Any,
) -> None:
    """`states` holds the first checkpoint, then room for the others, a segment and the adjoint."""
    start, stop = kernel_pass.start, kernel_pass.stop
    length, segment_length = kernel_pass.state_length, kernel_pass.segment_length
    last_segment = max(0, stop - start - 1) // segment_length
    for index in range(last_segment * segment_length):
        source = offset_pointer(states, length * -(-index // segment_length))
        target = offset_pointer(states, length * (index // segment_length + 1))
        _apply_step(program, start + index, values, source, target, tiles)
    adjoint = offset_pointer(states, length * (last_segment + segment_length + 1))
    _scatter_state(_get_row(buffers.target_gradients, row), buffers.target_indices, adjoint, length)
    for segment in range(last_segment, -1, -1):
        first, state = start + segment * segment_length, offset_pointer(states, length * segment)
        count = min(segment_length, stop - first)
        # The segment's states overwrite the later checkpoints, which are no longer needed.
        for index in range(count):
            target = offset_pointer(state, length)
            _apply_step(program, first + index, values, state, target, tiles)
            state = target
        if segment == last_segment:
            _gather_state(state, buffers.target_indices, _get_row(buffers.targets, row))
        gradients = _get_row(buffers.angle_gradients, row)
        for index in range(first + count - 1, first - 1, -1):
            state = offset_pointer(state, -length)
            _differentiate_step(program, index, angles, values, adjoint, state, gradients, tiles)
    if buffers.source_gradients.shape[1]:
        _gather_state(adjoint, buffers.source_indices, _get_row(buffers.source_gradients, row))


def _run_pass(
    program: Any, kernel_pass: Any, buffers: Any, workspace: Any, first_row: int, stop_row: int
) -> None:
    start, stop, length = kernel_pass.start, kernel_pass.stop, kernel_pass.state_length
    values = get_pointer(workspace)
    derivatives = offset_pointer(values, len(program.entry_rows))
    tiles = align_pointer(offset_pointer(derivatives, len(program.entry_rows)))
    products = offset_pointer(tiles, (4 + LANES) * _TILE)
    state = offset_pointer(products, (kernel_pass.max_factor_count + 1) * _TILE)
    for row in range(first_row, stop_row):
        angles = _get_row(buffers.angles, min(row, len(buffers.angles) - 1))
        for index in range(start, stop):
            if row == first_row or program.steps[index].depends_on_input:
                _build_matrix(program, index, angles, values, derivatives, products)
        _scatter_state(_to_pointer(buffers.addresses[row]), buffers.source_indices, state, length)
        if kernel_pass.mode == MODE_DIFFERENTIATE:
            _differentiate_state(program, kernel_pass, buffers, row, angles, values, state, tiles)
            continue
        for index in range(start, stop):
            if kernel_pass.mode == MODE_EVOLVE:
                _apply_step(program, index, values, state, state, tiles)
            else:
                _apply_adjoint(
                    program, start + stop - 1 - index, values, state, state, False, tiles
                )
        _gather_state(state, buffers.target_indices, _get_row(buffers.targets, row))


def _contract_states(
    addresses: Any, vectors: Any, coefficients: Any, is_transposed: bool, first: int, stop: int
) -> None:
    """With S the matrix of stored states, add S · vectorsᵀ to rows `first:stop` of `coefficients`.

    If `is_transposed`, add coefficientsᵀ · S to columns `first:stop` of `vectors` instead.
    """
    first_row, stop_row = (0, len(addresses)) if is_transposed else (first, stop)
    first_column, stop_column = (first, stop) if is_transposed else (0, vectors.shape[1])
    last = stop_row - 1
    for left in range(first_column, stop_column, _CONTRACTION_WIDTH):
        right = min(left + _CONTRACTION_WIDTH, stop_column)
        for row in range(first_row, stop_row, 4):
            a, b = _to_pointer(addresses[row]), _to_pointer(addresses[min(row + 1, last)])
            c = _to_pointer(addresses[min(row + 2, last)])
            d = _to_pointer(addresses[min(row + 3, last)])
            for output in range(len(vectors)):
                vector = _get_row(vectors, output)
                if is_transposed:
                    ka = splat(coefficients[row, output])
                    kb = splat(coefficients[row + 1, output] if row + 1 <= last else 0.0)
                    kc = splat(coefficients[row + 2, output] if row + 2 <= last else 0.0)
                    kd = splat(coefficients[row + 3, output] if row + 3 <= last else 0.0)
                    for i in range(left, right, LANES):
                        total = fma(kb, load(b, i), fma(ka, load(a, i), load(vector, i)))
                        store(vector, i, fma(kd, load(d, i), fma(kc, load(c, i), total)))
                    continue
                ka = kb = kc = kd = splat(0.0)
                for i in range(left, right, LANES):
                    value = load(vector, i)
                    ka, kb = fma(value, load(a, i), ka), fma(value, load(b, i), kb)
                    kc, kd = fma(value, load(c, i), kc), fma(value, load(d, i), kd)
                totals = (sum_lanes(ka), sum_lanes(kb), sum_lanes(kc), sum_lanes(kd))
                for lane in range(min(4, stop_row - row)):
                    coefficients[row + lane, output] += totals[lane]


@cache
def get_evolution_kernel() -> Any:
    """`kernel(program, kernel_pass, buffers, workspace, first_row, stop_row)`."""
    indices, matrix = np.empty(0, np.int64), np.empty((0, 0))
    steps, tables = np.empty(0, STEP_DTYPE), np.empty((0, 0), np.int64)
    arguments = (
        KernelProgram._make([steps, tables, *[indices] * 6, matrix]),
        KernelPass._make([0] * 6),
        KernelBuffers._make([matrix, *[indices] * 3, *[matrix] * 4]),
        np.empty(0),
    )
    return compile_kernel(_run_pass, *map(typeof, arguments), types.int64, types.int64)


@cache
def get_contraction_kernel() -> Any:
    """`kernel(addresses, vectors, coefficients, is_transposed, first, stop)`."""
    matrix, integer = types.float64[:, ::1], types.int64
    return compile_kernel(
        _contract_states, integer[::1], matrix, matrix, types.boolean, integer, integer
    )
