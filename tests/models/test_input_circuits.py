"""Angle encoding and data re-uploading."""

import numpy as np
import pytest
from qiskit import QuantumCircuit
from qiskit.quantum_info import Statevector
from sklearn.datasets import load_wine
from toy import FAST_SETTINGS

from flwr_faaa.errors import InputError
from flwr_faaa.experiment import simulate


def test_reuploading_model_equals_its_circuit_in_qiskit():
    x = np.random.default_rng(0).normal(size=(100, 3))
    values = {"model": "vqc", "encoding": "angle", "qubits": 2, "depth": 0, "data-uploads": 2}
    values |= {"ansatz": "real-amplitudes", "readout": "parity", "logit-scale": 2}
    model = simulate(FAST_SETTINGS | values, data=(x, x[:, 0] > 0)).model
    first, second, third = model.circuit_inputs(x[:1])[0]
    expected = QuantumCircuit(2)
    for weights in model.parameters.reshape(2, 2):
        expected.ry(first, 0)
        expected.ry(second, 1)
        expected.rz(third, 0)
        expected.ry(weights[0], 0)
        expected.ry(weights[1], 1)
    by_parity = np.bincount([0, 1, 1, 0], Statevector(expected).probabilities())
    np.testing.assert_allclose(model.predict_proba(x[:1])[0], by_parity, atol=1e-7)


def test_angle_encoding_learns_a_table():
    assert simulate({"encoding": "angle"}, data=load_wine(return_X_y=True)).accuracy > 0.85


def test_reuploading_learns_an_interval_that_one_upload_cannot_represent():
    x = np.random.default_rng(0).uniform(-1, 1, (600, 1))
    values = {"encoding": "angle", "model": "vqc", "depth": 0, "ansatz": "efficient-su2"}
    values |= {"links": "ideal", "partition": "iid", "optimizer": "adam", "local-steps": 20}
    once, repeated = (
        simulate(values | {"data-uploads": count}, data=(x, abs(x[:, 0]) < 0.5)).accuracy
        for count in (1, 4)
    )
    assert once < 0.8 < 0.9 < repeated


def test_linear_readout_past_its_limit_is_rejected():
    with pytest.raises(InputError, match=r"2\^28 outcomes.*readout=pauli-z"):
        simulate({"data": "digits", "encoding": "angle", "qubits": 28})


def test_amplitudes_cannot_be_uploaded_twice():
    with pytest.raises(InputError, match="encoding=angle"):
        simulate({"data-uploads": 2})
