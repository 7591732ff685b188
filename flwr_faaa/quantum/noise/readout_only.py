"""Read-out errors alone leave the state pure, so they need only a statevector."""

from collections.abc import Sequence

import numpy as np

from flwr_faaa.engine.base import InputPullback, Pullback, StatevectorSimulator
from flwr_faaa.engine.resources import require_memory
from flwr_faaa.quantum.readout import Outputs


def compute_response_matrix(assignments: Sequence[np.ndarray], outputs: Outputs) -> np.ndarray:
    """Entry (i, k) is the probability of output k given the true outcome i.

    `assignments` holds the 2 × 2 read-out error of each bit, the least significant first.
    """
    outcome_count = 1 << len(assignments)
    require_memory(16 * outcome_count * outputs.size, f"A read-out of {outputs.size:,} outputs")
    matrix = np.zeros((outcome_count, outputs.size))
    matrix[np.arange(outcome_count), outputs.map_outcomes(range(outcome_count))] = 1
    for bit, assignment in enumerate(assignments):
        matrix = assignment @ matrix.reshape(-1, 2, outputs.size << bit)
    return matrix.reshape(outcome_count, outputs.size)


class LinearMapSimulator:
    """A `Simulator` whose outputs are those of `simulator` times `matrix`."""

    def __init__(self, simulator: StatevectorSimulator, matrix: np.ndarray) -> None:
        self._simulator, self._matrix = simulator, matrix

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._simulator.compute_outputs(inputs, weights) @ self._matrix

    def compute_vjp(self, inputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Pullback]:
        outputs, pullback = self._simulator.compute_vjp(inputs, weights)
        return outputs @ self._matrix, lambda gradients: pullback(gradients @ self._matrix.T)

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        outputs, pullback = self._simulator.compute_input_vjp(inputs, weights)
        return outputs @ self._matrix, lambda gradients: pullback(gradients @ self._matrix.T)

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        """One backward pass for each output, not for each outcome."""
        parts = []
        for column in self._matrix.T:
            gradients = np.tile(column, (len(inputs), 1))
            part = self._simulator.compute_row_vjp(inputs, weights, gradients)
            if include_inputs:
                input_gradient, _ = self._simulator.compute_input_vjp(inputs, weights)[1](gradients)
                part = np.hstack([input_gradient, part])
            parts.append(part)
        return np.stack(parts, axis=1)

    def compute_row_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, output_gradients: np.ndarray
    ) -> np.ndarray:
        return self._simulator.compute_row_vjp(inputs, weights, output_gradients @ self._matrix.T)
