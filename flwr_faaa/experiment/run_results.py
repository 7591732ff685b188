"""What a sweep or a comparison keeps of each run: scores and curves, and no model."""

from typing import TYPE_CHECKING, Any

import numpy as np

from flwr_faaa.results.metrics import LINK_SECONDS, get_duration_key, get_primary_metric

if TYPE_CHECKING:
    from flwr_faaa.results.record import RunRecord

type RunResult = dict[str, Any]
"""A run's scalar results, its curves under `rounds`, and `trust`; or `error` alone."""

type LabelledResult = tuple[dict[str, Any], RunResult]
"""The values of a run's varied keys and its seed, with its result."""

TRAINING_KEYS = ("optimizer", "num-server-rounds")
"""Settings whose defaults can resolve differently between the runs that are compared."""

_STRUCTURED_KEYS = ("metric", "preprocessing", "dependencies")
_OMITTED_KEYS = ("format", "simulated", "version", "seconds")
_CURVE_KEYS = ("loss", "seconds", "bell-pairs", "staleness", "k-eff")
_MAX_TRUST_POINTS = 100


def summarize_record(record: "RunRecord") -> RunResult:
    """The `RunResult` of a finished run. A value that a round lacks is None."""
    summary, metric_name = record.summary, get_primary_metric(record.summary).name
    result = {
        key: value
        for key, value in summary.items()
        if key in _STRUCTURED_KEYS or (_is_scalar(value) and key not in _OMITTED_KEYS)
    }
    result[get_duration_key(summary)] = summary["seconds"]
    result |= {key: record.settings[key] for key in TRAINING_KEYS}
    if summary.get("membership"):
        result["membership-changes"] = len(summary["membership"])
    curves: dict[str, list] = {
        key: [row.get(key) for row in record.rounds] for key in (metric_name, *_CURVE_KEYS)
    }
    if not any(metric_name in row for row in record.rounds):  # real nodes, without test-data
        curves[metric_name] = [row.get(f"held-out-{metric_name}") for row in record.rounds]
    if weighted := [row for row in record.clients if "weight" in row]:
        indices = [row["round"] - 1 for row in weighted]
        for key in ("latency", "instability"):
            terms = [row["weight"] * row.get(key, 0) for row in weighted]
            curves[f"weighted-{key}"] = np.bincount(indices, terms, len(record.rounds)).tolist()
    trust = [[row["fidelity"], row["weight"]] for row in weighted if "fidelity" in row]
    return result | {"rounds": curves, "trust": trust[-_MAX_TRUST_POINTS:]}


def migrate_result(result: RunResult) -> RunResult:
    """A stored `result` with today's keys. Format 1 stored link time as `seconds`."""
    return {LINK_SECONDS if key == "seconds" else key: value for key, value in result.items()}


def create_result_row(label: dict[str, Any], result: RunResult) -> dict[str, Any]:
    """A row of results.csv: `label`, then the other scalar entries of `result`."""
    excluded = {*label, *_OMITTED_KEYS}
    return label | {k: v for k, v in result.items() if _is_scalar(v) and k not in excluded}


def collect_versions(results: list[RunResult]) -> dict[str, str]:
    """Each dependency's version; several, if `results` were computed with different ones."""
    versions: dict[str, dict[str, None]] = {}
    for result in results:
        for name, number in result.get("dependencies", {}).items():
            versions.setdefault(name, {})[number] = None
    return {name: ", ".join(numbers) for name, numbers in versions.items()}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, float | int | str)
