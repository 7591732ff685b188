"""The forward and the adjoint pass over rows that fit the GPU. All arrays are on the GPU."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from flwr_faaa.engine.cuda.arguments import (
    DEPENDS_ON_INPUT,
    DEPENDS_ON_WEIGHT,
    REGISTER_BITS,
    WARP_BITS,
    AdjointBuffers,
    AmplitudeInputs,
    SeedBuffers,
    SegmentBuffers,
    SegmentTables,
    StateBuffers,
    TapeGradients,
)
from flwr_faaa.engine.cuda.planning import TileShape, plan_rotations, schedule_for_gpu
from flwr_faaa.engine.cuda.readout import (
    BinnedSquares,
    DeviceBins,
    DeviceReadout,
    DeviceTerms,
    RangeSum,
    compute_grid,
)
from flwr_faaa.engine.cuda.runtime import Runtime
from flwr_faaa.engine.cuda.tape import DeviceTape
from flwr_faaa.engine.ir.program import Program
from flwr_faaa.engine.ir.readout import BinReadout, Readout

_MAX_SERIAL_PARTS = 16  # partial derivatives that one thread adds


class ForwardResult(NamedTuple):
    inputs: Any
    node_values: Any
    factors: Any
    encoded_states: Any
    """The states before the first trained rotation, if they were asked for."""
    states: Any
    outputs: Any


class DeviceProgram:
    """A program's tables on the GPU."""

    def __init__(
        self,
        runtime: Runtime,
        precision: str,
        program: Program,
        readout: Readout | None,
        shape: TileShape,
    ) -> None:
        self._runtime, self._precision, self._program = runtime, precision, program
        schedule = schedule_for_gpu(program, readout, shape)
        plan, readout = plan_rotations(program, schedule, shape), schedule.readout
        self._is_reordered = schedule.is_reordered
        self.index_bits, self._tile_bits = plan.index_bits, plan.tile_bits
        self.rows_per_tile = 1 << max(plan.tile_bits - plan.index_bits, 0)
        self._slot_count, self._operations = len(plan.nodes), runtime.xp.asarray(plan.operations)
        self._encoding_segments = [*map(self._upload_segment, plan.encoding_segments)]
        self._trained_segments = [*map(self._upload_segment, plan.trained_segments)]
        self._tape = DeviceTape(runtime, precision, program, plan.nodes)
        self._part_count = 1 << max(plan.index_bits - REGISTER_BITS - WARP_BITS, 0)
        self._part_sum = RangeSum(runtime, [0, self._part_count])
        self._output_count = readout.output_count if readout else 0
        self._readout: DeviceReadout | None = None
        if isinstance(readout, BinReadout):
            amplitude_bins = replace(readout, bins=readout.bins[:: 1 + program.is_complex])
            self._readout = DeviceBins(runtime, precision, amplitude_bins, plan.index_bits)
        elif readout:
            self._readout = DeviceTerms(runtime, precision, readout, plan.index_bits)
        self._amplitudes = None
        if len(program.circuit.amplitude_indices):
            self._amplitudes = _AmplitudeLoader(runtime, program, plan.index_bits)
        self._unused = runtime.xp.empty(0)

        item_size, tape = np.dtype(precision).itemsize, program.circuit.tape
        # Encoded, final, inverted and adjoint states; derivatives and factors; the tape; gradients
        self.row_bytes = (
            (4 * item_size << plan.index_bits)
            + self._slot_count * (item_size * (self._part_count + 2) + 8)
            + 16 * (len(program.nodes) + tape.num_inputs + tape.num_weights)
            + (self._readout.row_bytes if self._readout else 0)
        )

    def run_forward(
        self, inputs: Any, weights: Any, encoded_states: Any = None, *, keep_encoded: bool = False
    ) -> ForwardResult:
        """Simulate `inputs`, starting from their `encoded_states` if those are given."""
        node_values, factors = self._tape.compute_factors(inputs, weights)
        states = self._allocate_states(len(inputs))
        source = encoded_states
        keep_encoded &= not self._is_reordered  # a light-cone order encodes as late as it can
        if source is None:
            source = self._allocate_states(len(inputs)) if keep_encoded else states
            amplitudes = AmplitudeInputs(self._unused, self._unused, self._unused, 0)
            if self._amplitudes:
                amplitudes = self._amplitudes.prepare_inputs(inputs)
            grid, buffers = compute_grid(source.size), self._describe_states(source)
            self._runtime.launch_kernel("init_states", self._precision, grid, buffers, amplitudes)
            self._run_segments(self._encoding_segments, factors, source, source)
            encoded_states = source if keep_encoded else None
        self._run_segments(self._trained_segments, factors, source, states)
        if not self._trained_segments:
            states = source
        outputs = self._readout and self._readout.compute_outputs(self._describe_states(states))
        return ForwardResult(inputs, node_values, factors, encoded_states, states, outputs)

    def run_adjoint(
        self,
        forward: ForwardResult,
        output_gradients: Any,
        weight_gradient: Any,
        include_inputs: bool,
    ) -> Any:
        """Write each row's `weight_gradient`; return its gradient by the inputs, if included."""
        assert self._readout is not None
        xp, row_count = self._runtime.xp, len(forward.inputs)
        adjoint_states = self._allocate_states(row_count)
        seed = SeedBuffers(adjoint_states, output_gradients, self._output_count)
        self._readout.seed_adjoint(self._describe_states(forward.states), seed)
        segments = (self._encoding_segments if include_inputs else []) + self._trained_segments
        flags = DEPENDS_ON_WEIGHT | DEPENDS_ON_INPUT * include_inputs
        allocate = xp.zeros if self._is_reordered else xp.empty  # idle parts are not written
        derivatives = allocate((row_count, self._slot_count, self._part_count), self._precision)
        adjoint = AdjointBuffers(adjoint_states, derivatives, flags, 1)
        states = forward.states
        if len(segments) > 1 or include_inputs:
            states = self._allocate_states(row_count)
        self._run_segments(segments[:0:-1], forward.factors, forward.states, states, adjoint)
        source = states if len(segments) > 1 else forward.states
        last_adjoint = AdjointBuffers(adjoint_states, derivatives, flags, int(include_inputs))
        self._run_segments(segments[:1], forward.factors, source, states, last_adjoint)

        part_count = self._part_count
        if part_count > _MAX_SERIAL_PARTS:
            derivatives = self._part_sum.sum_values(
                derivatives, row_count * self._slot_count, part_count
            )
            part_count = 1
        input_gradient = xp.zeros(forward.inputs.shape) if include_inputs else self._unused
        self._tape.backpropagate(
            TapeGradients(
                values=forward.node_values,
                derivatives=derivatives,
                adjoints=xp.empty(forward.node_values.shape),
                input_gradient=input_gradient,
                weight_gradient=weight_gradient,
                part_count=part_count,
                weight_count=weight_gradient.shape[1],
                flags=flags,
            )
        )
        if include_inputs and self._amplitudes:
            self._amplitudes.add_gradient(forward.inputs, adjoint_states, input_gradient)
        return input_gradient

    def _upload_segment(self, segment: SegmentTables) -> SegmentTables:
        groups, bases, offsets = map(self._runtime.xp.asarray, segment[:3])
        return segment._replace(groups=groups, thread_bases=bases, offsets=offsets)

    def _allocate_states(self, row_count: int) -> Any:
        return self._runtime.xp.empty((row_count, 1 << self.index_bits), self._precision)

    def _describe_states(self, states: Any) -> StateBuffers:
        return StateBuffers(states, len(states), self.index_bits, int(self._program.is_complex))

    def _run_segments(
        self,
        segments: list[SegmentTables],
        factors: Any,
        source: Any,
        target: Any,
        adjoint: AdjointBuffers | None = None,
    ) -> None:
        """Apply `segments` to `source` and write `target`; or, given `adjoint`, invert them."""
        tile_count = -(-source.size >> self._tile_bits)
        name = "invert_segment" if adjoint else "apply_segment"
        shared_bytes = (2 if adjoint else 1) * source.itemsize << self._tile_bits
        adjoint = adjoint or AdjointBuffers(self._unused, self._unused, 0, 0)
        sizes = (len(source), self._slot_count, self.index_bits, self._tile_bits)
        for segment in segments:
            grid = (tile_count >> segment.idle_bits, 1 << self._tile_bits - REGISTER_BITS)
            buffers = SegmentBuffers(self._operations, factors, source, target, *sizes)
            self._runtime.launch_kernel(
                name, self._precision, grid, segment, buffers, adjoint, shared_bytes=shared_bytes
            )
            source = target


