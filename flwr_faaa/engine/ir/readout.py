"""What a simulator computes from the stored state: binned probabilities or Pauli sums."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from qiskit.quantum_info import SparsePauliOp

from flwr_faaa.engine.ir.program import Program, to_real_form
from flwr_faaa.engine.resources import require_memory

TERM_DTYPE = np.dtype([("x", "i8"), ("z", "i8"), ("coefficient", "f8"), ("output", "i8")])


@dataclass(frozen=True)
class BinReadout:
    """The probability of stored amplitude i is added to output `bins[i]`."""

    bins: np.ndarray
    output_count: int


@dataclass(frozen=True)
class PauliReadout:
    """Each term adds coefficient · Σᵢ (−1)^parity(i & z) · v[i] · v[i ^ x] to its output."""

    terms: np.ndarray
    """An array of `TERM_DTYPE`, sorted by output."""
    output_count: int


type Readout = BinReadout | PauliReadout


def compute_outcomes(program: Program, clbits: Sequence[int]) -> np.ndarray:
    """For each stored amplitude, the integer that the classical bits `clbits` would show."""
    require_memory(40 << program.num_qubits, f"A circuit of {program.num_qubits} qubits")
    stored_indices, _ = program.frame.compute_basis_map()
    bit_values = [0] * program.num_qubits
    for bit, clbit in enumerate(clbits):
        if clbit in program.circuit.measured_qubits:
            bit_values[program.circuit.measured_qubits[clbit]] |= 1 << bit
    true_outcomes = np.zeros(1, np.int64)
    for value in bit_values:
        true_outcomes = np.append(true_outcomes, true_outcomes | value)
    outcomes = np.empty_like(true_outcomes)
    outcomes[stored_indices] = true_outcomes
    return outcomes


def is_diagonal(observables: Sequence[SparsePauliOp]) -> bool:
    """Whether the observables hold only I and Z."""
    return not any(observable.paulis.x.any() for observable in observables)


def build_pauli_readout(program: Program, observables: Sequence[SparsePauliOp]) -> PauliReadout:
    """The readout of `observables`, which have real coefficients and act on the source's qubits."""
    numbers = {index: number for number, index in enumerate(program.circuit.qubit_indices)}
    terms = []
    for output, observable in enumerate(observables):
        for letters, indices, coefficient in observable.to_sparse_list():
            factors = dict(zip(indices, letters, strict=True))
            # An idle qubit is in |0⟩, where ⟨Z⟩ = 1 and ⟨X⟩ = ⟨Y⟩ = 0.
            if any(factors.pop(index) != "Z" for index in indices if index not in numbers):
                continue
            qubits = [numbers[index] for index in factors]
            pauli = program.frame.conjugate_pauli("".join(factors.values()), qubits)
            x, z, sign = to_real_form(pauli, program.num_qubits)
            # An imaginary Hermitian matrix has the expectation value 0 in every real state.
            if not x >> program.index_bits:
                terms.append((x, z, sign * coefficient.real, output))
    return PauliReadout(np.array(terms, TERM_DTYPE), len(observables))
