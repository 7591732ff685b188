"""Amplitude inputs under noise: prepared by noisy gates, or loaded ideally."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector

from flwr_faaa.engine.base import InputPullback, Pullback
from flwr_faaa.engine.density.lowering import UnsupportedNoiseError, get_amplitude_columns
from flwr_faaa.engine.density.simulator import ProjectedPullback
from flwr_faaa.engine.diagnosis import raise_non_finite_error
from flwr_faaa.engine.ir.gates import AMPLITUDE_LOADER
from flwr_faaa.quantum.amplitude import amplitude_tree, backpropagate_tree_angles, tree_angles

_MARKER = "amplitudes_loaded"
_MAX_RETAINED_BYTES = 64 << 20


def expand_loaders(
    circuit: QuantumCircuit, inputs: Sequence[Parameter]
) -> tuple[QuantumCircuit, list[Parameter], list[list[int]]]:
    """Replace each amplitude loader with the RY and CX gates that a device would run.

    Returns the circuit, `inputs` followed by the new gates' angles, and each loader's columns.
    """
    result, parameters, loader_columns = circuit.copy_empty_like(), [*inputs], []
    for item in circuit.data:
        if item.name != AMPLITUDE_LOADER:
            result._append(item)
            continue
        loader_columns.append(get_amplitude_columns(item, inputs))
        used = {q for other in result.data if other.name != "barrier" for q in other.qubits}
        for qubit in item.qubits:
            if qubit in used:
                result.reset(qubit)
        angles = ParameterVector(f"_tree_angles_{len(loader_columns)}", len(item.params) - 1)
        tree = amplitude_tree(len(item.qubits)).assign_parameters(angles)
        result.compose(tree, item.qubits, inplace=True)
        parameters += angles
    return result, parameters, loader_columns


def transpile_after_loader(
    circuit: QuantumCircuit, transpile: Callable[[QuantumCircuit], QuantumCircuit]
) -> QuantumCircuit:
    """Apply `transpile` to all but the amplitude loader, which then begins the circuit."""
    loaders = [item for item in circuit.data if item.name == AMPLITUDE_LOADER]
    if not loaders:
        return transpile(circuit)
    loader, body, is_loaded = loaders[0], circuit.copy_empty_like(), False
    body.x(loader.qubits)  # so that no pass assumes that these qubits are in |0⟩
    body.barrier(body.qubits, label=_MARKER)
    for item in circuit.data:
        if item.name == AMPLITUDE_LOADER and len(loaders) == 1:
            is_loaded = True
        elif is_loaded or set(item.qubits).isdisjoint(loader.qubits):
            body._append(item)
        elif item.name not in ("barrier", "reset"):
            raise UnsupportedNoiseError(
                "Without state preparation noise, amplitudes can be loaded only once, "
                "into qubits that no gate has acted on."
            )
    transpiled = transpile(body)
    position = next(i for i, item in enumerate(transpiled.data) if item.label == _MARKER)
    physical = dict(zip(body.qubits, transpiled.data[position].qubits, strict=True))
    result = transpiled.copy_empty_like()
    result._append(loader.replace(qubits=[physical[qubit] for qubit in loader.qubits]))
    for item in transpiled.data[position + 1 :]:
        result._append(item)
    return result


class TreeSimulator:
    """A `Simulator` of amplitudes, given one of the circuit and inputs of `expand_loaders`."""

    def __init__(self, simulator: Any, loader_columns: Sequence[Sequence[int]]) -> None:
        self._simulator, self._loader_columns = simulator, loader_columns
        self._extended_batches: dict[bytes, np.ndarray] = {}
        self._retained_bytes = 0

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._simulator.compute_outputs(self._extend(inputs, weights), weights)

    def compute_vjp(self, inputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Pullback]:
        return self._simulator.compute_vjp(self._extend(inputs, weights), weights)

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        outputs, inner = self._simulator.compute_input_vjp(self._extend(inputs, weights), weights)
        inputs = inputs.copy()

        def pullback(output_gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            input_gradient, weight_gradient = inner(output_gradients)
            return self._fold_gradients(inputs, input_gradient[:, None])[:, 0], weight_gradient

        return outputs, pullback

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        jacobian = self._simulator.compute_jacobian(
            self._extend(inputs, weights), weights, include_inputs=include_inputs
        )
        return self._fold_gradients(inputs, jacobian) if include_inputs else jacobian

    def _extend(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """`inputs` followed by their tree angles. Recent results are kept: clients take turns."""
        key = inputs.tobytes() if inputs.nbytes <= _MAX_RETAINED_BYTES else None
        if key is None or (extended := self._extended_batches.get(key)) is None:
            if not np.isfinite(inputs).all():
                raise_non_finite_error(inputs, weights)
            angles = [tree_angles(inputs[:, columns]) for columns in self._loader_columns]
            extended = np.ascontiguousarray(np.hstack([inputs, *angles]))
            self._retained_bytes += inputs.nbytes + extended.nbytes
            if self._retained_bytes > _MAX_RETAINED_BYTES:
                self._extended_batches, self._retained_bytes = {}, inputs.nbytes + extended.nbytes
            if key is not None and extended.nbytes <= _MAX_RETAINED_BYTES:
                self._extended_batches[key] = extended
        return extended

    def _fold_gradients(self, inputs: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Move the tree angles' part of `gradients`, (rows, losses, parameters), to the inputs."""
        result, remaining = np.split(gradients, [inputs.shape[1]], axis=2)
        for columns in self._loader_columns:
            angle_gradients, remaining = np.split(remaining, [len(columns) - 1], axis=2)
            result[..., columns] += backpropagate_tree_angles(
                inputs[:, None, columns], angle_gradients
            )
        return np.concatenate([result, remaining], axis=2)


class DensityTreeSimulator(TreeSimulator):
    """A `TreeSimulator` of a `DensitySimulator`, with that class's additional methods."""

    def compute_projected_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, projection: np.ndarray
    ) -> tuple[np.ndarray, ProjectedPullback]:
        extended = self._extend(inputs, weights)
        return self._simulator.compute_projected_vjp(extended, weights, projection)

    def compute_row_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, output_gradients: np.ndarray
    ) -> np.ndarray:
        extended = self._extend(inputs, weights)
        return self._simulator.compute_row_vjp(extended, weights, output_gradients)
