"""Noisy networks against Aer's density-matrix method and finite differences."""

import pickle

import numpy as np
import pytest
from noise.oracle import (
    assert_gradients_equal_finite_differences,
    bind_parameters,
    compute_aer_probabilities,
    compute_finite_differences,
    create_random_circuit,
    create_random_noise_model,
    run_on_aer,
)
from qiskit import QuantumCircuit, generate_preset_pass_manager
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import (
    PauliEvolutionGate,
    RYGate,
    UnitaryGate,
    real_amplitudes,
    zz_feature_map,
)
from qiskit.primitives import StatevectorEstimator, StatevectorSampler
from qiskit.quantum_info import SparsePauliOp, random_pauli_list, random_unitary
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, amplitude_damping_error, depolarizing_error, pauli_error
from qiskit_ibm_runtime.fake_provider import FakeManilaV2

from flwr_faaa.errors import InputError
from flwr_faaa.quantum import FastEstimatorQNN, FastSamplerQNN


def create_network(circuit, inputs=(), weights=(), network_class=FastSamplerQNN, **options):
    return network_class(
        circuit=circuit, input_params=inputs, weight_params=weights, input_gradients=True, **options
    )


def create_random_case(qubit_count, seed, row_count=4, reuploads=False):
    rng = np.random.default_rng([qubit_count, seed])
    circuit, inputs, weights = create_random_circuit(qubit_count, rng, reuploads=reuploads)
    values = rng.normal(size=(row_count, len(inputs))), rng.normal(size=len(weights))
    return (circuit, inputs, weights), create_random_noise_model(circuit, rng), *values


def create_noise_model(**errors):
    model = NoiseModel()
    for name, error in errors.items():
        model.add_all_qubit_quantum_error(error, name)
    return model


NEGLIGIBLE_NOISE = create_noise_model(measure=depolarizing_error(1e-14, 1))
"""Unlike an empty model, it needs a density matrix."""


def compute_parity(outcome):
    return outcome.bit_count() % 2


def assert_matches_aer(circuit, noise_model):
    actual = create_network(circuit, noise_model=noise_model).forward(None, None)[0]
    expected = compute_aer_probabilities(circuit, noise_model)
    np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)
    return actual


@pytest.mark.parametrize("reuploads", [False, True])
@pytest.mark.parametrize("qubit_count", range(1, 8))
def test_random_circuits_match_aer_and_finite_differences(qubit_count, reuploads):
    parts, model, inputs, weights = create_random_case(qubit_count, reuploads, 4, reuploads)
    bound = [bind_parameters(parts[0], parts[1] + parts[2], [*row, *weights]) for row in inputs]
    expected = np.array([compute_aer_probabilities(circuit, model) for circuit in bound])
    actual = create_network(*parts, noise_model=model).forward(inputs, weights)
    np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)

    # With fewer outputs than rows, the observables are evolved instead of the states.
    binned = create_network(*parts, noise_model=model, interpret=lambda i: i % 2, output_shape=2)
    np.testing.assert_allclose(
        binned.forward(inputs, weights), expected.reshape(4, -1, 2).sum(axis=1), atol=1e-9, rtol=0
    )
    assert_gradients_equal_finite_differences(binned, inputs, weights)


@pytest.mark.parametrize("qubit_count", [1, 3, 5])
def test_expectation_values_match_aer_and_finite_differences(qubit_count):
    parts, model, inputs, weights = create_random_case(qubit_count, 2)
    model._default_readout_error, model._local_readout_errors = None, {}
    observables = [
        SparsePauliOp(random_pauli_list(qubit_count, 4, seed, phase=False), [1, -2, 0.5, 3])
        for seed in range(3)
    ]
    qnn = create_network(*parts, FastEstimatorQNN, observables=observables, noise_model=model)
    for row, actual in zip(inputs, qnn.forward(inputs, weights), strict=True):
        circuit = bind_parameters(parts[0], parts[1] + parts[2], [*row, *weights])
        circuit.save_density_matrix()
        state = run_on_aer(circuit, model)["density_matrix"]
        expected = [state.expectation_value(observable).real for observable in observables]
        np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)
    assert_gradients_equal_finite_differences(qnn, inputs, weights)


def test_expectation_values_include_measurement_errors_with_and_without_shots():
    parts, model, inputs, weights = create_random_case(2, 3, row_count=1)
    model.add_all_qubit_quantum_error(amplitude_damping_error(0.2).compose(RYGate(0.6)), "measure")
    model.add_all_qubit_quantum_error(depolarizing_error(0.5, 1), ["h", "sdg"], warnings=False)
    labels = ["XY", "IZ", "YI", "ZX", "II"]
    options = {"observables": labels, "noise_model": model}
    exact = create_network(*parts, FastEstimatorQNN, **options).forward(inputs, weights)
    sampled = create_network(*parts, FastEstimatorQNN, shots=10**9, seed=0, **options)
    np.testing.assert_allclose(sampled.forward(inputs, weights), exact, atol=2e-4)

    readout = NoiseModel()
    readout.add_all_qubit_readout_error([[0.9, 0.1], [0.3, 0.7]])
    plus = QuantumCircuit(1)
    plus.h(0)
    qnn = create_network(plus, (), (), FastEstimatorQNN, observables=[*"XZI"], noise_model=readout)
    np.testing.assert_allclose(qnn.forward(None, None), [[0.8, 0.2, 1]], atol=1e-12)


