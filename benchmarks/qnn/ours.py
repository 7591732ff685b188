"""The tasks as Qiskit networks, used through their public methods only."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import zz_feature_map
from qiskit_machine_learning.circuit.library import raw_feature_vector
from tasks import Form, Task

from flwr_faaa.quantum import FastSamplerQNN


def build_feature_map(task: Task) -> QuantumCircuit:
    if task.kind == "real":
        return raw_feature_vector(2**task.qubits)
    if task.kind != "ry":
        return zz_feature_map(task.qubits)
    circuit = QuantumCircuit(task.qubits)
    for qubit, feature in enumerate(ParameterVector("x", task.qubits)):
        circuit.ry(feature, qubit)
    return circuit


def build_circuit(task: Task) -> dict[str, Any]:
    """A network's `circuit`, `input_params` and `weight_params`."""
    if task.kind == "reupload":
        circuit, inputs = QuantumCircuit(task.qubits), ParameterVector("x", task.qubits)
    else:
        circuit = build_feature_map(task)
        inputs = circuit.parameters
    weights = ParameterVector("w", len(task.weights))
    for name, qubits, weight, feature in task.gates:
        angle = [] if name == "cx" else [inputs[feature] if weight is None else weights[weight]]
        getattr(circuit, name)(*angle, *qubits)
    return {"circuit": circuit, "input_params": inputs, "weight_params": weights}


def build_network(task: Task, kind: type = FastSamplerQNN) -> Any:
    return kind(
        **build_circuit(task), interpret=lambda outcome: outcome.bit_count() % 2, output_shape=2
    )


def create_forms(task: Task) -> Iterator[Form]:
    qnn, inputs, signs = build_network(task), task.inputs, np.array([1.0, -1.0])
    # The output gradients are linear in the probabilities; the constant parts are prepared once.
    scale = np.outer(signs, signs) * (2 / task.rows)
    offset = np.outer(task.labels, signs) * (2 / task.rows)

    def gradient(weights: np.ndarray) -> np.ndarray:
        probabilities, pullback = qnn.vjp(inputs, weights)
        return pullback(probabilities.dot(scale) - offset)

    yield Form(lambda weights: qnn.forward(inputs, weights).dot(signs), gradient)
