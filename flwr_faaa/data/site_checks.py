"""Detecting sites that record the same thing differently, from their summaries alone."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from flwr_faaa.data.names import check_class_spelling, format_names, is_decimal
from flwr_faaa.data.options import DataOptions
from flwr_faaa.data.pooling import (
    ClientMoments,
    pool_moments,
    select_moments,
    select_target_moments,
)
from flwr_faaa.data.schema import merge_schemas
from flwr_faaa.data.summary import (
    MAX_OUTLIER_FRACTION,
    MIN_GROUP_ROWS,
    MIN_ROWS_FOR_MEAN,
    DataSummary,
    resolve_task,
)
from flwr_faaa.errors import InputError

_OVERRIDE_ADVICE = "If the difference is real, set check-sites=false."
_REFERENCE_SITE_COUNT = 8  # comparing with the largest sites only keeps the time linear
_MAX_LABEL_SETS = 32
_MIN_DEVIATION_RATIO = 8
_MAX_SHARE_RATIO = 20
_MIN_RESCALING_RATIO = 1.25
_KELVIN_OFFSET = 273.15


class _LabelSkew(NamedTuple):
    """How much two sites' labels differ, which bounds how much their features may."""

    overlap: float
    """The fraction of each site's rows that can be paired with a row of the same class."""
    share_ratio: float
    """The largest factor between the sites' shares of one class."""
    min_mean_ratio: float = 1.9
    detects_conversions: bool = False
    """Whether a smaller factor counts if it fits the deviations too, as does Kelvin's offset."""


# Sites may well hold different ranges of a target, so only a large factor counts as a unit.
_TARGET_SKEW = _LabelSkew(overlap=1, share_ratio=_MAX_SHARE_RATIO, min_mean_ratio=30)


def check_sites(summaries: Mapping[str, DataSummary], options: DataOptions) -> None:
    """Raise `InputError` if sites disagree on the task, their columns, class names or units.

    Args:
        summaries: The summary of each site, by its name.
        options: `check-sites=false` turns off the two checks that rest on statistics.
    """
    names, sites = list(summaries), list(summaries.values())
    resolve_task(sites)
    descriptions = [f"site {name!r}" for name in names]
    schema = merge_schemas([site.feature_schema for site in sites], descriptions)
    if options.data_version == 1:
        return
    if options.label_text != "verbatim":
        check_class_spelling(sorted({name for site in sites for name in site.classes}))
    if not options.check_sites:
        return

    def select_features(site: DataSummary) -> ClientMoments | None:
        if schema.modality == "numbers":
            return select_moments(site, schema.find_columns(site.feature_schema, "a site"))
        is_comparable = schema.modality == "dna" or site.feature_shape == schema.feature_shape
        if site.moments is None or not is_comparable:
            return None
        return select_moments(site, np.arange(len(site.moments.mean)))

    moments = list(map(select_features, sites))
    _check_label_sets(names, sites, moments)
    if schema.modality == "numbers":
        columns = schema.columns or [str(i + 1) for i in range(schema.feature_shape[0])]
        _check_units(
            names,
            sites,
            moments,
            [f"column {name!r}" for name in columns],
            lambda *pair: _estimate_label_skew(*pair)._replace(
                detects_conversions=options.data_version > 2
            ),
        )
    _check_units(
        names,
        sites,
        list(map(select_target_moments, sites)),
        ["the target"],
        lambda *_: _TARGET_SKEW,
    )


