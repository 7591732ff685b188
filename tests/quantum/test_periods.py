import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.primitives import StatevectorSampler
from qiskit.quantum_info import Operator
from qiskit_machine_learning.circuit.library import raw_feature_vector
from quantum.reference import GATES, PARITY, Model, random_model

X, W = Parameter("x"), Parameter("w")


@pytest.mark.parametrize(
    ("angles", "turns"),
    [
        ([W], 1),
        ([W / 2], 2),
        ([X - 2 * W], 1 / 2),
        ([W * np.pi], 1 / np.pi),
        ([W / 2, W / 3], 6),
        ([W, W * np.sqrt(2)], np.inf),
        ([X * W], np.inf),
        ([W * W], np.inf),
        ([W.arctan()], np.inf),
        ([X * W.sin()], 1),
        ([W.sin() ** 2], 1 / 2),
        ([W.tan()], 1 / 2),
        ([W / 2 + (3 * W).cos()], 2),
    ],
)
def test_periods_of_expressions(angles, turns):
    circuit = QuantumCircuit(len(angles))
    circuit.rx(X, 0)
    for qubit, angle in enumerate(angles):
        circuit.ry(angle, qubit)
    assert Model(circuit, [X], [W]).qnn().weight_periods == pytest.approx([2 * np.pi * turns])


def test_repeated_weight_has_the_shorter_period():
    circuit = QuantumCircuit(1)
    for _ in range(3):
        circuit.ry(W, 0)
    assert Model(circuit, [], [W]).qnn().weight_periods == pytest.approx([2 * np.pi / 3])


def is_period(model, weight, shift):
    [row], weights = model.point(1)
    shifted = weights + shift * (np.arange(len(weights)) == weight)
    return Operator(model.bound(row, weights)).equiv(model.bound(row, shifted))


@pytest.mark.parametrize("name", [name for name, gate in GATES.items() if gate.params])
def test_periods_of_standard_gates_are_true_and_least(name):
    circuit = QuantumCircuit(GATES[name].num_qubits)
    circuit.append(GATES[name], circuit.qubits)
    model = Model(circuit, [], [*circuit.parameters])
    for weight, period in enumerate(model.qnn().weight_periods):
        assert is_period(model, weight, period)
        assert not is_period(model, weight, period / 2)


@given(st.integers(0, 2**32))
def test_periods_of_random_circuits_are_true(seed):
    model = random_model(seed, 3, gates=4)
    for weight, period in enumerate(model.qnn().weight_periods):
        assert np.isinf(period) or is_period(model, weight, period)


@pytest.mark.parametrize("feature_map", [raw_feature_vector(16), z_feature_map(60)])
def test_periods_need_no_simulation(feature_map):
    model = Model.of(feature_map, real_amplitudes(feature_map.num_qubits))
    periods = model.qnn(sampler=StatevectorSampler(), **PARITY).weight_periods
    np.testing.assert_array_equal(periods, np.full(len(model.weights), 2 * np.pi), strict=True)
