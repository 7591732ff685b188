"""Tables, figures and pages from stored runs and sweeps. Nothing here trains a model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr_faaa.errors import InputError
from flwr_faaa.experiment import comparison_figures
from flwr_faaa.experiment.comparison import Comparison
from flwr_faaa.experiment.run_groups import (
    Reference,
    RunGroup,
    format_assignments,
    group_runs,
    resolve_reference,
)
from flwr_faaa.experiment.run_results import (
    TRAINING_KEYS,
    LabelledResult,
    collect_versions,
    create_result_row,
    migrate_result,
    summarize_record,
)
from flwr_faaa.files import format_csv_rows, read_json, write_atomically
from flwr_faaa.results import metrics
from flwr_faaa.results.html import REPORT_FILE, Section, create_mapping_section, write_page
from flwr_faaa.results.latex import format_latex_table
from flwr_faaa.results.provenance import NON_DEFAULT_KEYS

SWEEP_FORMAT = 2
SWEEP_FILE, RESULTS_FILE = "sweep.json", "results.csv"

_EVENT_LABELS = {
    "limited": "limited replies",
    "left-out": "replies left out",
    "membership-changes": "membership changes",
}


@dataclass(frozen=True)
class Sweep:
    """The results of a sweep.

    Attributes:
        rows: Those of results.csv, one per run.
        groups: One per combination of values that has a finished run.
        table: The printed table, as rows of text; empty if every run failed.
        directory: Where the sweep is stored.
    """

    rows: list[dict[str, Any]]
    groups: list[RunGroup]
    table: list[list[str]]
    directory: Path

    @property
    def failures(self) -> list[dict[str, Any]]:
        return [row for row in self.rows if "error" in row]


def regenerate_report(
    directory: Path,
    metric: str | None = None,
    reference: Reference | None = None,
    page: Path | None = None,
) -> Sweep:
    """Write a sweep's tables, figures and report from its stored results.

    Args:
        directory: The sweep's directory.
        metric: The result to compare; by default the one that the sweep has stored.
        reference: What each group is compared with; by default as the sweep has stored.
        page: A new page to write, with its tables and figures, instead of those in `directory`.
    """
    stored = read_json(directory / SWEEP_FILE, SWEEP_FORMAT)
    if "runs" not in stored:
        raise InputError(f"The sweep in {directory} has not finished. Repeat its command to go on.")
    runs = [(label, migrate_result(result)) for label, result in stored["runs"]]
    rows = [create_result_row(label, result) for label, result in runs]
    if page:
        prefix = _prepare_new_page(page)
    else:
        page, prefix = directory / REPORT_FILE, f"{directory}/"
        write_atomically(directory / RESULTS_FILE, format_csv_rows(rows))
    metric, reference = metric or stored.get("metric"), reference or stored.get("reference")
    fixed = {k: stored["settings"][k] for k in stored.get(NON_DEFAULT_KEYS, stored["settings"])}
    groups, table = _write_comparison(page, prefix, runs, fixed, metric, reference)
    return Sweep(rows, groups, table, directory)


def compare_runs(
    directories: Sequence[Path],
    page: Path,
    metric: str | None = None,
    reference: Reference | None = None,
) -> list[list[str]]:
    """Compare finished runs in the new file `page`, and return the table as rows of text.

    The tables and figures are written beside `page`, with its stem as the prefix of their names.
    """
    from flwr_faaa.app.migration import migrate_settings
    from flwr_faaa.results.record import RunRecord

    prefix, runs = _prepare_new_page(page), []
    records = [RunRecord.load(directory) for directory in directories]
    for record in records:
        label = record.settings
        if len({each.summary["format"] for each in records}) > 1:
            label = migrate_settings(label, 1) if record.summary["format"] == 1 else label
        runs.append((dict(label), summarize_record(record)))
    # Equal settings can still mean different data, such as that of real nodes.
    if len({repr(label) for label, _ in runs}) < len(runs):
        for (label, _), directory in zip(runs, directories, strict=True):
            label["run"] = str(directory)
    return _write_comparison(page, prefix, runs, {}, metric, reference)[1]


def _list_output_paths(prefix: str) -> list[Path]:
    tables = [Path(f"{prefix}table.{suffix}") for suffix in ("csv", "tex")]
    return tables + comparison_figures.list_figure_paths(prefix)


def _prepare_new_page(page: Path) -> str:
    """The prefix of the files beside `page`, none of which may exist."""
    prefix = f"{page.parent / page.stem}-"
    for path in (page, *_list_output_paths(prefix)):
        if path.exists():
            raise InputError(f"{path} exists; choose another --out.")
    return prefix


def _write_comparison(
    page: Path,
    prefix: str,
    runs: Sequence[LabelledResult],
    fixed_settings: Mapping[str, Any],
    metric: str | None,
    reference: Reference | None,
) -> tuple[list[RunGroup], list[list[str]]]:
    groups, labels = group_runs(runs), [label for label, _ in runs]
    reference_values = resolve_reference(reference, labels) if reference else {}
    comparison = Comparison(groups, metric, reference_values) if groups else None
    page.parent.mkdir(parents=True, exist_ok=True)
    csv_path, latex_path, *_ = output_paths = _list_output_paths(prefix)
    for path in output_paths:  # a figure that is not drawn again would be outdated
        path.unlink(missing_ok=True)
    sections = []
    if fixed := {key: value for key, value in fixed_settings.items() if key not in labels[0]}:
        title = "Fixed settings that differ from the defaults"
        sections.append(create_mapping_section(title, "key", fixed, is_collapsed=False))
    if comparison:
        write_atomically(csv_path, format_csv_rows(list(comparison.list_csv_rows())))
        latex = format_latex_table(comparison.format_blocks(), len(comparison.label_columns))
        write_atomically(latex_path, latex)
        sections += _describe_comparison(comparison, prefix)
    if failures := [[format_assignments(label), r["error"]] for label, r in runs if "error" in r]:
        sections.append(Section("Failed runs", table=[["run", "cause"], *failures]))
    if versions := collect_versions([result for _, result in runs]):
        sections.append(create_mapping_section("Versions", "package", versions))
    subtitle = f"Runs: {len(runs) - len(failures):,}. Combinations of settings: {len(groups):,}."
    write_page(page, "flwr-faaa comparison", subtitle, sections)
    return groups, comparison.format_rows() if comparison else []


def _describe_comparison(comparison: Comparison, prefix: str) -> Iterator[Section]:
    text = "Brackets hold 95 % intervals (Student’s t). Differences are paired by seed."
    if not comparison.metric.higher_is_better:
        text += " Lower is better."
    yield Section(f"Final {comparison.metric.label}", text, table=comparison.format_rows())
    if figures := comparison_figures.save_figures(comparison, prefix):
        text = "Means, with 95 % intervals."
        if len(comparison.groups) > comparison_figures.MAX_GROUPS:
            text += f" These are the first {comparison_figures.MAX_GROUPS} combinations."
        yield Section("Figures", text, figures=figures, is_wide=True)
    text = "Means over the seeds. Link time is simulated; CPU time is measured."
    yield Section("Scores and costs", text, table=comparison.format_other_results())

    properties = [_collect_properties(group) for group in comparison.groups]
    if names := list(dict.fromkeys(name for each in properties for name in each)):
        rows = [
            [*comparison.list_labels(group), *(each.get(name, "–") for name in names)]
            for group, each in zip(comparison.groups, properties, strict=True)
        ]
        text = "Counts of replies and changes are totals over the seeds."
        yield Section("Run properties", text, table=[[*comparison.label_columns, *names], *rows])


def _collect_properties(group: RunGroup) -> dict[str, str]:
    """Each property's distinct values over the seeds, and the non-zero counts of events."""
    values: dict[str, dict[str, None]] = {}
    for result in group.results.values():
        columns = (line.split(": ", 1) for line in result.get("preprocessing", ()))
        training = ((key, str(result[key])) for key in TRAINING_KEYS if key in result)
        for name, text in (*training, *metrics.format_run_properties(result).items(), *columns):
            values.setdefault(name, {})[text] = None
    counts = {label: int(group.get_values(key).sum()) for key, label in _EVENT_LABELS.items()}
    properties = {name: " or ".join(texts) for name, texts in values.items()}
    return properties | {label: f"{count:,}" for label, count in counts.items() if count}
