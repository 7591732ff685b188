"""Circuits and oracles shared by the back-end tests."""

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import Statevector

from flwr_faaa.quantum import FastSamplerQNN


def create_asymmetric_circuit():
    """Three qubits with no symmetry, entangled in a ring, which no IBM device has without swaps."""
    x, w = ParameterVector("x", 2), ParameterVector("w", 3)
    circuit = QuantumCircuit(3)
    circuit.ry(x[0], 0)
    circuit.rx(x[1], 2)
    circuit.cx(0, 1)
    circuit.ry(w[0], 1)
    circuit.cx(1, 2)
    circuit.ry(w[1], 2)
    circuit.cx(2, 0)
    circuit.ry(w[2], 0)
    return circuit


def create_network(sampler):
    circuit = create_asymmetric_circuit()
    weights, inputs = circuit.parameters[:3], circuit.parameters[3:]
    return FastSamplerQNN(
        circuit=circuit, input_params=inputs, weight_params=weights, sampler=sampler
    )


def add_measurements(circuit):
    return circuit.measure_all(inplace=False)


def draw_rows(circuit, count, seed=0):
    return np.random.default_rng(seed).uniform(-3, 3, (count, circuit.num_parameters))


def compute_probabilities(circuit, rows):
    return np.array([Statevector(circuit.assign_parameters(row)).probabilities() for row in rows])


def compute_frequencies(bits):
    """A row of outcome frequencies for each entry of a one-dimensional BitArray."""
    table = np.zeros((bits.size, 2**bits.num_bits))
    for row in range(bits.size):
        for outcome, count in bits.get_int_counts(row).items():
            table[row, outcome] = count / bits.num_shots
    return table


def sample_frequencies(sampler, circuit, rows, shots=None):
    return compute_frequencies(sampler.run([(circuit, rows)], shots=shots).result()[0].data.meas)


def compute_shot_tolerance(shots):
    """Five standard deviations of the noisiest frequency."""
    return 5 * 0.5 / np.sqrt(shots)
