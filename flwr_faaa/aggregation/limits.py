"""Checks that reduce the weight of a faulty client.

Under label skew, honest updates differ widely and sum to zero at the optimum, so distance from
the other updates is no evidence of a fault. Each check uses a quantity that skew leaves alone.
A check abstains where its premise does not hold.
Each returns a factor from 0 to 1 for every client, of shape (clients,).
"""

import numpy as np

from flwr_faaa.aggregation.angles import TWO_PI, compute_wrapped_delta, iter_delta_blocks
from flwr_faaa.aggregation.history import DECAY, ClientHistory
from flwr_faaa.aggregation.updates import MAX_MAGNITUDE, STALENESS
from flwr_faaa.aggregation.weights import Cohort

GLOBAL_ACCURACY, GLOBAL_LOSS, CLASS_SHARE = "global-accuracy", "global-loss", "class-share"
MINORITY_SHARE = "minority-share"
"""The fraction of a client's rows outside its largest class, if it trains until it fits them."""
ACCURACY_ROWS = 100
"""The largest number of rows on which a client measures `global-accuracy` and `global-loss`."""
MIN_CLIENTS = 3
"""A median of fewer clients cannot identify the outlier."""

_MAX_COUNT_RATIO = 1e4
_MIN_SIZE_BOUND, _BALANCE_MARGIN = 4.0, 1.5
_MAX_LOSS_FACTOR, _ORDINARY_LOSS_RATIO = 3.0, 4.0
_MIN_MINORITY_SHARE = 0.05
_CONVERGED_CHANGE_FACTOR, _NO_REFERENCE_FACTOR = 1.5, 10.0
_NOISE_DEVIATIONS, _SLOPE_NOISE_DEVIATIONS = 5.0, 3.0
_MAX_CHANGE_RATIO = 3.0
_MIN_DIRECTION_ROUNDS, _DESCENT_SCORE = 4, 0.25
_MIN_CONFLICT_ROUNDS, _CONFLICT_SIGNIFICANCE = 3, 0.01
_EXCLUDED = 0.01


