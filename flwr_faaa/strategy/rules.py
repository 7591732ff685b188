"""The built-in values of the `rule` setting. Imports no Flower module, so that parsing is fast."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flwr_faaa.aggregation import weights


@dataclass(frozen=True)
class Rule:
    """A strategy class and its keywords.

    Attributes:
        keywords: Defaults, which the settings and `rule-options` override.
        flower_class: A class in `flwr.serverapp.strategy`, or None for `FAAA`.
        unwrap: Whether `flower_class` receives angles unwrapped around the global model.
        has_momentum: Whether the class has its own momentum, which replaces `server-momentum`.
        required_metrics: The client metrics that it reads, other than link telemetry.
    """

    keywords: Mapping[str, Any] = field(default_factory=dict)
    flower_class: str | None = None
    unwrap: bool = True
    has_momentum: bool = False
    required_metrics: tuple[str, ...] = ()


_ACCURACY = (weights.ACCURACY,)
RULES = {
    "faaa": Rule(),
    "faaa-f": Rule({"alpha": 1.0, "gamma": 0.0, "delta": 0.0}),
    "faaa-fl": Rule({"alpha": 1.0, "delta": 0.0}),
    "faaa-fi": Rule({"alpha": 1.0, "gamma": 0.0}),
    "faaa-full": Rule({"alpha": 1.0}),
    "faaa-blend": Rule({"alpha": 1.0, "beta": 0.8}),
    "fedavg-anchored": Rule({"weigher": weights.compute_size_weights}),
    "mean": Rule({"weigher": weights.compute_uniform_weights}),
    "accuracy-weighted": Rule(
        {"weigher": weights.compute_accuracy_weights}, required_metrics=_ACCURACY
    ),
    "best-pick": Rule({"weigher": weights.compute_best_pick_weights}, required_metrics=_ACCURACY),
    "fedavg": Rule(flower_class="FedAvg", unwrap=False),
    "fedmedian": Rule(flower_class="FedMedian"),
    "fedtrimmedavg": Rule(flower_class="FedTrimmedAvg"),
    "krum": Rule(flower_class="Krum"),
    # With Flower's defaults of 0, FedAvgM and FedProx would be FedAvg.
    "fedavgm": Rule({"server_momentum": 0.5}, "FedAvgM", has_momentum=True),
    "fedprox": Rule({"proximal_mu": 0.01}, "FedProx"),
    "fedadam": Rule(flower_class="FedAdam", has_momentum=True),
}
