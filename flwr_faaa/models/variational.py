"""The trained circuits: `qnn` with a classical read-out, and `vqc` without one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from qiskit import QuantumCircuit

from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.array_types import FloatArray
from flwr_faaa.data import DataSummary, EncodingOptions
from flwr_faaa.errors import InputError
from flwr_faaa.models import circuits
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.models.context import BatchIndex, TrainingContext
from flwr_faaa.models.input_circuits import add_trained_layers, create_input_circuit
from flwr_faaa.models.optimizers import SPSA_PERTURBATION, draw_perturbation, minimize
from flwr_faaa.models.options import (
    MAX_SHIFTED_ANGLES,
    SERVER_ADAM,
    SHALLOW_DEPTH,
    ModelOptions,
    TrainingOptions,
)
from flwr_faaa.models.output_layers import OUTPUT_LAYERS, OutputLayer
from flwr_faaa.quantum.backends import CircuitRequest, ComputeBackend, Executable
from flwr_faaa.tasks.base import Task

MAX_READOUT_WEIGHTS = 1 << 22
PARAMETERS = "0"
"""The name of a built-in model's one array."""
_MAX_AUTOMATIC_WORK = 1 << 18  # angles × amplitudes, which a row's simulation time follows


@dataclass(frozen=True)
class VariationalFactory:
    """`user_circuit` is a feature map, an ansatz or both; `options` supply what it lacks."""

    options: ModelOptions
    user_circuit: QuantumCircuit | None = None

    def create_spec(
        self, summaries: Sequence[DataSummary], task: Task, encoding: EncodingOptions
    ) -> ModelSpec:
        options = self.options
        encoder, circuit = create_input_circuit(self.user_circuit, options, encoding, summaries)
        depth = _choose_depth(options, encoder.encoding, circuit.num_qubits)
        has_own_weights = bool(circuits.split_parameters(circuit)[1])
        architecture: dict[str, Any] = {} if has_own_weights else {"depth": depth}
        circuit = add_trained_layers(circuit, options, depth)

        readout = options.readout
        if readout is None:
            is_wide = (
                encoder.encoding in ("one-hot", "amplitude", "angle") or task.output_count != 2
            )
            readout = "linear" if is_wide and options.model == "qnn" else "parity"
        outcome_count = 2 ** (circuit.count_ops().get("measure") or circuit.num_qubits)
        if readout == "parity" and outcome_count < task.output_count:
            raise InputError(
                f"The circuit has {outcome_count} outcomes, "
                f"too few for {task.output_count} classes."
            )
        if readout == "linear" and task.output_count << circuit.num_qubits > MAX_READOUT_WEIGHTS:
            raise InputError(
                f"readout=linear has a weight for each of 2^{circuit.num_qubits} outcomes and "
                f"{task.output_count} outputs, and the limit is {MAX_READOUT_WEIGHTS:,}. Use "
                "readout=pauli-z, or fewer qubits."
            )
        if readout == "pauli-z" and circuit.num_qubits < task.output_count:
            raise InputError(
                f"readout=pauli-z needs a qubit for each of the {task.output_count} classes, but "
                f"the circuit has {circuit.num_qubits}."
            )
        scale = options.logit_scale or _choose_scale(
            task, readout, encoder.encoding, circuit.num_qubits
        )
        architecture |= {"readout": readout, "logit_scale": scale}
        architecture["circuit"] = circuits.encode_circuit(circuit)
        return ModelSpec(encoder=encoder, architecture=architecture)

    def build_model(
        self, spec: ModelSpec, task: Task, backend: ComputeBackend
    ) -> "VariationalModel":
        architecture: dict[str, Any] = spec.architecture
        circuit = circuits.add_amplitude_loader(circuits.decode_circuit(architecture["circuit"]))
        layer_class = OUTPUT_LAYERS[spec.model, architecture["readout"]]
        layer = layer_class(circuit.num_qubits, task.output_count, architecture["logit_scale"])
        # Zero angles leave one-hot bases unmixed, so the read-out starts with every position.
        starts_at_zero = architecture["readout"] == "linear" and spec.encoder.encoding == "one-hot"
        return VariationalModel(circuit, layer, backend, starts_at_zero)


