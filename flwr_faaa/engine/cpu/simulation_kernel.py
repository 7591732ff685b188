"""The one kernel that simulates and differentiates every circuit."""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from flwr_faaa.engine.cpu import blocks, dense, diagonal, readout, tiling
from flwr_faaa.engine.cpu.blocks import TILE_SIZE
from flwr_faaa.engine.cpu.rotations import (
    FACTORS_SIZE,
    apply_rotations,
    compute_factors,
    run_adjoint_pass,
)
from flwr_faaa.engine.cpu.simd import (
    LANES,
    align_pointer,
    cast_to_int_pointer,
    compile_kernel,
    get_pointer,
    load,
    offset_pointer,
    sum_lanes,
)
from flwr_faaa.engine.cpu.tape_evaluation import (
    ADJOINT,
    SLOT_SIZE,
    backpropagate_tape,
    collect_gradients,
    evaluate_tape,
)
from flwr_faaa.engine.ir.readout import TERM_DTYPE
from flwr_faaa.engine.ir.scheduling import SCHEDULED_ROTATION_DTYPE
from flwr_faaa.engine.ir.tape import INPUT, NODE_DTYPE, WEIGHT

MODE_EVOLVE, MODE_READ, MODE_VJP, MODE_ROW_VJP, MODE_ROW_VJP_AND_READ = range(5)
"""What follows the rotations: nothing; the readout; or the adjoint pass, with the gradient by the
weights summed over the rows, or for each row. The last mode also overwrites the loss's gradient in
`outputs` with the outputs."""

_ZERO = np.int64(0)  # Numba would compile a function once more for a plain 0


class KernelProgram(NamedTuple):
    """A program and its readout, laid out for one number of rows."""

    nodes: np.ndarray
    rotations: np.ndarray
    amplitude_indices: np.ndarray
    bins: np.ndarray
    """A `BinReadout`'s bins as floats; [NaN] for a `PauliReadout`."""
    terms: np.ndarray
    segments: np.ndarray
    """See `tiling.plan_segments`."""
    block_size: int
    """Values per block."""
    width: int
    """Rows per block."""
    dense_start: int
    """The rotations from this index on are applied as one matrix."""


class KernelPass(NamedTuple):
    """Apply rotations `start` to `stop`; a VJP mode then inverts them to `adjoint_start`."""

    mode: int
    start: int
    stop: int
    adjoint_start: int


class KernelBuffers(NamedTuple):
    """The arrays of one call. An empty array is absent."""

    inputs: np.ndarray
    weights: np.ndarray
    source_states: np.ndarray
    """The states before rotation `start`; if absent, they are initialized."""
    target_states: np.ndarray
    """Receives the states after the last rotation."""
    outputs: np.ndarray
    """Receives the outputs; in a VJP mode, holds the loss's gradient by them."""
    input_gradient: np.ndarray
    """Shape (rows, inputs); added to."""
    weight_gradient: np.ndarray
    """A row for each job in MODE_VJP; a row for each input row, added to, in MODE_ROW_VJP."""


def get_workspace_size(program: KernelProgram, output_count: int) -> int:
    """The length of the kernel's `workspace`."""
    is_dense = program.dense_start < len(program.rotations)
    block_count = 2 + is_dense * 2 * program.block_size // TILE_SIZE
    sum_count = max(1, output_count) if program.width > 1 else 1
    tables = len(program.nodes) * SLOT_SIZE + len(program.rotations) * FACTORS_SIZE
    tables += tiling.BUFFER_SIZE if len(program.segments) else 0
    return (
        (2 + sum_count) * LANES + diagonal.SCRATCH_SIZE + tables + block_count * program.block_size
    )


