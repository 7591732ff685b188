"""Circuits that the CPU back end reorders by light cone, against `Statevector`."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import efficient_su2, z_feature_map, zz_feature_map
from quantum.reference import Model, assert_close, assert_gradients, make_observables

from flwr_faaa.quantum import FastEstimatorQNN


def make_chain_model(seed, num_qubits, is_real):
    """Layers of random rotations and entanglers along a chain of the qubits in random order."""
    rng, circuit = np.random.default_rng(seed), QuantumCircuit(num_qubits)
    inputs, weights = ParameterVector("x", 2), ParameterVector("w", 3)
    chain = rng.permutation(num_qubits).tolist()
    for layer in range(3):
        for index, qubit in enumerate(chain):
            name = "ry" if is_real or not layer else rng.choice(["rx", "ry", "rz"])
            getattr(circuit, name)(weights[index % 3] + rng.random() * inputs[index % 2], qubit)
        for control, target in pairwise(chain) if layer < 2 else ():
            getattr(circuit, rng.choice(["cx", "cz"]))(control, target)
    return Model(circuit, [*inputs], [*weights])


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(7, 11), st.sampled_from([1, 9, 17]), st.booleans())
def test_reordered_circuits_match_statevector(seed, num_qubits, row_count, is_real):
    model, observables = (
        make_chain_model(seed, num_qubits, is_real),
        make_observables(seed, num_qubits),
    )
    rows, weights = model.point(row_count, seed)
    estimator = model.qnn(FastEstimatorQNN, observables=observables, device="cpu")
    sampler = model.qnn(interpret=lambda outcome: outcome % 3, output_shape=3, device="cpu")
    bins = np.eye(3)[np.arange(2**num_qubits) % 3]
    for qnn, expected in [
        (estimator, model.compute_expectations(rows[-2:], weights, observables)),
        (sampler, model.probabilities(rows[-2:], weights) @ bins),
    ]:
        assert qnn.simulator._is_reordered
        assert_close(qnn.forward(rows, weights)[-2:], expected)
        assert_gradients(qnn, qnn.forward, rows, weights)


@pytest.mark.parametrize("num_qubits", [8, 12, 16])
def test_cost_of_a_chain_does_not_grow_with_its_length(num_qubits):
    model = Model.of(z_feature_map(num_qubits, reps=1), efficient_su2(num_qubits))
    rotations = model.qnn(FastEstimatorQNN, device="cpu").simulator._rotations
    assert len(rotations) > 8 * num_qubits
    assert np.sum(0.5 ** rotations["idle_bits"]) < 32


def test_entangling_feature_map_keeps_its_order_and_its_cache():
    model = Model.of(zz_feature_map(8), efficient_su2(8))
    assert not model.qnn(device="cpu").simulator._is_reordered
