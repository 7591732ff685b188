"""Orders commuting rotations by light cone, so that most act on a small part of the state.

A state that starts as |0…0⟩ is nonzero only at indices within the bits that some rotation has
flipped. If those are the lowest bits, a rotation needs to visit only a prefix of the state. So does
the adjoint pass, since the adjoint state matters only where the state is nonzero. In a chain of
entanglers, a layer then costs a few rotations of the whole state instead of one for each qubit.
"""

from typing import NamedTuple

import numpy as np

from flwr_faaa.engine.ir.program import ROTATION_DTYPE, Program
from flwr_faaa.engine.ir.readout import BinReadout, PauliReadout, Readout

SCHEDULED_ROTATION_DTYPE = np.dtype(
    [(name, ROTATION_DTYPE[name]) for name in ROTATION_DTYPE.names or ()]
    + [("idle_bits", "u1"), ("run_length", "i4")],
    align=True,
)
"""A rotation; how many of the highest index bits are still 0 in all nonzero amplitudes; and how
many rotations from this one on a back end has chosen to fuse."""

_MIN_QUBITS = 6  # below this, one matrix for all rows is faster
_MAX_COST_RATIO = 0.8
_MAX_ANALYZED_ROTATIONS = 2000  # the analysis takes quadratic time


class Schedule(NamedTuple):
    """What the kernel runs in place of a program and its readout."""

    rotations: np.ndarray
    """An array of `SCHEDULED_ROTATION_DTYPE`."""
    readout: Readout | None
    encoding_length: int
    """The number of leading rotations whose result is cached for equal inputs."""
    is_reordered: bool


def schedule_rotations(
    program: Program, readout: Readout | None, *, imaginary_position: int, min_live_bits: int
) -> Schedule:
    """The light-cone order if it is clearly cheaper, and else the program's own order.

    Args:
        program: What to reorder.
        readout: Without one, the states are the result, so their index bits must stay in place.
        imaginary_position: The index bit that the imaginary bit becomes if the order changes.
        min_live_bits: log₂ of the shortest prefix of a state that the device can work on.
    """
    rotations = np.zeros(len(program.rotations), SCHEDULED_ROTATION_DTYPE)
    rotations[[*(ROTATION_DTYPE.names or ())]] = program.rotations
    original = Schedule(rotations, readout, program.encoding_length, is_reordered=False)
    starts_at_zero = not len(program.circuit.amplitude_indices)
    if starts_at_zero:  # the first rotations touch a prefix of the state in any order
        encoding = rotations[: program.encoding_length]
        used_bits = np.frexp(np.bitwise_or.accumulate(encoding["x"]))[1].clip(min=min_live_bits)
        encoding["idle_bits"] = (program.index_bits - used_bits).clip(min=0)
    if readout is None or not starts_at_zero or program.num_qubits < _MIN_QUBITS:
        return original

    cones = _compute_light_cones(rotations, program.index_bits)
    bit_order = _order_bits(cones, program, imaginary_position)
    live_bits = np.frexp(_permute_bits(cones, bit_order))[1].clip(
        min=min(min_live_bits, program.index_bits)
    )
    idle_bits = program.index_bits - live_bits
    original_cost = len(rotations) - program.encoding_length or len(rotations)
    if np.sum(0.5**idle_bits) >= _MAX_COST_RATIO * original_cost:
        return original
    rotations["idle_bits"] = idle_bits
    reordered = _permute_masks(rotations[np.argsort(live_bits, kind="stable")], bit_order)
    return Schedule(reordered, _permute_readout(readout, bit_order), 0, is_reordered=True)


def move_imaginary_bit_lowest(schedule: Schedule, program: Program) -> Schedule:
    """A schedule that was not reordered, with real and imaginary parts interleaved."""
    bit_order = [program.num_qubits] * program.is_complex + [*range(program.num_qubits)]
    readout = schedule.readout and _permute_readout(schedule.readout, bit_order)
    return schedule._replace(
        rotations=_permute_masks(schedule.rotations, bit_order), readout=readout
    )


def _compute_light_cones(rotations: np.ndarray, index_bits: int) -> np.ndarray:
    """For each rotation, the index bits flipped by it and by all those that must precede it."""
    x, z = rotations["x"].copy(), rotations["z"].copy()
    cones = np.full(len(rotations), (1 << index_bits) - 1)
    for index in range(min(len(rotations), _MAX_ANALYZED_ROTATIONS)):
        anticommutes = np.bitwise_count(x[:index] & z[index] ^ z[:index] & x[index]) & 1
        cones[index] = np.bitwise_or.reduce(cones[:index] * anticommutes, initial=x[index])
    return cones


def _order_bits(cones: np.ndarray, program: Program, imaginary_position: int) -> list[int]:
    """The index bits from lowest to highest. The highest is in the fewest cones, and so on down."""
    remaining, order = [*range(program.num_qubits)], list[int]()
    while remaining:
        bit = min(reversed(remaining), key=lambda bit: np.count_nonzero(cones >> bit & 1))
        remaining.remove(bit)
        order.insert(0, bit)
        cones = cones[cones >> bit & 1 == 0]
    if program.is_complex:
        order.insert(imaginary_position, program.num_qubits)
    return order


def _permute_bits(values: np.ndarray, bit_order: list[int]) -> np.ndarray:
    result = np.zeros_like(values)
    for target, source in enumerate(bit_order):
        result |= (values >> source & 1) << target
    return result


def _permute_masks(records: np.ndarray, bit_order: list[int]) -> np.ndarray:
    result = records.copy()
    result["x"], result["z"] = (_permute_bits(records[name], bit_order) for name in "xz")
    return result


def _permute_readout(readout: Readout, bit_order: list[int]) -> Readout:
    if isinstance(readout, PauliReadout):
        return PauliReadout(_permute_masks(readout.terms, bit_order), readout.output_count)
    # Real and imaginary parts are now interleaved, so each gets a bin of its own.
    bit_count = len(bit_order)
    bins = np.resize(readout.bins, (2,) * bit_count)
    axes = [bit_count - 1 - bit for bit in reversed(bit_order)]
    return BinReadout(bins.transpose(axes).ravel(), readout.output_count)
