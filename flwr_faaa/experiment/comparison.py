"""The table of means, intervals and paired differences of groups of runs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from flwr_faaa.errors import InputError
from flwr_faaa.experiment.run_groups import RunGroup, format_assignments, select_references
from flwr_faaa.experiment.run_results import create_result_row
from flwr_faaa.experiment.statistics import Estimate, estimate_mean
from flwr_faaa.results import metrics

type TextRows = list[list[str]]

_SIGNIFICANT_DIGITS = 4
_MISSING = "–"


class Comparison:
    """Groups of runs, compared by one metric.

    Args:
        groups: At least one group.
        metric_name: A numeric entry of the results; by default the task's primary metric.
        reference: From `resolve_reference`, or empty for the default of `select_references`.
    """

    def __init__(
        self, groups: Sequence[RunGroup], metric_name: str | None, reference: Mapping[str, Any]
    ) -> None:
        self.groups = groups
        self.references = select_references(groups, reference)
        if metric_name and metric_name not in self.numeric_keys:
            raise InputError(
                f"metric = {metric_name!r} is not among the runs' results, which are stored. "
                f"Choose one of: {', '.join(self.numeric_keys)}."
            )
        name = metric_name or metrics.get_primary_metric(groups[0].first_result).name
        example = next((group for group in groups if group.get_values(name).size), groups[0])
        self.metric = metrics.get_metric_spec(name, example.first_result)

    @cached_property
    def numeric_keys(self) -> list[str]:
        """The numeric entries that any result has, other than the varied settings."""
        rows = (create_result_row({}, r) for group in self.groups for r in group.results.values())
        keys = dict.fromkeys(k for row in rows for k, v in row.items() if not isinstance(v, str))
        return [key for key in keys if key not in self.groups[0].settings]

    @property
    def label_columns(self) -> list[str]:
        """The headers of the columns that identify a group."""
        return list(self.groups[0].settings) or ["runs"]

    def list_labels(self, group: RunGroup) -> list[str]:
        """The cells of `group` under `label_columns`."""
        return list(map(str, group.settings.values())) or ["all"]

    def get_simulated_suffix(self, group: RunGroup) -> str:
        """The text that follows the scores of a group with a run on a paid device."""
        return max(map(metrics.get_simulated_suffix, group.results.values()))

    def list_csv_rows(self) -> Iterator[dict[str, Any]]:
        """A row per group, unrounded and in the units of results.csv, with every other mean."""
        name = self.metric.name
        for group, reference in zip(self.groups, self.references, strict=True):
            values = group.get_values(name)
            difference = None
            if reference is not None and reference is not group:
                difference = group.estimate_difference(reference, name)
            numbers = {"seeds": len(values)} | _name_estimate_columns(name, estimate_mean(values))
            numbers[f"{name}-sd"] = _compute_deviation(values)
            numbers |= _name_estimate_columns("difference", difference)
            row = group.settings | numbers | {"reference": reference and reference.name}
            means = {key: estimate_mean(group.get_values(key)).value for key in self.numeric_keys}
            row |= {key: mean for key, mean in means.items() if key not in row}
            yield {key: None if value != value else value for key, value in row.items()}  # NaN

    def format_blocks(self) -> tuple[TextRows, TextRows, TextRows]:
        """The header, a row per group and a row per baseline, as rounded text."""
        metric, scale = self.metric, metrics.get_display_scale(self.metric)
        samples = [scale * group.get_values(metric.name) for group in self.groups]
        spec = ".2f" if metric.is_fraction else _choose_format(np.concatenate(samples))
        unit = " (points)" if metric.is_fraction else ""
        header = [*self.label_columns, "seeds", metrics.format_axis_label(metric), "sd"]
        rows = []
        for group, reference, values in zip(self.groups, self.references, samples, strict=True):
            if reference is None or reference is group:
                difference = "no reference" if reference is None else "reference"
            elif estimate := group.estimate_difference(reference, metric.name):
                difference = f"{estimate.scale_by(scale):+{spec}}"
            else:
                difference = "no seed in common" if len(values) else _MISSING
            cells = _format_statistics(values, spec, self.get_simulated_suffix(group))
            rows.append([*self.list_labels(group), *cells, difference])
        baselines = [
            [*labels, *_format_statistics(scale * values, spec), ""]
            for labels, values in self._list_baselines()
        ]
        return [[*header, f"paired difference{unit}"]], rows, baselines

    def format_rows(self) -> TextRows:
        """`format_blocks` as one table."""
        return [row for block in self.format_blocks() for row in block]

    def format_other_results(self) -> TextRows:
        """The means of the test metrics and costs that the runs have; a row per group."""
        summaries = [group.first_result for group in self.groups]
        tested = dict.fromkeys(m for s in summaries for m in metrics.list_test_metrics(s))
        columns = []
        for metric in (*tested, *metrics.COST_METRICS):
            means = np.array([estimate_mean(g.get_values(metric.name)).value for g in self.groups])
            if not np.isnan(means).all():
                spec = ".2f" if metric.is_fraction else "," + _choose_format(means)
                cells = [
                    _format_number(metrics.get_display_scale(metric) * mean, spec)
                    + (self.get_simulated_suffix(group) if metric in tested else "")
                    for group, mean in zip(self.groups, means, strict=True)
                ]
                columns.append([metrics.format_axis_label(metric), *cells])
        labels = [self.label_columns, *map(self.list_labels, self.groups)]
        return [[*first, *cells] for first, *cells in zip(labels, *columns, strict=True)]

    def _list_baselines(self) -> Iterator[tuple[list[str], np.ndarray]]:
        """Each distinct set of a baseline's scores, labelled by the settings that share it."""
        for baseline in metrics.list_baselines(self.metric):
            owners: dict[tuple, list[RunGroup]] = {}
            for group in self.groups:
                if values := tuple(group.get_values(baseline.name)):
                    owners.setdefault(values, []).append(group)
            for values, (first, *others) in owners.items():
                items = first.settings.items()
                common = {k: v for k, v in items if all(g.settings[k] == v for g in others)}
                # The first column holds the baseline's name, so its own value moves into the name.
                first_key, *other_keys = self.label_columns
                label = baseline.label
                if first_key in common:
                    label += f" ({format_assignments({first_key: common[first_key]})})"
                yield [label, *(str(common.get(key, "")) for key in other_keys)], np.array(values)


def _name_estimate_columns(name: str, estimate: Estimate | None) -> dict[str, Any]:
    return dict(zip((name, f"{name}-low", f"{name}-high"), estimate or [None] * 3, strict=True))


def _compute_deviation(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) if len(values) > 1 else math.nan


def _format_statistics(values: np.ndarray, spec: str, suffix: str = "") -> list[str]:
    mean = f"{estimate_mean(values):{spec}}{suffix}" if len(values) else _MISSING
    return [str(len(values)), mean, _format_number(_compute_deviation(values), spec)]


def _format_number(value: float, spec: str) -> str:
    return _MISSING if math.isnan(value) else format(value, spec)


def _choose_format(values: np.ndarray) -> str:
    """One number of decimals for a column, from the median of its non-zero `values`."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    exponent = math.floor(math.log10(np.median(magnitudes))) if magnitudes.size else 0
    return f".{max(0, _SIGNIFICANT_DIGITS - 1 - exponent)}f"
