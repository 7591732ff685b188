"""The classical part of a variational model: from measured values to the task's outputs."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import numpy as np

from flwr_faaa.quantum.backends.base import Expectations, Measurement, Probabilities
from flwr_faaa.tasks.base import FloatArray

_MIN_PROBABILITY = 1e-9
# Lets the bias, which no link corrupts, move the threshold about as fast as the angles can.
_BIAS_SCALE = 4.0


class OutputLayer(Protocol):
    """`measured` has the shape (rows, measured values), and `parameters` (`parameter_count`,)."""

    measurement: Measurement
    parameter_count: int

    def compute_outputs(self, parameters: FloatArray, measured: FloatArray) -> FloatArray:
        """Shape (rows, outputs)."""

    def compute_gradients(
        self, parameters: FloatArray, measured: FloatArray, output_gradients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """A loss's gradients by `measured` and by `parameters`, given that by the outputs."""

    def compute_row_gradients(
        self, measured: FloatArray, output_gradients: FloatArray
    ) -> FloatArray:
        """Each row's term of the gradient by `parameters`: shape (rows, `parameter_count`)."""


class LogProbabilityLayer:
    """`vqc`: a logit is the scaled logarithm of its class's probability."""

    parameter_count = 0

    def __init__(self, qubit_count: int, output_count: int, scale: float) -> None:
        self.measurement: Measurement = _measure_classes(output_count)
        self._scale = scale

    def compute_outputs(self, parameters: FloatArray, measured: FloatArray) -> FloatArray:
        return self._scale / 2 * np.log(measured + _MIN_PROBABILITY)

    def compute_gradients(
        self, parameters: FloatArray, measured: FloatArray, output_gradients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return self._scale * output_gradients / (2 * (measured + _MIN_PROBABILITY)), parameters

    def compute_row_gradients(
        self, measured: FloatArray, output_gradients: FloatArray
    ) -> FloatArray:
        return np.empty((len(measured), 0))


class BiasLayer:
    """`qnn` with `readout=parity`: a logit is its class's scaled probability plus a bias."""

    def __init__(self, qubit_count: int, output_count: int, scale: float) -> None:
        self.measurement: Measurement = _measure_classes(output_count)
        self.parameter_count = output_count
        self._scale = scale

    def compute_outputs(self, parameters: FloatArray, measured: FloatArray) -> FloatArray:
        return self._scale * measured + _BIAS_SCALE * parameters

    def compute_gradients(
        self, parameters: FloatArray, measured: FloatArray, output_gradients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return self._scale * output_gradients, _BIAS_SCALE * output_gradients.sum(axis=0)

    def compute_row_gradients(
        self, measured: FloatArray, output_gradients: FloatArray
    ) -> FloatArray:
        return _BIAS_SCALE * output_gradients


class PauliZLayer:
    """`vqc` with `readout=pauli-z`: logit i is the scaled ⟨Z⟩ of qubit i."""

    parameter_count = 0

    def __init__(self, qubit_count: int, output_count: int, scale: float) -> None:
        self.measurement: Measurement = _measure_qubits(qubit_count, output_count)
        self._scale = scale

    def compute_outputs(self, parameters: FloatArray, measured: FloatArray) -> FloatArray:
        return self._scale * measured

    def compute_gradients(
        self, parameters: FloatArray, measured: FloatArray, output_gradients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return self._scale * output_gradients, parameters

    def compute_row_gradients(
        self, measured: FloatArray, output_gradients: FloatArray
    ) -> FloatArray:
        return np.empty((len(measured), 0))


class PauliZBiasLayer(BiasLayer):
    """`qnn` with `readout=pauli-z`: logit i is the scaled ⟨Z⟩ of qubit i plus a bias."""

    def __init__(self, qubit_count: int, output_count: int, scale: float) -> None:
        super().__init__(qubit_count, output_count, scale)
        self.measurement = _measure_qubits(qubit_count, output_count)


class LinearLayer:
    """`qnn` with `readout=linear`: a bias per output, then a weight per outcome and output."""

    def __init__(self, qubit_count: int, output_count: int, scale: float) -> None:
        self.measurement: Measurement = Probabilities()
        self._shape = (2**qubit_count, output_count)
        self.parameter_count = output_count * (1 + 2**qubit_count)
        # Probabilities shrink as outcomes multiply; this keeps a step's effect on an output level.
        self._scale = scale * (np.sqrt(2**qubit_count) / 4)

    def compute_outputs(self, parameters: FloatArray, measured: FloatArray) -> FloatArray:
        biases, weights = self._split_parameters(parameters)
        return self._scale * (measured @ (weights - weights.mean(axis=0))) + _BIAS_SCALE * biases

    def compute_gradients(
        self, parameters: FloatArray, measured: FloatArray, output_gradients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        scaled = self._scale * output_gradients
        bias_gradient = _BIAS_SCALE * output_gradients.sum(axis=0)
        weight_gradient = measured.T @ scaled - scaled.sum(axis=0) / self._shape[0]
        measured_gradient = scaled @ self._split_parameters(parameters)[1].T
        return measured_gradient, np.concatenate([bias_gradient, weight_gradient.ravel()])

    def compute_row_gradients(
        self, measured: FloatArray, output_gradients: FloatArray
    ) -> FloatArray:
        centered = self._scale * (measured - 1 / self._shape[0])
        by_weights = centered[:, :, None] * output_gradients[:, None, :]
        return np.hstack([_BIAS_SCALE * output_gradients, by_weights.reshape(len(measured), -1)])

    def compute_folded_vjp(
        self, parameters: FloatArray, compute_projected_vjp: Callable[[FloatArray], tuple]
    ) -> tuple[FloatArray, Callable[[FloatArray], FloatArray]]:
        """The outputs and a pullback to all parameters, with the weights folded into observables.

        A noisy simulation's cost is proportional to the number of its observables.
        """
        biases, weights = self._split_parameters(parameters)
        projected, inner_pullback = compute_projected_vjp(weights - weights.mean(axis=0))

        def pullback(output_gradients: FloatArray) -> FloatArray:
            by_angles, by_projection = inner_pullback(self._scale * output_gradients)
            by_weights = by_projection - by_projection.mean(axis=0)
            by_biases = _BIAS_SCALE * output_gradients.sum(axis=0)
            return np.concatenate([by_angles, by_biases, by_weights.ravel()])

        return self._scale * projected + _BIAS_SCALE * biases, pullback

    def _split_parameters(self, parameters: FloatArray) -> tuple[FloatArray, FloatArray]:
        output_count = self._shape[1]
        return parameters[:output_count], parameters[output_count:].reshape(self._shape)


OUTPUT_LAYERS: dict[tuple[str, str], Callable[[int, int, float], OutputLayer]] = {
    ("vqc", "parity"): LogProbabilityLayer,
    ("vqc", "pauli-z"): PauliZLayer,
    ("qnn", "pauli-z"): PauliZBiasLayer,
    ("qnn", "parity"): BiasLayer,
    ("qnn", "linear"): LinearLayer,
}
"""The layer of each `model` and `readout`, constructed from (qubit_count, output_count, scale)."""


def get_outcome_class(outcome: int, class_count: int) -> int:
    """Two classes go by parity, which every qubit affects; more go by the remainder."""
    return (outcome.bit_count() if class_count == 2 else outcome) % class_count


def _measure_classes(class_count: int) -> Probabilities:
    return Probabilities(partial(get_outcome_class, class_count=class_count), class_count)


def _measure_qubits(qubit_count: int, count: int) -> Expectations:
    return Expectations([("Z" + "I" * qubit).rjust(qubit_count, "I") for qubit in range(count)])
