"""Random circuits, and what Qiskit's `Statevector` makes of them."""

from dataclasses import dataclass

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Gate, ParameterVector
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit_machine_learning.circuit.library import raw_feature_vector

from flwr_faaa.quantum import FastSamplerQNN

GATES = {
    name: gate
    for name, gate in get_standard_gate_name_mapping().items()
    if isinstance(gate, Gate) and gate.num_qubits
}
REAL_GATES = ["ry", "cry", "h", "x", "z", "cx", "cz", "swap"]
FORMS = [
    lambda x, w: w,
    lambda x, w: x,
    lambda x, w: x * w,
    lambda x, w: 0.3 - w / 2 + x,
    lambda x, w: w.sin() * (np.pi - x),
    lambda x, w: 0.7,
]


def parity(outcome):
    return outcome.bit_count() % 2


PARITY = {"interpret": parity, "output_shape": 2}


@dataclass
class Model:
    circuit: QuantumCircuit
    inputs: list
    weights: list

    @classmethod
    def of(cls, feature_map, ansatz):
        return cls(feature_map.compose(ansatz), [*feature_map.parameters], [*ansatz.parameters])

    def qnn(self, kind=FastSamplerQNN, **options):
        options = {"circuit": self.circuit} | options
        return kind(input_params=self.inputs, weight_params=self.weights, **options)

    def point(self, rows=3, seed=0):
        rng = np.random.default_rng(seed)
        return rng.normal(size=(rows, len(self.inputs))), rng.normal(size=len(self.weights))

    def bound(self, row, weights):
        values = zip(self.inputs + self.weights, [*row, *weights], strict=True)
        return self.circuit.assign_parameters(dict(values))

    def probabilities(self, rows, weights, qubits=None):
        return np.array([Statevector(self.bound(r, weights)).probabilities(qubits) for r in rows])

    def compute_expectations(self, rows, weights, observables):
        states = [Statevector(self.bound(row, weights)) for row in rows]
        return np.array([[s.expectation_value(o).real for o in observables] for s in states])


def make_observables(seed, num_qubits):
    """Pauli sums of one, two and three terms; the first is diagonal."""
    rng = np.random.default_rng(seed)
    return [
        SparsePauliOp(
            ["".join(rng.choice([*letters], num_qubits)) for _ in range(count)],
            rng.uniform(-1, 1, count),
        )
        for count, letters in enumerate(["IZ", "IIIXZ", "IIIXYZ"], 1)
    ]


def random_model(seed, num_qubits, *, real=False, amplitudes=False, gates=14):
    rng = np.random.default_rng(seed)
    x, w = ParameterVector("x", 2**num_qubits if amplitudes else 3), ParameterVector("w", 4)
    circuit = QuantumCircuit(num_qubits)
    if amplitudes:
        circuit.compose(raw_feature_vector(len(x)).assign_parameters(x), inplace=True)
    for qubit in range(num_qubits):
        circuit.ry(w[qubit % 4] + x[qubit % 2], qubit)
    names = [
        name for name in (REAL_GATES if real else GATES) if GATES[name].num_qubits <= num_qubits
    ]
    for name in rng.choice(names, gates):
        gate = GATES[name]
        angles = [
            FORMS[rng.integers(len(FORMS))](x[int(rng.integers(len(x)))], w[int(rng.integers(4))])
            for _ in gate.params
        ]
        qubits = rng.permutation(num_qubits)[: gate.num_qubits].tolist()
        circuit.append(gate.base_class(*angles), qubits)
    present = set(circuit.parameters)
    return Model(circuit, [p for p in x if p in present], [p for p in w if p in present])


def differences(function, point, step=1e-5):
    """Central differences by the last axis of `point`, as a new last axis."""
    steps = step * np.eye(point.shape[-1])
    return np.stack([(function(point + h) - function(point - h)) / (2 * step) for h in steps], -1)


def assert_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


def assert_gradients(qnn, function, rows, weights, tolerance=1e-6):
    """`backward` and `vjp` agree with finite differences of `function(rows, weights)`."""
    qnn.input_gradients = True
    by_inputs, by_weights = qnn.backward(rows, weights)
    expected = differences(lambda w: function(rows, w), weights)
    assert_close(by_weights, expected, tolerance)
    if rows.size:
        assert_close(by_inputs, differences(lambda x: function(x, weights), rows), tolerance)
    probabilities, pullback = qnn.vjp(rows, weights)
    output_gradients = np.random.default_rng(1).uniform(-1, 1, probabilities.shape)
    assert_close(
        pullback(output_gradients),
        np.tensordot(output_gradients, expected, output_gradients.ndim),
        3 * tolerance,
    )


def compute_reference_jacobians(function, rows, weights, step=1e-4):
    """The Jacobians of `function(rows, weights)` to about 1e-11, by Richardson extrapolation."""

    def differentiate(partial, point):
        return (4 * differences(partial, point, step) - differences(partial, point, 2 * step)) / 3

    return (
        differentiate(lambda x: function(x, weights), rows),
        differentiate(lambda w: function(rows, w), weights),
    )
