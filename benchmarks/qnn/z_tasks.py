"""Circuits with angle encoding that read out ⟨Z⟩ on each qubit."""

from copy import copy
from functools import cached_property, reduce

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.quantum_info import SparsePauliOp
from tasks import Gate, Task

from flwr_faaa.quantum import FastEstimatorQNN


class ZTask(Task):
    """`angle`: RX(x) on each qubit, then `efficient_su2`. `reupload`: RX(x) before each layer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.labels = np.random.default_rng(1).uniform(-1, 1, (self.rows, self.qubits))

    @cached_property
    def parities(self) -> np.ndarray:
        """The eigenvalues of each Z, of shape (2ⁿ, n)."""
        return 1.0 - 2 * (np.arange(2**self.qubits)[:, None] >> np.arange(self.qubits) & 1)

    @cached_property
    def states(self) -> np.ndarray:
        angles = self.inputs * (self.kind == "angle") / 2
        factors = np.stack([np.cos(angles), -1j * np.sin(angles)], axis=-1)
        return np.array([reduce(np.kron, row[::-1]) for row in factors])

    def inline_encoding(self) -> "ZTask":
        """The same task from |0…0⟩, with any encoding among `gates`, as in `reupload`."""
        if self.kind == "reupload":
            return self
        task = copy(self)
        vars(task).pop("states", None)
        task.kind = "reupload"
        task.gates = [Gate("rx", (q,), feature=q) for q in range(self.qubits)] + self.gates
        return task


def create_network(task: ZTask) -> FastEstimatorQNN:
    circuit, qubits = QuantumCircuit(task.qubits), range(task.qubits)
    inputs, weights = ParameterVector("x", task.qubits), ParameterVector("w", len(task.weights))
    for name, operands, weight, feature in task.inline_encoding().gates:
        angle = [] if name == "cx" else [inputs[feature] if weight is None else weights[weight]]
        getattr(circuit, name)(*angle, *operands)
    observables = [SparsePauliOp.from_sparse_list([("Z", [q], 1)], task.qubits) for q in qubits]
    return FastEstimatorQNN(
        circuit=circuit, observables=observables, input_params=inputs, weight_params=weights
    )
