"""Labels and formats of the entries of a run's summary."""

import math
from collections.abc import Mapping
from typing import Any

from flwr_faaa.tasks import ClassificationTask, MetricSpec

SCORES_SIMULATED = "scores-simulated"
"""Marks scores that the noiseless simulator gave in place of a paid device."""
SCORES_NOISY = "scores-noisy"
"""Marks test scores that contain privacy noise."""
LINK_SECONDS, WALL_SECONDS, CPU_SECONDS = "link-seconds", "wall-seconds", "cpu-seconds"

CLIENT_SCORE_LABELS = {
    "held-out-": "global model",
    "personal-": "personalised",
    "local-only-": "local only",
}
"""The models that are scored on clients' held-out rows, by the prefix of their metric's key."""

_SECONDARY_METRICS = (
    MetricSpec("balanced-accuracy", "balanced accuracy", is_fraction=True),
    MetricSpec("auc", "AUC", is_fraction=True),
    MetricSpec("rmse", "RMSE", higher_is_better=False),
    MetricSpec("loss", "loss", higher_is_better=False),
)
COST_METRICS = (
    MetricSpec("bell-pairs", "Bell pairs", higher_is_better=False),
    MetricSpec(LINK_SECONDS, "link time (s)", higher_is_better=False),
    MetricSpec(WALL_SECONDS, "wall time (s)", higher_is_better=False),
    MetricSpec(CPU_SECONDS, "CPU time (s)", higher_is_better=False),
)
_BASELINE_LABELS = {
    "majority-": "majority class",
    "logistic-regression-": "logistic regression, rows pooled",
    "ridge-": "ridge regression, rows pooled",
    "pooled-": "same model, rows pooled",
    "frozen-circuit-": "same model, circuit frozen",
}

type Summary = Mapping[str, Any]


def get_primary_metric(summary: Summary) -> MetricSpec:
    """The metric of the run's task. Format 1 had only classification."""
    if "metric" in summary:
        return MetricSpec(**summary["metric"])
    return ClassificationTask.primary_metric


def list_test_metrics(summary: Summary) -> list[MetricSpec]:
    """The metrics that the run may have on test rows, the primary one first."""
    primary = get_primary_metric(summary)
    others = (ClassificationTask.primary_metric, *_SECONDARY_METRICS)
    return [primary, *(metric for metric in others if metric.name != primary.name)]


def list_baselines(metric: MetricSpec) -> list[MetricSpec]:
    """The keys and labels under which baselines' values of `metric` are stored, if they are."""
    labels = _BASELINE_LABELS.items()
    return [metric._replace(name=prefix + metric.name, label=label) for prefix, label in labels]


def get_metric_spec(name: str, summary: Summary) -> MetricSpec:
    """How to present the entry `name`. One that is not known is labelled with its key."""
    tested, prefixes = list_test_metrics(summary), (*CLIENT_SCORE_LABELS, *_BASELINE_LABELS)
    specs = [m._replace(name=p + m.name, label=p + m.name) for m in tested for p in prefixes]
    specs += (*tested, *COST_METRICS)
    return {spec.name: spec for spec in specs}.get(name, MetricSpec(name, name))


def get_display_scale(metric: MetricSpec) -> int:
    """The factor from stored to displayed values: fractions are shown in per cent."""
    return 100 if metric.is_fraction else 1


def format_axis_label(metric: MetricSpec) -> str:
    """The metric's label with the unit of its displayed values."""
    return f"{metric.label} (%)" if metric.is_fraction else metric.label


def format_score(value: float | None, metric: MetricSpec) -> str:
    """`value` in its displayed unit, or a dash if it was not measured."""
    if value is None or math.isnan(value):
        return "–"
    return f"{100 * value:.1f} %" if metric.is_fraction else f"{value:.4g}"


def get_simulated_suffix(summary: Summary) -> str:
    """The text that follows each score of a run on a paid device."""
    return " (simulated)" if summary.get(SCORES_SIMULATED) else ""


def format_test_scores(summary: Summary) -> dict[str, str]:
    """The run's final test scores, as text by label."""
    metrics, suffix = list_test_metrics(summary), get_simulated_suffix(summary)
    suffix += " (with privacy noise)" if summary.get(SCORES_NOISY) else ""
    metrics[0] = metrics[0]._replace(label=f"test {metrics[0].label}")
    measured = (metric for metric in metrics if summary.get(metric.name) is not None)
    return {m.label + suffix: format_score(summary[m.name], m) for m in measured}


def format_baseline_scores(summary: Summary) -> dict[str, str]:
    """The baselines' test scores, as text by label. A secondary metric is named in the label."""
    scores = {}
    for index, metric in enumerate(list_test_metrics(summary)):
        for baseline in list_baselines(metric):
            if summary.get(baseline.name) is not None:
                label = f"{baseline.label} ({metric.label})" if index else baseline.label
                scores[label] = format_score(summary[baseline.name], metric)
    return scores


def format_headlines(summary: Summary) -> dict[str, str]:
    """The run's test scores, those of its baselines, and its privacy guarantee."""
    return format_test_scores(summary) | format_baseline_scores(summary) | _format_privacy(summary)


def format_run_properties(summary: Summary) -> dict[str, str]:
    """The parameter counts, compute device and privacy guarantee, where `summary` has them."""
    properties = {}
    if "quantum-parameters" in summary:
        properties["parameters"] = (
            f"{summary['quantum-parameters']:,} over the quantum link, "
            f"{summary['classical-parameters']:,} classical"
        )
    properties |= {key: str(summary[key]) for key in ("device", "precision") if summary.get(key)}
    return properties | _format_privacy(summary)


def get_duration_key(summary: Summary) -> str:
    """What the entry `seconds` measures: a simulation's virtual clock, or real time."""
    return LINK_SECONDS if summary["simulated"] else WALL_SECONDS


def format_costs(summary: Summary) -> dict[str, str]:
    """The run's Bell pairs and duration, as text by label."""
    duration_label = "link time" if summary["simulated"] else "wall time"
    return {
        "Bell pairs": f"{summary['bell-pairs']:,.0f}",
        duration_label: f"{summary['seconds']:,.1f} s",
    }


def _format_privacy(summary: Summary) -> dict[str, str]:
    if not summary.get("dp-epsilon-spent"):
        return {}
    values = {**summary.get("settings", {}), **summary}
    terms = [f"ε = {values['dp-epsilon-spent']:.4g}"]
    terms += [f"δ = {values['dp-delta']:g}"] if "dp-delta" in values else []
    terms += [f"per {values['dp-unit']}"] if "dp-unit" in values else []
    return {"differential privacy": ", ".join(terms)}
