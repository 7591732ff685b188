"""Expectation values against `Statevector` and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Parameter
from qiskit.circuit.library import efficient_su2, zz_feature_map
from qiskit.quantum_info import DensityMatrix, SparsePauliOp, Statevector
from quantum.reference import Model, assert_close, differences, make_observables, random_model

from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends import CircuitRequest, Expectations
from flwr_faaa.quantum.backends.builtin import EngineBackend


def compile_model(model, observables, shots=None):
    request = CircuitRequest(model.circuit, model.inputs, model.weights, Expectations(observables))
    return EngineBackend(shots, seed=0).compile_circuit(request)


def assert_derivatives(executable, exact, inputs, weights, tolerance=1e-6):
    input_jacobian = differences(lambda x: exact.compute_outputs(x, weights), inputs)
    weight_jacobian = differences(lambda w: exact.compute_outputs(inputs, w), weights)
    jacobian = executable.compute_jacobian(inputs, weights, include_inputs=True)
    assert_close(jacobian, np.concatenate([input_jacobian, weight_jacobian], -1), tolerance)
    outputs, pullback = executable.compute_input_vjp(inputs, weights)
    gradients = np.random.default_rng(0).normal(size=outputs.shape) / len(inputs)
    input_gradient, weight_gradient = pullback(gradients)
    assert_close(input_gradient, np.einsum("ro,roi->ri", gradients, input_jacobian), 3 * tolerance)
    expected = np.tensordot(gradients, weight_jacobian, 2)
    assert_close(weight_gradient, expected, 3 * tolerance)
    assert_close(executable.compute_vjp(inputs, weights)[1](gradients), expected, 3 * tolerance)


@given(
    st.integers(0, 2**32),
    st.integers(1, 11),
    st.sampled_from([1, 3, 8, 11]),
    st.booleans(),
    st.booleans(),
)
def test_random_observables_match_statevector(seed, num_qubits, row_count, real, amplitudes):
    model = random_model(seed, num_qubits, real=real, amplitudes=amplitudes and num_qubits < 5)
    observables, (inputs, weights) = (
        make_observables(seed, num_qubits),
        model.point(row_count, seed),
    )
    executable = compile_model(model, observables)
    expected = model.compute_expectations(inputs, weights, observables)
    assert_close(executable.compute_outputs(inputs, weights), expected)
    assert_derivatives(executable, executable, inputs, weights)


@pytest.mark.parametrize("num_qubits", [2, 4])
def test_many_rows_through_one_matrix(num_qubits):
    model = Model.of(zz_feature_map(num_qubits, reps=1), efficient_su2(num_qubits))
    observables, (inputs, weights) = make_observables(1, num_qubits), model.point(261)
    executable = compile_model(model, observables)
    expected = model.compute_expectations(inputs[-2:], weights, observables)
    assert_close(executable.compute_outputs(inputs, weights)[-2:], expected)
    assert_derivatives(executable, executable, inputs, weights)


@pytest.mark.parametrize("seed", range(3))
def test_shots_converge_to_exact_values_and_gradients(seed):
    model, observables = random_model(seed, 3, amplitudes=seed == 0), make_observables(seed, 3)
    exact, sampled = (compile_model(model, observables, shots) for shots in (None, 10**16))
    point = model.point()
    assert_close(sampled.compute_outputs(*point), exact.compute_outputs(*point), 1e-6)
    assert_derivatives(sampled, exact, *point, 1e-5)


def test_shot_noise_has_binomial_variance():
    circuit = QuantumCircuit(1)
    circuit.ry(1.0, 0)
    executable = compile_model(Model(circuit, [], []), ["Z", "X"], shots=100)
    outputs = executable.compute_outputs(np.empty((4000, 0)), np.empty(0))
    np.testing.assert_allclose(outputs.var(0), np.square([np.sin(1), np.cos(1)]) / 100, rtol=0.1)


@pytest.mark.parametrize("shots", [None, 10**16])
def test_idle_qubits_resets_and_final_measurements(shots):
    circuit, weight = QuantumCircuit(4), Parameter("w")
    circuit.h(1)
    circuit.cry(weight, 1, 3)
    circuit.reset(1)
    circuit.rz(weight, 3)
    observables = ["XIII", "YZIZ", "ZIZI", "ZIIX", "IIII"]
    state = DensityMatrix(circuit.assign_parameters([0.7]))
    expected = [[state.expectation_value(SparsePauliOp(label)).real for label in observables]]
    circuit.measure_all()
    executable = compile_model(Model(circuit, [], [weight]), observables, shots)
    assert_close(executable.compute_outputs(np.empty((1, 0)), np.array([0.7])), expected, 1e-7)


def test_layout_is_applied_to_narrower_observables():
    circuit = efficient_su2(2, reps=1).assign_parameters(np.arange(8.0))
    observable = SparsePauliOp(["XZ", "YI"], [1, 2])
    transpiled = transpile(circuit, coupling_map=[[0, 1], [1, 2]], initial_layout=[2, 0])
    observables = [observable, observable.apply_layout(transpiled.layout)]
    executable = compile_model(Model(transpiled, [], []), observables)
    expected = np.full((1, 2), Statevector(circuit).expectation_value(observable).real)
    assert_close(executable.compute_outputs(np.empty((1, 0)), np.empty(0)), expected)


@pytest.mark.parametrize(
    ("observables", "message"),
    [
        ([], "empty"),
        (["ZZZ"], "has 3 qubits and the circuit 2"),
        (["iZZ"], "must be real"),
        (["AB"], "not a Pauli sum"),
        ([SparsePauliOp("ZZ", np.array([Parameter("c")]))], "numeric coefficients"),
    ],
)
def test_invalid_observables_are_rejected(observables, message):
    with pytest.raises(InputError, match=message):
        compile_model(random_model(0, 2), observables)
