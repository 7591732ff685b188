"""The paper's Figures 2 to 6, and what it does not show: uneven links and stragglers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from flwr_faaa.channel.topology import PRESETS
from flwr_faaa.experiment.comparison_figures import plot_mean_curve
from flwr_faaa.experiment.reproduction import paper
from flwr_faaa.experiment.reproduction.study import (
    Results,
    format_accuracy_table,
    plot_estimates,
    save_section,
)
from flwr_faaa.experiment.run_groups import RunGroup
from flwr_faaa.experiment.statistics import estimate_mean
from flwr_faaa.results.figures import create_panels, label_axes
from flwr_faaa.results.html import Section

PlotFunction = Callable[..., None]

_ADDED_RULE_STYLES = {
    paper.ANCHORED_FEDAVG: {"color": "#777777", "linestyle": ":"},
    paper.DEFAULT: {"color": "#000000", "linestyle": "--"},
}
_TRUST_BINS = 10


def _plot_curve(
    key: str, name: str, scale: float, axes: Axes, group: RunGroup, **style: Any
) -> None:
    plot_mean_curve(axes, group, key, scale, **style)
    label_axes(axes, "round", name)
    if key != "accuracy":
        axes.update_datalim([(1, 0)])  # from zero, so that noise does not look like a difference
        axes.autoscale_view()


def _plot_trust(axes: Axes, group: RunGroup, **style: Any) -> None:
    points = np.vstack([result["trust"] for result in group.results.values()])
    bins = np.array_split(points[points[:, 0].argsort()], _TRUST_BINS)
    weights = np.array([estimate_mean(part[:, 1]) for part in bins])
    fidelities = [part[:, 0].mean() for part in bins]
    axes.errorbar(fidelities, weights[:, 0], weights[:, 2] - weights[:, 0], marker="o", **style)
    label_axes(axes, "measured fidelity", "trust weight")


_plot_accuracy = partial(_plot_curve, "accuracy", "test accuracy (%)", 100)
_plot_latency = partial(_plot_curve, "weighted-latency", "latency (ms per qubit)", 1e3)
_plot_instability = partial(_plot_curve, "weighted-instability", "instability (× 10⁻⁵)", 1e5)
_INSTABILITY_CAPTION = (
    "Instability is the variance of a link’s fidelity over 16 batches of probes in one round."
)
_WEIGHTED_CAPTION = (
    "No rule changes a link, so the curves are means under the round’s trust weights."
)


def save_sections(results: Results, directory: Path) -> list[Section]:
    settings = (
        "(a) FAAA-blend by noise level; (b) Eq. (1) with β = 0 and β = 1, and FedAvg on a "
        "classical channel; (c) FAAA-blend by α. Unless named, the noise is medium."
    )
    figures: list[tuple[PlotFunction, str, str]] = [
        (_plot_accuracy, "accuracy", settings),
        (_plot_trust, "trust against fidelity", "Points are means over tenths of all replies."),
        (_plot_instability, "instability", f"{_INSTABILITY_CAPTION} {_WEIGHTED_CAPTION}"),
        (
            _plot_latency,
            "latency",
            f"{_WEIGHTED_CAPTION} The links of these presets are equally fast.",
        ),
    ]
    return [
        _save_rules_section(results, directory),
        *(
            save_section(
                _draw_setting_panels(results, draw),
                directory / f"figure-{n}",
                f"Figure {n}: {title}",
                text,
            )
            for n, (draw, title, text) in enumerate(figures, 3)
        ),
        _save_uneven_section(results, directory),
        _save_presets_section(results, directory),
        _save_stragglers_section(results, directory),
    ]


def _save_rules_section(results: Results, directory: Path) -> Section:
    all_axes = create_panels(3)
    for axes, letter, draw in zip(
        all_axes, "abc", (_plot_accuracy, _plot_latency, _plot_instability), strict=True
    ):
        axes.set_title(f"({letter})", loc="left")
        for name in paper.RULES:
            if name != paper.ANCHORED_BLEND:
                draw(axes, results[name, "medium"], label=name, **_ADDED_RULE_STYLES.get(name, {}))
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=8)
    text = (
        "The paper’s rules as it writes them: angles measured from zero, and a tiny ε. FAAA() is "
        f"our default. {_INSTABILITY_CAPTION} {_WEIGHTED_CAPTION}"
    )
    return save_section(axes, directory / "figure-2", "Figure 2: six rules at medium noise", text)


def _draw_setting_panels(results: Results, draw: PlotFunction) -> Axes:
    noise = {f"{regime} noise": results[paper.BLEND, regime] for regime in paper.REGIMES}
    modes = {
        paper.LINEAR: results[paper.LINEAR, "medium"],
        "quantum-circular": results[paper.FULL, "medium"],
        "classical": results[paper.FEDAVG, "ideal"],
    }
    alphas = {name: results[name, "medium"] for name in paper.ALPHAS}
    alphas = dict(sorted((alphas | {"α = 1": results[paper.BLEND, "medium"]}).items()))
    all_axes = create_panels(3, height=3.6, sharey=True)
    for axes, letter, groups in zip(all_axes, "abc", (noise, modes, alphas), strict=True):
        axes.set_title(f"({letter})", loc="left")
        for name, group in groups.items():
            draw(axes, group, label=name)
        for name, style in _ADDED_RULE_STYLES.items():
            draw(axes, results[name, "medium"], label=name, **style)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2)
        axes.label_outer()
    return axes


def _save_uneven_section(results: Results, directory: Path) -> Section:
    all_axes = create_panels(3, height=3, sharey=True)
    for axes, links in zip(all_axes, ("medium", *paper.UNEVEN), strict=True):
        for name in (paper.FEDAVG, paper.BLEND, *_ADDED_RULE_STYLES):
            _plot_accuracy(
                axes, results[name, links], label=name, **_ADDED_RULE_STYLES.get(name, {})
            )
        axes.set_title(links)
        axes.label_outer()
    axes.figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    text = "The paper’s links are nearly alike. Those of metro and two-bad are not."
    return save_section(axes, directory / "uneven", "Even and uneven links", text)


def _save_presets_section(results: Results, directory: Path) -> Section:
    (axes,) = create_panels(1, 3.6)
    series = {
        r: [estimate_mean(results[r, links].get_percentages()) for links in PRESETS]
        for r in paper.RULES
    }
    plot_estimates(axes, list(PRESETS), series)
    label_axes(axes, "links", "final test accuracy (%)")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    text = "Variance, here and in the claims, is that of the final test accuracy across seeds."
    for links in paper.UNEVEN:
        scaled, phase = results[paper.SCALED, links], results[paper.DEFAULT, links]
        share = scaled.get_values("bell-pairs").sum() / phase.get_values("bell-pairs").sum()
        text += (
            f" On {links}, the scaled uplink differs from the phase uplink by "
            f"{scaled.against(phase):+.2f} points with {share:.1%} of its Bell pairs."
        )
    table = format_accuracy_table(results, list(paper.RULES), list(PRESETS))
    return save_section(
        axes, directory / "presets", "Every rule on every preset", text, table=table
    )


def _save_stragglers_section(results: Results, directory: Path) -> Section:
    by_time, staleness = create_panels(2)
    arms = {
        f"{name}, deadline": results[name, condition]
        for name, condition in results
        if condition == paper.DEADLINE
    }
    arms[f"{paper.DEFAULT}, no deadline"] = results[paper.DEFAULT, "slow-clean"]
    table = [["rule", "link time (h)", "accuracy (%)", "weighted staleness"]]
    for name, group in arms.items():
        hours = group.get_curves("seconds").mean(0) / 3600
        plot_mean_curve(by_time, group, "accuracy", 100, x=hours, marker="o", label=name)
        _plot_curve("staleness", "weighted staleness (rounds)", 1, staleness, group)
        mean_staleness = group.get_curves("staleness").mean()
        table.append(
            [
                name,
                f"{hours[-1]:.1f}",
                f"{estimate_mean(group.get_percentages()):.1f}",
                f"{mean_staleness:.3f}",
            ]
        )
    label_axes(by_time, "link time (h)", "test accuracy (%)")
    by_time.legend(loc="lower right")
    text = "On slow-clean, a deadline of 3,000 s makes the two slow clients two rounds late."
    return save_section(by_time, directory / "stragglers", "Stragglers", text, table=table)
