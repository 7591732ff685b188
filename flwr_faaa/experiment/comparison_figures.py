"""The figures of a comparison: means over seeds, with 95 % intervals."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from flwr_faaa.config.plugins import PYTHON_PREFIX
from flwr_faaa.experiment.comparison import Comparison
from flwr_faaa.experiment.run_groups import RunGroup
from flwr_faaa.experiment.statistics import compute_half_width, estimate_mean
from flwr_faaa.results import metrics
from flwr_faaa.results.charts import COLORS
from flwr_faaa.results.figures import create_panels, label_axes, save_figure, use_figure_style

_FIGURE_NAMES = ("final", "by-round", "by-link-time")
_LINE_STYLES = ("-", "--", ":", "-.")
_TEXT_WIDTH_INCHES = 6.5
_PERCENT_LIMITS = (-1, 101)  # an interval over few seeds can reach far beyond them
_MAX_LABEL_WIDTH, _MAX_LABEL_LINES = 40, 3

MAX_GROUPS = len(COLORS) * len(_LINE_STYLES)
"""The number of groups that figures show, each in its own line style and color."""


def list_figure_paths(prefix: str) -> list[Path]:
    """Every file that `save_figures` may write."""
    return [Path(f"{prefix}{name}.{suffix}") for name in _FIGURE_NAMES for suffix in ("pdf", "svg")]


def save_figures(comparison: Comparison, prefix: str) -> dict[str, str]:
    """Save each figure at a path that starts with `prefix`; return the SVGs by description."""
    with use_figure_style():
        return {
            description: save_figure(axes, Path(prefix + name))
            for name, description, axes in _draw_figures(comparison)
        }


def plot_mean_curve(
    axes: Axes, group: RunGroup, key: str, scale: float = 1, x: Any = None, **style: Any
) -> None:
    """Plot `scale` times the mean of `key`, in a band of its interval, by round or else by `x`.

    Rounds that any seed did not score are skipped.
    """
    curves = scale * group.get_curves(key)
    x = np.arange(1, curves.shape[1] + 1) if x is None else x[: curves.shape[1]]
    is_scored = ~np.isnan(curves).any(axis=0)
    x, curves = x[is_scored], curves[:, is_scored]
    mean, half_width = curves.mean(axis=0), compute_half_width(curves)
    style.setdefault("marker", "o" if len(x) == 1 else "")
    (line,) = axes.plot(x, mean, **style)
    axes.fill_between(
        x, mean - half_width, mean + half_width, color=line.get_color(), alpha=0.15, lw=0
    )


def _draw_figures(comparison: Comparison) -> Iterator[tuple[str, str, Axes]]:
    metric, (final, by_round, by_link_time) = comparison.metric, _FIGURE_NAMES
    groups = [g for g in comparison.groups if g.get_values(metric.name).size][:MAX_GROUPS]
    if not groups:
        return
    labels = [
        textwrap.fill(name, _MAX_LABEL_WIDTH, max_lines=_MAX_LABEL_LINES)
        + comparison.get_simulated_suffix(group)
        for group, name in zip(groups, _format_short_names(groups), strict=True)
    ]
    yield final, f"Final {metric.label}", _draw_final_values(groups, labels, metric)
    if metric.name not in groups[0].first_result["rounds"]:
        metric = metrics.get_primary_metric(groups[0].first_result)
    if all(np.isnan(group.get_curves(metric.name)).all() for group in groups):
        return
    yield by_round, f"{metric.label} by round", _draw_curves(groups, labels, metric, "round")
    durations = np.array([estimate_mean(g.get_values(metrics.LINK_SECONDS)).value for g in groups])
    # With equal durations this figure would repeat the previous one.
    if durations.min() > 0 and durations.max() > 1.05 * durations.min():
        axes = _draw_curves(groups, labels, metric, "link time (s)")
        yield by_link_time, f"{metric.label} by link time", axes


def _format_short_names(groups: Sequence[RunGroup]) -> list[str]:
    """Plugins by class name and text values without their keys, unless that is ambiguous."""

    def shorten_value(key: str, value: Any) -> str:
        if not isinstance(value, str) or value in ("", "auto", "none"):
            return f"{key}={value}"
        return value.rpartition(":")[2] if value.startswith(PYTHON_PREFIX) else value

    names = [", ".join(shorten_value(*item) for item in g.settings.items()) for g in groups]
    is_unambiguous = all(names) and len(set(names)) == len(names)
    return names if is_unambiguous else [group.name for group in groups]


def _count_lines(labels: Sequence[str]) -> int:
    return len(labels) * max(label.count("\n") + 1 for label in labels)


def _draw_final_values(
    groups: Sequence[RunGroup], labels: Sequence[str], metric: metrics.MetricSpec
) -> Axes:
    (axes,) = create_panels(1, 0.9 + 0.22 * _count_lines(labels), _TEXT_WIDTH_INCHES)
    estimates = np.array([estimate_mean(group.get_values(metric.name)) for group in groups])
    means, _, highs = metrics.get_display_scale(metric) * estimates.T
    axes.errorbar(means, range(len(groups)), xerr=highs - means, fmt="o", capsize=2)
    axes.set_yticks(range(len(groups)), labels)
    axes.set_ylim(len(groups) - 0.5, -0.5)
    if metric.is_fraction:
        axes.set_xlim(*np.clip(axes.get_xlim(), *_PERCENT_LIMITS))
    label_axes(axes, metrics.format_axis_label(metric), "")
    return axes


def _draw_curves(
    groups: Sequence[RunGroup], labels: Sequence[str], metric: metrics.MetricSpec, x_label: str
) -> Axes:
    (axes,) = create_panels(1, max(3, 0.3 + 0.17 * _count_lines(labels)), _TEXT_WIDTH_INCHES)
    for index, group in enumerate(groups):
        x = None if x_label == "round" else group.get_curves("seconds").mean(axis=0)
        scale, line_style = metrics.get_display_scale(metric), _LINE_STYLES[index // len(COLORS)]
        plot_mean_curve(axes, group, metric.name, scale, x, linestyle=line_style)
    if metric.is_fraction:
        axes.set_ylim(*np.clip(axes.get_ylim(), *_PERCENT_LIMITS))
    label_axes(axes, x_label, metrics.format_axis_label(metric))
    axes.figure.legend(list(axes.lines), labels, loc="outside right upper")
    return axes
