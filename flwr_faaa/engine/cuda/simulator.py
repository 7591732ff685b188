"""Runs a program on the GPU: splits batches, caches encoded rows and moves arrays."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from flwr_faaa.engine.base import InputPullback, Pullback
from flwr_faaa.engine.cuda.arguments import MAX_TILE_BITS, REGISTER_BITS
from flwr_faaa.engine.cuda.passes import DeviceProgram, ForwardResult
from flwr_faaa.engine.cuda.planning import TileShape
from flwr_faaa.engine.cuda.readout import RangeSum
from flwr_faaa.engine.cuda.runtime import Runtime
from flwr_faaa.engine.diagnosis import raise_non_finite_error
from flwr_faaa.engine.ir.program import Program
from flwr_faaa.engine.ir.readout import BinReadout, Readout
from flwr_faaa.engine.resources import format_size, require_memory, require_unchanged, take_snapshot
from flwr_faaa.errors import InputError

_MAX_INDEX_BITS = 31
_MAX_CACHED_ROW_SUMS = 64


class _EncodedRows(NamedTuple):
    key: np.ndarray
    """The caller's array if it is immutable, and else a copy."""
    inputs: Any
    states: Any


def choose_tile_shape(program: Program, precision: str, max_shared_bytes: int) -> TileShape:
    """A tile of at most 2¹² values that fits `max_shared_bytes`. It is not tuned on any GPU."""
    item_bits = np.dtype(precision).itemsize.bit_length() - 1
    max_bits = min(MAX_TILE_BITS, max_shared_bytes.bit_length() - 2 - item_bits)
    tile_bits = min(max(program.index_bits, 10), 12, max_bits)
    return TileShape(tile_bits, contiguous_bits=6 - item_bits, bank_bits=7 - item_bits)


def estimate_min_bytes(program: Program, precision: str) -> int:
    """The GPU memory for one row: four states, partial derivatives and readout tables."""
    length = 1 << max(program.index_bits, REGISTER_BITS)
    item_size = np.dtype(precision).itemsize
    return length * (4 * item_size + 8) + len(program.rotations) * item_size * (length >> 9)


