"""Outputs and exact gradients of a noisy circuit, for batches of rows.

Outputs are linear in the state. So where the trained steps depend on no input, they evolve the
few observables backwards once for all rows (the Heisenberg picture), and each output is an inner
product with a cached encoded state. For the gradient, the rows are summed to one state per output.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from flwr_faaa.engine.base import InputPullback, Pullback
from flwr_faaa.engine.cpu.expressions import Expressions
from flwr_faaa.engine.density.encoding import StateEncoder
from flwr_faaa.engine.density.evolution import (
    Evolution,
    StateBatch,
    add_combinations,
    compute_inner_products,
)
from flwr_faaa.engine.density.program import DensityProgram
from flwr_faaa.engine.density.readout import DensityReadout
from flwr_faaa.engine.diagnosis import raise_non_finite_error
from flwr_faaa.engine.resources import require_memory, require_unchanged, take_snapshot

type ProjectedPullback = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Returns the gradient by the weights and by the projection."""

_MAX_OBSERVABLE_BYTES = 512 << 20
_WORKING_STATE_COUNT = 8
"""States that a forward pass holds at once: workspaces, index arrays and a batch."""


def require_state_memory(qubit_count: int) -> None:
    """Raise `InputError` if the host cannot simulate density matrices of `qubit_count` qubits."""
    require_memory(
        8 * _WORKING_STATE_COUNT << 2 * qubit_count, f"A noisy circuit of {qubit_count} qubits"
    )


class _Call(NamedTuple):
    """The arguments of a forward pass, as its pullback reads them."""

    inputs: np.ndarray
    checksum: int | None
    weights: np.ndarray
    matrix: np.ndarray
    """Maps the read-out's components to the outputs."""