def test_pass_manager_decides_which_errors_an_estimator_gets():
    parts, _, inputs, weights = create_random_case(3, 4)
    model = create_noise_model(cx=depolarizing_error(0.05, 2))
    pass_manager = generate_preset_pass_manager(1, FakeManilaV2(), seed_transpiler=0)
    measured = parts[0].measure_all(inplace=False)
    qnn = create_network(
        *parts, FastEstimatorQNN, pass_manager=pass_manager, observables="ZZZ", noise_model=model
    )
    transpiled = pass_manager.run(measured)
    bound = bind_parameters(transpiled, parts[1] + parts[2], [*inputs[0], *weights])
    expected = compute_aer_probabilities(bound, model) @ (-1.0) ** np.bitwise_count(np.arange(8))
    np.testing.assert_allclose(qnn.forward(inputs, weights)[0], [expected], atol=1e-9)


def test_midway_measurements_resets_and_their_errors_match_aer_samples():
    circuit, shots = QuantumCircuit(3, 3), 20_000
    circuit.reset(2)
    circuit.ry(1.1, 0)
    circuit.cx(0, 1)
    circuit.measure(0, 2)
    circuit.measure(1, 0)  # overwritten below, but it still dephases
    circuit.h([0, 1])
    circuit.cx(0, 2)
    circuit.reset(0)
    circuit.ry(0.8, 0)
    circuit.cx(0, 1)
    circuit.measure([2, 0], [0, 1])
    flip = pauli_error([("X", 0.2), ("I", 0.8)])
    model = create_noise_model(reset=flip, measure=amplitude_damping_error(0.3), h=flip)
    model.add_all_qubit_readout_error([[0.9, 0.1], [0.25, 0.75]])
    model.add_readout_error([[0.7, 0.3], [0.0, 1.0]], [2], warnings=False)
    simulator = AerSimulator(noise_model=model, seed_simulator=1, max_parallel_threads=1)
    counts = simulator.run(circuit, shots=shots).result().get_counts().int_outcomes()
    actual = create_network(circuit, noise_model=model).forward(None, None)[0]
    np.testing.assert_allclose(actual, [counts[i] / shots for i in range(8)], atol=2 / shots**0.5)


def test_labels_unitaries_and_channels_in_the_circuit_match_aer():
    circuit = QuantumCircuit(3)
    circuit.append(RYGate(0.9, label="slow"), [0])
    circuit.append(RYGate(0.4, label="ideal"), [1])
    circuit.ry(1.2, 2)
    circuit.append(UnitaryGate(random_unitary(4, seed=0)), [2, 0])
    circuit.append(UnitaryGate(random_unitary(8, seed=1), label="wide"), [1, 2, 0])
    circuit.append(amplitude_damping_error(0.3).tensor(depolarizing_error(0.1, 1)), [1, 0])
    circuit.cx(0, 1)
    errors = {"slow": amplitude_damping_error(0.4), "ry": depolarizing_error(0.2, 1)}
    errors |= {"unitary": depolarizing_error(0.1, 2), "cx": depolarizing_error(0.2, 2)}
    assert_matches_aer(circuit, create_noise_model(**errors))


def test_gates_inside_a_composite_gate_get_their_errors():
    inner = real_amplitudes(3, reps=1).assign_parameters(np.arange(6.0))
    circuit, model = QuantumCircuit(3), create_noise_model(cx=depolarizing_error(0.2, 2))
    circuit.append(inner.to_gate(), [2, 0, 1])
    actual = create_network(circuit, noise_model=model).forward(None, None)[0]
    np.testing.assert_allclose(actual, assert_matches_aer(circuit.decompose(), model), atol=1e-12)


def test_relaxation_during_a_delay_matches_aer():
    circuit, model = QuantumCircuit(2), NoiseModel.from_backend(FakeManilaV2())
    circuit.x([0, 1])
    circuit.delay(200_000, 1)
    assert assert_matches_aer(circuit, model)[0b01] > 0.2