class CudaSimulator:
    """A `StatevectorSimulator` on the GPU. No result depends on how a batch is split.

    Arguments may also be CUDA arrays with `__dlpack__`. If `inputs` is one, so are the results.
    """

    accepts_device_arrays = True

    def __init__(
        self,
        program: Program,
        readout: Readout | None,
        precision: str,
        runtime: Runtime,
        shape: TileShape | None = None,
    ) -> None:
        min_bytes = estimate_min_bytes(program, precision)
        if min_bytes > runtime.total_bytes or program.index_bits > _MAX_INDEX_BITS:
            raise InputError(
                f"A circuit of {program.num_qubits} qubits would need {format_size(min_bytes)} in "
                f"{precision}; {runtime.name} has {format_size(runtime.total_bytes)}, and a state "
                f"may hold 2^{_MAX_INDEX_BITS} values."
            )
        self._program, self._runtime = program, runtime
        self._output_count = readout.output_count if readout else 0
        self._sums_to_one = isinstance(readout, BinReadout)
        self._encoded_rows: _EncodedRows | None = None
        self._row_sums: dict[int, RangeSum] = {}
        tile = shape or choose_tile_shape(program, precision, runtime.max_shared_bytes)
        self._device_program = self._run(
            lambda: DeviceProgram(runtime, precision, program, readout, tile)
        )

    def compute_outputs(self, inputs: Any, weights: Any) -> Any:
        return self._run(lambda: self._compute_outputs(inputs, weights)[0])

    def compute_vjp(self, inputs: Any, weights: Any) -> tuple[Any, Pullback]:
        return self._run(lambda: self._compute_vjp(inputs, weights, False))

    def compute_input_vjp(self, inputs: Any, weights: Any) -> tuple[Any, InputPullback]:
        return self._run(lambda: self._compute_vjp(inputs, weights, True))

    def compute_jacobian(self, inputs: Any, weights: Any, *, include_inputs: bool) -> Any:
        xp, output_count = self._runtime.xp, self._output_count
        input_count = include_inputs * inputs.shape[1]

        def differentiate(forward: ForwardResult) -> Any:
            row_count = len(forward.inputs)
            jacobian = xp.zeros((row_count, output_count, input_count + len(weights)))
            weight_gradient = xp.empty((row_count, len(weights)))
            for output in range(output_count - self._sums_to_one):
                one_hot = xp.zeros((row_count, output_count))
                one_hot[:, output] = 1.0
                input_gradient = self._device_program.run_adjoint(
                    forward, one_hot, weight_gradient, include_inputs
                )
                jacobian[:, output, input_count:] = weight_gradient
                if include_inputs:
                    jacobian[:, output, :input_count] = input_gradient
                if self._sums_to_one:
                    jacobian[:, -1] -= jacobian[:, output]
            return jacobian

        row_bytes = 8 * output_count * (input_count + len(weights))
        return self._run(lambda: self._map_chunks(differentiate, inputs, weights, row_bytes))

    def compute_row_vjp(self, inputs: Any, weights: Any, output_gradients: Any) -> Any:
        def compute_gradients() -> Any:
            device_gradients = self._runtime.to_device(output_gradients)
            row_gradients = self._runtime.xp.empty((len(inputs), len(weights)))
            for rows, forward in self._run_chunks(inputs, weights):
                self._device_program.run_adjoint(
                    forward, device_gradients[rows], row_gradients[rows], False
                )
            return self._export(row_gradients, inputs, weights, output_gradients)

        return self._run(compute_gradients)

    def compute_stored_states(self, inputs: Any, weights: Any) -> Any:
        program = self._program

        def unpack_states(forward: ForwardResult) -> Any:
            shape = (len(forward.states), 1 << program.num_qubits, 1 + program.is_complex)
            states = forward.states[:, : 1 << program.index_bits].reshape(shape)
            return states.swapaxes(1, 2).astype(np.float64, order="C")

        row_bytes = 8 << program.index_bits
        return self._run(lambda: self._map_chunks(unpack_states, inputs, weights, row_bytes))

    def _run[Result](self, compute: Callable[[], Result]) -> Result:
        return self._runtime.run_with_memory(compute, self._evict_cache)

    def _evict_cache(self) -> None:
        self._encoded_rows = None

    def _compute_outputs(self, inputs: Any, weights: Any) -> tuple[Any, ForwardResult | None]:
        """The outputs, and the forward pass if the batch was not split."""
        require_memory(8 * len(inputs) * self._output_count, f"The output for {len(inputs):,} rows")
        chunks, forward = [], None
        for _, forward in self._run_chunks(inputs, weights):
            chunks.append(self._export(forward.outputs, inputs, weights))
        return self._concatenate(chunks), forward if len(chunks) == 1 else None

    def _compute_vjp(self, inputs: Any, weights: Any, include_inputs: bool) -> tuple[Any, Any]:
        runtime, checksum = self._runtime, None
        weights = (
            runtime.to_device(weights).copy() if runtime.is_resident(weights) else weights.copy()
        )
        if runtime.is_resident(inputs):
            inputs = runtime.to_device(inputs).copy()
        outputs, kept = self._compute_outputs(inputs, weights)
        if kept is None or not runtime.can_cache():
            kept = None
            if not (runtime.is_resident(inputs) or _is_immutable(inputs)):
                inputs, checksum = take_snapshot(inputs)

        def compute_gradients(output_gradients: Any) -> Any:
            require_unchanged(inputs, checksum)
            row_count, device_gradients = len(inputs), runtime.to_device(output_gradients)
            row_gradients, input_chunks = runtime.xp.empty((row_count, len(weights))), []
            for rows, forward in (
                [(slice(None), kept)] if kept else self._run_chunks(inputs, weights)
            ):
                chunk = self._device_program.run_adjoint(
                    forward, device_gradients[rows], row_gradients[rows], include_inputs
                )
                if include_inputs:
                    input_chunks.append(self._export(chunk, inputs, weights, output_gradients))
            sums = self._get_row_sum(row_count).sum_values(
                row_gradients, len(weights), 1, len(weights)
            )
            weight_gradient = self._export(sums, inputs, weights, output_gradients).ravel()
            return (
                (self._concatenate(input_chunks), weight_gradient)
                if include_inputs
                else weight_gradient
            )

        return outputs, lambda output_gradients: self._run(
            lambda: compute_gradients(output_gradients)
        )

    def _map_chunks(
        self, function: Callable[[ForwardResult], Any], inputs: Any, weights: Any, row_bytes: int
    ) -> Any:
        chunks = self._run_chunks(inputs, weights, row_bytes)
        return self._concatenate(
            [self._export(function(forward), inputs, weights) for _, forward in chunks]
        )

    def _run_chunks(
        self, inputs: Any, weights: Any, extra_row_bytes: int = 0
    ) -> Iterator[tuple[slice, ForwardResult]]:
        """The forward pass of each chunk of rows that fits the GPU."""
        runtime, program = self._runtime, self._device_program
        device_weights, row_bytes = runtime.to_device(weights), program.row_bytes + extra_row_bytes
        step = max(1, runtime.get_workspace_bytes(len(inputs) * row_bytes) // row_bytes)
        step += -step % program.rows_per_tile  # rounding depends on a row's position in its tile
        if runtime.is_resident(inputs):
            inputs = runtime.to_device(inputs)
        elif step >= len(inputs):
            yield slice(None), self._run_cached(inputs, device_weights)
            return
        for start in range(0, max(1, len(inputs)), step):
            rows = slice(start, start + step)
            yield rows, program.run_forward(runtime.to_device(inputs[rows]), device_weights)

    def _run_cached(self, inputs: np.ndarray, weights: Any) -> ForwardResult:
        """The forward pass. The encoded states stay on the GPU while the inputs stay equal."""
        cached, is_immutable = self._encoded_rows, _is_immutable(inputs)
        if cached and (
            (is_immutable and cached.key is inputs)
            or (cached.key is not inputs and np.array_equal(cached.key, inputs))
        ):
            return self._device_program.run_forward(cached.inputs, weights, cached.states)
        self._encoded_rows = cached = None
        device_inputs = self._runtime.to_device(inputs)
        forward = self._device_program.run_forward(device_inputs, weights, keep_encoded=True)
        if self._runtime.can_cache():
            key = inputs if is_immutable else inputs.copy()
            self._encoded_rows = _EncodedRows(key, device_inputs, forward.encoded_states)
        return forward

    def _get_row_sum(self, row_count: int) -> RangeSum:
        if len(self._row_sums) >= _MAX_CACHED_ROW_SUMS:
            self._row_sums = {}
        row_sum = self._row_sums.get(row_count) or RangeSum(self._runtime, [0, row_count])
        self._row_sums[row_count] = row_sum
        return row_sum

    def _export(self, result: Any, inputs: Any, weights: Any, output_gradients: Any = None) -> Any:
        """`result`, in the kind of memory that `inputs` is in. Raises if it is not finite."""
        runtime = self._runtime
        if not runtime.is_resident(inputs):
            result = runtime.to_host(result)
        if not np.isfinite(result).all():
            self._evict_cache()
            columns = self._program.circuit.amplitude_indices[:, 1]
            gradients = None if output_gradients is None else runtime.to_host(output_gradients)
            raise_non_finite_error(
                runtime.to_host(inputs), runtime.to_host(weights), columns, gradients
            )
        return result

    @staticmethod
    def _concatenate(chunks: list[Any]) -> Any:
        return chunks[0] if len(chunks) == 1 else np.concatenate(chunks)


def _is_immutable(array: np.ndarray) -> bool:
    return array.base is None and not array.flags.writeable
