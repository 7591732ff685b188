"""Amplitude inputs under noise, and the cache of encoded states."""

import gc

import numpy as np
import pytest
from noise.oracle import (
    assert_gradients_equal_finite_differences,
    compute_aer_probabilities,
)
from qiskit import QuantumCircuit, generate_preset_pass_manager
from qiskit.circuit.library import efficient_su2
from qiskit.quantum_info import Operator
from qiskit_aer.noise import NoiseModel, amplitude_damping_error, depolarizing_error
from qiskit_ibm_runtime.fake_provider import FakeGuadalupeV2
from qiskit_machine_learning.circuit.library import raw_feature_vector

from flwr_faaa.engine import resources
from flwr_faaa.engine.density import cache, evolution
from flwr_faaa.errors import InputError
from flwr_faaa.quantum import FastSamplerQNN
from flwr_faaa.quantum.amplitude import amplitude_tree, tree_angles


def create_noise_model():
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(0.03, 2), "cx")
    model.add_all_qubit_quantum_error(amplitude_damping_error(0.02), "ry")
    return model


def create_case(loaded_qubits, qubit_count, row_count=3, **options):
    """A network, its ansatz, inputs and weights."""
    loader, ansatz = raw_feature_vector(2 ** len(loaded_qubits)), efficient_su2(qubit_count, reps=1)
    qnn = FastSamplerQNN(
        circuit=ansatz.compose(loader, loaded_qubits, front=True),
        input_params=loader.parameters,
        weight_params=ansatz.parameters,
        input_gradients=True,
        **{"noise_model": create_noise_model()} | options,
    )
    rng = np.random.default_rng(qubit_count)
    return (
        qnn,
        ansatz,
        rng.normal(size=(row_count, qnn.num_inputs)),
        rng.normal(size=qnn.num_weights),
    )


@pytest.mark.parametrize("is_noisy", [True, False])
@pytest.mark.parametrize(
    ("loaded_qubits", "qubit_count"), [([0], 1), ([3, 0], 5), ([4, 0, 2, 1, 3], 5)]
)
def test_amplitudes_match_aer_and_finite_differences(loaded_qubits, qubit_count, is_noisy):
    qnn, ansatz, inputs, weights = create_case(
        loaded_qubits, qubit_count, state_preparation_noise=is_noisy
    )
    if not is_noisy and len(loaded_qubits) > 1:
        inputs[0, :2] = 0  # where the angles of a tree have no derivative
    for row, actual in zip(inputs, qnn.forward(inputs, weights), strict=True):
        circuit = QuantumCircuit(qubit_count)
        tree = amplitude_tree(len(loaded_qubits)).assign_parameters(tree_angles(row))
        if is_noisy:
            circuit.compose(tree, loaded_qubits, inplace=True)
        else:
            circuit.unitary(Operator(tree), loaded_qubits)
        circuit.compose(ansatz.assign_parameters(weights), inplace=True)
        expected = compute_aer_probabilities(circuit, create_noise_model())
        np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)
    qnn.set_interpret(lambda outcome: outcome % 2, 2)
    assert_gradients_equal_finite_differences(qnn, inputs, weights)


@pytest.mark.parametrize("is_noisy", [True, False])
def test_shift_rule_gradients_of_amplitudes_are_unbiased(is_noisy):
    exact, _, inputs, weights = create_case([0, 1], 2, state_preparation_noise=is_noisy)
    sampled = create_case([0, 1], 2, state_preparation_noise=is_noisy, shots=10**12, seed=0)[0]
    pairs = zip(sampled.backward(inputs, weights), exact.backward(inputs, weights), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_ideal_state_follows_the_layout_of_a_pass_manager():
    pass_manager = generate_preset_pass_manager(
        2, FakeGuadalupeV2(), seed_transpiler=0, initial_layout=[7, 1, 12, 4]
    )
    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(1e-13, 2), "cx")
    options = {"noise_model": model, "pass_manager": pass_manager, "state_preparation_noise": False}
    qnn, _, inputs, weights = create_case([2, 0, 3], 4, **options)
    expected = create_case([2, 0, 3], 4, noise_model=None)[0].forward(inputs, weights)
    np.testing.assert_allclose(qnn.forward(inputs, weights), expected, atol=1e-9)


@pytest.mark.parametrize("is_noisy", [True, False])
@pytest.mark.parametrize(("value", "message"), [(0, "zero"), (np.nan, "finite")])
def test_amplitudes_that_are_no_state_are_refused(is_noisy, value, message):
    qnn, _, inputs, weights = create_case([0, 1], 2, state_preparation_noise=is_noisy)
    inputs[1] = value
    with pytest.raises(InputError, match=message):
        qnn.forward(inputs, weights)


def test_ideal_state_cannot_replace_a_used_qubit():
    circuit = QuantumCircuit(1)
    circuit.h(0)
    circuit.compose(raw_feature_vector(2), inplace=True)
    with pytest.raises(InputError, match="qubits that no gate has acted on"):
        FastSamplerQNN(circuit=circuit, input_params=circuit.parameters, noise_model=NoiseModel())


def compute_loss_gradient(qnn, inputs, weights):
    outputs, pullback = qnn.vjp(inputs, weights)
    return np.append(outputs, pullback(outputs))


def test_each_row_is_encoded_once_for_all_batches_and_equal_networks(monkeypatch):
    qnn, _, inputs, weights = create_case(
        range(4), 4, 30, interpret=lambda i: i % 3, output_shape=3
    )
    expected = qnn.forward(inputs, weights)
    monkeypatch.setattr(cache.StateCache, "add_states", lambda *_: pytest.fail("encoded again"))
    rows = np.random.default_rng(0).integers(30, size=11)
    twin = create_case(range(4), 4, interpret=lambda i: i % 3, output_shape=3)[0]
    for network in (qnn, twin):
        np.testing.assert_array_equal(network.forward(inputs[rows], weights), expected[rows])


def test_results_depend_neither_on_threads_nor_on_the_bounded_cache(monkeypatch):
    options = {"interpret": lambda i: i % 3, "output_shape": 3}
    qnn, _, inputs, weights = create_case(range(5), 5, 41, **options)
    expected = compute_loss_gradient(qnn, inputs, weights)
    capacity = 100_000  # less than half of the 41 states
    monkeypatch.setattr(cache, "get_cache_capacity", lambda _: capacity)
    monkeypatch.setattr(evolution, "_JOB_COST", 1)
    monkeypatch.setattr(resources, "get_thread_count", lambda: 3)
    del qnn
    gc.collect()
    qnn = create_case(range(5), 5, **options)[0]
    for _ in range(2):
        np.testing.assert_array_equal(compute_loss_gradient(qnn, inputs, weights), expected)
        assert 0 < cache._store.byte_count <= capacity
    del qnn
    gc.collect()
    assert cache._store.byte_count == len(cache._store.entries) == 0


def test_repeated_scan_of_more_rows_than_fit_still_hits_the_cache(monkeypatch):
    monkeypatch.setattr(cache, "get_cache_capacity", lambda _: 100 * (8000 + 600))
    states, keys = cache.StateCache(), [bytes([index]) for index in range(150)]
    for _ in range(3):
        miss_count = 0
        for key in keys:
            if states.get_states([key]) == [None]:
                states.add_states([key], np.zeros((1, 1000)))
                miss_count += 1
    assert 49 <= miss_count < 70


def test_tree_angles_do_not_depend_on_the_memory_order():
    rows = np.random.default_rng(0).normal(size=(3, 16))
    np.testing.assert_allclose(tree_angles(np.asfortranarray(rows)), tree_angles(rows))