class DensitySimulator:
    """A `Simulator` whose results depend neither on threads nor on what is cached."""

    def __init__(self, program: DensityProgram, readout: DensityReadout) -> None:
        self._readout = readout
        # Probabilities sum to 1, so the last needs no observable.
        self._matrix = readout.matrix[:-1] if readout.is_probability else readout.matrix
        self._angles = Expressions(program.circuit.tape, program.angle_nodes)
        self._angle_columns = np.arange(len(program.angle_nodes))
        self._encoder = StateEncoder(program, self._angles)
        step_count = len(program.kernel_program.steps)
        self._trained = Evolution(program, program.encoding_length, step_count)
        self._whole = Evolution(program, 0, step_count)
        self._evolved_observables = (b"", np.empty((0, 0)))

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return self._complete_outputs(self._run_forward(inputs, weights, self._matrix))

    def compute_vjp(self, inputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Pullback]:
        call = _Call(*take_snapshot(inputs), weights.copy(), self._matrix)

        def pullback(output_gradients: np.ndarray) -> np.ndarray:
            _validate_pullback(call, output_gradients)
            if self._readout.is_probability:
                output_gradients = output_gradients[:, :-1] - output_gradients[:, -1:]
            return self._run_backward(call, output_gradients)[0]

        return self.compute_outputs(inputs, weights), pullback

    def compute_projected_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, projection: np.ndarray
    ) -> tuple[np.ndarray, ProjectedPullback]:
        """`compute_vjp` of outputs @ projection, at the cost of that many outputs."""
        call = _Call(*take_snapshot(inputs), weights.copy(), projection.T @ self._readout.matrix)

        def pullback(output_gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _validate_pullback(call, output_gradients)
            weight_gradient, matrix_gradient = self._run_backward(call, output_gradients)
            return weight_gradient, self._readout.matrix @ matrix_gradient.T

        return self._run_forward(inputs, weights, call.matrix), pullback

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        call = _Call(*take_snapshot(inputs), weights.copy(), self._readout.matrix)

        def pullback(output_gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            _validate_pullback(call, output_gradients)
            component_gradients = (output_gradients @ call.matrix)[:, None]
            gradients = self._differentiate_rows(
                call.inputs, call.weights, component_gradients, True
            )
            input_gradient, weight_gradients = np.hsplit(gradients[:, 0], [inputs.shape[1]])
            return input_gradient.copy(), weight_gradients.sum(axis=0)

        outputs = np.empty((len(inputs), len(self._matrix)))
        self._encoder.validate_rows(inputs, weights)
        for rows in self._encoder.split_rows(len(inputs)):  # such inputs do not recur: no caching
            angles = self._angles.compute_values(inputs[rows], weights)
            states = self._encoder.compute_initial_states(inputs[rows])
            components = self._whole.evolve_states(angles, states, self._readout.indices)
            outputs[rows] = components @ self._matrix.T
        return self._complete_outputs(outputs), pullback

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        self._encoder.validate_rows(inputs, weights)
        gradients = np.broadcast_to(self._matrix, (len(inputs), *self._matrix.shape))
        jacobian = self._differentiate_rows(inputs, weights, gradients, include_inputs)
        if not self._readout.is_probability:
            return jacobian
        return np.concatenate([jacobian, -jacobian.sum(axis=1, keepdims=True)], axis=1)

    def compute_row_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, output_gradients: np.ndarray
    ) -> np.ndarray:
        """The pullback of `output_gradients` for each row, of shape (rows, weights)."""
        gradients = output_gradients @ self._readout.matrix
        return self._differentiate_rows(inputs, weights, gradients[:, None], False)[:, 0]

    def _complete_outputs(self, outputs: np.ndarray) -> np.ndarray:
        if not self._readout.is_probability:
            return outputs
        outputs = np.concatenate([outputs, 1 - outputs.sum(axis=1, keepdims=True)], axis=1)
        return np.maximum(outputs, 0, out=outputs)  # rounding can leave a zero slightly negative

    def _evolves_observables(self, row_count: int, output_count: int) -> bool:
        return (
            output_count < row_count
            and 8 * output_count * len(self._encoder.indices) <= _MAX_OBSERVABLE_BYTES
            and not self._trained.depends_on_input
        )

    def _run_forward(
        self, inputs: np.ndarray, weights: np.ndarray, matrix: np.ndarray
    ) -> np.ndarray:
        require_memory(8 * len(inputs) * len(matrix), f"The output for {len(inputs):,} rows")
        outputs = np.empty((len(inputs), len(matrix)))
        observables = None
        if self._evolves_observables(*outputs.shape):
            observables = self._evolve_observables(inputs, weights, matrix)
        for rows, states in self._encoder.encode_batches(inputs, weights):
            if observables is not None:
                outputs[rows] = compute_inner_products(states, observables)
            else:
                angles = self._angles.compute_values(inputs[rows], weights)
                components = self._trained.evolve_states(angles, states, self._readout.indices)
                outputs[rows] = components @ matrix.T
        return outputs

    def _evolve_observables(
        self, inputs: np.ndarray, weights: np.ndarray, matrix: np.ndarray
    ) -> np.ndarray:
        """The result is kept, since all clients of a round start from the same weights."""
        key = weights.tobytes() + matrix.tobytes()
        cached_key, observables = self._evolved_observables
        if key != cached_key:
            observables = self._trained.evolve_states(
                self._angles.compute_values(inputs[:1], weights),
                StateBatch.from_matrix(matrix, self._readout.indices),
                self._encoder.indices,
                adjoint=True,
            )
            self._evolved_observables = key, observables
        return observables

    def _run_backward(
        self, call: _Call, output_gradients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradient by the weights and by `call.matrix`."""
        inputs, _, weights, matrix = call
        batches, indices = self._encoder.encode_batches(inputs, weights), self._readout.indices
        if self._evolves_observables(len(inputs), len(matrix)):
            sums = np.zeros((len(matrix), len(self._encoder.indices)))
            for rows, states in batches:
                add_combinations(states, output_gradients[rows], sums)
            angles = self._angles.compute_values(inputs[:1], weights)
            states = StateBatch.from_matrix(sums, self._encoder.indices)
            result = self._trained.differentiate_states(angles, states, indices, matrix)
            angle_gradient = result.angle_gradients.sum(axis=0, keepdims=True)
            return self._backpropagate(angle_gradient, inputs[:1], weights)[0], result.targets
        weight_gradient, matrix_gradient = np.zeros(len(weights)), np.zeros(matrix.shape)
        for rows, states in batches:
            angles = self._angles.compute_values(inputs[rows], weights)
            gradients = output_gradients[rows] @ matrix
            result = self._trained.differentiate_states(angles, states, indices, gradients)
            row_gradients = self._backpropagate(result.angle_gradients, inputs[rows], weights)
            weight_gradient += row_gradients.sum(axis=0)
            matrix_gradient += output_gradients[rows].T @ result.targets
        return weight_gradient, matrix_gradient

    def _differentiate_rows(
        self, inputs: np.ndarray, weights: np.ndarray, gradients: np.ndarray, include_inputs: bool
    ) -> np.ndarray:
        """Map `gradients` of shape (rows, losses, components) to (rows, losses, parameters)."""
        encoder, columns = self._encoder, self._encoder.amplitude_columns
        width = include_inputs * inputs.shape[1] + len(weights)
        jacobian = np.empty((*gradients.shape[:2], width))
        evolution, batches = self._trained, encoder.encode_batches(inputs, weights)
        if include_inputs:
            slices = encoder.split_rows(len(inputs))
            evolution = self._whole
            batches = ((rows, encoder.compute_initial_states(inputs[rows])) for rows in slices)
        has_amplitudes = include_inputs and len(columns) > 0
        for rows, states in batches:
            angles = self._angles.compute_values(inputs[rows], weights)
            for loss in range(gradients.shape[1]):
                result = evolution.differentiate_states(
                    angles,
                    states,
                    self._readout.indices,
                    gradients[rows, loss],
                    include_states=has_amplitudes,
                )
                part = self._backpropagate(
                    result.angle_gradients, inputs[rows], weights, include_inputs
                )
                if has_amplitudes:
                    part[:, columns] += encoder.amplitude_states.backpropagate(
                        inputs[rows, columns], result.source_gradients
                    )
                jacobian[rows, loss] = part
        return jacobian

    def _backpropagate(
        self,
        angle_gradients: np.ndarray,
        inputs: np.ndarray,
        weights: np.ndarray,
        include_inputs: bool = False,
    ) -> np.ndarray:
        return self._angles.backpropagate(
            self._angle_columns, angle_gradients[:, None], inputs, weights, include_inputs
        )[:, 0]


def _validate_pullback(call: _Call, output_gradients: np.ndarray) -> None:
    require_unchanged(call.inputs, call.checksum)
    if not np.isfinite(output_gradients).all():
        raise_non_finite_error(call.inputs, call.weights, output_gradients=output_gradients)
