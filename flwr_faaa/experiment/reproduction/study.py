"""What the paper's and the poster's reproductions share: named arms, verdicts and saved figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from flwr_faaa.app.settings import Settings
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.batch import run_batch
from flwr_faaa.experiment.run_groups import RunGroup
from flwr_faaa.experiment.run_results import create_result_row
from flwr_faaa.experiment.statistics import Estimate
from flwr_faaa.files import format_csv_rows, write_atomically
from flwr_faaa.results.figures import save_figure
from flwr_faaa.results.html import Section
from flwr_faaa.results.latex import format_latex_table

Arm = tuple[str, str]
"""A method, and the condition under which it runs."""
Results = dict[Arm, RunGroup]

_SETUP = {
    "num-server-rounds": 10,
    "uplink": "phase",
    "encoding": "kmer",
    "depth": 3,
    "logit-scale": 16,
}
"""The paper's uplink, and local training of a shallow circuit, unless an arm says otherwise."""


class Claim(NamedTuple):
    claim: str
    measured: str
    verdict: str


def run_study(
    arms: Mapping[Arm, dict[str, Any]], seeds: int, directory: Path, **options: Any
) -> Results:
    """Run each arm on the same seeds, and write results.csv."""
    runs = [(arm, seed) for seed in range(seeds) for arm in arms]
    settings = [
        Settings.from_flat(_SETUP | arms[arm] | {"seed": seed}, reset_inactive=True)
        for arm, seed in runs
    ]
    results, rows = {arm: RunGroup(values) for arm, values in arms.items()}, []
    for (arm, seed), result in zip(runs, run_batch(settings, directory, **options), strict=True):
        if "error" in result:
            raise InputError(f"{', '.join(arm)}, seed {seed} failed: {result['error']}")
        results[arm].results[seed] = result
        rows.append(
            create_result_row({"method": arm[0], "condition": arm[1], "seed": seed}, result)
        )
    write_atomically(directory / "results.csv", format_csv_rows(rows))
    return results


def evaluate_claim(
    text: str, measured: Estimate, unit: str, *, threshold: float = 0, sign: int = 1
) -> Claim:
    """A claim holds if the whole interval of `sign` times `measured` exceeds `threshold`."""
    low, high = sorted((sign * measured.low, sign * measured.high))
    verdict = "held" if low > threshold else "did not hold" if high <= threshold else "undecided"
    return Claim(text, f"{measured:+.2f} {unit}".strip(), verdict)


def plot_estimates(
    axes: Axes, conditions: Sequence[str], series: Mapping[str, list[Estimate]]
) -> None:
    """For each condition, plot each series' mean with its interval."""
    offsets = np.linspace(-0.4, 0.4, len(series) + 2)[1:-1]
    for index, (name, estimates) in enumerate(series.items()):
        means, _, highs = np.array(estimates).T
        positions = np.arange(len(conditions)) + offsets[index]
        axes.errorbar(positions, means, highs - means, fmt="osD^vP<>X"[index], label=name)
    axes.set_xticks(range(len(conditions)), conditions)
    axes.grid(False, axis="x")


def save_section(
    axes: Axes, stem: Path, title: str, text: str, table: Sequence[Sequence[str]] = ()
) -> Section:
    """Save the figure as `stem`.pdf and .svg, and `table` as .csv and .tex; return the section."""
    if table:
        save_table(stem, table, 1)
    return Section(title, text, figures={title: save_figure(axes, stem)}, table=table, is_wide=True)


def save_table(stem: Path, table: Sequence[Sequence[str]], text_column_count: int) -> None:
    """Write `table`, whose first row is the header, to `stem`.csv and `stem`.tex."""
    header, *rows = table
    records = [dict(zip(header, row, strict=True)) for row in rows]
    write_atomically(stem.with_suffix(".csv"), format_csv_rows(records))
    write_atomically(
        stem.with_suffix(".tex"), format_latex_table([[header], rows], text_column_count)
    )


def format_accuracy_table(
    results: Results, methods: Sequence[str], conditions: Sequence[str]
) -> list[list[str]]:
    """A row per method and a column per condition."""

    def format_cell(group: RunGroup) -> str:
        accuracies = group.get_percentages()
        return f"{accuracies.mean():.1f} ± {accuracies.std(ddof=1):.1f}"

    rows = [[method, *(format_cell(results[method, c]) for c in conditions)] for method in methods]
    return [["mean ± sd (%)", *conditions], *rows]