class _AmplitudeLoader:
    """Normalizes rows into initial states, and differentiates that step."""

    def __init__(self, runtime: Runtime, program: Program, index_bits: int) -> None:
        self._xp, self._imaginary_bits = runtime.xp, int(program.is_complex)
        self._amplitudes, self._columns = program.circuit.amplitude_indices.T
        table = np.full(1 << index_bits - program.is_complex, -1, np.int32)
        table[self._amplitudes] = self._columns
        self._column_table = runtime.xp.asarray(table)
        self._norm = BinnedSquares(runtime, self._columns, np.zeros_like(self._columns), 1)
        self._row_sum = RangeSum(runtime, [0, len(self._columns)])

    def prepare_inputs(self, inputs: Any) -> AmplitudeInputs:
        squared_norms = self._norm.sum_squares(inputs, 1)
        return AmplitudeInputs(inputs, squared_norms, self._column_table, inputs.shape[1])

    def add_gradient(self, inputs: Any, adjoint_states: Any, input_gradient: Any) -> None:
        norms = self._xp.sqrt(self._norm.sum_squares(inputs, 1))
        unit_rows = inputs.take(self._xp.asarray(self._columns), axis=1) / norms
        adjoints = adjoint_states.take(
            self._xp.asarray(self._amplitudes << self._imaginary_bits), axis=1
        )
        projections = self._row_sum.sum_values(unit_rows * adjoints, *unit_rows.shape)
        gradient = 2 * (adjoints - unit_rows * projections) / norms
        # A column that fills several amplitudes is added to once per round, in a fixed order.
        pending = np.arange(len(self._columns))
        while len(pending):
            columns, positions = np.unique(self._columns[pending], return_index=True)
            input_gradient[:, self._xp.asarray(columns)] += gradient[
                :, self._xp.asarray(pending[positions])
            ]
            pending = np.delete(pending, positions)
