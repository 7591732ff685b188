"""Kernel functions that apply rotations to a block of states, and invert them.

A block is one real vector of `size` values. From the top, its index holds a bit for the real or
imaginary part (complex circuits only), the amplitude, and either no bits or three for the row:
`width` is 1 or 8, and eight small states are interleaved so that each fills a SIMD lane.
"""

from typing import Any

import numpy as np

from flwr_faaa.engine.cpu.simd import (
    LANES,
    fma,
    get_pointer,
    inline,
    load,
    negate,
    noinline,
    offset_pointer,
    parity,
    permute_xor,
    splat,
    store,
)
from flwr_faaa.engine.cpu.tape_evaluation import SLOT_SIZE, add_adjoint, compute_cos_sin

FACTORS_SIZE = 3 * LANES
"""Each rotation's working memory: the cosine, the sine, and the sine negated."""

_SIGNS = np.array([(-1.0) ** (z & lane).bit_count() for z in range(LANES) for lane in range(LANES)])


def _specialize_lane_masks(function: Any, first_mask: int = 0) -> Any:
    """`function(lane_mask, ...)`, with a copy of its code for each mask from `first_mask` on.

    A constant mask takes one shuffle at most; a variable one takes three, and three blends.
    """
    constant = np.int64(first_mask)  # for a plain integer, Numba would compile `function` again
    if first_mask == LANES - 1:
        return inline(lambda _, *arguments: function(constant, *arguments))
    remaining = _specialize_lane_masks(function, first_mask + 1)

    def dispatch(lane_mask: int, *arguments: Any) -> Any:
        if lane_mask == constant:
            return function(constant, *arguments)
        return remaining(lane_mask, *arguments)

    return inline(dispatch)


@inline
def _get_pairing(x: int, size: int) -> tuple[int, int, int]:
    """The distance between paired vectors, a mask from its lowest bit up, and the loop bound."""
    distance = x & -LANES
    return (distance, -(distance & -distance), size >> 1) if distance else (0, 0, size)


@_specialize_lane_masks
@inline
def _apply_rotation(
    lane_mask: int, state: Any, size: int, x: int, z: int, factors: Any, origin: int
) -> None:
    distance, high_mask, count = _get_pairing(x, size)
    cosine, position = load(factors, 0), 0
    while position < count:
        i = position + (position & high_mask)
        sine = load(factors, LANES + LANES * parity((origin | i) & z))
        a, b = load(state, i), permute_xor(load(state, i ^ distance), lane_mask)
        store(state, i, fma(sine, b, cosine * a))
        store(state, i ^ distance, permute_xor(fma(negate(sine), a, cosine * b), lane_mask))
        position += LANES


@_specialize_lane_masks
@inline
def _apply_inverse_rotation(
    lane_mask: int,
    state: Any,
    adjoint_state: Any,
    size: int,
    x: int,
    z: int,
    factors: Any,
    origin: int,
) -> Any:
    """Invert a rotation on both states. Returns the lanes of its derivative, without lane signs."""
    distance, high_mask, count = _get_pairing(x, size)
    cosine, derivative, position = load(factors, 0), splat(0.0), 0
    while position < count:
        i = position + (position & high_mask)
        j, odd = i ^ distance, parity((origin | i) & z)
        sine = load(factors, LANES + LANES * odd)
        a, b = load(state, i), permute_xor(load(state, j), lane_mask)
        p, q = load(adjoint_state, i), permute_xor(load(adjoint_state, j), lane_mask)
        derivative = fma(
            fma(negate(q), a, p * b), splat(get_pointer(_SIGNS)[LANES + odd]), derivative
        )
        store(state, i, fma(negate(sine), b, cosine * a))
        store(state, j, permute_xor(fma(sine, a, cosine * b), lane_mask))
        store(adjoint_state, i, fma(negate(sine), q, cosine * p))
        store(adjoint_state, j, permute_xor(fma(sine, p, cosine * q), lane_mask))
        position += LANES
    return derivative if distance else derivative * splat(0.5)


@inline
def get_vector_sign(index: int, z: int) -> Any:
    """(−1)^parity(index & z) in every lane."""
    return splat(get_pointer(_SIGNS)[LANES + parity(index & z)])


@inline
def get_lane_signs(z: int, sign: float) -> Any:
    """sign · (−1)^parity(lane & z) in each lane."""
    return load(get_pointer(_SIGNS), LANES * (z & (LANES - 1))) * splat(sign)


@inline
def compute_factors(
    rotations: Any,
    factors: Any,
    slots: Any,
    width: int,
    start: int,
    stop: int,
    is_first_block: bool,
) -> bool:
    """Compute the factors that are new in this block. False if an angle is not finite."""
    for index in range(start, stop):
        rotation, rotation_factors = rotations[index], offset_pointer(factors, index * FACTORS_SIZE)
        if is_first_block or rotation.depends_on_input:
            if not compute_cos_sin(
                load(slots, rotation.node * SLOT_SIZE) * splat(0.5), rotation_factors
            ):
                return False
            sine = load(rotation_factors, LANES) * get_lane_signs(rotation.z * width, rotation.sign)
            store(rotation_factors, LANES, sine)
            store(rotation_factors, 2 * LANES, negate(sine))
    return True


@noinline
def apply_rotations(
    rotations: Any,
    factors: Any,
    state: Any,
    size: int,
    width: int,
    start: int,
    stop: int,
    origin: int,
) -> None:
    """Apply rotations `start` to `stop`. For their signs, `state` begins at index `origin`."""
    for index in range(start, stop):
        x, z = rotations[index].x * width, rotations[index].z * width
        rotation_factors = offset_pointer(factors, index * FACTORS_SIZE)
        live_size = size >> rotations[index].idle_bits
        _apply_rotation(x & (LANES - 1), state, live_size, x, z, rotation_factors, origin)


@noinline
def run_adjoint_pass(
    rotations: Any,
    factors: Any,
    slots: Any,
    state: Any,
    adjoint_state: Any,
    size: int,
    width: int,
    start: int,
    stop: int,
    origin: int,
) -> None:
    """Invert rotations on both states, and add each one's derivative to its angle's adjoint."""
    for reverse_index in range(stop - start):
        index = stop - 1 - reverse_index
        rotation, rotation_factors = rotations[index], offset_pointer(factors, index * FACTORS_SIZE)
        x, z, live_size = rotation.x * width, rotation.z * width, size >> rotation.idle_bits
        derivative = _apply_inverse_rotation(
            x & (LANES - 1), state, adjoint_state, live_size, x, z, rotation_factors, origin
        )
        add_adjoint(slots, rotation.node, derivative * get_lane_signs(z, rotation.sign))
