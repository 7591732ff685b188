"""Values and derivatives of parameter expressions, for whole batches."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, types

from flwr_faaa.engine.cpu.simd import (
    LANES,
    cast_to_int_pointer,
    compile_kernel,
    get_pointer,
    offset_pointer,
)
from flwr_faaa.engine.cpu.tape_evaluation import (
    ADJOINT,
    SLOT_SIZE,
    backpropagate_tape,
    collect_gradients,
    evaluate_tape,
)
from flwr_faaa.engine.diagnosis import raise_non_finite_error
from flwr_faaa.engine.ir.tape import INPUT, NODE_DTYPE, WEIGHT, Tape

_NO_GRADIENT = np.empty((0, 0))


class Expressions:
    """Some nodes of a tape. Arrays passed in must be C-contiguous float64."""

    def __init__(self, tape: Tape, results: Sequence[int]) -> None:
        self._results = np.array(results, dtype=np.int64)
        self._nodes = tape.to_array()
        self.depends_on_weight = self._nodes["depends_on_weight"][self._results]
        self.depends_on_input = self._nodes["depends_on_input"][self._results]

    def compute_values(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        table = np.empty((len(inputs), len(self._results)))
        self._run_kernel(self._results, inputs, weights, table, _NO_GRADIENT)
        return table

    def backpropagate(
        self,
        selected: np.ndarray,
        value_gradients: np.ndarray,
        inputs: np.ndarray,
        weights: np.ndarray,
        include_inputs: bool,
    ) -> np.ndarray:
        """Map gradients by the selected expressions to gradients by inputs and weights.

        The shapes are (rows, outputs, selected) and (rows, outputs, parameters).
        """
        row_count, output_count, _ = value_gradients.shape
        width = include_inputs * inputs.shape[1] + len(weights)
        gradient = np.zeros((row_count * output_count, width))
        if gradient.size:
            table = np.ascontiguousarray(
                value_gradients.reshape(row_count * output_count, len(selected))
            )
            self._run_kernel(self._results[selected], inputs, weights, table, gradient)
        return gradient.reshape(row_count, output_count, width)

    def _run_kernel(
        self,
        results: np.ndarray,
        inputs: np.ndarray,
        weights: np.ndarray,
        table: np.ndarray,
        gradient: np.ndarray,
    ) -> None:
        workspace = np.empty(LANES + len(self._nodes) * SLOT_SIZE)
        is_finite = _get_kernel()(self._nodes, results, inputs, weights, table, gradient, workspace)
        if not (is_finite and np.isfinite(table).all() and np.isfinite(gradient).all()):
            raise_non_finite_error(inputs, weights)


def _evaluate_rows(
    nodes: Any, results: Any, inputs: Any, weights: Any, table: Any, gradient: Any, workspace: Any
) -> bool:
    """Write the results to `table`; or, given a `gradient`, backpropagate `table` into it."""
    row_offsets, slots = (
        cast_to_int_pointer(get_pointer(workspace)),
        offset_pointer(get_pointer(workspace), LANES),
    )
    for row in range(0, len(table), LANES):
        row_count = min(LANES, len(table) - row)
        for lane in range(LANES):
            source = (row + min(lane, row_count - 1)) // (len(table) // len(inputs))
            row_offsets[lane] = source * inputs.shape[1]
        if not evaluate_tape(
            nodes, slots, get_pointer(inputs), row_offsets, get_pointer(weights), row == 0
        ):
            return False
        for column in range(len(results)):
            for lane in range(row_count):
                position = results[column] * SLOT_SIZE + lane
                if len(gradient):
                    slots[position + ADJOINT] += table[row + lane, column]
                else:
                    table[row + lane, column] = slots[position]
        if len(gradient):
            backpropagate_tape(nodes, slots)
            input_count = gradient.shape[1] - len(weights)
            collect_gradients(
                nodes, slots, WEIGHT, gradient[:, input_count:], row, row_count, LANES
            )
            if input_count:
                collect_gradients(nodes, slots, INPUT, gradient, row, row_count, LANES)
    return True


@cache
def _get_kernel() -> Any:
    vector, matrix = types.float64[::1], types.float64[:, ::1]
    return compile_kernel(
        _evaluate_rows,
        from_dtype(NODE_DTYPE)[::1],
        types.int64[::1],
        matrix,
        vector,
        matrix,
        matrix,
        vector,
    )
