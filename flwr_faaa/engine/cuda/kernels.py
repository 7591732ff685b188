"""The CUDA kernels. No kernel uses atomics, so the order of every sum is fixed.

A row's results never depend on the other rows, so a batch can be split between any tiles.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba_cuda_mlir import cuda
from numba_cuda_mlir.cuda.experimental import nounroll, unroll

from flwr_faaa.engine.cuda.arguments import (
    DEPENDS_ON_INPUT,
    GROUP_SIZE,
    NODE_SIZE,
    REGISTER_BITS,
    REGISTER_COUNT,
    SIGN_SHIFT,
    WARP_BITS,
    AdjointBuffers,
    AmplitudeInputs,
    AngleBuffers,
    Indices,
    Ranges,
    SeedBuffers,
    SegmentBuffers,
    SegmentTables,
    StateBuffers,
    TapeGradients,
    TapeTables,
    TapeUses,
    Teams,
    Terms,
)
from flwr_faaa.engine.ir import tape

_ALL_LANES = 0xFFFFFFFF

# A thread's registers hold values of the state, then those of its adjoint, then a derivative.
_ADJOINT = REGISTER_COUNT
_DERIVATIVE = 2 * REGISTER_COUNT
_REGISTER_FILE_SIZE = _DERIVATIVE + 1

device_function: Any = cuda.jit(device=True, inline="always")

_evaluate_function = cuda.jit(device=True)(tape.evaluate_function)


@device_function
def _get_global_thread() -> int:
    return np.int64(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x


@device_function
def _sum_lanes(value: Any, lane_bits: int) -> Any:
    """The sum over each aligned set of 2^`lane_bits` lanes. Every lane of a warp must call it."""
    for bit in unroll(range(WARP_BITS)):
        if bit < lane_bits:
            value += cuda.shfl_xor_sync(_ALL_LANES, value, 1 << bit)
    return value


@device_function
def _get_tile_index(base: int, groups: Any, group: int, register: int) -> Any:
    index = base
    for bit in unroll(range(REGISTER_BITS)):
        if register >> bit & 1:
            index ^= groups[group * GROUP_SIZE + 2 + bit]
    return np.uint32(index)


def _create_rotation(masks: range, is_adjoint: bool) -> Any:
    """A device function that applies the rotation `word`, whose X mask is in `masks`.

    Registers need constant indices, so each mask has its own code, behind a binary search.
    """
    if len(masks) > 1:
        lower = _create_rotation(masks[: len(masks) // 2], is_adjoint)
        upper = _create_rotation(masks[len(masks) // 2 :], is_adjoint)
        threshold = masks[len(masks) // 2]

        def dispatch(registers: Any, word: int, cosine: Any, sine: Any, sign: Any) -> None:
            if np.int32(word & REGISTER_COUNT - 1) < np.int32(threshold):
                lower(registers, word, cosine, sine, sign)
            else:
                upper(registers, word, cosine, sine, sign)

        return device_function(dispatch)
    mask = masks[0]

    def rotate(registers: Any, word: int, cosine: Any, sine: Any, sign: Any) -> None:
        for low in unroll(range(REGISTER_COUNT)):
            high = low ^ mask
            if low < high:
                is_negative = np.int32(word & 1 << SIGN_SHIFT + low) != np.int32(0)
                signed_sine = -sine if is_negative else sine
                a, b = registers[low], registers[high]
                registers[low] = cosine * a + signed_sine * b
                registers[high] = cosine * b - signed_sine * a
                if is_adjoint:
                    p, q = registers[_ADJOINT + low], registers[_ADJOINT + high]
                    registers[_DERIVATIVE] += (-sign if is_negative else sign) * (p * b - q * a)
                    registers[_ADJOINT + low] = cosine * p + signed_sine * q
                    registers[_ADJOINT + high] = cosine * q - signed_sine * p

    return device_function(rotate)


def _create_segment_kernel(real: Any, is_adjoint: bool) -> Callable[..., None]:
    """Applies a segment to one tile per block; or inverts it on the state and its adjoint."""
    step = -1 if is_adjoint else 1
    rotate = _create_rotation(range(1, REGISTER_COUNT), is_adjoint)

    def apply_segment(
        segment: SegmentTables, buffers: SegmentBuffers, adjoint: AdjointBuffers
    ) -> None:
        tile = cuda.shared.array(0, real)
        registers = cuda.local.array(_REGISTER_FILE_SIZE, real)
        thread, thread_count = cuda.threadIdx.x, cuda.blockDim.x
        tile_size = thread_count << REGISTER_BITS
        value_count = buffers.row_count << buffers.index_bits
        live_bits = buffers.index_bits - segment.idle_bits
        row_thread_bits = live_bits - REGISTER_BITS
        row = _get_global_thread() >> row_thread_bits
        row_thread = np.int32(_get_global_thread() - (row << row_thread_bits))
        lane_bits = np.int32(min(row_thread_bits, WARP_BITS))
        is_writer = row < buffers.row_count and row_thread & (1 << lane_bits) - 1 == 0
        first_factor = min(row, buffers.row_count - 1) * (buffers.slot_count + 1) * 2
        part_bits = buffers.index_bits - REGISTER_BITS - lane_bits
        first_derivative = (row * buffers.slot_count << part_bits) + (row_thread >> lane_bits)

        tile_number_bits = max(live_bits - buffers.tile_bits, 0)
        origin = np.int64(cuda.blockIdx.x) >> tile_number_bits
        origin <<= max(buffers.index_bits, buffers.tile_bits)
        origin ^= segment.offsets[REGISTER_COUNT + thread]
        for bit in range(tile_number_bits):
            if cuda.blockIdx.x >> bit & 1:
                origin ^= segment.offsets[REGISTER_COUNT + thread_count + bit]
        for register in unroll(range(REGISTER_COUNT)):
            index = min(origin ^ segment.offsets[register], value_count - 1)
            registers[register] = buffers.source[index]
            if is_adjoint:
                registers[_ADJOINT + register] = adjoint.states[index]
        for register in unroll(range(REGISTER_COUNT)):
            tile[np.uint32(register * thread_count + thread)] = registers[register]
            if is_adjoint:
                tile[np.uint32(register * thread_count + thread + tile_size)] = registers[
                    _ADJOINT + register
                ]

        for group_number in nounroll(range(segment.group_count)):
            group = segment.group_count - 1 - group_number if is_adjoint else group_number
            start, stop = segment.groups[group * GROUP_SIZE], segment.groups[group * GROUP_SIZE + 1]
            base = segment.thread_bases[group * thread_count + thread]
            # Each rotation's operands are loaded while the previous rotation runs.
            next_slot = stop - 1 if is_adjoint else start
            next_word, next_z = (
                buffers.operations[2 * next_slot],
                buffers.operations[2 * next_slot + 1],
            )
            next_cosine = buffers.factors[first_factor + 2 * next_slot]
            next_sine = buffers.factors[first_factor + 2 * next_slot + 1]
            cuda.syncthreads()
            for register in unroll(range(REGISTER_COUNT)):
                cell = _get_tile_index(base, segment.groups, group, register)
                registers[register] = tile[cell]
                if is_adjoint:
                    registers[_ADJOINT + register] = tile[np.uint32(cell + tile_size)]

            for _ in nounroll(range(stop - start)):
                slot, word, cosine = next_slot, next_word, next_cosine
                sign = real(
                    np.int32(1 - 2 * (cuda.popc(np.int32(_get_global_thread() & next_z)) & 1))
                )
                sine = sign * (-next_sine if is_adjoint else next_sine)
                next_slot = max(slot + step, 0)
                next_word, next_z = (
                    buffers.operations[2 * next_slot],
                    buffers.operations[2 * next_slot + 1],
                )
                next_cosine = buffers.factors[first_factor + 2 * next_slot]
                next_sine = buffers.factors[first_factor + 2 * next_slot + 1]
                registers[_DERIVATIVE] = 0.0
                rotate(registers, word, cosine, sine, sign)
                if is_adjoint and word & adjoint.flags:
                    derivative = _sum_lanes(registers[_DERIVATIVE], lane_bits)
                    if is_writer:
                        adjoint.derivatives[first_derivative + (slot << part_bits)] = derivative

            # Loading the indices again frees their registers for the loop above.
            base = segment.thread_bases[group * thread_count + thread]
            for register in unroll(range(REGISTER_COUNT)):
                cell = _get_tile_index(base, segment.groups, group, register)
                tile[cell] = registers[register]
                if is_adjoint:
                    tile[np.uint32(cell + tile_size)] = registers[_ADJOINT + register]

        cuda.syncthreads()
        if is_adjoint and not adjoint.writes_states:
            return
        for register in unroll(range(REGISTER_COUNT)):
            index = origin ^ segment.offsets[register]
            if index < value_count:
                buffers.target[index] = tile[np.uint32(register * thread_count + thread)]
                if is_adjoint:
                    adjoint.states[index] = tile[
                        np.uint32(register * thread_count + thread + tile_size)
                    ]

    return apply_segment


@device_function
def _evaluate_node(op: int, a: float, b: float) -> tuple[float, float, float]:
    """The value of an operation, and its derivatives by `a` and by `b`."""
    if op == tape.ADD:
        return a + b, 1.0, 1.0
    if op == tape.SUB:
        return a - b, 1.0, -1.0
    if op == tape.MUL:
        return a * b, b, a
    if op == tape.DIV:
        return a / b, 1.0 / b, -a / (b * b)
    return _evaluate_function(np.int64(op), a, b)


def compute_factors(tables: TapeTables, buffers: AngleBuffers) -> None:
    """Evaluate the tape for one row per block. A non-finite leaf makes every factor NaN."""
    row, thread, thread_count = np.int64(cuda.blockIdx.x), cuda.threadIdx.x, cuda.blockDim.x
    first_node, is_finite = row * tables.node_count, 1
    for level in range(tables.level_count):
        start, stop = tables.level_starts[level], tables.level_starts[level + 1]
        for position in range(start + thread, stop, thread_count):
            node = tables.order[position]
            op, a = tables.nodes[node * NODE_SIZE], tables.nodes[node * NODE_SIZE + 1]
            if op == tape.WEIGHT:
                value = buffers.weights[a]
            elif op == tape.INPUT:
                value = buffers.inputs[row * tables.input_count + a]
            elif op == tape.CONSTANT:
                value = tables.constants[node]
            else:
                b = tables.nodes[node * NODE_SIZE + 2]
                value = _evaluate_node(
                    op, buffers.values[first_node + a], buffers.values[first_node + b]
                )[0]
            if op < tape.CONSTANT and not math.isfinite(value):
                is_finite = 0
            buffers.values[first_node + node] = value
        cuda.syncthreads()
    scale = 0.5 if cuda.syncthreads_and(np.int32(is_finite)) else math.nan
    for slot in range(thread, tables.slot_count, thread_count):
        half_angle = scale * buffers.values[first_node + buffers.slot_nodes[slot]]
        index = 2 * (row * (tables.slot_count + 1) + slot)
        buffers.factors[index] = np.cos(half_angle)
        buffers.factors[index + 1] = np.sin(half_angle)


def backpropagate_tape(tables: TapeTables, uses: TapeUses, buffers: TapeGradients) -> None:
    """Map the derivatives by the angles to those by the weights and inputs; one row per block."""
    row, thread, thread_count = np.int64(cuda.blockIdx.x), cuda.threadIdx.x, cuda.blockDim.x
    first_node = row * tables.node_count
    for level in range(tables.level_count - 1, -1, -1):
        start, stop = tables.level_starts[level], tables.level_starts[level + 1]
        for position in range(start + thread, stop, thread_count):
            node, adjoint = tables.order[position], 0.0
            if not tables.nodes[node * NODE_SIZE + 3] & buffers.flags:
                continue
            for entry in range(uses.starts[node], uses.starts[node + 1]):
                use = uses.uses[entry]
                if use < 0:
                    first_part = (row * tables.slot_count - use - 1) * buffers.part_count
                    for part in range(buffers.part_count):
                        adjoint += buffers.derivatives[first_part + part]
                else:
                    user = use >> 1
                    a = buffers.values[first_node + tables.nodes[user * NODE_SIZE + 1]]
                    b = buffers.values[first_node + tables.nodes[user * NODE_SIZE + 2]]
                    _, partial_a, partial_b = _evaluate_node(tables.nodes[user * NODE_SIZE], a, b)
                    partial = partial_b if use & 1 else partial_a
                    adjoint += buffers.adjoints[first_node + user] * partial
            buffers.adjoints[first_node + node] = adjoint
            op, column = tables.nodes[node * NODE_SIZE], tables.nodes[node * NODE_SIZE + 1]
            if op == tape.WEIGHT:
                buffers.weight_gradient[row * buffers.weight_count + column] = adjoint
            elif op == tape.INPUT and buffers.flags & DEPENDS_ON_INPUT:
                buffers.input_gradient[row * tables.input_count + column] = adjoint
        cuda.syncthreads()


@device_function
def _locate_team(teams: Teams) -> tuple[int, int, int]:
    """This thread's row, sum and lane. Surplus threads repeat the last row, and store nothing."""
    team = _get_global_thread() >> teams.lane_bits
    row = team // teams.sum_count
    lane = _get_global_thread() - (team << teams.lane_bits)
    return min(row, teams.row_count - 1), team - row * teams.sum_count, lane


