"""Kernel functions that evaluate a tape, and its derivatives, for eight rows at once."""

import math
from typing import Any

import numpy as np

from flwr_faaa.engine.cpu.simd import (
    LANES,
    fma,
    inline,
    load,
    round_to_integer,
    splat,
    store,
    sum_lanes,
)
from flwr_faaa.engine.ir import tape

# π in three parts, the first two short enough for their products with an integer to be exact.
_PI_HIGH, _PI_MIDDLE, _PI_LOW = 3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21
_MAX_REDUCIBLE_ANGLE = 1e6
_SERIES_TERMS = 12
_COSINE = np.array([(-1) ** k / math.factorial(2 * k) for k in reversed(range(_SERIES_TERMS))])
_SINE = np.array([(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(_SERIES_TERMS))])


@inline
def compute_cos_sin(angle: Any, out: Any) -> bool:
    """Write the cosines and then the sines to `out`. False if an angle is not finite."""
    if not sum_lanes(angle * angle) < _MAX_REDUCIBLE_ANGLE**2:
        store(out, 0, angle)
        for lane in range(LANES):
            out[lane], out[LANES + lane] = math.cos(out[lane]), math.sin(out[lane])
        return math.isfinite(sum_lanes(load(out, 0)))
    half_periods = round_to_integer(angle * splat(1 / math.pi))
    remainder = fma(half_periods, splat(-_PI_HIGH), angle)
    remainder = fma(half_periods, splat(-_PI_LOW), fma(half_periods, splat(-_PI_MIDDLE), remainder))
    square, cosine, sine = remainder * remainder, splat(0.0), splat(0.0)
    for term in range(_SERIES_TERMS):
        cosine = fma(cosine, square, splat(_COSINE[term]))
        sine = fma(sine, square, splat(_SINE[term]))
    odd = fma(round_to_integer(half_periods * splat(0.5)), splat(-2.0), half_periods)
    sign = fma(odd * odd, splat(-2.0), splat(1.0))
    store(out, 0, sign * cosine)
    store(out, LANES, sign * sine * remainder)
    return True


_evaluate_function = inline(tape.evaluate_function)

# Each node has four vectors of working memory.
VALUE, PARTIAL_A, PARTIAL_B, ADJOINT, SLOT_SIZE = range(0, 5 * LANES, LANES)


@inline
def evaluate_tape(
    nodes: Any, slots: Any, inputs: Any, row_offsets: Any, weights: Any, is_first_block: bool
) -> bool:
    """Fill in each node's value and derivatives. False if an input or a weight is not finite.

    Lane i reads the row at `inputs[row_offsets[i]]`. Nodes that do not depend on an input are
    evaluated only if `is_first_block`.
    """
    nan_accumulator, one = splat(0.0), splat(1.0)
    for index in range(len(nodes)):
        node, offset = nodes[index], index * SLOT_SIZE
        if not (is_first_block or node.depends_on_input):
            continue
        if node.op <= tape.CONSTANT:
            if node.op == tape.INPUT:
                for lane in range(LANES):
                    slots[offset + lane] = inputs[row_offsets[lane] + node.a]
            else:
                store(
                    slots, offset, splat(weights[node.a] if node.op == tape.WEIGHT else node.value)
                )
            nan_accumulator = fma(load(slots, offset), splat(0.0), nan_accumulator)
        elif node.op <= tape.DIV:
            a, b = load(slots, node.a * SLOT_SIZE), load(slots, node.b * SLOT_SIZE)
            if node.op == tape.ADD:
                value, partial_a, partial_b = a + b, one, one
            elif node.op == tape.SUB:
                value, partial_a, partial_b = a - b, one, splat(-1.0)
            elif node.op == tape.MUL:
                value, partial_a, partial_b = a * b, b, a
            else:
                value, partial_a, partial_b = a / b, one / b, splat(-1.0) * a / (b * b)
            store(slots, offset, value)
            store(slots, offset + PARTIAL_A, partial_a)
            store(slots, offset + PARTIAL_B, partial_b)
        else:
            for lane in range(LANES):
                position = offset + lane
                slots[position], slots[position + PARTIAL_A], slots[position + PARTIAL_B] = (
                    _evaluate_function(
                        node.op, slots[node.a * SLOT_SIZE + lane], slots[node.b * SLOT_SIZE + lane]
                    )
                )
        store(slots, offset + ADJOINT, splat(0.0))
    return sum_lanes(nan_accumulator) == 0.0


@inline
def add_adjoint(slots: Any, index: int, amount: Any) -> None:
    position = index * SLOT_SIZE + ADJOINT
    store(slots, position, load(slots, position) + amount)


@inline
def backpropagate_tape(nodes: Any, slots: Any) -> None:
    """Move every node's adjoint down to the inputs and weights."""
    for reverse_index in range(len(nodes)):
        index = len(nodes) - 1 - reverse_index
        node, offset = nodes[index], index * SLOT_SIZE
        if node.op > tape.CONSTANT:
            adjoint = load(slots, offset + ADJOINT)
            add_adjoint(slots, node.a, adjoint * load(slots, offset + PARTIAL_A))
            add_adjoint(slots, node.b, adjoint * load(slots, offset + PARTIAL_B))
            store(slots, offset + ADJOINT, splat(0.0))


@inline
def collect_gradients(
    nodes: Any, slots: Any, op: int, gradient: Any, first_row: int, row_count: int, width: int
) -> None:
    """Add the adjoints of the leaves of kind `op` to `row_count` rows of `gradient`; clear them.

    Lanes that lie `width` apart belong to the same row.
    """
    for index in range(len(nodes)):
        node, offset = nodes[index], index * SLOT_SIZE + ADJOINT
        if node.op == op:
            for lane in range(LANES):
                if lane & (width - 1) < row_count:
                    gradient[first_row + (lane & (width - 1)), node.a] += slots[offset + lane]
            store(slots, offset, splat(0.0))
