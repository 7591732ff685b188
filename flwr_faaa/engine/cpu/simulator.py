"""Runs a program on batches of rows: outputs, gradients and states."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from flwr_faaa.engine import resources
from flwr_faaa.engine.base import InputPullback, Pullback
from flwr_faaa.engine.cpu import simulation_kernel
from flwr_faaa.engine.cpu.diagonal import mark_diagonal_runs
from flwr_faaa.engine.cpu.simd import LANE_BITS, LANES
from flwr_faaa.engine.cpu.simulation_kernel import (
    MODE_EVOLVE,
    MODE_READ,
    MODE_ROW_VJP,
    MODE_ROW_VJP_AND_READ,
    MODE_VJP,
    KernelBuffers,
    KernelPass,
    KernelProgram,
)
from flwr_faaa.engine.cpu.tiling import plan_segments
from flwr_faaa.engine.diagnosis import raise_non_finite_error
from flwr_faaa.engine.ir.program import Program
from flwr_faaa.engine.ir.readout import TERM_DTYPE, BinReadout, PauliReadout, Readout
from flwr_faaa.engine.ir.scheduling import schedule_rotations
from flwr_faaa.engine.resources import require_memory, require_unchanged, take_snapshot

CACHE_BYTES = 128 << 20
"""The most that is kept of encoded states, and again of final states awaiting a pullback."""

_THREAD_BYTES = 1 << 30  # the workspaces of all threads together, beyond the first
_MAX_INTERLEAVED_BITS = 10  # beyond this, eight states at once lose more in cache than in shuffles
_MAX_REORDERED_INTERLEAVED_BITS = 14  # most reordered rotations touch only a part of the block
_MAX_DENSE_LENGTH = 512  # the side of a 2 MiB matrix
_BLOCK_OVERHEAD = 4  # the cost of loading and reading a block, in rotations
_JOB_COST = 1 << 21  # values rotated; enough to outweigh waking a thread
_MIN_EAGER_BITS = 15  # a row's gradient is then far smaller than its state
_MAX_JOBS = 64
_MAX_CACHED_LAYOUTS = 64
_MIN_RECYCLED_LENGTH = 1 << 14

_NO_STATES = np.empty(0)
_NO_MATRIX = np.empty((0, 0))

# The usual constructor runs Python code, which costs 4 % of a small circuit's gradient.
_pack_buffers: Callable[[tuple[Any, ...]], Any] = partial(tuple.__new__, KernelBuffers)


class _BatchLayout(NamedTuple):
    """How a number of rows is laid out and divided, independently of the number of threads."""

    kernel: Callable[..., bool]
    program: KernelProgram
    job_count: int
    workspace_size: int
    cached_length: int
    """The length of a buffer for all the states, or 0 if it would exceed `CACHE_BYTES`."""
    read_passes: tuple[KernelPass, KernelPass]
    """The forward pass from the initial states, and from the encoded states."""
    vjp_passes: tuple[KernelPass, KernelPass]
    """The backward pass without and with the gradient by the inputs."""


class CpuSimulator:
    """A `StatevectorSimulator` whose results depend neither on threads nor on earlier calls."""

    def __init__(self, program: Program, readout: Readout | None) -> None:
        # A state, its adjoint and the readout tables
        byte_count = (48 + 16 * program.is_complex) << program.num_qubits
        require_memory(byte_count, f"A circuit of {program.num_qubits} qubits")
        self._program = program
        # Most rotations flip the imaginary bit: keep it live, but out of the SIMD lanes.
        schedule = schedule_rotations(
            program, readout, imaginary_position=LANE_BITS, min_live_bits=LANE_BITS + 1
        )
        mark_diagonal_runs(schedule, program.num_qubits)
        self._segments = plan_segments(schedule, program.index_bits)
        self._rotations, readout, self._encoding_length, self._is_reordered = schedule
        self._output_count = readout.output_count if readout else 0
        self._sums_to_one = isinstance(readout, BinReadout)
        self._bins = (
            readout.bins.astype(float) if isinstance(readout, BinReadout) else np.full(1, np.nan)
        )
        self._terms = (
            readout.terms if isinstance(readout, PauliReadout) else np.empty(0, TERM_DTYPE)
        )
        self._reuploads = bool(self._rotations["depends_on_input"][self._encoding_length :].any())
        has_one_free_output = self._output_count - self._sums_to_one == 1
        self._is_eager = has_one_free_output and program.index_bits >= _MIN_EAGER_BITS
        # Without weights, as under the shift rule, equal inputs do not recur.
        self._caches_encoding = 0 < self._encoding_length < len(self._rotations)
        self._free_buffers: dict[int, np.ndarray] = {}
        self._layouts: dict[int, _BatchLayout] = {}
        self._encoding_cache = (b"", _NO_STATES)

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        layout = self._layouts.get(len(inputs)) or self._plan_layout(len(inputs))
        return self._run_forward(layout, inputs, weights, _NO_STATES)

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        return self.compute_vjp(inputs, weights, include_inputs=True)

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        row_count, output_count = len(inputs), self._output_count
        layout = self._layouts.get(row_count) or self._plan_layout(row_count)
        states = np.empty(layout.cached_length)
        if len(states):
            self._run_forward(layout, inputs, weights, states)
        kernel_pass = layout.vjp_passes[include_inputs]._replace(mode=MODE_ROW_VJP)
        input_rows = row_count * include_inputs
        input_jacobian = np.zeros((output_count, input_rows, inputs.shape[1]))
        weight_jacobian = np.zeros((output_count, row_count, len(weights)))
        for output in range(output_count - self._sums_to_one):
            one_hot = np.zeros((row_count, output_count))
            one_hot[:, output] = 1.0
            gradients = input_jacobian[output], weight_jacobian[output]
            buffers = KernelBuffers(inputs, weights, states, _NO_STATES, one_hot, *gradients)
            self._run_kernel(layout, kernel_pass, buffers)
            if self._sums_to_one:
                input_jacobian[-1] -= gradients[0]
                weight_jacobian[-1] -= gradients[1]
        parts = [input_jacobian, weight_jacobian] if include_inputs else [weight_jacobian]
        jacobian = np.ascontiguousarray(np.concatenate([part.swapaxes(0, 1) for part in parts], 2))
        if not np.isfinite(jacobian).all():
            raise_non_finite_error(inputs, weights)
        return jacobian

    def compute_row_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, output_gradients: np.ndarray
    ) -> np.ndarray:
        """The pullback of `output_gradients` for each row, of shape (rows, weights)."""
        layout = self._layouts.get(len(inputs)) or self._plan_layout(len(inputs))
        states, gradients = np.empty(layout.cached_length), np.zeros((len(inputs), len(weights)))
        if len(states):
            self._run_forward(layout, inputs, weights, states)
        buffers = KernelBuffers(
            inputs, weights, states, _NO_STATES, output_gradients, _NO_MATRIX, gradients
        )
        self._run_kernel(layout, layout.vjp_passes[False]._replace(mode=MODE_ROW_VJP), buffers)
        return gradients

    def compute_stored_states(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        layout = self._layouts.get(len(inputs)) or self._plan_layout(len(inputs))
        program, width = self._program, layout.program.width
        length = -(-len(inputs) // width) * layout.program.block_size
        buffer = self._evolve_states(
            layout, inputs, weights, len(program.rotations), length + LANES
        )
        aligned = buffer[-buffer.ctypes.data // 8 % LANES :][:length]
        states = aligned.reshape(-1, 1 << program.index_bits, width).swapaxes(1, 2)
        return states.reshape(-1, 1 + program.is_complex, 1 << program.num_qubits)[: len(inputs)]

    def compute_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool = False
    ) -> tuple[np.ndarray, Any]:
        layout = self._layouts.get(len(inputs)) or self._plan_layout(len(inputs))
        length, checksum, weights = layout.cached_length, None, weights.copy()
        if not (length or include_inputs) and self._is_eager:
            return self._compute_eager_vjp(layout, inputs, weights)
        is_recycled = length > _MIN_RECYCLED_LENGTH
        free_buffer = self._free_buffers.pop(length, None) if is_recycled else None
        states = np.empty(length) if free_buffer is None else free_buffer
        if include_inputs or self._reuploads or not length:
            inputs, checksum = take_snapshot(inputs)

        def pullback(output_gradients: np.ndarray) -> Any:
            if checksum is not None:
                require_unchanged(inputs, checksum)
            input_gradient = np.zeros(inputs.shape) if include_inputs else _NO_MATRIX
            sums = np.empty((layout.job_count, len(weights)))
            buffers = _pack_buffers(
                (inputs, weights, states, _NO_STATES, output_gradients, input_gradient, sums)
            )
            self._run_kernel(layout, layout.vjp_passes[include_inputs], buffers)
            weight_gradient = sums[0] if layout.job_count == 1 else sums.sum(axis=0)
            if not include_inputs:
                return weight_gradient
            if not np.isfinite(input_gradient).all():
                raise_non_finite_error(inputs, weights, output_gradients=output_gradients)
            return input_gradient, weight_gradient

        if is_recycled:
            weakref.finalize(pullback, self._recycle_buffer, states)
        return self._run_forward(layout, inputs, weights, states), pullback

    def _compute_eager_vjp(
        self, layout: _BatchLayout, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Pullback]:
        """Differentiates the first output at once, where the states are too many to keep.

        That output determines any other, so the pullback need not simulate the rows again.
        """
        outputs = np.zeros((len(inputs), self._output_count))
        outputs[:, 0] = 1.0
        jacobian = np.zeros((len(inputs), len(weights)))
        buffers = KernelBuffers(
            inputs, weights, _NO_STATES, _NO_STATES, outputs, _NO_MATRIX, jacobian
        )
        self._run_kernel(layout, layout.vjp_passes[0]._replace(mode=MODE_ROW_VJP_AND_READ), buffers)

        def pullback(output_gradients: np.ndarray) -> np.ndarray:
            scales = output_gradients[:, 0] - output_gradients[:, 1:].sum(axis=1)
            gradient = np.einsum("r,rw->w", scales, jacobian)
            if not np.isfinite(gradient).all():
                raise_non_finite_error(inputs, weights, output_gradients=output_gradients)
            return gradient

        return outputs, pullback

    def _recycle_buffer(self, states: np.ndarray) -> None:
        """Keep the buffer of a collected pullback: page faults can cost as much as the gates."""
        self._free_buffers = {len(states): states}

    def _plan_layout(self, row_count: int) -> _BatchLayout:
        require_memory(8 * row_count * self._output_count, f"The output for {row_count:,} rows")
        program, encoding_length = self._program, self._encoding_length
        max_bits = _MAX_INTERLEAVED_BITS
        if self._is_reordered and row_count >= 2 * LANES:
            max_bits = _MAX_REORDERED_INTERLEAVED_BITS
        is_interleaved = program.index_bits <= max_bits and row_count >= LANES
        width = LANES if is_interleaved or program.num_qubits < LANE_BITS else 1
        length, stop = 1 << program.index_bits, len(program.rotations)
        block_size, block_count = width * length, -(-row_count // width)
        trained_count = stop - encoding_length
        # A product with the matrix costs about as much as a rotation for every four of its columns.
        is_dense = (
            width > 1
            and LANES <= length <= min(_MAX_DENSE_LENGTH, 3.5 * trained_count, row_count // 2)
            and not (self._reuploads or self._is_reordered)
        )
        value_cost = _BLOCK_OVERHEAD + (length // 4 if is_dense else trained_count or stop)
        cost = block_count * block_size * value_cost
        job_count = max(1, min(block_count, _MAX_JOBS, 1 << (cost // _JOB_COST).bit_length()))
        if is_dense:  # each job builds the matrix, at the cost of `length` rows
            job_count = min(job_count, 1 << (block_count // (2 * length)).bit_length())
        kernel_program = KernelProgram(
            nodes=program.nodes,
            rotations=self._rotations,
            amplitude_indices=program.circuit.amplitude_indices,
            bins=self._bins,
            terms=self._terms,
            segments=self._segments,
            block_size=block_size,
            width=width,
            dense_start=encoding_length if is_dense else stop,
        )
        is_cached = 8 * block_count * block_size <= CACHE_BYTES
        vjp_start = stop if is_cached else 0
        if len(self._layouts) >= _MAX_CACHED_LAYOUTS:
            self._layouts.clear()
        self._layouts[row_count] = layout = _BatchLayout(
            kernel=simulation_kernel.get_simulation_kernel(),
            program=kernel_program,
            job_count=job_count,
            workspace_size=simulation_kernel.get_workspace_size(kernel_program, self._output_count),
            cached_length=block_count * block_size + LANES if is_cached else 0,
            read_passes=(
                KernelPass(MODE_READ, 0, stop, stop),
                KernelPass(MODE_READ, encoding_length, stop, stop),
            ),
            vjp_passes=(
                KernelPass(MODE_VJP, vjp_start, stop, encoding_length),
                KernelPass(MODE_VJP, vjp_start, stop, 0),
            ),
        )
        return layout

    def _run_forward(
        self, layout: _BatchLayout, inputs: np.ndarray, weights: np.ndarray, target: np.ndarray
    ) -> np.ndarray:
        """The outputs. The encoded states are cached for as long as the inputs stay equal."""
        source, kernel_pass = _NO_STATES, layout.read_passes[0]
        if self._caches_encoding and layout.cached_length and 0 < inputs.nbytes <= CACHE_BYTES:
            content, kernel_pass = inputs.tobytes(), layout.read_passes[1]
            cached_content, source = self._encoding_cache
            if content != cached_content:
                source = self._evolve_states(
                    layout, inputs, weights, self._encoding_length, layout.cached_length
                )
                self._encoding_cache = (content, source)
        outputs = np.empty((len(inputs), self._output_count))
        buffers = _pack_buffers((inputs, weights, source, target, outputs, _NO_MATRIX, _NO_MATRIX))
        self._run_kernel(layout, kernel_pass, buffers)
        return outputs

    def _evolve_states(
        self, layout: _BatchLayout, inputs: np.ndarray, weights: np.ndarray, stop: int, length: int
    ) -> np.ndarray:
        """A new buffer of `length` values with the states before rotation `stop`."""
        states = np.empty(length)
        buffers = KernelBuffers(inputs, weights, _NO_STATES, states, *[_NO_MATRIX] * 3)
        self._run_kernel(layout, KernelPass(MODE_EVOLVE, 0, stop, stop), buffers)
        return states

    def _run_kernel(
        self, layout: _BatchLayout, kernel_pass: KernelPass, buffers: KernelBuffers
    ) -> None:
        if layout.job_count == 1:
            workspace = np.empty(layout.workspace_size)
            succeeded = layout.kernel(layout.program, kernel_pass, buffers, workspace, 0, 1)
        else:
            succeeded = _run_jobs(layout, kernel_pass, buffers)
        if not succeeded:
            columns = self._program.circuit.amplitude_indices[:, 1]
            output_gradients = buffers.outputs if kernel_pass.mode == MODE_VJP else None
            raise_non_finite_error(buffers.inputs, buffers.weights, columns, output_gradients)


def _run_jobs(layout: _BatchLayout, kernel_pass: KernelPass, buffers: KernelBuffers) -> bool:
    def run_job(job: int) -> bool:
        workspace = np.empty(layout.workspace_size)
        return layout.kernel(layout.program, kernel_pass, buffers, workspace, job, layout.job_count)

    max_threads = 1 + _THREAD_BYTES // (8 * layout.workspace_size)
    thread_count = min(resources.get_thread_count(), max_threads)
    return resources.run_in_threads(run_job, range(layout.job_count), thread_count)
