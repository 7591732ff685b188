"""The report of one run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr_faaa.results import metrics, run_charts
from flwr_faaa.results.html import REPORT_FILE, Section, create_mapping_section, write_page
from flwr_faaa.results.provenance import NON_DEFAULT_KEYS
from flwr_faaa.results.record import RunRecord

_MAX_TABLE_ROWS, _MAX_EXPANDED_ROWS, _MAX_CLASSES, _MAX_CLIENT_CLASSES = 100, 12, 30, 10
_MAX_GATES, _CIRCUIT_LINE_WIDTH = 120, 140


def write_report(record: RunRecord, directory: Path) -> Path:
    """Write the report of `record` into `directory`, and return its path."""
    builders = (
        *(_describe_changed_settings, _describe_scores, _describe_errors, _describe_links),
        *(_describe_clients, _describe_events, _describe_columns, _describe_model),
        _describe_provenance,
    )
    sections = [section for build_sections in builders for section in build_sections(record)]
    write_page(directory / REPORT_FILE, "flwr-faaa run", _format_subtitle(record), sections)
    return directory / REPORT_FILE


def _format_subtitle(record: RunRecord) -> str:
    summary, settings = record.summary, record.settings
    source = f"{settings['data']} over {settings['links']} links"
    text = (
        f"{settings['model']} on {source if summary['simulated'] else 'the nodes’ own files'}: "
        f"{len(summary['clients']):,} clients, {len(record.rounds):,} rounds, "
        f"rule {settings['rule']}, seed {settings['seed']}."
    )
    if summary["simulated"] and settings["data"] == "human-worm-mini":
        text += " The data is a small stand-in for Genomic Benchmarks’ human-or-worm set."
    return text


def _describe_changed_settings(record: RunRecord) -> Iterator[Section]:
    title = "Settings that differ from the defaults"
    if keys := record.summary.get(NON_DEFAULT_KEYS):
        changed = {key: record.settings[key] for key in keys}
        yield create_mapping_section(title, "key", changed, is_collapsed=False)
    elif keys is not None:
        yield Section(title, "None.")


def _describe_scores(record: RunRecord) -> Iterator[Section]:
    summary, scores = record.summary, metrics.format_test_scores(record.summary)
    text = "" if scores else "No test rows were scored."
    if summary.get(metrics.SCORES_SIMULATED):
        text += " The noiseless simulator computed these scores in place of the clients’ device."
    yield Section("Scores", text, scores)
    if baselines := metrics.format_baseline_scores(summary):
        label = metrics.get_primary_metric(summary).label
        yield Section("Baselines", f"Test {label}, unless another metric is named.", baselines)
    properties = metrics.format_run_properties(summary) | metrics.format_costs(summary)
    yield Section("Resources", table=[list(properties), list(properties.values())])
    if charts := run_charts.draw_training_charts(record):
        yield Section("Training", figures=charts)


def _describe_errors(record: RunRecord) -> Iterator[Section]:
    summary, suffix = record.summary, metrics.get_simulated_suffix(record.summary)
    if summary.get("predictions"):
        text = "Test rows in bins; a marker’s area is proportional to its row count."
        yield Section(
            "Predictions" + suffix, text, figures=run_charts.draw_prediction_chart(record)
        )
    classes, counts = summary["classes"], summary.get("confusion")
    if counts and len(classes) <= _MAX_CLASSES:
        rows = [[name, *row] for name, row in zip([*classes, "(not trained)"], counts, strict=True)]
        table = [["true \\ predicted", *classes], *(rows if any(counts[-1]) else rows[:-1])]
        yield Section("Confusion matrix" + suffix, table=table)


def _describe_links(record: RunRecord) -> Iterator[Section]:
    text = ""
    if not any("weight" in row for row in record.clients):
        text = "The strategy reports no weights."
    elif any(staleness := [row["staleness"] for row in record.rounds if "staleness" in row]):
        text = f"The weighted staleness averaged {sum(staleness) / len(staleness):.2f} rounds."
    yield Section("Links and weights", text, figures=run_charts.draw_link_charts(record))


def _describe_clients(record: RunRecord) -> Iterator[Section]:
    summary, metric = record.summary, metrics.get_primary_metric(record.summary)
    clients, weights = summary["clients"], Counter[str]()
    for row in record.clients:
        if "weight" in row:
            weights[row["client"]] += row["weight"] / len(record.rounds)
    columns = {
        "client": [client["name"] for client in clients],
        "rows": [client["rows"] for client in clients],
        "classes": [_format_class_counts(client["class-counts"]) for client in clients],
        "back end": [client["backend"] for client in clients],
        "mean weight": [f"{weights[c['name']]:.3g}" if weights else "" for c in clients],
    }
    totals, suffix = {"client": "mean, by held-out rows"}, metrics.get_simulated_suffix(summary)
    for prefix, label in metrics.CLIENT_SCORE_LABELS.items():
        if (key := prefix + metric.name) in summary:
            columns[label + suffix] = [metrics.format_score(c.get(key), metric) for c in clients]
            totals[label + suffix] = metrics.format_score(summary[key], metric)
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    rows, text = list(zip(*columns.values(), strict=True)), ""
    if len(totals) > 1:
        rows.insert(0, tuple(totals.get(name, "") for name in columns))
        text = f"Scores are the {metric.label} on each client’s own held-out rows."
    if summary.get("dp-epsilon-spent"):
        text += " Class counts and held-out scores contain privacy noise."
    yield _create_table_section(
        f"Clients ({len(clients):,})", text, list(columns), rows, "summary.json"
    )


def _format_class_counts(counts: Mapping[str, int]) -> str:
    parts = [f"{name}: {count}" for name, count in counts.items()]
    return ", ".join(parts[:_MAX_CLIENT_CLASSES] + ["…"] * (len(parts) > _MAX_CLIENT_CLASSES))


def _describe_events(record: RunRecord) -> Iterator[Section]:
    summary = record.summary
    for title, source, key, column, file_name in (
        ("Limited replies", record.clients, "limited", "reason", "clients.csv"),
        ("Replies left out", record.clients, "left-out", "reason", "clients.csv"),
        ("Membership changes", summary.get("membership", ()), "event", "event", "summary.json"),
    ):
        if rows := [[row["round"], row["client"], row[key]] for row in source if key in row]:
            header = ["round", "client", column]
            yield _create_table_section(f"{title} ({len(rows):,})", "", header, rows, file_name)


def _create_table_section(
    title: str, text: str, header: Sequence[str], rows: Sequence[Sequence[Any]], file_name: str
) -> Section:
    if len(rows) > _MAX_TABLE_ROWS:
        text += f" These are the first {_MAX_TABLE_ROWS} rows; {file_name} has all."
    table = [header, *rows[:_MAX_TABLE_ROWS]]
    return Section(title, text, table=table, is_collapsed=len(rows) > _MAX_EXPANDED_ROWS)


def _describe_columns(record: RunRecord) -> Iterator[Section]:
    if lines := record.summary.get("preprocessing"):
        yield Section("Columns", table=[["status", "columns"], *(s.split(": ", 1) for s in lines)])


def _describe_model(record: RunRecord) -> Iterator[Section]:
    from flwr_faaa.models.circuits import split_parameters
    from flwr_faaa.models.export import get_spec_circuit

    spec = record.model.spec
    circuit = get_spec_circuit(spec)
    if circuit is None:
        table = [["array", "shape"], *([k, str(v.shape)] for k, v in record.model.arrays.items())]
        yield Section("Model", f"{spec.model}, {spec.encoder.encoding} encoding.", table=table)
        return
    text = f"{circuit.num_qubits} qubits, {spec.encoder.encoding} encoding."
    if not split_parameters(circuit)[0]:
        text += " Each row is loaded as the state’s amplitudes."
    if spec.model == "pegasos":
        text += " The kernel is the fidelity of two such states."
    if len(circuit) > _MAX_GATES:
        text += f" These are the first {_MAX_GATES} of {len(circuit):,} gates."
    truncated = circuit.copy_empty_like()
    for instruction in circuit.data[:_MAX_GATES]:
        truncated.append(instruction)
    # str() of a drawing would be limited to the encoding of standard output.
    lines = truncated.draw("text", fold=_CIRCUIT_LINE_WIDTH).lines() if len(circuit) else []
    yield Section("Circuit", text, preformatted="\n".join(lines))


def _describe_provenance(record: RunRecord) -> Iterator[Section]:
    summary = record.summary
    yield create_mapping_section("All settings", "key", record.settings)
    versions = summary.get("dependencies", {"flwr-faaa": summary["version"]})
    yield create_mapping_section("Versions", "package", versions)
