"""Outputs as linear functions of a few Pauli components of the final state."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from qiskit.quantum_info import SparsePauliOp

from flwr_faaa.engine.density.program import DensityProgram
from flwr_faaa.engine.ir.gates import walsh_transform
from flwr_faaa.engine.resources import require_memory


class DensityReadout(NamedTuple):
    """outputs = matrix · state[indices]."""

    indices: np.ndarray
    matrix: np.ndarray
    is_probability: bool


def build_probability_readout(
    program: DensityProgram,
    clbits: Sequence[int],
    map_outcomes: Callable[[list[int]], np.ndarray],
    output_count: int,
) -> DensityReadout:
    """The probabilities of the integer that `clbits` spell, binned by `map_outcomes`."""
    outcomes, indices = [0], np.zeros(1, np.int64)
    for bit, clbit in enumerate(clbits):
        if (qubit := program.circuit.measured_qubits.get(clbit)) is not None:
            outcomes += [outcome | 1 << bit for outcome in outcomes]
            indices = np.append(indices, indices | 3 << 2 * program.final_digits[qubit])
    require_memory(24 * output_count * len(outcomes), f"A read-out of {output_count:,} outputs")
    membership = np.zeros((output_count, len(outcomes)))
    membership[map_outcomes(outcomes), np.arange(len(outcomes))] = 1 / len(outcomes)
    return DensityReadout(indices, walsh_transform(membership), True)


def build_expectation_readout(
    program: DensityProgram, observables: Sequence[SparsePauliOp]
) -> DensityReadout:
    """The expectation values of `observables`, which act on the source circuit's qubits."""
    outputs, indices, coefficients = [], [], []
    for output, observable in enumerate(observables):
        for letters, qubits, coefficient in observable.to_sparse_list():
            factors = zip(letters, qubits, strict=True)
            indices.append(sum("IXYZ".index(p) << 2 * program.final_digits[q] for p, q in factors))
            outputs.append(output)
            coefficients.append(coefficient.real)
    distinct, columns = np.unique(np.array(indices, np.int64), return_inverse=True)
    matrix = np.zeros((len(observables), len(distinct)))
    np.add.at(matrix, (np.array(outputs, np.int64), columns), coefficients)
    return DensityReadout(distinct, matrix, False)