def test_negligible_noise_gives_the_noiseless_results():
    (circuit, inputs, weights), _, rows, values = create_random_case(5, 5)
    circuit.append(PauliEvolutionGate(SparsePauliOp("XYIZY"), weights[0]), range(5))
    circuit.crx(weights[1], 3, 1)
    noisy = create_network(circuit, inputs, weights, noise_model=NEGLIGIBLE_NOISE)
    ideal = create_network(circuit, inputs, weights)
    np.testing.assert_allclose(noisy.forward(rows, values), ideal.forward(rows, values), atol=1e-12)
    np.testing.assert_allclose(
        noisy.backward(rows, values)[1], ideal.backward(rows, values)[1], atol=1e-12
    )


def test_readout_errors_alone_match_aer_and_need_no_density_matrix():
    parts, model, inputs, weights = create_random_case(4, 10)
    model._default_quantum_errors, model._local_quantum_errors = {}, {}
    model._noise_instructions = {"measure"}
    qnn = create_network(*parts, noise_model=model)
    bound = bind_parameters(parts[0], parts[1] + parts[2], [*inputs[0], *weights])
    expected = compute_aer_probabilities(bound, model)
    np.testing.assert_allclose(qnn.forward(inputs, weights)[0], expected, atol=1e-9, rtol=0)
    assert_gradients_equal_finite_differences(qnn, inputs, weights)

    wide = QuantumCircuit(17)
    wide.x(range(17))
    qnn = create_network(wide, noise_model=model, interpret=lambda i: i & 1, output_shape=2)
    np.testing.assert_allclose(qnn.forward(None, None), [[0.03, 0.97]], atol=1e-12)


def test_ten_qubits_match_aer_and_finite_differences():
    features, ansatz = zz_feature_map(10, 1, "linear"), real_amplitudes(10, reps=1)
    circuit, rng = features.compose(ansatz), np.random.default_rng(0)
    model = create_noise_model(cx=depolarizing_error(0.02, 2), ry=amplitude_damping_error(0.05))
    options = {"noise_model": model, "interpret": lambda i: i >> 9, "output_shape": 2}
    qnn = create_network(circuit, features.parameters, ansatz.parameters, **options)
    inputs, weights, direction = rng.random((3, 10)), rng.random(20), rng.normal(size=20)
    outputs, pullback = qnn.vjp(inputs, weights)
    bound = bind_parameters(
        circuit, [*features.parameters, *ansatz.parameters], [*inputs[0], *weights]
    )
    expected = compute_aer_probabilities(bound, model).reshape(2, -1).sum(axis=1)
    np.testing.assert_allclose(outputs[0], expected, atol=1e-9, rtol=0)
    [derivative] = compute_finite_differences(
        lambda t: qnn.forward(inputs, weights + t * direction)[:, 0].sum(), np.zeros(1)
    )
    assert pullback(np.tile([1.0, 0], (3, 1))) @ direction == pytest.approx(derivative, rel=1e-6)


def test_gradients_stay_exact_when_noise_cannot_be_inverted():
    (circuit, inputs, weights), _, rows, values = create_random_case(3, 6)
    model = create_noise_model(ry=amplitude_damping_error(0.2), rx=amplitude_damping_error(0.1))
    model.add_quantum_error(amplitude_damping_error(1.0), "rx", [1], warnings=False)
    qnn = create_network(circuit, inputs, weights, noise_model=model)
    assert_gradients_equal_finite_differences(qnn, rows, values)


@pytest.mark.parametrize(("row_count", "reuploads"), [(2, False), (9, False), (9, True)])
def test_projection_equals_a_product_with_the_outputs(row_count, reuploads):
    parts, model, inputs, weights = create_random_case(4, 7, row_count, reuploads)
    simulator, rng = create_network(*parts, noise_model=model).simulator, np.random.default_rng(0)
    projection, gradients = rng.normal(size=(16, 3)), rng.normal(size=(row_count, 3))
    outputs, pullback = simulator.compute_vjp(inputs, weights)
    projected, projected_pullback = simulator.compute_projected_vjp(inputs, weights, projection)
    weight_gradient, projection_gradient = projected_pullback(gradients)
    np.testing.assert_allclose(projected, outputs @ projection, atol=1e-12)
    np.testing.assert_allclose(weight_gradient, pullback(gradients @ projection.T), atol=1e-12)
    np.testing.assert_allclose(projection_gradient, outputs.T @ gradients, atol=1e-12)


