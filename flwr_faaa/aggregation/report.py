"""The result of one round of aggregation, other than the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from flwr_faaa.aggregation.updates import FIDELITY, INSTABILITY, LATENCY, STALENESS, ClientUpdate
from flwr_faaa.aggregation.weights import Cohort

REPORTED_METRICS = (FIDELITY, INSTABILITY, LATENCY, STALENESS)
_MAX_LOGGED_WEIGHTS = 20


@dataclass(frozen=True)
class RoundReport:
    """One round's weights, rejections and diagnostics. Clients are keyed by `str(node_id)`.

    Attributes:
        weights: Those of the angles, or of the linear parameters if the model has no angles.
        left_out: The reason for each rejected reply.
        metrics: Diagnostics, such as `k-eff`.
        limited: The reason for each accepted reply whose weight was reduced as a faulty one's.
    """

    weights: dict[str, float]
    left_out: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    limited: dict[str, str] = field(default_factory=dict)

    def select_accepted(self, updates: Sequence[ClientUpdate]) -> list[ClientUpdate]:
        """Those of `updates` that were aggregated, in an order that only their content sets."""
        by_client = {update.client: update for update in updates}
        return [by_client[client] for client in self.weights]

    def format_lines(self) -> list[str]:
        """The weights and the metrics, as two lines for a log."""
        largest = sorted(self.weights.items(), key=lambda item: -item[1])[:_MAX_LOGGED_WEIGHTS]
        weights = ", ".join(f"{client}: {weight:.3f}" for client, weight in largest)
        omitted = len(self.weights) - len(largest)
        metrics = ", ".join(f"{key} {value:.3g}" for key, value in self.metrics.items())
        return [f"weights {weights}" + (f" and {omitted} more" if omitted else ""), metrics]


def compute_diagnostics(cohort: Cohort, weights: np.ndarray | None) -> dict[str, float]:
    """Unweighted means of the telemetry and, if `weights` are known, K_eff and mean staleness."""
    metrics = {}
    if weights is not None:
        metrics["k-eff"] = float(1 / np.sum(weights**2))
        metrics[STALENESS] = float(weights @ np.nan_to_num(cohort.metric(STALENESS)))
    for key in (FIDELITY, INSTABILITY, LATENCY):
        values = cohort.metric(key)
        if len(values := values[~np.isnan(values)]):
            metrics[key] = float(values.mean())
            if key == LATENCY:
                metrics["latency-p90"] = float(np.quantile(values, 0.9))
    return metrics
