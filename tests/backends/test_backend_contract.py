"""Every back end satisfies `ComputeBackend`, and agrees with Qiskit's `Statevector`."""

import subprocess
import sys

import numpy as np
import pytest
from qiskit.circuit.library import real_amplitudes, z_feature_map
from qiskit.quantum_info import Statevector
from quantum.reference import PARITY, Model, assert_close, differences, make_observables, parity

from flwr_faaa.config.plugins import check_interface
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.amplitude import create_amplitude_loader
from flwr_faaa.quantum.backends import (
    BackendOptions,
    CircuitRequest,
    ComputeBackend,
    Executable,
    Expectations,
    Probabilities,
    States,
    compile_states,
    create_backend,
)

SHOTS = 40_000
BACKENDS = {
    "exact": {},
    "exact with shots": {"shots": SHOTS},
    "exact with negligible noise": {"gate-error": 1e-12},
    "aer": {"backend": "aer", "shots": SHOTS},
    "fake": {"backend": "fake_manila", "shots": SHOTS, "device-noise": False},
    "plugin": {
        "backend": "python:backends.plugin:StatevectorBackend",
        "backend-options": '{"step": 1e-5}',
    },
}
ANGLE_MODEL = Model.of(z_feature_map(2, reps=1), real_amplitudes(2, reps=1))
AMPLITUDE_MODEL = Model.of(create_amplitude_loader(2), real_amplitudes(2, reps=1))


def make_backend(kind, tmp_path, seed=0):
    options = BackendOptions.parse(BACKENDS[kind])
    return create_backend(options.backend, options, np.random.SeedSequence(seed), tmp_path)


def make_request(model, measurement):
    return CircuitRequest(model.circuit, model.inputs, model.weights, measurement)


@pytest.mark.parametrize("model", [ANGLE_MODEL, AMPLITUDE_MODEL], ids=["angles", "amplitudes"])
@pytest.mark.parametrize("kind", BACKENDS)
def test_outputs_and_gradients_match_statevector(kind, model, tmp_path):
    backend, request = make_backend(kind, tmp_path), make_request(model, Probabilities(parity, 2))
    check_interface(backend, ComputeBackend, kind)
    backend.check_support(request)
    executable = backend.compile_circuit(request)
    check_interface(executable, Executable, kind)
    assert not backend.is_paid
    assert request.output_count == 2
    tolerance = 1e-8 if backend.shots is None else 0.02
    inputs, weights = model.point(2)

    def compute_expected(inputs, weights):
        return model.probabilities(inputs, weights) @ np.eye(2)[[0, 1, 1, 0]]

    by_weights = differences(lambda w: compute_expected(inputs, w), weights)
    by_inputs = differences(lambda x: compute_expected(x, weights), inputs)
    expected = compute_expected(inputs, weights)
    assert_close(executable.compute_outputs(inputs, weights), expected, tolerance)
    outputs, pullback = executable.compute_vjp(inputs, weights)
    assert_close(outputs, expected, tolerance)
    assert_close(pullback(expected), np.tensordot(expected, by_weights, 2), tolerance)
    jacobian = executable.compute_jacobian(inputs, weights, include_inputs=True)
    assert_close(jacobian, np.concatenate([by_inputs, by_weights], -1), 2 * tolerance)


@pytest.mark.parametrize("kind", BACKENDS)
def test_expectations_match_statevector_or_are_rejected(kind, tmp_path):
    observables, (inputs, weights) = make_observables(0, 2), ANGLE_MODEL.point(2)
    backend = make_backend(kind, tmp_path)
    request = make_request(ANGLE_MODEL, Expectations(observables))
    if kind == "plugin":
        with pytest.raises(InputError, match="gives probabilities"):
            backend.check_support(request)
        return
    outputs, pullback = backend.compile_circuit(request).compute_vjp(inputs, weights)
    tolerance = 1e-8 if backend.shots is None else 0.03
    expected = ANGLE_MODEL.compute_expectations(inputs, weights, observables)
    jacobian = differences(
        lambda w: ANGLE_MODEL.compute_expectations(inputs, w, observables), weights
    )
    assert_close(outputs, expected, tolerance)
    assert_close(pullback(expected), np.tensordot(expected, jacobian, 2), tolerance)


@pytest.mark.parametrize("kind", BACKENDS)
def test_same_seed_gives_same_outputs(kind, tmp_path):
    request, point = make_request(ANGLE_MODEL, Probabilities()), ANGLE_MODEL.point(2)
    backends = [make_backend(kind, tmp_path, seed) for seed in (1, 1, 2)]
    first, same, other = (b.compile_circuit(request).compute_outputs(*point) for b in backends)
    assert first.shape == (2, request.output_count)
    np.testing.assert_array_equal(first, same)
    assert np.array_equal(first, other) == (backends[0].shots is None)


@pytest.mark.parametrize("kind", BACKENDS)
def test_states_are_exact_or_rejected(kind, tmp_path):
    backend, request = make_backend(kind, tmp_path), make_request(ANGLE_MODEL, States())
    if kind == "exact":
        inputs, weights = ANGLE_MODEL.point(2)
        expected = [Statevector(ANGLE_MODEL.bound(row, weights)).data for row in inputs]
        assert_close(compile_states(backend, request).compute_states(inputs, weights), expected)
        return
    with pytest.raises(InputError, match="tatevectors"):
        backend.check_support(request)
    with pytest.raises(InputError, match="tatevectors"):
        compile_states(backend, request)


def test_engine_with_shots_draws_as_the_network_does(tmp_path):
    request, point = make_request(ANGLE_MODEL, Probabilities(parity, 2)), ANGLE_MODEL.point(2)
    executable = make_backend("exact with shots", tmp_path, 3).compile_circuit(request)
    network = ANGLE_MODEL.qnn(**PARITY, shots=SHOTS, seed=np.random.SeedSequence(3))
    np.testing.assert_array_equal(executable.compute_outputs(*point), network.forward(*point))


def test_plugin_without_the_interface_is_rejected(tmp_path):
    options = BackendOptions(backend="python:fractions:Fraction")
    with pytest.raises(InputError, match="lacks check_support, compile_circuit, is_paid, shots"):
        create_backend(options.backend, options, np.random.SeedSequence(0), tmp_path)


def test_exact_backend_does_not_import_qiskit_machine_learning():
    script = """
import sys
from flwr_faaa.quantum.amplitude import create_amplitude_loader
from flwr_faaa.quantum.backends import BackendOptions, CircuitRequest, create_backend
circuit = create_amplitude_loader(1)
request = CircuitRequest(circuit, circuit.parameters, [])
create_backend("exact", BackendOptions(), None, None).check_support(request)
request.compute_weight_periods()
print(*sys.modules)
"""
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "qiskit" in modules
    assert "qiskit_machine_learning" not in modules
