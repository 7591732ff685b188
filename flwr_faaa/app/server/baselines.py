"""What a simulation's result is compared with. All baselines run on the noiseless simulator."""

from dataclasses import replace
from typing import Any

import numpy as np

from flwr_faaa.aggregation.arrays import flatten_arrays
from flwr_faaa.app.options import RoundOptions, RunOptions
from flwr_faaa.app.server.context import RunContext
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import Dataset, FederatedDataset, Shard, collect_federation
from flwr_faaa.data.samples import concatenate
from flwr_faaa.results.linear_baseline import score_linear_baseline
from flwr_faaa.results.record import RunRecord

_NOISELESS_KEYS = (
    "backend",
    "backend-options",
    "shots",
    "gate-error",
    "readout-error",
    "state-preparation-noise",
)
_STRATEGY_KEYS = ("rule", "rule-options", "alpha", "gamma", "delta", "epsilon", "beta", "anchored")
_RESET_KEYS = (
    *_NOISELESS_KEYS,
    *_STRATEGY_KEYS,
    *("links-options", "dp-epsilon"),
    *RoundOptions.get_field_names().keys() - {"num-server-rounds"},
    *RunOptions.get_field_names(),
)


def compute_baselines(run: RunContext, dataset: Dataset, simulate: Any) -> dict[str, Any]:
    """The baselines' test scores, as entries of the run's summary.

    Args:
        run: The finished run.
        dataset: Its rows.
        simulate: Maps settings and components to the `RunRecord` of a run in this process.
    """
    federation, task = collect_federation(dataset), run.models.task
    scores: dict[str, Any] = score_linear_baseline(run.models.spec.encoder, task, federation)
    if run.settings.run.baselines == "linear":
        return scores
    metric = task.primary_metric.name

    def score_variant(rows: FederatedDataset, changes: dict[str, Any]) -> float | None:
        defaults = Settings.get_flat_defaults()
        reset = {key: defaults[key] for key in _RESET_KEYS} | {"links": "ideal"}
        settings = run.settings.with_values(reset | changes)
        components = replace(run.components, dataset=rows, strategy=None, links=None, backend=None)
        record: RunRecord = simulate(settings, replace(components, is_baseline=True))
        return record.summary[metric]

    shards, training = federation.shards, run.settings.client_training
    pooled_rows = concatenate([shard.train for shard in shards])
    pooled = FederatedDataset([Shard("pooled", pooled_rows, pooled_rows.take([]))], federation.test)
    # A pooled step sees as many rows as all clients' steps together.
    batch_size = sum(training.resolve_batch_size(len(shard.train)) for shard in shards)
    scores[f"pooled-{metric}"] = score_variant(
        pooled, {"batch-size": batch_size, "pegasos-mask": 0}
    )

    is_angle = np.isfinite(flatten_arrays(run.models.periods))
    if is_angle.any() and "freeze-circuit" not in run.settings.get_inactive_keys():
        changes: dict[str, Any] = {"freeze-circuit": True}
        if is_angle.all():  # nothing is left to train
            changes["num-server-rounds"] = 1
        without_held_out = [replace(shard, held_out=shard.held_out.take([])) for shard in shards]
        rows = FederatedDataset(without_held_out, federation.test)
        scores[f"frozen-circuit-{metric}"] = score_variant(rows, changes)
    return scores
