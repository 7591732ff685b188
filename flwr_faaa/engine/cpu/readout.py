"""Kernel functions that compute outputs from a block of states, and seed the adjoint state."""

from typing import Any, NamedTuple

from flwr_faaa.engine.cpu.blocks import clear_buffer
from flwr_faaa.engine.cpu.rotations import get_lane_signs, get_vector_sign
from flwr_faaa.engine.cpu.simd import (
    LANES,
    fma,
    get_pointer,
    inline,
    load,
    permute_xor,
    select_equal,
    splat,
    store,
    sum_lanes,
)

_MAX_MASKED_BINS = 8


class BlockOutputs(NamedTuple):
    """A block's rows of the outputs, or of the loss's gradient by them."""

    pointer: Any
    row_count: int
    output_count: int
    sums: Any
    """Scratch memory: a vector for each output if the block has eight rows, and else one."""


@inline
def _load_probability(state: Any, position: int, imaginary_offset: int) -> Any:
    probability = load(state, position) * load(state, position)
    if imaginary_offset:
        return fma(
            load(state, position + imaginary_offset),
            load(state, position + imaginary_offset),
            probability,
        )
    return probability


@inline
def read_probabilities(state: Any, size: int, width: int, bins: Any, block: BlockOutputs) -> None:
    """Write each row's probabilities, summed by bin."""
    outputs, row_count, output_count, sums = block
    imaginary_offset, bin_pointer = size - len(bins) * width, get_pointer(bins)
    if width > 1:
        if output_count == 2:  # two classes are common enough to be summed in registers
            low = high = splat(0.0)
            for index in range(len(bins)):
                probability = _load_probability(state, index * LANES, imaginary_offset)
                part = probability * splat(bin_pointer[index])
                low, high = low + (probability - part), high + part
            store(sums, 0, low)
            store(sums, LANES, high)
        else:
            clear_buffer(sums, output_count * LANES)
            for index in range(len(bins)):
                position = int(bin_pointer[index]) * LANES
                store(
                    sums,
                    position,
                    load(sums, position)
                    + _load_probability(state, index * LANES, imaginary_offset),
                )
        for index in range(output_count):
            for lane in range(row_count):
                outputs[lane * output_count + index] = sums[index * LANES + lane]
    elif output_count <= _MAX_MASKED_BINS:
        for index in range(output_count):
            bin_sum = splat(0.0)
            for position in range(len(bins) // LANES):
                probability = _load_probability(state, position * LANES, imaginary_offset)
                bin_sum = bin_sum + select_equal(
                    load(bin_pointer, position * LANES), splat(index), probability
                )
            outputs[index] = sum_lanes(bin_sum)
    else:
        for index in range(output_count):
            outputs[index] = 0.0
        for position in range(len(bins) // LANES):
            store(sums, 0, _load_probability(state, position * LANES, imaginary_offset))
            for lane in range(LANES):
                outputs[int(bin_pointer[position * LANES + lane])] += sums[lane]


@inline
def seed_from_probabilities(
    adjoint_state: Any, state: Any, size: int, width: int, bins: Any, block: BlockOutputs
) -> None:
    """Write half the loss's gradient by the state, given its gradient by the bins."""
    output_gradients, row_count, output_count, sums = block
    real_size, bin_pointer = len(bins) * width, get_pointer(bins)
    if width > 1:
        for index in range(output_count):
            for lane in range(LANES):
                sums[index * LANES + lane] = (
                    output_gradients[lane * output_count + index] if lane < row_count else 0.0
                )
        # Probabilities sum to one, so only differences matter; this zeroes the last bin.
        last = load(sums, (output_count - 1) * LANES)
        for index in range(len(bins)):
            store(adjoint_state, index * LANES, load(sums, int(bin_pointer[index]) * LANES) - last)
    else:
        for index in range(len(bins)):
            adjoint_state[index] = output_gradients[int(bin_pointer[index])]
    for index in range(real_size // LANES):
        position = index * LANES
        gradient = load(adjoint_state, position)
        store(adjoint_state, position, gradient * load(state, position))
        if size > real_size:
            store(adjoint_state, position + real_size, gradient * load(state, position + real_size))


@inline
def read_expectations(state: Any, size: int, width: int, terms: Any, block: BlockOutputs) -> None:
    """Write each row's expectation values."""
    outputs, row_count, output_count, sums = block
    for index in range(row_count * output_count):
        outputs[index] = 0.0
    for index in range(len(terms)):
        term, accumulator = terms[index], splat(0.0)
        x, z = term.x * width, term.z * width
        for vector in range(size // LANES):
            values = partners = load(state, vector * LANES)
            if x:
                partners = permute_xor(load(state, vector * LANES ^ (x & -LANES)), x)
            accumulator = fma(values * get_vector_sign(vector * LANES, z), partners, accumulator)
        accumulator = accumulator * get_lane_signs(z, term.coefficient)
        if width == 1:
            outputs[term.output] += sum_lanes(accumulator)
        else:
            store(sums, 0, accumulator)
            for lane in range(row_count):
                outputs[lane * output_count + term.output] += sums[lane]


@inline
def seed_from_expectations(
    adjoint_state: Any, state: Any, size: int, width: int, terms: Any, block: BlockOutputs
) -> None:
    """Write half the loss's gradient by the state, given its gradient by the expectation values."""
    output_gradients, row_count, output_count, sums = block
    clear_buffer(adjoint_state, size)
    for index in range(len(terms)):
        term = terms[index]
        x, z = term.x * width, term.z * width
        for lane in range(LANES):
            row = lane & (width - 1)
            sums[lane] = (
                output_gradients[row * output_count + term.output] if row < row_count else 0.0
            )
        scale = load(sums, 0) * get_lane_signs(z, term.coefficient)
        for vector in range(size // LANES):
            offset = vector * LANES
            partners = load(state, offset ^ (x & -LANES))
            if x & (LANES - 1):
                partners = permute_xor(partners, x)
            factor = scale * get_vector_sign(offset, z)
            store(adjoint_state, offset, fma(factor, partners, load(adjoint_state, offset)))
