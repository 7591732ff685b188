"""Noise on `exact` and on device snapshots, against Aer; and runs with it."""

from pathlib import Path

import numpy as np
import pytest
from backends.circuits import compute_shot_tolerance, create_asymmetric_circuit
from noise.oracle import bind_parameters, compute_aer_probabilities, compute_finite_differences
from qiskit import QuantumCircuit
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit_aer.noise import NoiseModel
from qiskit_ibm_runtime import fake_provider

from flwr_faaa.app.migration import get_stored_defaults, migrate_settings
from flwr_faaa.errors import InputError
from flwr_faaa.experiment import simulate
from flwr_faaa.quantum.amplitude import create_amplitude_loader
from flwr_faaa.quantum.backends import (
    BackendOptions,
    CircuitRequest,
    Expectations,
    Probabilities,
    create_backend,
    open_sampler,
    simulated,
)
from flwr_faaa.quantum.backends.builtin import compile_request

SEED = np.random.SeedSequence(0)
NOISE = {"gate-error": 0.08, "readout-error": 0.04}
SHORT_RUN = {"num-server-rounds": 3, "num-clients": 2, "links": "ideal", "depth": 3}


def create_request(features, measurement=None):
    ansatz = real_amplitudes(features.num_qubits, reps=2)
    circuit = features.compose(ansatz)
    request = CircuitRequest(
        circuit, features.parameters, ansatz.parameters, measurement or Probabilities()
    )
    rng = np.random.default_rng(0)
    return (
        request,
        rng.normal(size=(2, features.num_parameters)),
        rng.normal(size=ansatz.num_parameters),
    )


def compile_on_backend(name, request, options=None):
    options = BackendOptions.parse({"backend": name} | (options or {}))
    return create_backend(name, options, SEED, Path()).compile_circuit(request)


@pytest.mark.parametrize("measurement", [Probabilities(), Expectations(["ZIZ", "XYI"])])
@pytest.mark.parametrize("features", [zz_feature_map(3), create_amplitude_loader(3)])
def test_error_rates_mean_the_same_on_exact_and_on_aer(features, measurement):
    (request, inputs, weights), shots = create_request(features, measurement), 100_000
    exact = compile_on_backend("exact", request, NOISE).compute_outputs(inputs, weights)
    sampled = compile_on_backend("aer", request, NOISE | {"shots": shots}).compute_outputs(
        inputs, weights
    )
    tolerance = compute_shot_tolerance(shots) * (2 if isinstance(measurement, Expectations) else 1)
    np.testing.assert_allclose(exact, sampled, atol=tolerance)
    noiseless = compile_on_backend("exact", request).compute_outputs(inputs, weights)
    assert np.abs(exact - noiseless).max() > 5 * tolerance


def test_state_preparation_noise_can_be_switched_off():
    loader = create_amplitude_loader(3)
    request, inputs = CircuitRequest(loader, loader.parameters, []), np.arange(8.0)[None]
    ideal, outputs = inputs**2 / (inputs**2).sum(), {}
    for is_noisy in (False, True):
        options = {"gate-error": 0.1, "state-preparation-noise": is_noisy}
        outputs[is_noisy] = compile_on_backend("exact", request, options).compute_outputs(
            inputs, np.empty(0)
        )
    np.testing.assert_allclose(outputs[False], ideal, atol=1e-12)
    assert np.abs(outputs[True] - ideal).max() > 0.03


@pytest.mark.parametrize("device_name", ["FakeManilaV2", "FakeGuadalupeV2", "FakeAuckland"])
def test_fake_device_matches_aers_model_of_the_whole_device(device_name):
    device, options = getattr(fake_provider, device_name)(), BackendOptions()
    request, inputs, weights = create_request(zz_feature_map(3))
    backend = create_backend(device.name, options, SEED, Path())
    backend.shots = None  # the distribution that shots are drawn from
    executable = backend.compile_circuit(request)
    outputs, pullback = executable.compute_vjp(inputs, weights)

    measured = request.circuit.measure_all(inplace=False)
    transpiled = open_sampler(device.name, options, SEED, Path()).transpile(measured)
    parameters, model = (
        [*request.input_params, *request.weight_params],
        NoiseModel.from_backend(device),
    )
    expected = compute_aer_probabilities(
        bind_parameters(transpiled, parameters, [*inputs[0], *weights]), model
    )
    np.testing.assert_allclose(outputs[0], expected, atol=1e-9, rtol=0)
    differences = compute_finite_differences(
        lambda w: executable.compute_outputs(inputs, w), weights
    )
    np.testing.assert_allclose(
        pullback(outputs), np.einsum("ro,row->w", outputs, differences), atol=1e-7
    )


