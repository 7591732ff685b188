"""Classification: outputs are logits, and targets are class indices."""

import re
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from flwr_faaa.array_types import FloatArray
from flwr_faaa.data import Samples
from flwr_faaa.tasks.base import MetricSpec, Statistics, TaskSpec

UNKNOWN_CLASS = -1
"""The target of a row whose class no client trains on."""

_MIN_PROBABILITY = 1e-300


class ClassificationTask:
    """Softmax over the logits, with cross-entropy or squared error."""

    primary_metric = MetricSpec("accuracy", "accuracy", is_fraction=True)

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec
        self.output_count = len(spec.classes)
        self._one_hot = np.eye(self.output_count)
        self._targets: WeakKeyDictionary[Samples, np.ndarray] = WeakKeyDictionary()

    def encode_targets(self, samples: Samples) -> np.ndarray:
        """Class indices, which are read-only and are kept while `samples` lives."""
        if (targets := self._targets.get(samples)) is None:
            indices = {name: index for index, name in enumerate(self.spec.classes)}
            present = [indices.get(name, UNKNOWN_CLASS) for name in samples.class_counts]
            targets = self._targets[samples] = np.array(present, np.int64)[samples.class_index]
            targets.setflags(write=False)
        return targets

    def compute_loss(self, outputs: FloatArray, targets: np.ndarray) -> tuple[float, FloatArray]:
        predicted, expected, row_count = softmax(outputs), self._one_hot[targets], len(targets)
        error = predicted - expected
        if self.spec.loss == "squared-error":
            gradient = predicted * (error - np.sum(predicted * error, axis=1, keepdims=True))
            return np.vdot(error, error) / row_count, 2 * gradient / row_count
        loss = -np.vdot(expected, np.log(predicted + _MIN_PROBABILITY)) / row_count
        return loss, error / row_count

    def compute_output_offset(self, class_counts: dict[str, int]) -> FloatArray:
        """The log of the client's class shares over the federation's, with add-one smoothing."""
        if not self.spec.class_shares:
            return np.zeros(self.output_count)
        shares = np.array(self.spec.class_shares)
        counts = np.array([class_counts.get(name, 0) for name in self.spec.classes])
        counts = counts + len(shares) * shares
        return np.log(counts / counts.sum() / shares)

    def compute_statistics(self, outputs: FloatArray, targets: np.ndarray) -> Statistics:
        """The confusion matrix, whose last row counts `UNKNOWN_CLASS`, and the summed loss."""
        class_count = self.output_count
        cells = targets % (class_count + 1) * class_count + outputs.argmax(axis=1)
        counts = np.bincount(cells, minlength=(class_count + 1) * class_count)
        if counts[-class_count:].any():
            outputs, targets = outputs[targets != UNKNOWN_CLASS], targets[targets != UNKNOWN_CLASS]
        loss = self.compute_loss(outputs, targets)[0] * len(targets) if len(targets) else 0.0
        return {"confusion": counts.reshape(-1, class_count), "loss-sum": np.array(loss)}

    def compute_metrics(self, statistics: Statistics) -> dict[str, Any]:
        counts = statistics["confusion"]
        totals, correct = counts.sum(axis=1).tolist(), [*counts.diagonal().tolist(), 0]
        recalls = [hits / total for hits, total in zip(correct, totals, strict=True) if total]
        row_count = sum(totals)
        metrics = {
            "accuracy": sum(correct) / row_count,
            "balanced-accuracy": sum(recalls) / len(recalls),
            "loss": float(statistics["loss-sum"]) / max(1, row_count - totals[-1]),
            "test-rows": row_count,
            "confusion": counts.tolist(),
        }
        if shares := self.spec.class_shares:
            metrics["majority-accuracy"] = totals[shares.index(max(shares))] / row_count
        return metrics

    def compute_ranking_metrics(self, outputs: FloatArray, targets: np.ndarray) -> dict[str, float]:
        """The mean AUC of each class against the rest, which is not additive over clients."""
        areas = []
        for index, probabilities in enumerate(softmax(outputs).T):
            positive, negative = probabilities[targets == index], probabilities[targets != index]
            if len(positive) and len(negative):
                negative.sort()
                ranks = negative.searchsorted(positive) + negative.searchsorted(positive, "right")
                areas.append(ranks.mean() / (2 * len(negative)))
        return {"auc": float(np.mean(areas))} if areas else {}

    def decode_outputs(self, outputs: FloatArray) -> dict[str, np.ndarray]:
        classes = self.spec.classes
        columns = {"prediction": convert_class_names(classes)[outputs.argmax(axis=1)]}
        probabilities = softmax(outputs).T.round(6)
        return columns | {f"p({name})": p for name, p in zip(classes, probabilities, strict=True)}


def softmax(logits: FloatArray) -> FloatArray:
    """Row-wise softmax of an array of shape (rows, classes)."""
    logits = np.asfortranarray(logits)  # NumPy reduces a few long columns faster than short rows
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def sort_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct `names`, in numeric order if all are integers."""
    distinct = set(names)
    return tuple(sorted(distinct, key=int if _are_integers(distinct) else None))


def convert_class_names(classes: tuple[str, ...]) -> np.ndarray:
    """`classes` as an array of integers if all are, and otherwise of strings."""
    return np.array(classes).astype(int if _are_integers(classes) else str)


def _are_integers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)
