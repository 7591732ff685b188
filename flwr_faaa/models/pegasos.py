"""Pegasos-QSVC in a form that federates and keeps no support vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from qiskit import QuantumCircuit

from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.array_types import FloatArray
from flwr_faaa.data import DataSummary, EncodingOptions
from flwr_faaa.errors import InputError
from flwr_faaa.models import circuits
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.models.context import TrainingContext
from flwr_faaa.models.hinge_loss import compute_expectations, run_pegasos_steps
from flwr_faaa.models.input_circuits import create_input_circuit
from flwr_faaa.models.options import ModelOptions
from flwr_faaa.models.variational import PARAMETERS
from flwr_faaa.quantum.backends import CircuitRequest, ComputeBackend, States, compile_states
from flwr_faaa.tasks.base import Task

MAX_PEGASOS_QUBITS = 10
_DEFAULT_STEP_COUNT = 100
_BLOCK_AMPLITUDES = 1 << 20
_NO_WEIGHTS = np.empty(0)


@dataclass(frozen=True)
class PegasosFactory:
    """`user_circuit` is a feature map that replaces the encoding's."""

    options: ModelOptions
    user_circuit: QuantumCircuit | None = None

    def create_spec(
        self, summaries: Sequence[DataSummary], task: Task, encoding: EncodingOptions
    ) -> ModelSpec:
        if not task.spec.classes:
            raise InputError("model=pegasos is a classifier; use model=qnn for regression.")
        encoder, circuit = create_input_circuit(
            self.user_circuit, self.options, encoding, summaries
        )
        if weights := circuits.split_parameters(circuit)[1]:
            raise InputError(
                f"Pegasos trains no gates, but the circuit has the weight {weights[0].name!r}. "
                "Give a feature map alone, with parameters named x[0], x[1], ..."
            )
        if circuit.num_qubits > MAX_PEGASOS_QUBITS:
            raise InputError(
                f"Pegasos sends an operator of 4^n numbers, and is limited to "
                f"{MAX_PEGASOS_QUBITS} qubits; this encoding has {circuit.num_qubits}."
            )
        text = circuits.encode_circuit(circuit.remove_final_measurements(inplace=False))
        return ModelSpec(encoder=encoder, architecture={"circuit": text})

    def build_model(self, spec: ModelSpec, task: Task, backend: ComputeBackend) -> "PegasosModel":
        feature_map = circuits.decode_circuit(str(spec.architecture["circuit"]))
        return PegasosModel(circuits.add_amplitude_loader(feature_map), task.output_count, backend)


class PegasosModel:
    """Parameters are one operator and bias for two classes, or one per class against the rest."""

    uses_output_offset = False

    def __init__(
        self, feature_map: QuantumCircuit, class_count: int, backend: ComputeBackend
    ) -> None:
        inputs = circuits.split_parameters(feature_map)[0]
        self._executable = compile_states(
            backend, CircuitRequest(feature_map, inputs, [], States())
        )
        self._class_count, self._dimension = class_count, 2**feature_map.num_qubits
        self._operator_count = 1 if class_count == 2 else class_count
        self._parameter_count = self._operator_count * (self._dimension**2 + 1)

    def get_periods(self) -> Arrays:
        return {PARAMETERS: np.broadcast_to(np.inf, self._parameter_count)}

    def init_parameters(self, rng: np.random.Generator) -> Arrays:
        return {PARAMETERS: np.zeros(self._parameter_count)}

    def compute_outputs(self, parameters: Arrays, inputs: FloatArray) -> FloatArray:
        operators, biases = self._split_vector(parameters[PARAMETERS])
        blocks = np.array_split(inputs, 1 + len(inputs) * self._dimension // _BLOCK_AMPLITUDES)
        margins = np.vstack(
            [compute_expectations(operators, self._compute_states(block)) for block in blocks]
        )
        margins += biases
        return np.hstack([-margins, margins]) if self._class_count == 2 else margins

    def fit_parameters(self, parameters: Arrays, context: TrainingContext) -> Arrays:
        vector, options = parameters[PARAMETERS].copy(), context.options
        operators, biases = self._split_vector(vector)
        states = self._compute_states(context.inputs)
        signs = (2 * np.eye(self._class_count) - 1)[context.targets][:, -self._operator_count :]
        step_count = options.local_steps or _DEFAULT_STEP_COUNT
        batches = context.iterate_batches(options.resolve_batch_size(len(states), step_count))
        coefficients = run_pegasos_steps(
            operators,
            biases,
            states,
            signs,
            islice(batches, step_count),
            options.pegasos_lambda,
            first_step=(context.server_round - 1) * step_count + 1,
        )
        deviations = options.pegasos_mask * np.abs(coefficients).max(axis=0)
        if deviations.any():
            _add_mask(operators, biases, states, deviations, context.create_secret_rng(vector))
        return {PARAMETERS: vector}

    def _compute_states(self, inputs: FloatArray) -> np.ndarray:
        return self._executable.compute_states(inputs, _NO_WEIGHTS)

    def _split_vector(self, vector: FloatArray) -> tuple[FloatArray, FloatArray]:
        shape = (self._operator_count, self._dimension, self._dimension)
        return vector[: -self._operator_count].reshape(shape), vector[-self._operator_count :]


def _add_mask(
    operators: FloatArray,
    biases: FloatArray,
    states: np.ndarray,
    deviations: FloatArray,
    rng: np.random.Generator,
) -> None:
    """Add noise in place, since a server could pick the rows' projectors out of their sum.

    The noise would shift all margins alike, so the bias takes its mean over the rows back out.
    That alone would leave the rows' mean margin exact, which identifies them. So the bias gets
    independent noise as large as that mean varies between samples of the same size.
    """
    noise = rng.standard_normal(operators.shape)
    noise *= deviations[:, None, None]
    operators += noise
    biases -= compute_expectations(noise, states).mean(axis=0)
    biases += rng.standard_normal(len(biases)) * deviations / np.sqrt(len(states))