def _check_label_sets(
    names: Sequence[str], sites: Sequence[DataSummary], moments: Sequence[ClientMoments | None]
) -> None:
    """Classes that no site has together may be different classes, or two names for one."""
    members: dict[frozenset[str], list[int]] = {}
    totals: Counter[str] = Counter()
    for index, site in enumerate(sites):
        totals.update(site.class_counts)
        if len(site.classes) > 1:
            members.setdefault(frozenset(site.classes), []).append(index)
    for first, second in combinations(list(members)[:_MAX_LABEL_SETS], 2):
        first_only, second_only = first - second, second - first
        if any(classes & first_only and classes & second_only for classes in members):
            continue
        is_alike = _have_same_distribution(
            *([moments[index] for index in members[classes]] for classes in (first, second))
        )
        if first & second:
            # A rare class is absent from a site by chance, and barely moves its moments.
            is_common = all(totals[name] >= 0.05 * totals.total() for name in first ^ second)
            is_suspect = is_common and is_alike is not False
            is_suspect &= _are_abbreviations(first_only, second_only)
        else:
            # Numbers at one site and words at the other are two codings of the same classes.
            kinds = {frozenset(map(is_decimal, classes)) for classes in (first, second)}
            is_recoded = kinds == {frozenset([True]), frozenset([False])}
            is_suspect = is_recoded or _are_abbreviations(first, second)
            is_closed = all(c <= first or c <= second or not c & (first | second) for c in members)
            is_suspect |= bool(is_alike) and is_closed and len(first) == len(second)
        if is_suspect:
            raise InputError(
                f"Site {names[members[first][0]]!r} has the classes {format_names(sorted(first))} "
                f"and site {names[members[second][0]]!r} has {format_names(sorted(second))}, "
                f"which look like other names for them. Use the same labels. {_OVERRIDE_ADVICE}"
            )


def _are_abbreviations(first: frozenset[str], second: frozenset[str]) -> bool:
    """Whether the names pair up like `ctrl` and `control`, or `tumor` and `tumour`."""

    def is_abbreviation(*pair: str) -> bool:
        short, full = sorted(pair, key=len)
        letters = iter(full)
        is_subsequence = all(letter in letters for letter in short)
        return is_subsequence and short[0] == full[0] and not any(map(str.isdigit, full))

    sorted_names = (sorted(name.casefold() for name in names) for names in (first, second))
    return len(first) == len(second) and all(map(is_abbreviation, *sorted_names))


def _have_same_distribution(
    first_sites: Sequence[ClientMoments | None], second_sites: Sequence[ClientMoments | None]
) -> bool | None:
    """Whether no feature separates the groups, as other classes would; None without moments."""
    first, second = pool_moments(first_sites), pool_moments(second_sites)
    if first is None or second is None:
        return None
    is_known = (first.value_counts > 0) & (second.value_counts > 0)
    counts = np.maximum([first.value_counts, second.value_counts], 1)
    # Half a standard deviation allows for other class proportions.
    tolerance = 0.5 + 3 * np.sqrt((1 / counts).sum(axis=0))
    deviation = np.sqrt((first.variance + second.variance) / 2)
    is_close = np.abs(first.mean - second.mean) <= tolerance * deviation
    return bool(is_known.any() and is_close[is_known].all())


def _check_units(
    names: Sequence[str],
    sites: Sequence[DataSummary],
    moments: Sequence[ClientMoments | None],
    features: Sequence[str],
    estimate_skew: Callable[[DataSummary, DataSummary], _LabelSkew],
) -> None:
    senders = [(name, site, m) for name, site, m in zip(names, sites, moments, strict=True) if m]
    senders.sort(key=lambda sender: -sender[-1].row_count)
    for index, (first_name, first_site, first) in enumerate(senders[:_REFERENCE_SITE_COUNT]):
        for name, site, second in senders[index + 1 :]:
            differs = _differ_in_units(first, second, estimate_skew(first_site, site))
            for feature in np.flatnonzero(differs)[:1]:
                moment_texts = (
                    f"{m.mean[feature]:.3g} ± {np.sqrt(m.variance[feature]):.2g}"
                    for m in (first, second)
                )
                raise InputError(
                    f"Sites {first_name!r} and {name!r} seem to use different units for "
                    f"{features[feature]}: its mean and standard deviation are "
                    f"{' and '.join(moment_texts)}. Convert one of them. {_OVERRIDE_ADVICE}"
                )


