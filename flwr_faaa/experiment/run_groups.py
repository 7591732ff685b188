"""Runs that differ only in their seed, and the choice of the group that each is compared with."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from flwr_faaa.config.sources import normalize_keys, parse_assignment
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.run_results import LabelledResult, RunResult
from flwr_faaa.experiment.statistics import Estimate, estimate_mean
from flwr_faaa.results.metrics import get_display_scale, get_metric_spec, get_primary_metric

type Reference = Mapping[str, Any] | Sequence[str] | str
"""Values of varied keys: a mapping, or texts of the form KEY=VALUE or VALUE."""


@dataclass
class RunGroup:
    """The finished runs of one combination of settings.

    Attributes:
        settings: The values of the keys that vary between groups.
        results: Each run's result, by seed.
    """

    settings: dict[str, Any]
    results: dict[int, RunResult] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return format_assignments(self.settings) or "all runs"

    @property
    def first_result(self) -> RunResult:
        """A result from which to read what no seed changes, such as the task's metric."""
        return next(iter(self.results.values()))

    def get_values(self, key: str) -> np.ndarray:
        """The entry `key` of each result that has it, in the order of the seeds."""
        return np.array([r[key] for r in self.results.values() if r.get(key) is not None], float)

    def get_percentages(self, key: str = "accuracy") -> np.ndarray:
        """`get_values` of a fraction, in per cent."""
        return 100 * self.get_values(key)

    def get_curves(self, key: str) -> np.ndarray:
        """Shape (seeds, rounds), with NaN where a round has no value of `key`."""
        # The default number of rounds depends on the data, and so can depend on the seed.
        curves = (result["rounds"].get(key, ()) for result in self.results.values())
        return np.array(list(zip_longest(*curves)), float).reshape(-1, len(self.results)).T

    def estimate_difference(self, other: "RunGroup", key: str) -> Estimate | None:
        """The mean of `key` minus that of `other`, paired by seed; None without a common seed."""
        pairs = ((r.get(key), other.results.get(s, {}).get(key)) for s, r in self.results.items())
        differences = [a - b for a, b in pairs if a is not None and b is not None]
        return estimate_mean(differences) if differences else None

    def against(self, other: "RunGroup", metric: str | None = None) -> Estimate | None:
        """`estimate_difference` as the table shows it: in percentage points for a fraction.

        Args:
            other: The reference.
            metric: A column of results.csv; by default the task's primary metric.
        """
        key = metric or get_primary_metric(self.first_result).name
        difference = self.estimate_difference(other, key)
        scale = get_display_scale(get_metric_spec(key, self.first_result))
        return difference and difference.scale_by(scale)


def format_assignments(settings: Mapping[str, Any]) -> str:
    """`settings` as KEY=VALUE, separated by commas."""
    return ", ".join(f"{key}={value}" for key, value in settings.items())


def group_runs(runs: Sequence[LabelledResult]) -> list[RunGroup]:
    """Group the runs that did not fail by the keys that vary, other than `seed`."""
    varied_keys = _list_varied_keys([label for label, _ in runs])
    groups: dict[tuple, RunGroup] = {}
    for label, result in runs:
        values = {key: label.get(key) for key in varied_keys}
        group = groups.setdefault(tuple(values.values()), RunGroup(values))
        if "error" not in result:
            group.results[label["seed"]] = result
    return [group for group in groups.values() if group.results]


def resolve_reference(reference: Reference, labels: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """`reference` as the values that `labels` have for its keys, or raise `InputError`."""
    choices = {k: list(dict.fromkeys(each.get(k) for each in labels)) for k in _list_keys(labels)}
    varied = {key: values for key, values in choices.items() if len(values) > 1}

    def parse_item(text: str) -> tuple[str, str]:
        keys = [k for k, values in varied.items() if any(_is_match(text, v) for v in values)]
        return parse_assignment(text) if "=" in text else (keys[0] if len(keys) == 1 else "", text)

    items = [reference] if isinstance(reference, str) else reference
    expected = normalize_keys(items if isinstance(items, Mapping) else map(parse_item, items))
    for label in labels:
        if all(key in choices and _is_match(v, label.get(key)) for key, v in expected.items()):
            return {key: label.get(key) for key in expected}
    given = format_assignments(items) if isinstance(items, Mapping) else ", ".join(items)
    listing = "; ".join(f"{key}={','.join(map(str, values))}" for key, values in varied.items())
    raise InputError(
        f"reference = {given!r} selects no run. Give KEY=VALUE from the varied settings: "
        f"{listing or 'none'}."
    )


def select_references(
    groups: Sequence[RunGroup], reference: Mapping[str, Any]
) -> list[RunGroup | None]:
    """For each group, the one with the values of `reference` and otherwise equal settings.

    An empty `reference` selects the first rule, or the first group if that pairs no groups.
    """
    by_values = {tuple(group.settings.values()): group for group in groups}

    def select_by_values(values: Mapping[str, Any]) -> list[RunGroup | None]:
        return [by_values.get(tuple({**group.settings, **values}.values())) for group in groups]

    first = groups[0].settings
    if varied := {key: value for key, value in reference.items() if key in first}:
        return select_by_values(varied)
    if "rule" in first:
        selected = select_by_values({"rule": first["rule"]})
        if any(r is not None and r is not g for r, g in zip(selected, groups, strict=True)):
            return selected
    return select_by_values(first)


def _list_keys(labels: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for label in labels for key in label if key != "seed"))


def _list_varied_keys(labels: Sequence[Mapping[str, Any]]) -> list[str]:
    return [key for key in _list_keys(labels) if len({label.get(key) for label in labels}) > 1]


def _is_match(expected: Any, actual: Any) -> bool:
    """Equality of JSON values, which may be text. For options, `expected` may be a subset."""
    expected, actual = _parse_json(expected), _parse_json(actual)
    if isinstance(expected, dict) and isinstance(actual, dict):
        return expected.items() <= actual.items()
    return expected == actual and isinstance(expected, bool) == isinstance(actual, bool)


def _parse_json(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(value)
    return value
