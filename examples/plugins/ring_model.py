"""A model: RY layers with a ring of CZ gates, and a Pauli-Z expectation value for each class."""

from qiskit.circuit.library import n_local

from flwr_faaa.data import fit_encoder
from flwr_faaa.models import ModelSpec, minimize
from flwr_faaa.quantum.amplitude import create_amplitude_loader
from flwr_faaa.quantum.backends import CircuitRequest, Expectations


class RingFactory:
    def __init__(self, depth=4):
        self.depth = depth

    def create_spec(self, summaries, task, encoding):
        encoder = fit_encoder(summaries, encoding)
        return ModelSpec(encoder=encoder, architecture={"depth": self.depth})

    def build_model(self, spec, task, backend):
        n = spec.encoder.num_qubits
        loader = create_amplitude_loader(n)
        ansatz = n_local(n, "ry", "cz", "circular", reps=spec.architecture["depth"])
        observables = Expectations(
            ["I" * (n - 1 - i) + "Z" + "I" * i for i in range(task.output_count)]
        )
        circuit = loader.compose(ansatz)
        return RingModel(
            CircuitRequest(circuit, loader.parameters, ansatz.parameters, observables), backend
        )


class RingModel:
    def __init__(self, request, backend):
        self.request, self.executable = request, backend.compile_circuit(request)

    def get_periods(self):
        return {"angles": self.request.compute_weight_periods()}

    def init_parameters(self, rng):
        return {"angles": rng.uniform(-3, 3, len(self.request.weight_params))}

    def compute_outputs(self, parameters, inputs):
        return 10 * self.executable.compute_outputs(inputs, parameters["angles"])

    def fit_parameters(self, parameters, context):
        def compute_gradient(angles, rows):
            measured, pullback = self.executable.compute_vjp(context.inputs[rows], angles)
            loss, output_gradients = context.compute_loss(10 * measured, rows)
            return loss, pullback(10 * output_gradients)

        return {"angles": minimize(compute_gradient, parameters["angles"], context)}
