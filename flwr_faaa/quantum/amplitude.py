"""Amplitude encoding with gates that any device runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit.circuit import Instruction, ParameterVector

from flwr_faaa.engine.ir.gates import AMPLITUDE_LOADER, walsh_transform
from flwr_faaa.errors import InputError


class AmplitudeLoader(Instruction):
    """The instruction in `raw_feature_vector`, without importing Qiskit Machine Learning."""

    def __init__(self, amplitudes: Sequence[Any]) -> None:
        super().__init__(AMPLITUDE_LOADER, len(amplitudes).bit_length() - 1, 0, list(amplitudes))

    def _define(self) -> None:
        self.definition = QuantumCircuit(self.num_qubits)
        self.definition.initialize([complex(value) for value in self.params], normalize=True)


def create_amplitude_loader(num_qubits: int) -> QuantumCircuit:
    """A circuit that prepares its 2ⁿ parameters `x[i]`, normalized, as amplitudes."""
    circuit = QuantumCircuit(num_qubits)
    circuit.append(AmplitudeLoader(ParameterVector("x", 2**num_qubits)[:]), circuit.qubits)
    return circuit


def amplitude_tree(num_qubits: int) -> QuantumCircuit:
    """2ⁿ − 1 RY and 2ⁿ − 2 CX gates that prepare any real state, given its `tree_angles`."""
    circuit = QuantumCircuit(num_qubits, name="amplitude_tree")
    angles = iter(ParameterVector("a", 2**num_qubits - 1))
    for level in range(num_qubits):
        target = num_qubits - 1 - level
        for count in range(1, 2**level + 1):
            circuit.ry(next(angles), target)
            if level:
                # The control is the bit that changes next in a cyclic Gray code.
                circuit.cx(target + min((count & -count).bit_length(), level), target)
    return circuit


def tree_angles(rows: ArrayLike) -> np.ndarray:
    """The parameters with which `amplitude_tree` prepares each row, normalised."""
    values = np.asarray(rows, dtype=float)
    size = values.shape[-1] if values.ndim else 0
    if size < 2 or size & (size - 1):
        raise InputError(f"A row of amplitudes needs 2, 4, 8, … entries, not {size}.")
    if not (np.isfinite(values).all() and values.any(axis=-1).all()):
        raise InputError("A row of amplitudes must be finite and not all zero.")
    levels = []
    while (size := size // 2) >= 1:
        even, odd = values[..., ::2], values[..., 1::2]
        gray = np.arange(size) ^ (np.arange(size) >> 1)
        levels.append(walsh_transform(2 * np.arctan2(odd, even))[..., gray] / size)
        values = np.hypot(even, odd)
    return np.concatenate(levels[::-1], axis=-1)


def backpropagate_tree_angles(rows: np.ndarray, angle_gradients: np.ndarray) -> np.ndarray:
    """Map a gradient by `tree_angles(rows)` to the gradient by `rows`; leading axes broadcast.

    The angle of a subtree whose amplitudes are all zero is discontinuous, and contributes nothing.
    """
    size = rows.shape[-1] // 2
    even, odd = rows[..., ::2], rows[..., 1::2]
    norms = np.hypot(even, odd)
    norm_gradients = np.zeros(1)
    if size > 1:
        norm_gradients = backpropagate_tree_angles(norms, angle_gradients[..., : size - 1])
    gray = np.arange(size) ^ (np.arange(size) >> 1)
    level_gradients = 2 / size * walsh_transform(angle_gradients[..., size - 1 + np.argsort(gray)])
    inverse = np.divide(1, norms, out=np.zeros(norms.shape), where=norms > 0)
    cosines, sines, tangential = even * inverse, odd * inverse, level_gradients * inverse
    parts = [
        cosines * norm_gradients - sines * tangential,
        sines * norm_gradients + cosines * tangential,
    ]
    return np.stack(parts, axis=-1).reshape(*angle_gradients.shape[:-1], 2 * size)
