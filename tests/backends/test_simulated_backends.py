from pathlib import Path

import numpy as np
import pytest
from backends.circuits import (
    add_measurements,
    compute_frequencies,
    compute_probabilities,
    compute_shot_tolerance,
    create_asymmetric_circuit,
    create_network,
    draw_rows,
    sample_frequencies,
)
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister
from qiskit.circuit import ParameterVector
from qiskit.primitives import StatevectorSampler
from qiskit_aer.primitives import SamplerV2
from qiskit_ibm_runtime.fake_provider import FakeGuadalupeV2

from flwr_faaa.quantum.backends import BackendOptions, cost, open_sampler

SHOTS = 40_000


def open_seeded_sampler(backend, seed=0, **options):
    return open_sampler(backend, BackendOptions(**options), np.random.SeedSequence(seed), Path())


def test_exact_needs_no_sampler():
    assert open_seeded_sampler("exact") is None


@pytest.mark.parametrize("backend", ["aer", "fake_manila", "fake_brisbane", "fake_torino"])
def test_without_noise_frequencies_are_the_exact_probabilities(backend):
    circuit = create_asymmetric_circuit()
    rows = draw_rows(circuit, 4)
    sampler = open_seeded_sampler(backend, device_noise=False, shots=SHOTS)
    if backend != "aer":
        assert sampler.transpile(add_measurements(circuit)).layout.final_index_layout() != [0, 1, 2]
    np.testing.assert_allclose(
        sample_frequencies(sampler, add_measurements(circuit), rows),
        compute_probabilities(circuit, rows),
        atol=compute_shot_tolerance(SHOTS),
    )


@pytest.mark.parametrize("backend", ["fake_manila", "fake_torino"])
def test_without_noise_a_networks_gradients_are_the_exact_ones(backend, monkeypatch):
    sampler, transpiled = open_seeded_sampler(backend, device_noise=False, shots=SHOTS), []
    transpile = sampler.transpile
    monkeypatch.setattr(
        sampler, "transpile", lambda c: transpiled.append(transpile(c)) or transpiled[-1]
    )
    weights, inputs = np.array([0.4, -1.1, 2.0]), np.array([[0.7, 2.1], [-1.9, 0.5]])
    qnn = create_network(sampler)
    found, jacobian = qnn.forward(inputs, weights), qnn.backward(inputs, weights)[1]
    assert transpiled
    assert all(circuit.layout.final_index_layout() != [0, 1, 2] for circuit in transpiled)

    def probabilities(at):
        return compute_probabilities(create_asymmetric_circuit(), [[*at, *row] for row in inputs])

    steps = 1e-6 * np.eye(3)
    output_gradients = [
        (probabilities(weights + h) - probabilities(weights - h)) / 2e-6 for h in steps
    ]
    assert np.abs(output_gradients).max(axis=(1, 2)).min() > 5 * compute_shot_tolerance(SHOTS)
    np.testing.assert_allclose(found, probabilities(weights), atol=compute_shot_tolerance(SHOTS))
    np.testing.assert_allclose(
        jacobian, np.stack(output_gradients, axis=-1), atol=compute_shot_tolerance(SHOTS)
    )


def test_noise_of_the_active_qubits_is_that_of_the_whole_device():
    circuit, shots = create_asymmetric_circuit(), 200_000
    rows = draw_rows(circuit, 2)
    sampler = open_seeded_sampler("fake_guadalupe", shots=shots)
    whole_device = SamplerV2.from_backend(FakeGuadalupeV2(), seed=1)
    expected = sample_frequencies(
        whole_device, sampler.transpile(add_measurements(circuit)), rows, shots
    )
    tolerance = np.sqrt(2) * compute_shot_tolerance(shots)
    assert np.abs(expected - compute_probabilities(circuit, rows)).max() > 3 * tolerance
    np.testing.assert_allclose(
        sample_frequencies(sampler, add_measurements(circuit), rows), expected, atol=tolerance
    )


@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        ({"readout_error": 0.1}, [0.81, 0.09, 0.09, 0.01]),
        ({"gate_error": 0.4}, [0.7, 0.1, 0.1, 0.1]),
    ],
)
def test_noise_on_aer_has_the_stated_size(noise, expected):
    circuit = QuantumCircuit(2)
    circuit.cx(0, 1)
    found = sample_frequencies(
        open_seeded_sampler("aer", **noise), add_measurements(circuit), np.empty((2, 0)), SHOTS
    )
    np.testing.assert_allclose(found, [expected] * 2, atol=compute_shot_tolerance(SHOTS))


def test_shot_noise_is_new_for_each_call_and_row_and_repeats_with_the_seed():
    circuit = add_measurements(create_asymmetric_circuit())
    rows = np.repeat(draw_rows(circuit, 1), 200, axis=0)
    sampler = open_seeded_sampler("aer", seed=1)
    first, second = (
        sample_frequencies(sampler, circuit, rows),
        sample_frequencies(sampler, circuit, rows),
    )
    np.testing.assert_array_equal(
        first, sample_frequencies(open_seeded_sampler("aer", seed=1), circuit, rows)
    )
    p = compute_probabilities(create_asymmetric_circuit(), rows[:1])[0]
    likeliest = p.argmax()
    binomial = p.max() * (1 - p.max()) / 1024
    assert first[:, likeliest].var() == pytest.approx(binomial, rel=0.4)
    for other in (second, sample_frequencies(open_seeded_sampler("aer", seed=2), circuit, rows)):
        assert (first - other)[:, likeliest].var() == pytest.approx(2 * binomial, rel=0.4)


def test_circuit_is_transpiled_once_and_again_when_it_changes(monkeypatch):
    sampler, recorded = open_seeded_sampler("fake_manila", device_noise=False), []
    transpile = sampler.transpile
    monkeypatch.setattr(sampler, "transpile", lambda c: recorded.append(c) or transpile(c))
    circuit = add_measurements(create_asymmetric_circuit())
    for seed in range(3):
        sample_frequencies(sampler, circuit, draw_rows(circuit, 2, seed))
    assert len(recorded) == 1
    circuit.compose(_flip_first(), front=True, inplace=True)
    assert sample_frequencies(sampler, circuit, np.zeros((1, 5)))[0, 0b110] == 1
    assert len(recorded) == 2


def _flip_first():
    circuit = QuantumCircuit(3)
    circuit.x(0)
    return circuit


def test_shapes_registers_and_dropped_parameters_match_the_reference_sampler(monkeypatch):
    monkeypatch.setattr(cost, "MAX_EXECUTIONS", 4 * 16)
    angles = ParameterVector("a", 4)
    low, high = ClassicalRegister(1, "low"), ClassicalRegister(2, "high")
    circuit = QuantumCircuit(QuantumRegister(3), low, high)
    for qubit in range(3):
        circuit.rx(angles[qubit + 1], qubit)
    circuit.rz(angles[0], 1)
    circuit.measure([2, 0, 1], [0, 1, 2])
    pub = (circuit, np.pi * np.random.default_rng(0).integers(2, size=(2, 5, 4)), 16)
    sampler = open_seeded_sampler("fake_manila", device_noise=False)
    assert angles[0] not in sampler.transpile(circuit).parameters
    found = sampler.run([pub]).result()[0].data
    expected = StatevectorSampler().run([pub]).result()[0].data
    assert (found.low, found.high) == (expected.low, expected.high)
    assert len(np.unique(compute_frequencies(found.high.reshape(10)), axis=0)) > 1
