"""A user's back end: Qiskit's `Statevector`, with finite differences."""

import numpy as np
from quantum.reference import Model, differences

from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends import Probabilities


class StatevectorBackend:
    shots = None
    is_paid = False

    def __init__(self, step=1e-4):
        self.step = step

    def check_support(self, request):
        if not isinstance(request.measurement, Probabilities):
            raise InputError("This back end gives probabilities, and no statevectors.")

    def compile_circuit(self, request):
        self.check_support(request)
        return StatevectorExecutable(request, self.step)


class StatevectorExecutable:
    def __init__(self, request, step):
        self.model = Model(request.circuit, [*request.input_params], [*request.weight_params])
        outcomes = range(2**request.circuit.num_qubits)
        bins = [*map(request.measurement.interpret or int, outcomes)]
        self.readout, self.step = np.eye(request.output_count)[bins], step

    def compute_outputs(self, inputs, weights):
        return self.model.probabilities(inputs, weights) @ self.readout

    def compute_vjp(self, inputs, weights):
        jacobian = self.compute_jacobian(inputs, weights, include_inputs=False)
        return self.compute_outputs(inputs, weights), lambda by: np.tensordot(by, jacobian, 2)

    def compute_jacobian(self, inputs, weights, *, include_inputs):
        parts = [differences(lambda w: self.compute_outputs(inputs, w), weights, self.step)]
        if include_inputs:
            parts.insert(0, differences(lambda x: self.compute_outputs(x, weights), inputs))
        return np.concatenate(parts, axis=-1)
