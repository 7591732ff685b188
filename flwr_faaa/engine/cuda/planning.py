"""Schedules a program's rotations so that each trip to memory serves many of them.

A *segment* is a set of rotations whose cosets (*tiles*; see `ir.cosets`) fit a thread block's
shared memory, so it reads and writes the state once. A *group* is a part of a segment whose cosets
fit a thread's registers.

On the GPU, the bit that selects the real or imaginary part is the lowest index bit.
"""

from typing import NamedTuple

import numpy as np

from flwr_faaa.engine.cuda.arguments import (
    DEPENDS_ON_INPUT,
    DEPENDS_ON_WEIGHT,
    REGISTER_BITS,
    REGISTER_COUNT,
    SIGN_SHIFT,
    SegmentTables,
)
from flwr_faaa.engine.ir.cosets import (
    Span,
    extend_basis,
    list_sums,
    pack_parities,
    partition_rotations,
)
from flwr_faaa.engine.ir.program import Program
from flwr_faaa.engine.ir.readout import Readout
from flwr_faaa.engine.ir.scheduling import Schedule, move_imaginary_bit_lowest, schedule_rotations


class TileShape(NamedTuple):
    """log₂ of the values in a tile, in a contiguous run of global memory, and in a row of banks."""

    tile_bits: int
    contiguous_bits: int
    bank_bits: int


class RotationPlan(NamedTuple):
    """The rotations in their order of execution. A position in that order is a *slot*."""

    index_bits: int
    """log₂ of a state's length, which is padded to fill one thread's registers."""
    tile_bits: int
    nodes: np.ndarray
    """The tape node of each slot's angle."""
    operations: np.ndarray
    """Shape (slots + 1, 2); see `SegmentBuffers.operations`."""
    encoding_segments: list[SegmentTables]
    trained_segments: list[SegmentTables]


class _Rotation(NamedTuple):
    x: int
    z: int
    is_negative: bool
    node: int
    flags: int


def compute_node_flags(program: Program) -> np.ndarray:
    """The DEPENDS_ON flags of each tape node."""
    nodes = program.nodes
    return (
        DEPENDS_ON_INPUT * nodes["depends_on_input"]
        + DEPENDS_ON_WEIGHT * nodes["depends_on_weight"]
    )


def schedule_for_gpu(program: Program, readout: Readout | None, shape: TileShape) -> Schedule:
    """The rotations and the readout in the GPU's order of index bits."""
    schedule = schedule_rotations(
        program, readout, imaginary_position=0, min_live_bits=shape.tile_bits
    )
    return schedule if schedule.is_reordered else move_imaginary_bit_lowest(schedule, program)


def plan_rotations(program: Program, schedule: Schedule, shape: TileShape) -> RotationPlan:
    """The tables, as host arrays, with which the rotation kernels run `schedule`."""
    index_bits = max(program.index_bits, REGISTER_BITS)
    flags = compute_node_flags(program)
    rotations = [
        _Rotation(x, z, sign < 0, node, int(flags[node]))
        for x, z, sign, node, *_ in schedule.rotations.tolist()
    ]
    contiguous = [1 << bit for bit in range(min(shape.contiguous_bits, index_bits))]
    live_bits = shape.tile_bits if schedule.is_reordered else index_bits
    builder = _PlanBuilder(index_bits, live_bits, shape, [1] if program.is_complex else [])
    encoding_segments, trained_segments = (
        [
            builder.add_segment(*segment)
            for segment in partition_rotations(part, contiguous, shape.tile_bits)
        ]
        for part in (rotations[: schedule.encoding_length], rotations[schedule.encoding_length :])
    )
    nodes = np.array(builder.nodes, np.int32)
    operations = np.array([*builder.operations, (0, 0)], np.int32)
    return RotationPlan(
        index_bits, shape.tile_bits, nodes, operations, encoding_segments, trained_segments
    )


class _PlanBuilder:
    def __init__(
        self, index_bits: int, live_bits: int, shape: TileShape, group_basis: list[int]
    ) -> None:
        self.nodes: list[int] = []
        self.operations: list[tuple[int, int]] = []
        self._index_bits, self._shape, self._group_basis = index_bits, shape, group_basis
        self._live_bits = live_bits

    def add_segment(self, basis: list[int], rotations: list[_Rotation]) -> SegmentTables:
        self._live_bits = max(self._live_bits, max(basis).bit_length())
        # A tile that is larger than a state holds several rows, as further index bits.
        tile_bits = self._shape.tile_bits
        units = [1 << bit for bit in range(max(self._live_bits, tile_bits))]
        tile = Span(extend_basis(basis, units, tile_bits))
        tile_vectors = extend_basis(tile.basis, units, len(units))[tile_bits:]
        groups, thread_bases = [], []
        for masks, group in partition_rotations(rotations, self._group_basis, REGISTER_BITS):
            registers = extend_basis(masks, tile.basis, REGISTER_BITS)
            threads = self._choose_thread_basis(tile, registers)
            first_slot = len(self.nodes)
            self._add_group(group, registers, threads + tile_vectors)
            groups.append([first_slot, len(self.nodes), *map(tile.compute_coordinates, registers)])
            thread_bases.append(list_sums([*map(tile.compute_coordinates, threads)]))
        thread_bits = tile_bits - REGISTER_BITS
        offsets = list_sums(tile.basis[thread_bits:]) + list_sums(tile.basis[:thread_bits])
        return SegmentTables(
            groups=np.array(groups, np.int32),
            thread_bases=np.array(thread_bases, np.int32),
            offsets=np.array(offsets + tile_vectors, np.int64),
            group_count=len(groups),
            idle_bits=self._index_bits - self._live_bits,
        )

    def _add_group(
        self, rotations: list[_Rotation], registers: list[int], threads: list[int]
    ) -> None:
        register_offsets = list_sums(registers)
        for rotation in rotations:
            signs = pack_parities(register_offsets, rotation.z)
            signs ^= rotation.is_negative * ((1 << REGISTER_COUNT) - 1)
            word = register_offsets.index(rotation.x) | rotation.flags | signs << SIGN_SHIFT
            self.operations.append((word, pack_parities(threads, rotation.z)))
            self.nodes.append(rotation.node)

    def _choose_thread_basis(self, tile: Span, registers: list[int]) -> list[int]:
        """A complement of `registers` in `tile`, with which adjacent threads use distinct banks.

        The vectors that select a row come last, so that each row has consecutive threads.
        """
        bank_bits = self._shape.bank_bits
        corrections = [0, *tile.basis[: min(bank_bits, self._index_bits)]]
        span, banks = Span(registers), Span()
        threads: list[int] = []
        for vector in tile.basis:
            if not span.reduce_vector(vector):
                continue
            for correction in corrections if len(threads) < bank_bits else ():
                bank = tile.compute_coordinates(vector ^ correction) & (1 << bank_bits) - 1
                if not span.reduce_vector(correction) and banks.add_vector(bank):
                    vector ^= correction
                    break
            span.add_vector(vector)
            threads.append(vector)
        return threads