@device_function
def _store_sum(teams: Teams, index: int, lane: int, partial_sum: float) -> None:
    total = _sum_lanes(partial_sum, teams.lane_bits)
    if lane == 0 and _get_global_thread() >> teams.lane_bits < teams.row_count * teams.sum_count:
        teams.sums[index] = total


def sum_ranges(teams: Teams, ranges: Ranges) -> None:
    row, column, lane = _locate_team(teams)
    start, total = ranges.starts[column] + lane, 0.0
    count = (ranges.starts[column + 1] - start - 1 >> teams.lane_bits) + 1
    for step in unroll(range(count), 4):
        position = start + (step << teams.lane_bits)
        total += ranges.source[row * ranges.row_stride + position * ranges.stride]
    _store_sum(teams, row * teams.sum_count + column, lane, total)


def sum_squares(teams: Teams, ranges: Ranges, order: Indices) -> None:
    """Like `sum_ranges`, over the squares of `stride` adjacent values from each `order[k]` on."""
    row, column, lane = _locate_team(teams)
    start, total = ranges.starts[column] + lane, 0.0
    count = (ranges.starts[column + 1] - start - 1 >> teams.lane_bits) + 1
    for step in unroll(range(count), 4):
        index = (
            row * ranges.row_stride
            + order.indices[start + (step << teams.lane_bits)] * ranges.stride
        )
        square = ranges.source[index] * ranges.source[index]
        if ranges.stride == 2:
            square += ranges.source[index + 1] * ranges.source[index + 1]
        total += square
    _store_sum(teams, row * teams.sum_count + column, lane, total)


