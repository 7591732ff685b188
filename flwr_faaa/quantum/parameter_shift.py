"""Gradients as hardware gives them: differences of probabilities at shifted parameters."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flwr_faaa.engine.base import InputPullback, Pullback
from flwr_faaa.engine.cpu.expressions import Expressions
from flwr_faaa.engine.diagnosis import raise_non_finite_error
from flwr_faaa.engine.resources import require_memory, require_unchanged, take_snapshot
from flwr_faaa.quantum.readout import Outputs
from flwr_faaa.quantum.sampling import ProbabilitySource, bin_probabilities, get_job_result
from flwr_faaa.quantum.slots import SlotCircuit


class ShiftRule:
    """A `Simulator` on any source of probabilities.

    Given `eigenvalues`, of shape (bins, outputs), the outputs are the probabilities times that.
    """

    def __init__(
        self,
        slots: SlotCircuit,
        expressions: Expressions,
        source: ProbabilitySource,
        outputs: Outputs,
        gradient: Any = None,
        eigenvalues: np.ndarray | None = None,
    ) -> None:
        self._slots, self._expressions, self._source = slots, expressions, source
        self._outputs, self._gradient = outputs, gradient
        self._eigenvalues = eigenvalues
        self._output_count = outputs.size if eigenvalues is None else eigenvalues.shape[1]
        # A transpiler may have removed gates that no measurement can see.
        columns = {parameter: column for column, parameter in enumerate(slots.parameters)}
        self._columns = [columns[parameter] for parameter in source.circuit.parameters]
        self._is_live = np.ones(len(slots.expressions), bool)
        present = set(source.circuit.parameters)
        self._is_live[[slot for slot, angle in slots.angles.items() if angle not in present]] = (
            False
        )

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        require_memory(8 * len(inputs) * self._output_count, f"The output for {len(inputs):,} rows")
        outputs = np.empty((len(inputs), self._output_count))
        for rows in self._split_batches(len(inputs), 1):
            outputs[rows] = self._run_circuits(
                self._expressions.compute_values(inputs[rows], weights)
            )
        return outputs

    def compute_vjp(self, inputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Pullback]:
        outputs, pullback = self._compute_vjp(inputs, weights, False)
        return outputs, lambda output_gradients: pullback(output_gradients)[1]

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        return self._compute_vjp(inputs, weights, True)

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        width = include_inputs * inputs.shape[1] + len(weights)
        jacobian = np.zeros((len(inputs), self._output_count, width))
        for rows, part in self._compute_derivatives(inputs, weights, include_inputs, None):
            jacobian[rows] = part
        return jacobian

    def _compute_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, include_inputs: bool
    ) -> tuple[np.ndarray, InputPullback]:
        (inputs, checksum), weights = take_snapshot(inputs), weights.copy()
        input_count = include_inputs * inputs.shape[1]

        def pullback(output_gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            require_unchanged(inputs, checksum)
            if not np.isfinite(output_gradients).all():
                raise_non_finite_error(inputs, weights, output_gradients=output_gradients)
            input_gradient = np.zeros((len(inputs), input_count))
            weight_gradient = np.zeros(len(weights))
            for rows, part in self._compute_derivatives(
                inputs, weights, include_inputs, output_gradients
            ):
                input_gradient[rows] = part[:, 0, :input_count]
                weight_gradient += part[..., input_count:].sum(axis=(0, 1))
            return input_gradient, weight_gradient

        return self.compute_outputs(inputs, weights), pullback

    def _run_circuits(self, slot_values: np.ndarray) -> np.ndarray:
        return self._project(self._source(self._bind_values(slot_values)))

    def _project(self, probabilities: np.ndarray) -> np.ndarray:
        if self._eigenvalues is None:
            return probabilities
        return np.einsum("...b,bo->...o", probabilities, self._eigenvalues)

    def _compute_derivatives(
        self,
        inputs: np.ndarray,
        weights: np.ndarray,
        include_inputs: bool,
        output_gradients: np.ndarray | None,
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """For each batch of rows, the derivatives of the outputs, or else of the loss."""
        expressions = self._expressions
        selected = np.flatnonzero(
            self._is_live
            & (expressions.depends_on_weight | include_inputs & expressions.depends_on_input)
        )
        for rows in self._split_batches(len(inputs) if len(selected) else 0, 2 * len(selected)):
            values, parts = self._expressions.compute_values(inputs[rows], weights), []
            for subset in self._split_batches(len(selected), 2 * len(values)):
                part = self._differentiate_slots(values, selected[subset])
                if output_gradients is not None:  # not by BLAS, whose sums depend on its threads
                    part = np.einsum("rsk,rk->rs", part, output_gradients[rows])[..., None]
                parts.append(part)
            slot_gradients = np.concatenate(parts, axis=1).swapaxes(1, 2)
            yield (
                rows,
                expressions.backpropagate(
                    selected, slot_gradients, inputs[rows], weights, include_inputs
                ),
            )

    def _differentiate_slots(self, values: np.ndarray, selected: np.ndarray) -> np.ndarray:
        """Derivatives of shape (rows, selected slots, outputs)."""
        size = 16 * len(values) * len(selected) * (values.shape[1] + self._outputs.size)
        require_memory(size, f"The shifted circuits for {len(values):,} rows")
        if self._gradient is None:
            return self._compute_differences(values, selected)
        is_angle = np.isin(selected, [*self._slots.angles])
        result = np.empty((len(values), len(selected), self._output_count))
        if is_angle.any():
            result[:, is_angle] = self._run_gradient_object(values, selected[is_angle])
        if not is_angle.all():
            result[:, ~is_angle] = self._compute_differences(values, selected[~is_angle])
        return result

    def _compute_differences(self, values: np.ndarray, selected: np.ndarray) -> np.ndarray:
        shifts = np.zeros((len(values), len(selected), values.shape[1]))
        shifts[:, np.arange(len(selected)), selected] = np.pi / 2
        scales = np.full((len(values), len(selected), 1), 0.5)
        for amplitude_range in self._slots.amplitude_ranges:
            # Probabilities are quadratic in amplitudes, so a long step along the sphere is exact.
            members = np.flatnonzero(
                (amplitude_range.start <= selected) & (selected < amplitude_range.stop)
            )
            norms = np.linalg.norm(values[:, amplitude_range], axis=1)[:, None, None]
            unit, components = (
                values[:, None, amplitude_range] / norms,
                values[:, selected[members], None] / norms,
            )
            shifts[:, members, amplitude_range] = norms * (
                (shifts[:, members, amplitude_range] != 0) - components * unit
            )
            scales[:, members] = (2 - components**2) / (2 * norms)
        shifted = np.empty((2, *shifts.shape))
        np.add(values[:, None], shifts, out=shifted[0])
        np.subtract(values[:, None], shifts, out=shifted[1])
        both = self._run_circuits(shifted.reshape(-1, values.shape[1]))
        plus, minus = both.reshape(2, len(values), len(selected), -1)
        return scales * (plus - minus)

    def _run_gradient_object(self, values: np.ndarray, selected: np.ndarray) -> np.ndarray:
        row_count, parameters = len(values), [self._slots.angles[slot] for slot in selected]
        job = self._gradient.run(
            [self._source.circuit] * row_count,
            self._bind_values(values),
            parameters=[parameters] * row_count,
        )
        gradients = get_job_result(job).gradients
        binned = [[bin_probabilities(entry, self._outputs) for entry in row] for row in gradients]
        return self._project(np.array(binned))

    def _bind_values(self, values: np.ndarray) -> np.ndarray:
        bound = self._slots.bind_values(values)
        return bound if len(self._columns) == bound.shape[1] else bound[:, self._columns]

    def _split_batches(self, count: int, circuits_per_item: int) -> Iterator[slice]:
        item_bytes = 8 * max(1, circuits_per_item) * (len(self._is_live) + self._outputs.size)
        step = max(1, int(min(count, self._source.batch_bytes / item_bytes)))
        return (slice(first, first + step) for first in range(0, count, step))
