"""What `flwr-faaa run` prints."""

from pathlib import Path

from flwr_faaa.results import metrics
from flwr_faaa.results.html import REPORT_FILE
from flwr_faaa.results.record import RunRecord


def list_summary_lines(record: RunRecord) -> list[tuple[str, str]]:
    """Pairs of a label and its text, for a stored run."""
    summary, metric = record.summary, metrics.get_primary_metric(record.summary)
    lines = metrics.format_headlines(summary)
    if record.model.personalized_models:
        keys = (prefix + metric.name for prefix in metrics.CLIENT_SCORE_LABELS)
        label = "global / personalised / local only" + metrics.get_simulated_suffix(summary)
        lines[label] = " / ".join(metrics.format_score(summary.get(key), metric) for key in keys)
    lines |= metrics.format_run_properties(summary) | metrics.format_costs(summary)
    for key, label in (("left-out", "replies left out"), ("limited", "replies limited")):
        if summary[key]:
            lines[label] = f"{summary[key]} (the report says why)"
    return [*lines.items(), ("report", str((record.directory or Path()) / REPORT_FILE))]
