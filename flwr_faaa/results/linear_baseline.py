"""A cross-validated linear model on the features that the circuit gets, with all rows pooled.

Importing scikit-learn would take longer than a small run does, so this uses SciPy's optimiser.
"""

import numpy as np

from flwr_faaa.array_types import FloatArray
from flwr_faaa.blas import limit_blas_threads
from flwr_faaa.data import Encoder, FederatedDataset
from flwr_faaa.tasks import Task

MAX_BASELINE_VALUES = 20_000_000
_MAX_VALIDATION_ROWS = 4000
_MAX_ROTATED_COLUMNS = 1024  # the rotation takes cubic time
_FOLD_COUNT = 5
_TYPICAL_CURVATURE = 0.02  # of the cross-entropy by a logit; it affects only the speed
_PENALTIES = np.logspace(4, -3, 15)
"""Each is the λ of a loss that is summed over the rows, plus λ/2 times the squared weights."""


def score_linear_baseline(
    encoder: Encoder, task: Task, federation: FederatedDataset
) -> dict[str, float]:
    """The test scores of logistic or ridge regression; empty past `MAX_BASELINE_VALUES`."""
    shards = [shard.train for shard in federation.shards]
    if sum(map(len, shards)) * encoder.num_inputs > MAX_BASELINE_VALUES:
        return {}
    inputs = np.vstack([encoder.encode(rows) for rows in shards])
    targets = np.concatenate([task.encode_targets(rows) for rows in shards])
    mean, deviation = inputs.mean(axis=0), inputs.std(axis=0)
    # A feature that hardly varies, such as a corner pixel, is not magnified into outliers.
    scale = np.maximum(deviation, deviation.mean() or 1.0)
    inputs, test_inputs = ((x - mean) / scale for x in (inputs, encoder.encode(federation.test)))
    if task.spec.classes:
        name, keys = "logistic-regression", ["accuracy"]
        weights = fit_logistic_regression(inputs, targets, task.output_count)
    else:
        name, keys = "ridge", ["r2", "rmse"]
        weights = fit_ridge_regression(inputs, targets)
    outputs = test_inputs @ weights[1:] + weights[0]
    statistics = task.compute_statistics(outputs, task.encode_targets(federation.test))
    metrics = task.compute_metrics(statistics)
    return {f"{name}-{key}": metrics[key] for key in keys if key in metrics}


def fit_ridge_regression(inputs: FloatArray, targets: FloatArray) -> FloatArray:
    """The intercept and weights, of shape (1 + features, 1), with the least leave-one-out error.

    `inputs` has the shape (rows, features), and is centred.
    """
    left, singular, right = np.linalg.svd(inputs, full_matrices=False)
    centered = targets - targets.mean()
    projected, shrinkage = left.T @ centered, singular**2 / (singular**2 + _PENALTIES[:, None])
    residuals = centered - (shrinkage * projected) @ left.T
    leverages = shrinkage @ left.T**2 + 1 / len(targets)
    penalty = _PENALTIES[np.argmin(np.sum((residuals / (1 - leverages)) ** 2, axis=1))]
    weights = right.T @ (singular / (singular**2 + penalty) * projected)
    return np.append(targets.mean(), weights)[:, None]


def fit_logistic_regression(
    inputs: FloatArray, targets: np.ndarray, class_count: int
) -> FloatArray:
    """The intercepts and weights, of shape (1 + features, classes), for `inputs` (rows, features).

    The penalty is lowered until the cross-validated loss, on at most 4,000 rows, stops falling.
    """
    with limit_blas_threads(include_scipy=True):
        # The penalty is the same along any axes, and uncorrelated columns are easy to precondition.
        rotated, others = np.hsplit(inputs, [_MAX_ROTATED_COLUMNS])
        axes = np.linalg.eigh(rotated.T @ rotated)[1]
        rows = np.column_stack([np.ones(len(inputs)), rotated @ axes, others])
        weights = _fit_with_best_penalty(rows, np.eye(class_count)[targets])
    weights[1 : 1 + len(axes)] = axes @ weights[1 : 1 + len(axes)]
    return weights


def _fit_with_best_penalty(rows: FloatArray, one_hot: FloatArray) -> FloatArray:
    subset = np.random.default_rng(0).permutation(len(rows))[:_MAX_VALIDATION_ROWS]
    subset_rows, subset_one_hot = rows[subset], one_hot[subset]
    is_held_out = np.arange(len(subset)) % _FOLD_COUNT == np.arange(_FOLD_COUNT)[:, None]
    weights = np.zeros((_FOLD_COUNT, one_hot.shape[1], rows.shape[1]))
    best_loss, best_penalty, best_weights = np.inf, _PENALTIES[0], weights
    for penalty in _PENALTIES:
        weights = _minimize_cross_entropy(
            subset_rows, subset_one_hot, ~is_held_out, penalty, weights
        )
        loss = _compute_cross_entropy(weights, subset_rows, subset_one_hot, is_held_out)[0]
        if loss < best_loss:
            best_loss, best_penalty, best_weights = loss, penalty, weights
        elif penalty < best_penalty / 5:
            break
    start, mask = best_weights.mean(axis=0, keepdims=True), np.ones((1, len(rows)), bool)
    return _minimize_cross_entropy(rows, one_hot, mask, best_penalty, start)[0].T


def _minimize_cross_entropy(
    rows: FloatArray, one_hot: FloatArray, masks: np.ndarray, penalty: float, start: FloatArray
) -> FloatArray:
    """Fit one model per mask of rows at once. `start` has the shape (masks, classes, columns)."""
    from scipy.optimize import minimize

    penalties = np.append(0.0, np.full(rows.shape[1] - 1, penalty))
    curvatures = _TYPICAL_CURVATURE * np.einsum("rc,rc->c", rows, rows) + penalties
    scale = np.sqrt(_TYPICAL_CURVATURE * len(rows) / curvatures)

    def compute_objective(vector: FloatArray) -> tuple[float, FloatArray]:
        weights = vector.reshape(start.shape) * scale
        loss, errors = _compute_cross_entropy(weights, rows, one_hot, masks)
        gradient = (errors.reshape(-1, len(rows)) @ rows).reshape(start.shape) + penalties * weights
        loss += np.sum(penalties * weights**2) / 2
        return loss / len(rows), (gradient * scale).ravel() / len(rows)

    options = {"maxiter": 300, "gtol": 1e-4}
    result = minimize(
        compute_objective, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options
    )
    return result.x.reshape(start.shape) * scale


def _compute_cross_entropy(
    weights: FloatArray, rows: FloatArray, one_hot: FloatArray, masks: np.ndarray
) -> tuple[float, FloatArray]:
    """The loss summed under `masks`, and its gradient by the logits: (masks, classes, rows)."""
    logits = (weights.reshape(-1, rows.shape[1]) @ rows.T).reshape(len(masks), -1, len(rows))
    logits -= logits.max(axis=1, keepdims=True)
    exponentials = np.exp(logits)
    totals = exponentials.sum(axis=1)
    losses = np.log(totals) - np.einsum("mcr,rc->mr", logits, one_hot)
    errors = (exponentials / totals[:, None] - one_hot.T) * masks[:, None]
    return float(losses[masks].sum()), errors
