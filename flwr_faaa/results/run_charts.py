"""The charts in the report of one run, as SVG documents by description."""

import math
from collections import defaultdict

from flwr_faaa.results import metrics
from flwr_faaa.results.charts import COLORS, Axis, Series, draw_chart
from flwr_faaa.results.record import RunRecord

_MAX_POINTS = 2000
_ROUND_AXIS = Axis("round", is_integer=True)


def draw_training_charts(record: RunRecord) -> dict[str, str]:
    """The primary metric by round and by time, and the test loss, for the scored rounds."""
    summary, metric = record.summary, metrics.get_primary_metric(record.summary)
    suffix, scale = metrics.get_simulated_suffix(summary), metrics.get_display_scale(metric)
    score_axis = Axis(metrics.format_axis_label(metric) + suffix)
    labels = {"": "test rows", "held-out-": "held-out rows, mean over clients"}
    labels["personal-"] = "personalised, on held-out rows"
    keys = (metric.name, f"held-out-{metric.name}")
    pairs = [[row.get(key, math.nan) for key in keys] for row in record.rounds if keys[0] in row]
    if pairs and all(math.isclose(*pair) for pair in pairs):
        del labels["held-out-"]  # these are the test rows, and their curve would hide the first
    x_axes = {"round": _ROUND_AXIS}
    if summary["seconds"]:
        duration = metrics.get_metric_spec(metrics.get_duration_key(summary), summary)
        x_axes["seconds"] = Axis(duration.label)
    charts = {}
    for x_key, x_axis in x_axes.items():
        series = [
            _select_series(record, label, prefix + metric.name, scale, x_key)
            for prefix, label in labels.items()
        ]
        charts[f"{score_axis.label} by {x_axis.label}"] = draw_chart(x_axis, score_axis, series)
    loss_axis, loss = Axis("test loss" + suffix), _select_series(record, "", "loss")
    charts[f"{loss_axis.label} by round"] = draw_chart(_ROUND_AXIS, loss_axis, [loss])
    return _drop_empty_charts(charts)


def draw_prediction_chart(record: RunRecord) -> dict[str, str]:
    """Predicted against true values of a regression run, from its two-dimensional histogram."""
    histogram = record.summary["predictions"]
    points = list(zip(histogram["true"], histogram["predicted"], strict=True))
    low, high, max_count = min(map(min, points)), max(map(max, points)), max(histogram["rows"])
    series = [
        Series("test rows", points, "scatter", [count / max_count for count in histogram["rows"]]),
        Series("predicted = true", [(low, low), (high, high)], "dashed"),
    ]
    y_axis = Axis("predicted value" + metrics.get_simulated_suffix(record.summary))
    chart = draw_chart(Axis("true value"), y_axis, series)
    return _drop_empty_charts({"Predicted against true values": chart})


def draw_link_charts(record: RunRecord) -> dict[str, str]:
    """The links' telemetry, and the weights if the strategy reports them."""

    def draw_by_round(y_label: str, labels: dict[str, str], scale: float = 1) -> str | None:
        series = [_select_series(record, label, key, scale) for key, label in labels.items()]
        return draw_chart(_ROUND_AXIS, Axis(y_label, includes_zero=True), series)

    client_labels = {"clients": "aggregated", "k-eff": "effective (1 / Σw²)"}
    latency_labels = {"latency": "mean", "latency-p90": "P90"}
    charts = {
        "Weight against fidelity": _draw_weight_chart(record),
        "Clients by round": draw_by_round("clients", client_labels),
        "Latency by round": draw_by_round("latency (ms per qubit)", latency_labels, 1000),
        "Instability by round": draw_by_round(
            "instability (variance of fidelity)", {"instability": "mean"}
        ),
    }
    return _drop_empty_charts(charts)


def _draw_weight_chart(record: RunRecord) -> str | None:
    rows = [row for row in record.clients if "weight" in row and "fidelity" in row]
    has_legend = len(record.summary["clients"]) <= len(COLORS)
    points = defaultdict(list)
    # The last rows, since a stride could be a multiple of the links' period and show one link.
    for row in rows[-_MAX_POINTS:]:
        points[row["client"] if has_legend else ""].append((row["fidelity"], row["weight"]))
    series = [Series(name, client_points, "scatter") for name, client_points in points.items()]
    x_label = "measured fidelity"
    if len(rows) > _MAX_POINTS:
        x_label += f", last {_MAX_POINTS:,} replies"
    return draw_chart(Axis(x_label), Axis("aggregation weight", includes_zero=True), series)


def _select_series(
    record: RunRecord, label: str, y_key: str, scale: float = 1, x_key: str = "round"
) -> Series:
    points = [(row[x_key], scale * row[y_key]) for row in record.rounds if y_key in row]
    return Series(label, points[:: -1 - len(points) // _MAX_POINTS][::-1])


def _drop_empty_charts(charts: dict[str, str | None]) -> dict[str, str]:
    return {description: svg for description, svg in charts.items() if svg}
