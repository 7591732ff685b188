"""Supports an `interpret` that is defined only on the outcomes that a circuit can reach.

The engine assigns every outcome to an output when it compiles. Here the outcomes without a valid
index share one extra output, whose probability must be zero for each row.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from flwr_faaa.engine.base import InputPullback, Pullback
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.readout import InterpretError, Outputs
from flwr_faaa.quantum.routes import Request

_ZERO_PROBABILITY = 1e-10  # above the rounding error of float32 amplitudes, squared


class PartialInterpretSimulator:
    """A `Simulator` that raises `InterpretError` only if a row reaches an undefined outcome."""

    def __init__(self, request: Request, outputs: Outputs) -> None:
        self._outputs = outputs
        self._error_message = ""
        self._has_invalid_index = False
        self._simulator = request.create_simulator(Outputs(self._map_outcome, (outputs.size + 1,)))
        if self._has_invalid_index:
            self._check_random_point(len(request.inputs), len(request.weights))

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._drop_undefined(self._simulator.compute_outputs(inputs, weights))

    def compute_vjp(self, inputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Pullback]:
        return self._wrap_vjp(*self._simulator.compute_vjp(inputs, weights))

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        return self._wrap_vjp(*self._simulator.compute_input_vjp(inputs, weights))

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        self.compute_outputs(inputs, weights)
        jacobian = self._simulator.compute_jacobian(inputs, weights, include_inputs=include_inputs)
        return jacobian[:, :-1]

    def _map_outcome(self, outcome: int) -> int:
        try:
            return int(self._outputs.map_outcomes([outcome])[0])
        except InterpretError as error:
            self._error_message = self._error_message or str(error)
            self._has_invalid_index |= error.__cause__ is None
            return self._outputs.size

    def _check_random_point(self, input_count: int, weight_count: int) -> None:
        """Report an `output_shape` that is too small at construction, not at the first call."""
        rng = np.random.default_rng(0)
        inputs, weights = rng.uniform(0.1, 0.9, (1, input_count)), rng.random(weight_count)
        probabilities = np.zeros((1, 1))
        with suppress(InputError):  # the point can be outside the domain of an expression
            probabilities = self._simulator.compute_outputs(inputs, weights)
        if probabilities[0, -1] > _ZERO_PROBABILITY:
            raise InterpretError(self._error_message)

    def _drop_undefined(self, probabilities: np.ndarray) -> np.ndarray:
        if len(row_indices := np.flatnonzero(probabilities[:, -1] > _ZERO_PROBABILITY)):
            raise InterpretError(
                f"Row {row_indices[0]} reaches an outcome for which `interpret` gives no index. "
                f"The first such outcome, reachable or not: {self._error_message}"
            )
        return np.ascontiguousarray(probabilities[:, :-1])

    def _wrap_vjp[Gradient](
        self, probabilities: np.ndarray, pullback: Callable[[np.ndarray], Gradient]
    ) -> tuple[np.ndarray, Callable[[Any], Gradient]]:
        return (
            self._drop_undefined(probabilities),
            lambda output_gradients: pullback(np.pad(output_gradients, ((0, 0), (0, 1)))),
        )