def test_shots_are_binomial_draws_and_gradients_are_unbiased_estimates():
    (circuit, inputs, weights), model, rows, values = create_random_case(3, 8, reuploads=True)
    circuit.crx(weights[0], 0, 2)  # the shift rule decomposes it, which must not change its error
    model.add_all_qubit_quantum_error(depolarizing_error(0.3, 2), "crx")
    options = {"noise_model": model, "interpret": compute_parity, "output_shape": 2}
    exact = create_network(circuit, inputs, weights, **options)
    sampled = create_network(circuit, inputs, weights, shots=100, seed=0, **options)
    probability = exact.forward(rows[:1], values)[0, 0]
    frequencies = sampled.forward(np.repeat(rows[:1], 4000, axis=0), values)[:, 0]
    np.testing.assert_allclose(100 * frequencies, np.round(100 * frequencies), atol=1e-9)
    assert frequencies.mean() == pytest.approx(probability, abs=0.003)
    assert frequencies.var() == pytest.approx(probability * (1 - probability) / 100, rel=0.1)

    assert np.abs(sampled.backward(rows, values)[1] - exact.backward(rows, values)[1]).max() > 0.02
    sampled.shots = 10**12
    for actual, expected in zip(*(q.backward(rows, values) for q in (sampled, exact)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_noise_model_can_be_assigned_and_pickled():
    parts, model, inputs, weights = create_random_case(2, 9)
    expected = create_network(*parts, noise_model=model).forward(inputs, weights)
    qnn = create_network(*parts)
    assert not np.allclose(qnn.forward(inputs, weights), expected, atol=1e-3)
    qnn.noise_model = model
    qnn.forward(inputs, weights)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(qnn)).forward(inputs, weights), expected
    )


def test_qubits_outside_the_light_cone_cost_nothing():
    circuit = QuantumCircuit(40)
    circuit.ry(1.0, range(40))
    circuit.cx(range(0, 40, 2), range(1, 40, 2))
    options = {
        "observables": "I" * 39 + "Z",
        "noise_model": create_noise_model(cx=depolarizing_error(0.1, 2)),
    }
    qnn = create_network(circuit, (), (), FastEstimatorQNN, **options)
    assert qnn.forward(None, None)[0, 0] == pytest.approx(0.9 * np.cos(1.0))


def test_circuit_that_does_not_fit_is_refused_with_its_size():
    circuit = QuantumCircuit(20)
    circuit.h(range(20))
    with pytest.raises(InputError, match=r"noisy circuit of 20 qubits would need [\d.e+]+ GiB"):
        create_network(
            circuit, noise_model=NEGLIGIBLE_NOISE, interpret=compute_parity, output_shape=2
        )


def test_unsupported_noise_is_refused_by_name():
    circuit = QuantumCircuit(3, 1)
    circuit.ccx(0, 1, 2)
    with pytest.raises(InputError, match="'ccx' acts on 3 qubits"):
        create_network(circuit, noise_model=create_noise_model(ccx=depolarizing_error(0.1, 3)))
    correlated = NoiseModel()
    correlated.add_readout_error(np.full((4, 4), 0.25), [0, 1])
    with pytest.raises(InputError, match=r"correlated read-out error on qubits \[0, 1\]"):
        create_network(circuit, noise_model=correlated)
    circuit.measure(0, 0)
    with circuit.if_test((0, 1)):
        circuit.x(1)
    with pytest.raises(InputError, match="cannot run 'if_else'"):
        create_network(circuit, noise_model=NEGLIGIBLE_NOISE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise_model": 0.01}, "must be an Aer NoiseModel, not float"),
        ({"sampler": StatevectorSampler()}, "does not reach a `sampler`"),
        ({"network_class": FastEstimatorQNN, "estimator": StatevectorEstimator()}, "`estimator`"),
        ({"device": "cuda"}, "on the CPU"),
    ],
)
def test_conflicting_arguments_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        create_network(QuantumCircuit(1), **{"noise_model": NoiseModel()} | options)


def test_noise_model_that_matches_no_gate_gives_a_warning():
    circuit = QuantumCircuit(2)
    circuit.cz(0, 1)
    with pytest.warns(UserWarning, match=r"No gate of the circuit \(cz\) has an error"):
        create_network(circuit, noise_model=create_noise_model(cx=depolarizing_error(0.1, 2)))


@pytest.mark.parametrize("row_count", [0, 1, 5])
def test_non_finite_values_are_refused_and_an_empty_batch_works(row_count):
    circuit, inputs, weight = QuantumCircuit(1), ParameterVector("x", 1), Parameter("w")
    circuit.ry(inputs[0].arcsin(), 0)
    circuit.rx(weight, 0)
    qnn = create_network(circuit, inputs, [weight], noise_model=NEGLIGIBLE_NOISE)
    rows = np.full((row_count, 1), 0.5)
    outputs, pullback = qnn.vjp(rows, [1.0])
    assert outputs.shape == (row_count, 2)
    assert pullback(np.ones_like(outputs)) == pytest.approx([0], abs=1e-12)
    if row_count:
        with pytest.raises(InputError, match="weights must be finite"):
            qnn.forward(rows, [np.nan])
        with pytest.raises(InputError, match="domains of its expressions"):
            qnn.forward(rows + 1, [1.0])
        with pytest.raises(InputError, match="output gradients must be finite"):
            pullback(np.full_like(outputs, np.inf))