def _simulate_blocks(
    program: KernelProgram,
    kernel_pass: KernelPass,
    buffers: KernelBuffers,
    workspace: Any,
    job: int,
    job_count: int,
) -> bool:
    """Run share `job` of the blocks of rows. False if a value is not finite."""
    nodes, rotations, amplitude_indices, bins, terms, segments, size, width, _ = program
    dense_start = program.dense_start
    mode, start, stop, adjoint_start = kernel_pass
    inputs, weights, source, target, outputs, input_gradient, weight_gradient = buffers
    output_count, input_pointer = outputs.shape[1], get_pointer(inputs)
    row_offsets = cast_to_int_pointer(get_pointer(workspace))
    scratch = align_pointer(offset_pointer(get_pointer(workspace), LANES))
    slots = offset_pointer(scratch, diagonal.SCRATCH_SIZE)
    factors = offset_pointer(slots, len(nodes) * SLOT_SIZE)
    sums = offset_pointer(factors, len(rotations) * FACTORS_SIZE)
    local_state = offset_pointer(sums, LANES * (max(1, output_count) if width > 1 else 1))
    adjoint_state = offset_pointer(local_state, size)
    matrix = tile_buffer = offset_pointer(adjoint_state, size)  # no program needs both
    outer_products = offset_pointer(matrix, size * size // TILE_SIZE)

    tiled_start = segments[0, 0] if len(segments) else len(rotations)
    has_bins = not math.isnan(bins[0])
    reads_outputs = mode in (MODE_READ, MODE_ROW_VJP_AND_READ)
    is_forward_dense = start <= dense_start < stop
    is_backward_dense = mode == MODE_VJP and dense_start < stop and not len(input_gradient)
    first_rotation, depends_on_input = min(start, adjoint_start), False
    if len(source):
        for index in range(first_rotation, stop):
            depends_on_input |= rotations[index].depends_on_input
    else:
        for index in range(len(nodes)):
            depends_on_input |= nodes[index].depends_on_input
    is_sequential = len(amplitude_indices) % LANES == 0
    for entry in range(len(amplitude_indices)):
        is_sequential &= amplitude_indices[entry, 0] == amplitude_indices[entry, 1] == entry

    block_count = (len(inputs) + width - 1) // width
    first_block = block_count * job // job_count
    for block in range(first_block, block_count * (job + 1) // job_count):
        row, is_first_block = block * width, block == first_block
        row_count = min(width, len(inputs) - row)
        for lane in range(LANES):
            row_offsets[lane] = (row + min(lane, row_count - 1)) * inputs.shape[1]
        if (is_first_block or depends_on_input) and not (
            evaluate_tape(
                nodes, slots, input_pointer, row_offsets, get_pointer(weights), is_first_block
            )
            and compute_factors(
                rotations, factors, slots, width, first_rotation, stop, is_first_block
            )
        ):
            return False
        if is_first_block and is_forward_dense:
            for part in range(size // TILE_SIZE):
                columns = offset_pointer(matrix, part * size)
                dense.write_basis_vectors(columns, size, part)
                apply_rotations(rotations, factors, columns, size, width, dense_start, stop, _ZERO)
        if is_first_block and is_backward_dense:
            blocks.clear_buffer(outer_products, size * size // TILE_SIZE)

        state = local_state
        if len(target):
            state = offset_pointer(align_pointer(get_pointer(target)), block * size)
        operand = adjoint_state if is_forward_dense else state
        if len(source):
            source_state = offset_pointer(align_pointer(get_pointer(source)), block * size)
            # Matrix products do not modify their operand, so they need no copy of it.
            if is_forward_dense and start == dense_start:
                operand = source_state
            elif is_backward_dense and start == stop:
                state = source_state
            else:
                blocks.copy_buffer(source_state, operand, size)
        elif not blocks.init_state(
            operand, size, width, amplitude_indices, is_sequential, input_pointer, row_offsets
        ):
            return False
        index = first_unapplied = start
        while index < min(dense_start, tiled_start, stop):
            if rotations[index].run_length:
                apply_rotations(
                    rotations, factors, operand, size, width, first_unapplied, index, _ZERO
                )
                diagonal.apply_diagonal_run(rotations, slots, scratch, operand, size, width, index)
                first_unapplied = index + rotations[index].run_length
            index = max(index + 1, first_unapplied)
        apply_rotations(rotations, factors, operand, size, width, first_unapplied, index, _ZERO)
        if start <= tiled_start < stop:
            tiling.apply_segments(segments, rotations, factors, operand, tile_buffer)
        if is_forward_dense:
            dense.multiply_matrix(matrix, operand, state, size, bins)

        block_outputs = readout.BlockOutputs(
            offset_pointer(get_pointer(outputs), row * output_count), row_count, output_count, sums
        )
        if mode >= MODE_VJP and has_bins:
            readout.seed_from_probabilities(adjoint_state, state, size, width, bins, block_outputs)
        elif mode >= MODE_VJP:
            readout.seed_from_expectations(adjoint_state, state, size, width, terms, block_outputs)
        if reads_outputs and has_bins:
            readout.read_probabilities(state, size, width, bins, block_outputs)
        elif reads_outputs:
            readout.read_expectations(state, size, width, terms, block_outputs)
        if mode < MODE_VJP:
            continue
        if is_backward_dense:
            last_bin = output_count - 1.0
            dense.add_outer_products(
                outer_products, adjoint_state, state, scratch, size, bins, last_bin
            )
            continue
        tiling.invert_segments(
            segments, rotations, factors, slots, state, adjoint_state, tile_buffer
        )
        run_adjoint_pass(
            rotations,
            factors,
            slots,
            state,
            adjoint_state,
            size,
            width,
            adjoint_start,
            tiled_start,
            _ZERO,
        )
        backpropagate_tape(nodes, slots)
        if mode >= MODE_ROW_VJP:
            collect_gradients(nodes, slots, WEIGHT, weight_gradient, row, row_count, width)
        if len(input_gradient):
            collect_gradients(nodes, slots, INPUT, input_gradient, row, row_count, width)
            blocks.add_amplitude_gradients(
                adjoint_state,
                width,
                amplitude_indices,
                input_pointer,
                row_offsets,
                input_gradient,
                row,
                row_count,
            )

    if is_backward_dense:
        for part in range(size // TILE_SIZE):
            dense.write_basis_vectors(local_state, size, part)
            columns = offset_pointer(outer_products, part * size)
            run_adjoint_pass(
                rotations,
                factors,
                slots,
                local_state,
                columns,
                size,
                width,
                dense_start,
                stop,
                _ZERO,
            )
        backpropagate_tape(nodes, slots)
    if mode == MODE_VJP:
        for index in range(len(weights)):
            derivative = sum_lanes(load(slots, index * SLOT_SIZE + ADJOINT)) if len(inputs) else 0.0
            if not math.isfinite(derivative):
                return False
            weight_gradient[job, index] = derivative
    return True


@cache
def get_simulation_kernel() -> Any:
    """The compiled kernel. Every array must be C-contiguous and of the declared type."""
    vector, matrix, integer = types.float64[::1], types.float64[:, ::1], types.int64
    dtypes = (NODE_DTYPE, SCHEDULED_ROTATION_DTYPE, TERM_DTYPE)
    nodes, rotations, terms = (from_dtype(dtype)[::1] for dtype in dtypes)
    program = [nodes, rotations, integer[:, ::1], vector, terms, integer[:, ::1], *[integer] * 3]
    buffers = [matrix, vector, vector, vector, matrix, matrix, matrix]
    return compile_kernel(
        _simulate_blocks,
        types.NamedTuple(program, KernelProgram),
        types.NamedUniTuple(integer, len(KernelPass._fields), KernelPass),
        types.NamedTuple(buffers, KernelBuffers),
        vector,
        integer,
        integer,
    )
