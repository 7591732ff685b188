"""Full-batch gradient descent with clipped per-row gradients and noise (Abadi et al., 2016)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays, unflatten_arrays
from flwr_faaa.array_types import FloatArray
from flwr_faaa.errors import InputError
from flwr_faaa.models.context import TrainingContext
from flwr_faaa.models.optimizers import minimize
from flwr_faaa.privacy.mechanism import GaussianMechanism, sum_clipped_rows

_BLOCK_VALUES = 1 << 20


@runtime_checkable
class RowDifferentiable(Protocol):
    """A `Model` that can train with `dp-unit=record`."""

    def compute_row_gradients(
        self, parameters: Arrays, inputs: FloatArray, loss_gradient: Callable[..., FloatArray]
    ) -> Arrays:
        """Each row's own gradient: arrays of shape (rows, *shape of the parameter).

        `loss_gradient` maps the outputs, of shape (rows, outputs), to the gradient of each row's
        loss by its outputs. A row's gradient must depend on no other row.
        """


def require_row_gradients(model: object) -> RowDifferentiable:
    """`model`, or `InputError` if it has no per-row gradients."""
    if not isinstance(model, RowDifferentiable):
        raise InputError(
            f"dp-unit=record clips each row's gradient, and {type(model).__name__} has no "
            "compute_row_gradients. Set dp-unit=client, which clips whole updates, or model=qnn."
        )
    return model


def fit_with_private_gradients(
    model: object,
    start: Arrays,
    context: TrainingContext,
    mechanism: GaussianMechanism,
    *,
    max_norm: float,
    mu: float,
    row_count: int,
    is_separable: bool,
) -> Arrays:
    """One round of the run's optimiser, which sees the rows only through noisy gradients.

    Args:
        max_norm: The norm to which each row's gradient is clipped, and so the sensitivity.
        mu: The cost of the whole round, which its steps share equally.
        row_count: The public number of rows, including any that `context` leaves out.
        is_separable: Whether the task's loss is known to be a mean over the rows.
    """
    differentiable = require_row_gradients(model)
    deviation = max_norm * math.sqrt(context.options.resolve_step_count()) / mu

    def compute_loss_gradients(targets: np.ndarray, outputs: FloatArray) -> FloatArray:
        if is_separable:
            return len(targets) * context.task.compute_loss(outputs, targets)[1]
        rows = (slice(row, row + 1) for row in range(len(targets)))
        return np.vstack([context.task.compute_loss(outputs[r], targets[r])[1] for r in rows])

    def compute_gradient(vector: FloatArray, _: object) -> tuple[float, FloatArray]:
        parameters, total = unflatten_arrays(vector, start), np.zeros(len(vector))
        block_size = max(1, _BLOCK_VALUES // len(vector))
        for first in range(0, len(context.targets), block_size):
            inputs = context.inputs[first : first + block_size]
            loss_gradient = partial(compute_loss_gradients, context.targets[first:][:block_size])
            arrays = differentiable.compute_row_gradients(parameters, inputs, loss_gradient)
            total += sum_clipped_rows(_flatten_rows(arrays, start, len(inputs)), max_norm)
        # The loss has no noise, so the optimiser must not see it.
        return math.inf, mechanism.add_noise(total, deviation) / max(row_count, 1)

    return unflatten_arrays(minimize(compute_gradient, flatten_arrays(start), context), start)


def _flatten_rows(gradients: Arrays, parameters: Arrays, row_count: int) -> FloatArray:
    shapes = {name: np.shape(array) for name, array in gradients.items()}
    if shapes != (expected := {name: (row_count, *a.shape) for name, a in parameters.items()}):
        raise InputError(
            f"compute_row_gradients returned the shapes {shapes}; expected {expected}."
        )
    parts = [np.reshape(gradients[name], (row_count, -1)) for name in parameters]
    return parts[0] if len(parts) == 1 else np.hstack(parts)
