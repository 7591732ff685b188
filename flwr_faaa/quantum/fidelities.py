"""Two ways to compute a kernel matrix in blocks: from states, or from one circuit per entry."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from qiskit import QiskitError, QuantumCircuit
from qiskit.circuit import ParameterVector

from flwr_faaa.engine.base import DeviceOptions
from flwr_faaa.engine.ir.gates import AMPLITUDE_LOADER
from flwr_faaa.engine.ir.lowering import inline_non_gates
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.amplitude import amplitude_tree, tree_angles
from flwr_faaa.quantum.qnn import FastSamplerQNN
from flwr_faaa.quantum.states import StatevectorEvaluator

if TYPE_CHECKING:
    from flwr_faaa.engine.cuda.runtime import Runtime

type Block = tuple[slice, slice, np.ndarray]
"""Rows, columns and their entries. Of a symmetric matrix, none lies wholly below the diagonal."""

_MAX_BLOCK_BYTES = 128 << 20
_MAX_BLOCK_ROWS = 1024
_GPU_BLOCK_FRACTION = 1 / 64
_MIN_GPU_COST = 1 << 33  # entries × amplitudes

_NO_WEIGHTS = np.empty(0)


class StateOverlaps:
    """Exact fidelities, as matrix products of blocks of states."""

    def __init__(self, feature_map: QuantumCircuit, options: DeviceOptions) -> None:
        self._evaluator = StatevectorEvaluator(feature_map, [*feature_map.parameters], (), options)
        self._num_qubits, self._options = feature_map.num_qubits, options

    def iterate_blocks(self, x: np.ndarray, y: np.ndarray, is_symmetric: bool) -> Iterator[Block]:
        gpu = self._select_gpu(len(x) * len(y))
        block_bytes = int(gpu.total_bytes * _GPU_BLOCK_FRACTION) if gpu else _MAX_BLOCK_BYTES
        step = min(_MAX_BLOCK_ROWS, max(1, block_bytes // (16 << self._num_qubits)))
        for first_row in range(0, len(x), step):
            rows = slice(first_row, first_row + step)
            row_states = self._compute_states(x[rows], gpu)
            for first_column in range(first_row if is_symmetric else 0, len(y), step):
                columns = slice(first_column, first_column + step)
                is_diagonal = is_symmetric and rows == columns
                block = _compute_fidelities(
                    row_states, row_states if is_diagonal else self._compute_states(y[columns], gpu)
                )
                yield rows, columns, gpu.to_host(block) if gpu else block

    def _select_gpu(self, entry_count: int) -> "Runtime | None":
        simulator = self._evaluator.simulator
        is_large = entry_count << self._num_qubits >= _MIN_GPU_COST
        # The size comes first, because asking the simulator opens the GPU.
        if (is_large or self._options.device == "cuda") and getattr(
            simulator, "accepts_device_arrays", False
        ):
            from flwr_faaa.engine.cuda.runtime import get_runtime

            return get_runtime()
        return None

    def _compute_states(self, rows: np.ndarray, gpu: "Runtime | None") -> np.ndarray:
        """The stored states. They omit a fixed unitary and phases, which change no fidelity."""
        simulator = self._evaluator.simulator
        if gpu is None:
            return simulator.compute_stored_states(rows, _NO_WEIGHTS)
        states = simulator.compute_stored_states(gpu.to_device(rows), _NO_WEIGHTS)
        return states.astype(self._options.precision, copy=False)


class ComputeUncompute:
    """The probability of 0…0 after the noisy circuit U(y)†U(x), a row of the matrix at a time."""

    def __init__(
        self,
        feature_map: QuantumCircuit,
        options: DeviceOptions,
        noise_model: Any,
        pass_manager: Any,
    ) -> None:
        operations = inline_non_gates(feature_map).count_ops()
        self._uses_tree = dict(operations) == {AMPLITUDE_LOADER: 1}
        if self._uses_tree:  # the loader has no inverse
            feature_map = amplitude_tree(feature_map.num_qubits)
        left, right = (ParameterVector(name, feature_map.num_parameters) for name in "xy")
        circuit = feature_map.assign_parameters(left)
        circuit.barrier()  # or else a transpiler would cancel the gates that meet
        try:
            circuit.compose(feature_map.assign_parameters(right).inverse(), inplace=True)
        except QiskitError as error:
            raise InputError(
                f"With `noise_model`, `feature_map` needs an inverse: {error}"
            ) from None
        self._qnn = FastSamplerQNN(
            circuit=circuit,
            input_params=[*left, *right],
            interpret=bool,
            output_shape=2,
            pass_manager=pass_manager,
            device=options.device,
            precision=options.precision,
            noise_model=noise_model,
        )

    def iterate_blocks(self, x: np.ndarray, y: np.ndarray, is_symmetric: bool) -> Iterator[Block]:
        if self._uses_tree:
            x, y = tree_angles(x), tree_angles(y)
        for index, row in enumerate(x):
            columns = slice(index + 1 if is_symmetric else 0, None)
            pairs = np.hstack(np.broadcast_arrays(row, y[columns]))
            yield slice(index, index + 1), columns, self._qnn.forward(pairs, None)[None, :, 0]


def _compute_fidelities(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """|⟨left|right⟩|² for states of shape (rows, 1 or 2, amplitudes), in real arithmetic.

    A complex product takes three real ones, and two if `left is right`, instead of four.
    """
    is_complex = left.shape[1] == 2
    left_vectors = left.reshape(len(left), -1)
    if left is right:
        real = left_vectors @ left_vectors.T
        if is_complex:
            imaginary = left[:, 0] @ left[:, 1].T
            imaginary = imaginary - imaginary.T
    else:
        real = left[:, 0] @ right[:, 0].T
        if is_complex:
            imaginary_product = left[:, 1] @ right[:, 1].T
            imaginary = (left[:, 0] - left[:, 1]) @ (right[:, 0] + right[:, 1]).T
            imaginary -= real
            imaginary += imaginary_product
            real += imaginary_product
    real *= real
    if is_complex:
        imaginary *= imaginary
        real += imaginary
    return real.clip(max=1.0, out=real)