def sum_terms(teams: Teams, buffers: StateBuffers, terms: Terms) -> None:
    """Each term's contribution from each equal part of a state, in the shape (rows, terms, parts).

    Adjacent teams take different terms of one part, so that they share its cache lines.
    """
    row, column, lane = _locate_team(teams)
    part, part_count = column // terms.term_count, teams.sum_count // terms.term_count
    term, part_size = column - part * terms.term_count, (1 << buffers.index_bits) // part_count
    x, z, total = terms.masks[3 * term], terms.masks[3 * term + 1], 0.0
    start = (row << buffers.index_bits) + part * part_size + lane
    for step in unroll(range(part_size >> teams.lane_bits), 4):
        index = start + (step << teams.lane_bits)
        product = buffers.states[index] * buffers.states[index ^ x]
        total += -product if cuda.popc(np.uint32(index & z)) & 1 else product
    total *= terms.coefficients[term]
    _store_sum(teams, row * teams.sum_count + term * part_count + part, lane, total)


def init_states(buffers: StateBuffers, amplitudes: AmplitudeInputs) -> None:
    """Write |0⟩, or the rows as unit vectors: NaN for a row that cannot be normalized."""
    index = _get_global_thread()
    row = index >> buffers.index_bits
    if row < buffers.row_count:
        position = index - (row << buffers.index_bits)
        value = 1.0 if position == 0 else 0.0
        if amplitudes.input_count:
            column, value = amplitudes.columns[position >> buffers.imaginary_bits], 0.0
            if column >= 0 and not position & buffers.imaginary_bits:
                squared_norm = amplitudes.squared_norms[row]
                value = math.nan
                if 1e-290 < squared_norm < 1e290:
                    value = amplitudes.inputs[row * amplitudes.input_count + column] / math.sqrt(
                        squared_norm
                    )
        buffers.states[index] = value


