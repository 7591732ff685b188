"""Pauli transfer matrices, indexed as in Qiskit: the first qubit is the least significant digit."""

from functools import cache

import numpy as np
from qiskit.circuit import Instruction
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import Pauli, pauli_basis

CHANNEL = "pauli_transfer"

PREPARATION = np.outer([1.0, 0, 0, 1], [1.0, 0, 0, 0])
"""Replaces any state with |0⟩. It reads only the I component."""

DEPHASING = np.diag([1.0, 0, 0, 1])
"""A measurement whose result is discarded."""

_ROUNDING_ERROR = 1e-15


class Channel(Instruction):
    """A noise channel in a circuit. `matrix` is its transfer matrix."""

    def __init__(self, matrix: np.ndarray) -> None:
        super().__init__(CHANNEL, len(matrix).bit_length() // 2, 0, [])
        self.matrix = matrix


def remove_rounding_errors(matrix: np.ndarray) -> np.ndarray:
    """A copy in which entries that are zero up to rounding are exactly zero."""
    return np.where(np.abs(matrix) < _ROUNDING_ERROR, 0.0, matrix)


@cache
def get_gate_matrix(name: str) -> np.ndarray:
    """The transfer matrix of a standard gate without parameters."""
    return _convert_unitary(get_standard_gate_name_mapping()[name].to_matrix())


@cache
def get_rotation_terms(letters: str) -> np.ndarray:
    """(A, B, C) such that exp(−i·θ·P/2) has the transfer matrix A + B·cos θ + C·sin θ.

    `letters` spells P, first qubit first.
    """
    pauli = Pauli(letters[::-1]).to_matrix()
    identity = np.eye(len(pauli))
    unchanged, half_turn = _convert_unitary(identity), _convert_unitary(pauli)
    quarter_turn = _convert_unitary(identity - 1j * pauli) / 2
    constant = (unchanged + half_turn) / 2
    return np.array([constant, unchanged - constant, quarter_turn - constant])


def get_readout_matrix(assignment: np.ndarray, channel: np.ndarray) -> np.ndarray:
    """Maps ⟨P⟩ to the mean of a faulty measurement of P, after an ideal change of basis.

    Args:
        assignment: Entry (i, j) is the probability of recording j when the outcome is i.
        channel: The transfer matrix of the error that precedes the measurement.
    """
    mean_if_zero, mean_if_one = assignment @ [1, -1]
    z_row = np.array([mean_if_zero + mean_if_one, 0, 0, mean_if_zero - mean_if_one]) / 2 @ channel
    x_row = z_row @ get_gate_matrix("h")
    return np.array([[1, 0, 0, 0], x_row, x_row @ get_gate_matrix("sdg"), z_row])


def _convert_unitary(unitary: np.ndarray) -> np.ndarray:
    paulis = _get_pauli_matrices(len(unitary).bit_length() - 1)
    images = unitary @ paulis @ unitary.conj().T
    return remove_rounding_errors(np.einsum("iab,jba->ij", paulis, images).real / len(unitary))


@cache
def _get_pauli_matrices(qubit_count: int) -> np.ndarray:
    return pauli_basis(qubit_count).to_matrix(array=True)