def _choose_depth(options: ModelOptions, encoding: str, qubit_count: int) -> int:
    """About three angles per amplitude, from which on training finds no poor local minimum."""
    if options.depth is not None:
        return options.depth
    if encoding == "one-hot":
        return SHALLOW_DEPTH
    angle_count = min(3 * 2**qubit_count, _MAX_AUTOMATIC_WORK // 2**qubit_count)
    layer_size = qubit_count * len(circuits.ROTATIONS[options.ansatz])
    return max(SHALLOW_DEPTH, angle_count // (layer_size * options.data_uploads) - 1)


def _choose_scale(task: Task, readout: str, encoding: str, qubit_count: int) -> float:
    if task.output_count == 1:  # a standardized target has a smaller range than logits
        return 4.0
    if readout == "pauli-z":
        return 10.0
    return min(16.0, 2.0 * qubit_count) if encoding == "kmer-contrast" else 16.0


class VariationalModel:
    """A circuit and an output layer. The parameters are the angles, then the layer's."""

    def __init__(
        self,
        circuit: QuantumCircuit,
        layer: OutputLayer,
        backend: ComputeBackend,
        starts_at_zero: bool = False,
    ) -> None:
        inputs, weights = circuits.split_parameters(circuit)
        self._request = CircuitRequest(circuit, inputs, weights, layer.measurement)
        self._executable: Executable = backend.compile_circuit(self._request)
        self._layer, self._starts_at_zero = layer, starts_at_zero
        self._has_shots = backend.shots is not None
        self._angle_count = len(weights)
        self._folds_layer = hasattr(layer, "compute_folded_vjp") and hasattr(
            self._executable, "compute_projected_vjp"
        )

    def get_periods(self) -> Arrays:
        return {PARAMETERS: self._periods}

    def init_parameters(self, rng: np.random.Generator) -> Arrays:
        vector = np.zeros(self._angle_count + self._layer.parameter_count)
        if not self._starts_at_zero:
            vector[: self._angle_count] = rng.uniform(-np.pi, np.pi, self._angle_count)
        return {PARAMETERS: vector}

    def compute_outputs(self, parameters: Arrays, inputs: FloatArray) -> FloatArray:
        if self._folds_layer:
            return self._compute_folded_vjp(parameters[PARAMETERS], inputs)[0]
        angles, classical = self._split_vector(parameters[PARAMETERS])
        return self._layer.compute_outputs(
            classical, self._executable.compute_outputs(inputs, angles)
        )

    def fit_parameters(self, parameters: Arrays, context: TrainingContext) -> Arrays:
        start = parameters[PARAMETERS]
        if context.options.freeze_circuit:
            return {PARAMETERS: self._fit_output_layer(start, context)}

        def compute_loss(vector: FloatArray, rows: BatchIndex) -> float:
            outputs = self.compute_outputs({PARAMETERS: vector}, context.inputs[rows])
            return context.compute_loss(outputs, rows)[0]

        estimates = self._has_shots and self._estimates_gradient_with_shots(context.options)
        gradient_method = self._estimate_gradient if estimates else self._compute_gradient
        trained = minimize(partial(gradient_method, context), start, context, compute_loss)
        return {PARAMETERS: trained}

    def compute_row_gradients(
        self, parameters: Arrays, inputs: FloatArray, loss_gradient: Callable[..., FloatArray]
    ) -> Arrays:
        """Each row's gradient, as `privacy.training.RowDifferentiable` defines it."""
        executable, (angles, classical) = (
            self._executable,
            self._split_vector(parameters[PARAMETERS]),
        )
        measured = executable.compute_outputs(inputs, angles)
        by_outputs = loss_gradient(self._layer.compute_outputs(classical, measured))
        by_measured = self._layer.compute_gradients(classical, measured, by_outputs)[0]
        by_measured = np.ascontiguousarray(np.nan_to_num(by_measured, posinf=0, neginf=0))
        if hasattr(executable, "compute_row_vjp"):
            by_angles = executable.compute_row_vjp(inputs, angles, by_measured)
        else:
            jacobian = executable.compute_jacobian(inputs, angles, include_inputs=False)
            by_angles = np.einsum("ro,roa->ra", by_measured, jacobian)
        by_classical = self._layer.compute_row_gradients(measured, by_outputs)
        return {PARAMETERS: np.hstack([by_angles, by_classical])}

    def count_circuit_calls(
        self, options: TrainingOptions, row_count: int
    ) -> list[tuple[int, int]]:
        """An upper bound on a round with shots: pairs of (back-end calls, circuits per call)."""
        step_count, batch_size = options.resolve_step_count(), options.resolve_batch_size(row_count)
        if options.freeze_circuit:
            return [(2 * step_count, batch_size)]
        if options.optimizer == "cobyla":
            return [(max(step_count, len(self._periods) + 2), batch_size)]
        if options.optimizer == "spsa" or self._estimates_gradient_with_shots(options):
            return [(2 * step_count, batch_size)]
        gradient_count = step_count * (2 if options.optimizer == "l-bfgs" else 1)
        return [(gradient_count, batch_size), (gradient_count, 2 * self._angle_count * batch_size)]

    @cached_property
    def _periods(self) -> FloatArray:
        linear = np.full(self._layer.parameter_count, np.inf)
        return np.concatenate([self._request.compute_weight_periods(), linear])

    def _estimates_gradient_with_shots(self, options: TrainingOptions) -> bool:
        if options.optimizer == SERVER_ADAM:
            return self._angle_count > MAX_SHIFTED_ANGLES
        return options.optimizer is None

    def _split_vector(self, vector: FloatArray) -> tuple[FloatArray, FloatArray]:
        return vector[: self._angle_count], vector[self._angle_count :]

    def _backpropagate(
        self,
        context: TrainingContext,
        classical: FloatArray,
        measured: FloatArray,
        rows: BatchIndex,
    ) -> tuple[float, FloatArray, FloatArray]:
        """The loss, and its gradients by `measured` and by the classical parameters."""
        outputs = self._layer.compute_outputs(classical, measured)
        loss, output_gradients = context.compute_loss(outputs, rows)
        return loss, *self._layer.compute_gradients(classical, measured, output_gradients)

    def _compute_gradient(
        self, context: TrainingContext, vector: FloatArray, rows: BatchIndex
    ) -> tuple[float, FloatArray]:
        if self._folds_layer:
            outputs, pullback = self._compute_folded_vjp(vector, context.inputs[rows])
            loss, output_gradients = context.compute_loss(outputs, rows)
            return loss, pullback(output_gradients)
        angles, classical = self._split_vector(vector)
        measured, pullback = self._executable.compute_vjp(context.inputs[rows], angles)
        loss, by_measured, by_classical = self._backpropagate(context, classical, measured, rows)
        return loss, np.concatenate([pullback(np.ascontiguousarray(by_measured)), by_classical])

    def _compute_folded_vjp(self, vector: FloatArray, inputs: FloatArray) -> tuple:
        angles, classical = self._split_vector(vector)
        compute = partial(self._executable.compute_projected_vjp, inputs, angles)  # type: ignore[attr-defined]
        return self._layer.compute_folded_vjp(classical, compute)  # type: ignore[attr-defined]

    def _estimate_gradient(
        self, context: TrainingContext, vector: FloatArray, rows: BatchIndex
    ) -> tuple[float, FloatArray]:
        """Two circuit evaluations. Only the angles are perturbed; the layer's gradient is exact."""
        (angles, classical), inputs = self._split_vector(vector), context.inputs[rows]
        signs = draw_perturbation(context.rng, len(angles))
        forward = self._executable.compute_outputs(inputs, angles + SPSA_PERTURBATION * signs)
        backward = self._executable.compute_outputs(inputs, angles - SPSA_PERTURBATION * signs)
        measured = (forward + backward) / 2
        loss, by_measured, by_classical = self._backpropagate(context, classical, measured, rows)
        derivative = np.vdot(by_measured, forward - backward) / (2 * SPSA_PERTURBATION)
        return loss, np.concatenate([derivative * signs, by_classical])

    def _fit_output_layer(self, start: FloatArray, context: TrainingContext) -> FloatArray:
        angles, classical = self._split_vector(start)

        def compute_gradient(point: FloatArray, rows: BatchIndex) -> tuple[float, FloatArray]:
            measured = self._executable.compute_outputs(context.inputs[rows], angles)
            loss, _, gradient = self._backpropagate(context, point, measured, rows)
            return loss, gradient

        if not len(classical):
            return start
        return np.concatenate([angles, minimize(compute_gradient, classical, context)])