def seed_from_probabilities(buffers: StateBuffers, seed: SeedBuffers, bins: Indices) -> None:
    """Write half the loss's gradient by the state, given its gradient by the bins."""
    index = _get_global_thread()
    row = index >> buffers.index_bits
    if row < buffers.row_count:
        output = bins.indices[index - (row << buffers.index_bits) >> buffers.imaginary_bits]
        gradient = seed.output_gradients[row * seed.output_count + output]
        seed.adjoint_states[index] = gradient * buffers.states[index]


def seed_from_expectations(buffers: StateBuffers, seed: SeedBuffers, terms: Terms) -> None:
    """Write half the loss's gradient by the state, given its gradient by the expectation values."""
    index = _get_global_thread()
    row = index >> buffers.index_bits
    if row < buffers.row_count:
        total = 0.0
        for term in range(terms.term_count):
            gradient = seed.output_gradients[row * seed.output_count + terms.masks[3 * term + 2]]
            product = (
                gradient * terms.coefficients[term] * buffers.states[index ^ terms.masks[3 * term]]
            )
            total += (
                -product if cuda.popc(np.uint32(index & terms.masks[3 * term + 1])) & 1 else product
            )
        seed.adjoint_states[index] = total


def get_kernels(precision: str) -> dict[str, Callable[..., None]]:
    """Every kernel by name, uncompiled, with `Reals` of the type `precision`."""
    real = getattr(np, precision)
    kernels: list[Callable[..., None]] = [
        compute_factors,
        backpropagate_tape,
        sum_ranges,
        sum_squares,
        sum_terms,
        init_states,
        seed_from_probabilities,
        seed_from_expectations,
    ]
    return {kernel.__name__: kernel for kernel in kernels} | {
        "apply_segment": _create_segment_kernel(real, False),
        "invert_segment": _create_segment_kernel(real, True),
    }
