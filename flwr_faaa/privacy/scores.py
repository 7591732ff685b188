"""Noisy scores of held-out rows, for the built-in tasks."""

import math
from typing import Any

import numpy as np

from flwr_faaa.privacy.mechanism import GaussianMechanism
from flwr_faaa.tasks.base import Statistics, Task
from flwr_faaa.tasks.factories import BUILTIN_TASKS

_OUTCOME_SHARE = 0.75  # of the budget; the confusion matrix gets the rest
_MAX_SCORE = 2.5  # in standard deviations of the training targets
_MIN_VARIATION_TO_NOISE = 4.0


def is_builtin_task(task: Task) -> bool:
    """Whether one row's effect on the task's loss and statistics is known."""
    return type(task) in BUILTIN_TASKS.values()


def release_scores(
    task: Task, outputs: np.ndarray, targets: np.ndarray, mu: float, mechanism: GaussianMechanism
) -> Statistics:
    """Noisy sums over the rows that together cost `mu` for each row."""
    outputs = np.nan_to_num(outputs)
    if task.spec.name == "regression":
        errors = np.clip(outputs[:, 0] - targets, -_MAX_SCORE, _MAX_SCORE)
        clipped = np.clip(targets, -_MAX_SCORE, _MAX_SCORE)
        sums = np.array([clipped.sum() * _MAX_SCORE, clipped @ clipped, errors @ errors])
        deviation = math.sqrt(len(sums)) * _MAX_SCORE**2 / mu
        noisy = mechanism.add_noise(sums, deviation) / [_MAX_SCORE, 1, 1]
        return {"sums": noisy, "noise-variance": np.array(deviation**2)}
    confusion = task.compute_statistics(outputs, targets)["confusion"]
    outcomes = [confusion.trace(), len(targets) - confusion.trace()]
    return {
        "outcomes": mechanism.add_noise(outcomes, 1 / (mu * _OUTCOME_SHARE**0.5)),
        "confusion": mechanism.add_noise(confusion, 1 / (mu * (1 - _OUTCOME_SHARE) ** 0.5)),
    }


def compute_private_metrics(task: Task, totals: Statistics, row_count: int) -> dict[str, Any]:
    """The metrics of `row_count` rows, from the sum `totals` of results of `release_scores`."""
    if task.spec.name == "regression":
        total, squares, squared_error = totals["sums"].tolist()
        variation, squared_error = squares - total**2 / row_count, max(squared_error, 0)
        if variation < _MIN_VARIATION_TO_NOISE * math.sqrt(totals["noise-variance"]):
            return {"r2": None, "test-rows": row_count}
        rmse = task.spec.target_scale * math.sqrt(squared_error / row_count)
        return {"r2": 1 - squared_error / variation, "rmse": rmse, "test-rows": row_count}
    correct, wrong = np.maximum(totals["outcomes"], 0).tolist()
    return {
        "accuracy": correct / (correct + wrong) if correct + wrong else None,
        "confusion": np.maximum(totals["confusion"], 0).round().astype(int).tolist(),
        "test-rows": row_count,
    }