@pytest.mark.parametrize("name", ["fake_brisbane", "fake_torino"])
def test_fake_device_gives_the_same_samples_on_the_engine_and_on_aer(name, monkeypatch):
    (request, inputs, weights), shots = create_request(create_amplitude_loader(3)), 100_000
    on_engine = compile_on_backend(name, request, {"shots": shots})
    monkeypatch.setattr(simulated, "_MAX_ENGINE_QUBITS", 2)
    on_aer = compile_on_backend(name, request, {"shots": shots})
    assert type(on_engine) is not type(on_aer)
    actual, expected = (e.compute_outputs(inputs, weights) for e in (on_engine, on_aer))
    np.testing.assert_allclose(actual, expected, atol=2**0.5 * compute_shot_tolerance(shots))
    with pytest.raises(InputError, match="state-preparation-noise=false needs the engine"):
        compile_on_backend(name, request, {"state-preparation-noise": False})


def test_control_flow_on_a_fake_device_runs_on_aer_with_its_noise():
    circuit = QuantumCircuit(2, 2)
    circuit.x(0)
    circuit.measure(0, 0)
    with circuit.if_test((0, 1)):
        circuit.x(1)
    circuit.measure(1, 1)
    executable = compile_on_backend("fake_manila", CircuitRequest(circuit, [], []), {"shots": 4000})
    assert 0.8 < executable.compute_outputs(np.empty((1, 0)), np.empty(0))[0, 0b11] < 0.995


def test_dead_gates_are_avoided():
    target = fake_provider.FakeAlgiers().target
    dead_gates = {qubits for qubits, properties in target["cx"].items() if properties.error >= 1}
    circuit = real_amplitudes(27, reps=1, entanglement="circular").measure_all(inplace=False)

    def list_gate_qubits(device_noise):
        sampler = open_sampler(
            "fake_algiers", BackendOptions(device_noise=device_noise), SEED, Path()
        )
        transpiled = sampler.transpile(circuit)
        return {tuple(transpiled.find_bit(q).index for q in i.qubits) for i in transpiled.data}

    assert list_gate_qubits(device_noise=False) & dead_gates
    assert not list_gate_qubits(device_noise=True) & dead_gates


def test_device_without_working_gates_is_refused():
    circuit = create_asymmetric_circuit()
    request = CircuitRequest(circuit, circuit.parameters, [])
    with pytest.raises(InputError, match="working gates of fake_kyoto"):
        compile_on_backend("fake_kyoto", request)


@pytest.mark.parametrize("name", ["exact", "fake_manila"])
def test_new_seed_reaches_compiled_circuits(name):
    request, inputs, weights = create_request(zz_feature_map(2))
    backend = create_backend(name, BackendOptions(shots=500, gate_error=0.1), SEED, Path())
    executable = backend.compile_circuit(request)
    first, second = (executable.compute_outputs(inputs, weights) for _ in range(2))
    backend.set_seed(SEED)
    np.testing.assert_array_equal(executable.compute_outputs(inputs, weights), first)
    assert not np.array_equal(first, second)


def test_error_rates_repeat_over_clients():
    options = BackendOptions.parse({"gate-error": "0.01, 0.1,0", "readout-error": "0.02"})
    assert options.to_flat()["readout-error"] == 0.02
    assert [options.get_error_rates(index)[0] for index in range(4)] == [0.01, 0.1, 0, 0.01]
    assert options.select_backend("fake_manila", 1).gate_error == 0


@pytest.mark.parametrize("value", ["0.1,", "0.1,0.6", "nan", -0.1, "high", True])
def test_invalid_error_rates_are_refused(value):
    with pytest.raises(InputError, match=r"readout-error = .*from 0 to 0\.5"):
        BackendOptions.parse({"readout-error": value})


def test_each_client_is_scored_with_its_own_noise():
    record = simulate(
        SHORT_RUN | {"gate-error": "0,1", "num-server-rounds": 20, "partition": "iid"}
    )
    clean, depolarized = (client["held-out-accuracy"] for client in record.summary["clients"])
    assert clean > 0.8
    assert depolarized < 0.65  # its outputs are constant


def test_noisy_run_with_shots_compiles_once_and_repeats(monkeypatch):
    calls = []

    def count_calls(*arguments, **fields):
        calls.append(arguments)
        return compile_request(*arguments, **fields)

    monkeypatch.setattr(simulated, "compile_request", count_calls)
    first, second = (simulate(SHORT_RUN | NOISE | {"shots": 100}) for _ in range(2))
    assert len(calls) <= 4  # the server and the clients of each run
    assert first.rounds == second.rounds


@pytest.mark.parametrize("readout", ["linear", "parity"])
def test_negligible_noise_gives_the_noiseless_run(readout):
    settings = SHORT_RUN | {"readout": readout, "optimizer": "gradient-descent", "local-steps": 2}
    noisy, noiseless = simulate(settings | {"gate-error": 1e-12}), simulate(settings)
    np.testing.assert_allclose(noisy.model.parameters, noiseless.model.parameters, atol=1e-7)


def test_stored_run_keeps_its_noise_off_clients_on_exact():
    stored = get_stored_defaults(1) | {"backend": "exact,aer", "gate-error": 0.05}
    migrated = migrate_settings(stored, 1)
    assert (migrated["gate-error"], migrated["readout-error"]) == ("0.0,0.05", 0.0)