def compute_upper_median(values: np.ndarray) -> float:
    return float(np.sort(values)[len(values) // 2])


def _compute_bound_factors(values: np.ndarray, bounds: np.ndarray | float) -> np.ndarray:
    """1 within the bound. Beyond it, value × factor falls again, so gross outliers vanish."""
    ratios = np.divide(bounds, values, out=np.ones(len(values)), where=values > bounds)
    return np.maximum(ratios, 1e-120) ** 2


def _compute_tolerance(records: np.ndarray) -> float:
    """The size of a delta with few parameters varies widely by chance."""
    return 1 + 8 / max(1, int(records["delta"].shape[1]))


def _compute_row_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", first, second))


def _compute_ratios(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """The quotients, and 0 where the denominator is not positive."""
    zeros = np.zeros(len(denominators))
    return np.asarray(np.divide(numerators, denominators, out=zeros, where=denominators > 0))


def _compute_class_factors(
    values: np.ndarray, minority_shares: np.ndarray, margin: float = 1.0
) -> np.ndarray:
    """The factor on the median of `values` that gives each client's reference.

    A client that trains until it fits its rows hardly moves if they have about one class. So if
    most clients train that way, those with several classes are compared with each other.
    """
    median = compute_upper_median(values)
    if 2 * np.isnan(minority_shares).sum() >= len(values) or not median:
        return np.ones(len(values))
    mixed = np.sort(values[minority_shares >= _MIN_MINORITY_SHARE])
    factor = _NO_REFERENCE_FACTOR
    if len(mixed) >= 2:
        factor = margin * max(1, mixed[(len(mixed) - 1) // 2] / median)
    return np.where(minority_shares > 0, factor, margin)


def limit_counts(sizes: np.ndarray) -> np.ndarray:
    """Return the example counts, with an implausibly large one replaced by the next largest."""
    if len(sizes) < MIN_CLIENTS:
        return sizes
    *others, largest = np.sort(sizes)
    return np.minimum(sizes, others[-1]) if largest > _MAX_COUNT_RATIO * sum(others) else sizes


def check_size(
    cohort: Cohort, records: np.ndarray, history: ClientHistory, noise: np.ndarray
) -> np.ndarray:
    """Bound each client's largest delta by a multiple of the median client's.

    A client with the share s that alone holds a class must balance all others, which takes
    (1 - s) / s times their delta. The median shrinks as most clients' rows are fitted, but a
    client that the model then misfits has as large a gradient as at the start. So the reference
    is at least the initial one.
    """
    shares = cohort.sizes / cohort.sizes.sum()
    angle_sizes, linear_sizes = _compute_largest_deltas(cohort)
    reference = DECAY * compute_upper_median(records["reference_size"])
    multiples = np.maximum(_MIN_SIZE_BOUND, _BALANCE_MARGIN * (1 - shares) / shares)
    if len(shares) >= MIN_CLIENTS:
        largest = np.maximum(angle_sizes, linear_sizes)
        reference = max(reference, compute_upper_median(largest))
        multiples *= _compute_class_factors(largest, cohort.metric(MINORITY_SHARE))
    records["reference_size"] = reference
    history.initial_size = history.initial_size or reference
    reference = max(reference, history.initial_size)
    if not reference:
        return np.ones(len(shares))
    sizes = np.maximum(angle_sizes - _NOISE_DEVIATIONS * np.sqrt(noise), linear_sizes)
    # The gradient of a smooth loss is bounded in proportion to the loss's square root.
    multiples *= np.clip(np.sqrt(_compute_loss_ratios(records)), 1, _MAX_LOSS_FACTOR)
    return _compute_bound_factors(sizes, reference * multiples * _compute_tolerance(records))


def _compute_loss_ratios(records: np.ndarray) -> np.ndarray:
    """Each client's `global-loss` over the median, or 0 without losses."""
    median = compute_upper_median(records["loss"])
    return np.asarray(records["loss"] / max(median, 1e-100) * (median > 0))


def _compute_largest_deltas(cohort: Cohort) -> np.ndarray:
    """Shape (2, clients): over the angles, in radians of phase, and over the linear parameters."""
    largest = np.zeros((2, len(cohort.updates)))
    for name, base in cohort.model.items():
        if base.dtype.kind != "f":
            continue
        is_angle = np.isfinite(cohort.periods[name])
        for result, mask in zip(largest, (is_angle, ~is_angle), strict=True):
            if not mask.any():
                continue
            index = slice(None) if mask.all() else np.flatnonzero(mask)
            values = [update.arrays[name].ravel()[index] for update in cohort.updates]
            scale = TWO_PI / cohort.periods[name][index]
            needs_scaling = mask is is_angle and (scale != 1).any()
            for rows, deltas in iter_delta_blocks(values, base.ravel()[index].astype(float)):
                if needs_scaling:
                    deltas *= scale
                sizes = np.maximum(deltas.max(axis=1), -deltas.min(axis=1))
                if mask is is_angle and sizes.max() > np.pi:
                    sizes = np.pi - np.abs(np.fmod(np.abs(deltas), TWO_PI) - np.pi).min(axis=1)
                result[rows] = np.maximum(result[rows], sizes)
    return largest


def record_changes(
    cohort: Cohort,
    records: np.ndarray,
    sample: tuple[np.ndarray, np.ndarray, np.ndarray],
    noise: np.ndarray,
) -> None:
    """Accumulate how each client's delta has changed with the global model.

    Args:
        cohort: The round's updates.
        records: The clients' records, which are updated in place.
        sample: The result of `sample_parameters`.
        noise: The variance that each client's link adds to an angle.
    """
    model, periods, deltas = sample
    is_current = ~(cohort.metric(STALENESS) > 0)  # a stale update belongs to an unknown model
    round_count = records["round_count"] * is_current
    delta_change = deltas - records["delta"]
    model_change = compute_wrapped_delta(records["model"], model, periods)

    energy = _compute_row_products(delta_change, delta_change)
    angle_scale = np.sum((periods[np.isfinite(periods)] / TWO_PI) ** 2)
    pair_noise = noise + records["noise_variance"]
    # Negative terms are kept, so that the errors of the noise estimates cancel in the sum.
    excess = energy - 3 * angle_scale * pair_noise
    sums = {"change_energy": energy, "excess_change_energy": excess}
    _accumulate(records, sums, round_count >= 1)

    # Second differences keep the oscillation along directions of large positive curvature, and
    # remove the slow drift along which a circuit's loss can be concave.
    first = delta_change - records["delta_change"]
    second = model_change - records["model_change"]
    norms = [np.sqrt(_compute_row_products(each, each)) for each in (first, second)]
    sums = {"response": -_compute_row_products(first, second), "response_norm": norms[0] * norms[1]}
    _accumulate(records, sums, round_count >= 2)

    # By the trapezoid rule, the loss falls in proportion to the sum of the two slopes along the
    # model's change. Where they differ, the rule is inexact, and only `slope_energy` grows.
    loss = _read_metric(cohort, GLOBAL_LOSS, MAX_MAGNITUDE)
    slopes = [_compute_row_products(each, model_change) for each in (records["delta"], deltas)]
    decrease = np.nan_to_num(records["loss"] - loss)
    slope_noise = _SLOPE_NOISE_DEVIATIONS**2 * pair_noise
    slope_noise *= _compute_row_products(model_change, model_change)
    # A fault can make a slope's square overflow, which leaves the loss's score at 0.
    with np.errstate(over="ignore"):
        slope_energy = np.minimum(2 * (slopes[0] ** 2 + slopes[1] ** 2) + slope_noise, 1e300)
    sums = {"loss_agreement": (slopes[0] + slopes[1]) * decrease, "slope_energy": slope_energy}
    has_losses = (round_count >= 1) & (records["loss"] > 0) & (loss > 0)
    _accumulate(records, sums | {"loss_change_energy": decrease**2}, has_losses)

    records["loss"] = np.nan_to_num(loss)
    records["delta"], records["delta_change"] = deltas, delta_change
    records["model"], records["model_change"] = model, model_change
    records["noise_variance"], records["round_count"] = noise, (round_count + 1) * is_current


def _accumulate(records: np.ndarray, terms: dict[str, np.ndarray], is_valid: np.ndarray) -> None:
    for name, term in terms.items():
        records[name] = DECAY * records[name] + is_valid * term


def check_scale(cohort: Cohort, records: np.ndarray, participation: float) -> np.ndarray:
    """Bound how much a client's delta changes between rounds, which labels hardly affect."""
    sizes, is_known = cohort.sizes, records["change_energy"] > 0
    if is_known.sum() < MIN_CLIENTS:
        return np.ones(len(sizes))
    # The sampling variance of a small client's delta is inversely proportional to its size.
    excess = records["excess_change_energy"] * np.minimum(1, sizes / compute_upper_median(sizes))
    changes = np.sqrt(records["change_energy"][is_known])
    # With sampling, each client's sum covers other changes of the model.
    reference = compute_upper_median(changes) / np.sqrt(participation)
    bounds = np.full(len(sizes), _MAX_CHANGE_RATIO * _compute_tolerance(records) * reference)
    minority_shares = cohort.metric(MINORITY_SHARE)[is_known]
    bounds[is_known] *= _compute_class_factors(changes, minority_shares, _CONVERGED_CHANGE_FACTOR)
    # Cross-entropy's curvature vanishes with the loss, so a well-fitted delta hardly changes.
    bounds *= np.clip(_compute_loss_ratios(records) / _ORDINARY_LOSS_RATIO, 1, _NO_REFERENCE_FACTOR)
    return _compute_bound_factors(np.sqrt(np.maximum(excess, 0)), bounds)


def compute_descent_scores(records: np.ndarray) -> np.ndarray:
    """From -1 for a client that ascends its loss to 1 for one that descends it.

    The score is the mean of two cosines: between the changes of a client's delta and of the
    model, negated, and between its slopes and the decrease of its `global-loss`. Concave regions
    reverse the first and oscillation the second, so an honest client seldom fails both.
    """
    response = _compute_ratios(records["response"], records["response_norm"])
    norm = np.sqrt(records["slope_energy"]) * np.sqrt(records["loss_change_energy"])
    return (response + _compute_ratios(records["loss_agreement"], norm)) / np.where(norm > 0, 2, 1)


def check_direction(records: np.ndarray) -> np.ndarray:
    """Find clients that clearly ascend, provided that the median client clearly descends."""
    is_known = (records["round_count"] >= _MIN_DIRECTION_ROUNDS) & (records["response_norm"] > 0)
    scores = compute_descent_scores(records)
    if is_known.sum() < MIN_CLIENTS or compute_upper_median(scores[is_known]) < _DESCENT_SCORE:
        return np.ones(len(records))
    is_reversed = scores < -_DESCENT_SCORE * _compute_tolerance(records)
    return np.where(is_known & is_reversed, _EXCLUDED, 1.0)


def check_labels(cohort: Cohort, records: np.ndarray, participation: float) -> np.ndarray:
    """Find clients with more errors than any recall of the classes can explain.

    Under label skew alone, a class has the same recall everywhere, so its errors fall on the
    clients in proportion to their shares of it.

    Args:
        cohort: The round's updates.
        records: The clients' records, which are updated in place.
        participation: The fraction of all clients that `cohort` holds.
    """
    accuracy = _read_metric(cohort, GLOBAL_ACCURACY, 1)
    class_share = cohort.metric(CLASS_SHARE)
    is_known = ~np.isnan(accuracy) & (class_share >= 0)
    if is_known.sum() < MIN_CLIENTS:
        return np.ones(len(accuracy))
    previous = np.where(records["round_count"] > 1, records["mean_accuracy"], accuracy)
    records["mean_accuracy"] = mean = np.where(is_known, (previous + accuracy) / 2, 0)
    is_conflict = is_known & (mean < compute_upper_median(mean[is_known]) / 2)
    # The other clients hold at least this share of every class.
    other_share = participation * is_known.mean() - class_share[is_conflict].sum()
    if other_share <= 0:
        is_conflict[:] = False
    elif is_conflict.any():
        sizes, is_other = cohort.sizes[is_conflict], is_known & ~is_conflict
        other_errors = cohort.sizes[is_other] @ (1 - mean[is_other])
        # Rule of three: a sample can miss the errors on a few rows, which a small share magnifies.
        missed_errors = 3 * max(1, cohort.sizes[is_other].max() / ACCURACY_ROWS)
        explained = (other_errors + missed_errors) * class_share[is_conflict] / other_share / sizes
        explained = np.maximum(explained, other_errors / cohort.sizes[is_other].sum())
        p_values = _bound_binomial_tail(
            1 - mean[is_conflict], explained, np.minimum(sizes, ACCURACY_ROWS)
        )
        is_conflict[is_conflict] = p_values < _CONFLICT_SIGNIFICANCE / is_known.sum()
    records["conflict_count"] = (records["conflict_count"] + 1) * is_conflict
    # A sample can lack the other holders of a class by chance, but not many samples in a row.
    is_persistent = records["conflict_count"] >= _MIN_CONFLICT_ROUNDS / participation
    return np.where(is_persistent, _EXCLUDED, 1.0)


def _bound_binomial_tail(
    observed: np.ndarray, expected: np.ndarray, trial_counts: np.ndarray
) -> np.ndarray:
    """Chernoff's bound on the probability of at least the `observed` rate."""
    p, q = np.clip([np.maximum(observed, expected), expected], 1e-9, 1 - 1e-9)
    return np.asarray(
        np.exp(-trial_counts * (p * np.log(p / q) + (1 - p) * np.log((1 - p) / (1 - q))))
    )


def _read_metric(cohort: Cohort, key: str, maximum: float) -> np.ndarray:
    """NaN where the metric is missing, or not from 0 to `maximum`."""
    values = cohort.metric(key)
    return np.where((values >= 0) & (values <= maximum), values, np.nan)
