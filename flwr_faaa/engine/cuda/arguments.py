"""The kernels' arguments. An annotation gives a field's type; arrays are passed as pointers."""

from typing import Annotated, Any, NamedTuple

Reals = Annotated[Any, "precision"]
"""An array of float32 or float64, whichever the kernel was compiled for."""
Float64s = Annotated[Any, "float64"]
Int32s = Annotated[Any, "int32"]
Int64s = Annotated[Any, "int64"]

REGISTER_BITS = 4
REGISTER_COUNT = 1 << REGISTER_BITS
"""The values of a state that one thread holds."""
WARP_BITS = 5
MAX_TILE_BITS = 13

DEPENDS_ON_WEIGHT = REGISTER_COUNT
DEPENDS_ON_INPUT = 2 * REGISTER_COUNT
SIGN_SHIFT = 8
GROUP_SIZE = 2 + REGISTER_BITS
NODE_SIZE = 4


class SegmentTables(NamedTuple):
    """One segment; see `planning`."""

    groups: Int32s
    """For each group: its first slot, its end slot, and the tile offset of each register bit."""
    thread_bases: Int32s
    """Shape (groups, threads): the tile index of each thread's first register."""
    offsets: Int64s
    """The state offset of each register, then of each thread, then of each bit of a tile number."""
    group_count: int
    idle_bits: int
    """The highest index bits that are 0 in every nonzero amplitude; see `ir.scheduling`."""


class SegmentBuffers(NamedTuple):
    """What a segment is applied to."""

    operations: Int32s
    """Two words a slot. The first holds the X mask over registers, the DEPENDS_ON flags and each
    register's sign; the second is the Z mask over the grid's threads."""
    factors: Reals
    """Shape (rows, slots + 1, 2): the cosine and sine of half of each angle."""
    source: Reals
    target: Reals
    row_count: int
    slot_count: int
    index_bits: int
    tile_bits: int


class AdjointBuffers(NamedTuple):
    """What the adjoint pass needs beside `SegmentBuffers`."""

    states: Reals
    derivatives: Reals
    """Shape (rows, slots, warps per row): receives partial derivatives by the angles."""
    flags: int
    """Slots with none of these DEPENDS_ON flags get no derivative."""
    writes_states: int


class TapeTables(NamedTuple):
    """A tape whose nodes are sorted into levels, within which no node depends on another."""

    nodes: Int32s
    """For each node: op, a, b and the DEPENDS_ON flags."""
    constants: Float64s
    order: Int32s
    level_starts: Int32s
    level_count: int
    node_count: int
    slot_count: int
    input_count: int


class AngleBuffers(NamedTuple):
    slot_nodes: Int32s
    inputs: Float64s
    weights: Float64s
    values: Float64s
    """Shape (rows, nodes); written."""
    factors: Reals


class TapeUses(NamedTuple):
    """For each node, its uses: slot s as ~s, operand a of node n as 2n, operand b as 2n + 1."""

    starts: Int32s
    uses: Int32s


class TapeGradients(NamedTuple):
    values: Float64s
    derivatives: Reals
    """Shape (rows, slots, `part_count`)."""
    adjoints: Float64s
    """Shape (rows, nodes); scratch memory."""
    input_gradient: Float64s
    weight_gradient: Float64s
    part_count: int
    weight_count: int
    flags: int


class Teams(NamedTuple):
    """A reduction into `sums`, of shape (rows, `sum_count`), with 2^`lane_bits` threads per sum."""

    sums: Float64s
    row_count: int
    sum_count: int
    lane_bits: int


class Ranges(NamedTuple):
    """Sum j of row i covers source[i · row_stride + k · stride], starts[j] ≤ k < starts[j + 1]."""

    source: Reals
    starts: Int64s
    row_stride: int
    stride: int


class StateBuffers(NamedTuple):
    states: Reals
    row_count: int
    index_bits: int
    imaginary_bits: int
    """1 for a complex state, else 0."""


class Terms(NamedTuple):
    """The terms of a `PauliReadout`."""

    masks: Int64s
    """For each term: x, z and the output."""
    coefficients: Float64s
    term_count: int


class AmplitudeInputs(NamedTuple):
    inputs: Float64s
    squared_norms: Float64s
    columns: Int32s
    """The input column of each amplitude, or −1 for an amplitude of zero."""
    input_count: int
    """0 to start from |0⟩."""


class SeedBuffers(NamedTuple):
    adjoint_states: Reals
    output_gradients: Float64s
    output_count: int


class Indices(NamedTuple):
    indices: Int32s