def _estimate_label_skew(first: DataSummary, second: DataSummary) -> _LabelSkew:
    if first.task == "regression":
        targets = [m for m in map(select_target_moments, (first, second)) if m]
        distance = np.ptp([m.mean[0] for m in targets] or [0])
        deviation = sum(np.sqrt(m.variance[0]) for m in targets)
        overlap = math.erfc(distance / max(deviation, 1e-300) / math.sqrt(2))  # of two Gaussians
        return _LabelSkew(overlap, 1 / max(overlap, 1 / _MAX_SHARE_RATIO))
    classes = first.class_counts.keys() | second.class_counts.keys()
    counts = np.array([[s.class_counts.get(name, 0) for name in classes] for s in (first, second)])
    row_counts = np.array([[first.row_count], [second.row_count]])
    log_ratios = np.ptp(np.log((counts + 1) / row_counts), axis=0)
    share_ratio = min(np.exp(log_ratios.max(initial=0)), _MAX_SHARE_RATIO)
    return _LabelSkew((counts / row_counts).min(axis=0).sum() if classes else 1, share_ratio)


def _differ_in_units(first: ClientMoments, second: ClientMoments, skew: _LabelSkew) -> np.ndarray:
    """For each feature, whether its scale differs by more than label skew can explain."""
    # The rows that the sites have in common may be the outliers that moments leave out.
    row_count = max(min(first.row_count, second.row_count), MIN_ROWS_FOR_MEAN)
    outlier_fraction = max(MAX_OUTLIER_FRACTION, MIN_GROUP_ROWS / row_count)
    overlap = min((skew.overlap - outlier_fraction) / (1 - outlier_fraction), 1)
    if overlap <= 0:
        return np.zeros(len(first.mean), bool)
    deviations = np.sqrt([first.variance, second.variance])
    means = np.array([first.mean, second.mean])
    sampling_error = 2 / np.sqrt(row_count)
    with np.errstate(divide="ignore", invalid="ignore"):
        log_deviation_ratio = np.log(deviations[0] / deviations[1])
        log_mean_ratio = np.log(means[0] / means[1])
        separation = np.abs(means[0] - means[1]) / deviations.sum(axis=0)
        relative_means = means / deviations
        shape_change = np.ptp(relative_means, axis=0) / (1 + np.abs(relative_means).min(axis=0))
        ratio_mismatch = np.abs(log_mean_ratio - log_deviation_ratio)

    # By Cantelli's inequality, a fraction p of a site's rows has its mean within
    # sqrt((1 - p) / p) standard deviations of the site's. Label skew cannot exceed that.
    is_separated = separation > np.sqrt((1 - overlap) / overlap) + 1 + sampling_error
    # Another unit scales mean and deviation alike. Another population rarely does.
    has_other_mean = is_separated & (np.abs(log_mean_ratio) > np.log(skew.min_mean_ratio))
    has_other_mean &= ratio_mismatch < np.log(1.6) + np.abs(log_mean_ratio) / 4
    if skew.detects_conversions:
        # The deviations must fit the means' factor better than they fit a mere shift.
        is_rescaled = ratio_mismatch < np.minimum(np.abs(log_mean_ratio) / 2, 1.5 * sampling_error)
        is_rescaled &= np.abs(log_mean_ratio) > np.log(_MIN_RESCALING_RATIO)
        is_kelvin = np.abs(np.ptp(means, axis=0) - _KELVIN_OFFSET) < deviations.sum(axis=0)
        is_kelvin &= (np.abs(means.min(axis=0)) < 100) & (np.abs(log_deviation_ratio) < np.log(2))
        has_other_mean |= is_separated & (is_rescaled | is_kelvin)
    # A widely spread feature shows its unit in the deviation, and in its mean unless that is 0.
    log_min_ratio = (
        np.log(_MIN_DEVIATION_RATIO * skew.share_ratio / overlap**2) + 2 * sampling_error
    )
    is_centered = np.abs(relative_means).max(axis=0) < 0.1 + 2 * sampling_error
    has_other_spread = np.abs(log_deviation_ratio) > log_min_ratio
    has_other_spread &= is_centered | ~(np.abs(log_mean_ratio) <= log_min_ratio)
    has_other_spread &= shape_change < 0.2 + 2 * sampling_error
    # Constant and withheld features have no scale to compare.
    has_scale = (deviations > 1e-9 * np.abs(means)).all(axis=0)
    return has_scale & (has_other_mean | has_other_spread)
