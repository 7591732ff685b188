"""The optimisers of local training, on one flat parameter vector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from flwr_faaa.array_types import FloatArray
from flwr_faaa.models.context import BatchIndex, TrainingContext
from flwr_faaa.models.options import SERVER_ADAM

SPSA_PERTURBATION = 0.1
_SPSA_RATE_FACTOR = 0.4  # its estimate has the gradient's whole norm in every coordinate
_COBYLA_RADIUS_FACTOR = 5.0
_ADAM_BETA_1, _ADAM_BETA_2, _ADAM_EPSILON = 0.9, 0.99, 1e-8

SCIPY_OPTIMIZERS = ("l-bfgs", "cobyla")

type LossFunction = Callable[[FloatArray, BatchIndex], float]
type GradientFunction = Callable[[FloatArray, BatchIndex], tuple[float, FloatArray]]


def minimize(
    compute_gradient: GradientFunction,
    start: FloatArray,
    context: TrainingContext,
    compute_loss: LossFunction | None = None,
) -> FloatArray:
    """Train for one round with the run's optimiser, steps, batches and proximal term.

    Args:
        compute_gradient: Maps a parameter vector and a batch's row indices to the loss and its
            gradient.
        start: The global model, of shape (parameters,).
        context: The client's rows and settings.
        compute_loss: The loss alone, if that is cheaper, for optimisers that need no gradient.
    """
    options = context.options
    problem = _Problem(
        compute_gradient,
        compute_loss or (lambda point, rows: compute_gradient(point, rows)[0]),
        start,
        context,
        options.resolve_step_count(),
        context.learning_rate,
        context.iterate_batches(options.resolve_batch_size(len(context.targets))),
    )
    return _OPTIMIZERS[options.optimizer or "adam"](problem)


def draw_perturbation(rng: np.random.Generator, size: int) -> np.ndarray:
    """SPSA's direction: `size` independent signs."""
    return 1 - 2 * rng.binomial(1, 0.5, size)


@dataclass(frozen=True)
class _Problem:
    gradient_function: GradientFunction
    loss_function: LossFunction
    start: FloatArray
    context: TrainingContext
    step_count: int
    learning_rate: float
    batches: Iterator[BatchIndex]

    def compute_loss(self, point: FloatArray, rows: BatchIndex) -> float:
        delta = point - self.start
        return self.loss_function(point, rows) + float(self.context.proximal_mu / 2 * delta @ delta)

    def compute_gradient(self, point: FloatArray, rows: BatchIndex) -> tuple[float, FloatArray]:
        loss, gradient = self.gradient_function(point, rows)
        if not (mu := self.context.proximal_mu):
            return loss, gradient
        delta = point - self.start
        return loss + float(mu / 2 * delta @ delta), gradient + mu * delta


def _run_gradient_descent(problem: _Problem) -> FloatArray:
    point = problem.start
    for _ in range(problem.step_count):
        loss, gradient = problem.compute_gradient(point, next(problem.batches))
        if loss <= problem.context.options.tolerance:
            break
        point = point - problem.learning_rate * gradient
    return point


def _run_adam(problem: _Problem) -> FloatArray:
    point, mean, mean_square = problem.start, np.zeros(1), np.zeros(1)
    for step in range(1, problem.step_count + 1):
        gradient = problem.compute_gradient(point, next(problem.batches))[1]
        mean = _ADAM_BETA_1 * mean + (1 - _ADAM_BETA_1) * gradient
        mean_square = _ADAM_BETA_2 * mean_square + (1 - _ADAM_BETA_2) * gradient * gradient
        rate = problem.learning_rate * np.sqrt(1 - _ADAM_BETA_2**step) / (1 - _ADAM_BETA_1**step)
        point = point - rate * mean / (np.sqrt(mean_square) + _ADAM_EPSILON)
    return point


def _run_spsa(problem: _Problem) -> FloatArray:
    point, rows = problem.start, next(problem.batches)
    rng = np.random.default_rng(int(problem.context.rng.integers(2**63)))
    for _ in range(problem.step_count):
        signs = draw_perturbation(rng, len(point))
        forward = problem.compute_loss(point + SPSA_PERTURBATION * signs, rows)
        backward = problem.compute_loss(point - SPSA_PERTURBATION * signs, rows)
        gradient = (forward - backward) / (2 * SPSA_PERTURBATION) * signs
        point = point - gradient * (_SPSA_RATE_FACTOR * problem.learning_rate)
    return point


def _run_lbfgs(problem: _Problem) -> FloatArray:
    from scipy import optimize

    # Unbounded, its first line search leaves the region of the model that clients must share.
    radius = problem.step_count * problem.learning_rate / 2
    return optimize.minimize(
        problem.compute_gradient,
        problem.start,
        (next(problem.batches),),
        "L-BFGS-B",
        jac=True,
        bounds=optimize.Bounds(problem.start - radius, problem.start + radius),
        options={"maxiter": problem.step_count, "maxfun": 2 * problem.step_count},
    ).x


def _run_cobyla(problem: _Problem) -> FloatArray:
    from scipy import optimize

    options = {
        "maxiter": max(problem.step_count, len(problem.start) + 2),
        "rhobeg": _COBYLA_RADIUS_FACTOR * problem.learning_rate,
    }
    rows = next(problem.batches)
    return optimize.minimize(
        problem.compute_loss, problem.start, (rows,), "COBYLA", options=options
    ).x


_OPTIMIZERS = {
    "adam": _run_adam,
    "gradient-descent": _run_gradient_descent,
    SERVER_ADAM: _run_gradient_descent,
    "spsa": _run_spsa,
    "l-bfgs": _run_lbfgs,
    "cobyla": _run_cobyla,
}
