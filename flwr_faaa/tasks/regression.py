"""Regression: the one output, like the target, is in units of the training targets' deviation."""

from typing import Any

import numpy as np

from flwr_faaa.array_types import FloatArray
from flwr_faaa.data import Samples
from flwr_faaa.errors import InputError
from flwr_faaa.tasks.base import MetricSpec, Statistics, TaskSpec

_BIN_COUNT, _BIN_RANGE = 28, 3.5


class RegressionTask:
    """Squared error on one continuous target."""

    primary_metric = MetricSpec("r2", "R²")
    output_count = 1

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec

    def encode_targets(self, samples: Samples) -> np.ndarray:
        if samples.labels is None or samples.task != "regression":
            raise InputError("A regression model needs rows with a continuous target.")
        return (samples.labels - self.spec.target_mean) / self.spec.target_scale

    def compute_loss(self, outputs: FloatArray, targets: np.ndarray) -> tuple[float, FloatArray]:
        errors = outputs - targets[:, None]
        return float(np.vdot(errors, errors)) / (2 * len(targets)), errors / len(targets)

    def compute_output_offset(self, class_counts: dict[str, int]) -> FloatArray:
        return np.zeros(1)

    def compute_statistics(self, outputs: FloatArray, targets: np.ndarray) -> Statistics:
        """Moments, and a coarse histogram of (true, predicted) that stands in for the rows."""
        errors, pairs = outputs[:, 0] - targets, np.stack([targets, outputs[:, 0]])
        positions = (np.nan_to_num(pairs) / _BIN_RANGE + 1) * (_BIN_COUNT / 2)
        true_bins, predicted_bins = positions.clip(0, _BIN_COUNT - 1).astype(np.int64)
        counts = np.bincount(true_bins * _BIN_COUNT + predicted_bins, minlength=_BIN_COUNT**2)
        sums = np.array([len(targets), targets.sum(), targets @ targets, errors @ errors])
        return {"sums": sums, "histogram": counts.reshape(_BIN_COUNT, _BIN_COUNT)}

    def compute_metrics(self, statistics: Statistics) -> dict[str, Any]:
        row_count, total, squares, squared_error = statistics["sums"].tolist()
        variation, scale = squares - total**2 / row_count, self.spec.target_scale
        centers = (np.arange(_BIN_COUNT) + 0.5) / (_BIN_COUNT / 2) - 1
        centers = self.spec.target_mean + scale * _BIN_RANGE * centers
        histogram = statistics["histogram"]
        true_bins, predicted_bins = histogram.nonzero()
        return {
            "r2": 1 - squared_error / variation if variation > 1e-12 * squares else None,
            "rmse": scale * (squared_error / row_count) ** 0.5,
            "loss": squared_error / (2 * row_count),
            "test-rows": int(row_count),
            "predictions": {
                "true": centers[true_bins].tolist(),
                "predicted": centers[predicted_bins].tolist(),
                "rows": histogram[true_bins, predicted_bins].tolist(),
            },
        }

    def decode_outputs(self, outputs: FloatArray) -> dict[str, np.ndarray]:
        return {"prediction": self.spec.target_mean + self.spec.target_scale * outputs[:, 0]}
