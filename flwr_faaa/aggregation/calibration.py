"""Calibrated weights: a round as a random-effects estimate, w ∝ 1 / (h / n + v).

v is the variance that a client's link adds to an angle, and h the clients' true heterogeneity.
Telemetry is a claim, so it is checked against how far each update lies from the others.
"""

import math

import numpy as np

from flwr_faaa.aggregation.updates import FIDELITY, INSTABILITY, NOISE_VARIANCE
from flwr_faaa.aggregation.weights import Cohort, Weights, compute_size_weights

_VARIANCE_FLOOR = 1e-18
_BASELINE_VARIANCE = 0.15**2  # local training alone can cause this variance
_TWO_CLIENT_BASELINE_VARIANCE = 0.35**2  # two clients have no majority
_HALF_UNIFORM_VARIANCE = np.pi**2 / 6  # half the variance of angles drawn at random
_TYPICAL_COPIES, _MIN_COPIES = 1024, 16


def compute_calibrated_weights(cohort: Cohort) -> Weights:
    """Clean links give FedAvg's weights, and noisy ones inverse-variance weights."""
    missing_telemetry = ~cohort.has_telemetry
    if missing_telemetry.all() or not (deltas := cohort.moves()).size:
        return compute_size_weights(cohort)
    weights = (
        compute_size_weights(cohort)
        if len(deltas) == 1
        else _compute_weights(cohort, deltas, missing_telemetry)
    )
    normalized_weights = weights.angles / weights.angles.sum()
    return weights._replace(
        gain=_compute_gain(deltas, normalized_weights, cohort.metric(NOISE_VARIANCE))
    )


def estimate_link_noise(cohort: Cohort) -> np.ndarray:
    """The variance that each client's link adds to an angle; 0 if no client sent telemetry."""
    reported, has_telemetry = cohort.metric(NOISE_VARIANCE), cohort.has_telemetry
    can_fit = len(reported) > 1 and cohort.has_angles and has_telemetry.any()
    if not (can_fit and np.isnan(reported).any()):
        return np.nan_to_num(reported)
    deltas = cohort.moves()
    variance = _estimate_client_variance(deltas, _compute_robust_center(deltas))
    noise = _fit_link_noise(cohort, variance)
    return np.where(has_telemetry, noise, noise.max())


def _compute_gain(
    deltas: np.ndarray, normalized_weights: np.ndarray, measured_noise: np.ndarray
) -> float:
    """Shrink the step when the mean delta is mostly link noise, as happens late in training."""
    noise = float(normalized_weights**2 @ np.nan_to_num(measured_noise))
    power = float(np.mean((normalized_weights @ deltas) ** 2))
    return (power / math.hypot(power, 2 * noise)) ** 2 if noise else 1.0


def _compute_weights(cohort: Cohort, deltas: np.ndarray, missing_telemetry: np.ndarray) -> Weights:
    sizes = cohort.sizes / cohort.sizes.mean()
    # An estimate from few angles has a larger sampling error.
    tolerance = 2 + 8 / np.sqrt(deltas.shape[1])

    center = _compute_robust_center(deltas)
    observed_variance = _estimate_client_variance(deltas, center)
    noise = _fit_link_noise(cohort, observed_variance)
    noise[missing_telemetry] = noise.max()
    heterogeneity = _estimate_heterogeneity(observed_variance, noise, sizes)

    # A link that proves noisier than claimed counts as measured, up to the cohort's worst link.
    claimed = heterogeneity / sizes + noise
    exceeds_claim = observed_variance > tolerance * claimed
    noise = np.where(exceeds_claim, np.clip(observed_variance, noise, noise.max()), noise)
    variance = heterogeneity / sizes + noise

    # Variance that neither the link nor the other clients explain is a fault of the client itself,
    # so it discounts the linear parameters too, whatever size the client claims.
    centered_variance = np.var(deltas - center, axis=1)
    explained = (
        2 * tolerance * np.maximum(variance, _estimate_typical_variance(deltas, observed_variance))
    )
    baseline = _BASELINE_VARIANCE if len(deltas) > 2 else _TWO_CLIENT_BASELINE_VARIANCE
    is_faulty = centered_variance > np.maximum(explained, baseline)
    is_faulty |= centered_variance > np.maximum(2 * tolerance * claimed, _HALF_UNIFORM_VARIANCE)
    discount = (variance / np.maximum(centered_variance, variance)) ** 2
    linear = np.where(is_faulty, discount * np.minimum(sizes, _compute_lower_median(sizes)), sizes)

    # Otherwise a client with a near-zero delta would appear precise, and stall training.
    is_inlier = ~is_faulty
    lower_bound = _estimate_residual_heterogeneity(
        deltas[is_inlier], variance[is_inlier], noise[is_inlier] * tolerance / 2, sizes[is_inlier]
    )
    variance = max(heterogeneity, lower_bound) / sizes + noise
    return Weights(1 / np.maximum(variance, is_faulty * centered_variance), linear)


def _compute_lower_median(values: np.ndarray) -> float:
    return float(np.sort(values)[(len(values) - 1) // 2])


def _compute_robust_center(deltas: np.ndarray) -> np.ndarray:
    """The median delta. A zero delta breaks a tie, which distinguishes two clients."""
    if len(deltas) % 2 == 0:
        deltas = np.vstack([deltas, np.zeros(deltas.shape[1])])
    return np.partition(deltas, len(deltas) // 2, axis=0)[len(deltas) // 2]


def _estimate_client_variance(deltas: np.ndarray, center: np.ndarray) -> np.ndarray:
    """Estimate each client's variance about the true mean delta."""
    distance = np.mean((deltas - center) ** 2, axis=1)
    weights = 1 / (
        distance + _compute_lower_median(distance) + 1e-6 * distance.max() + _VARIANCE_FLOOR
    )
    weights /= weights.sum()
    # Correct for the client's own contribution to the mean.
    observed_variance = np.mean((deltas - weights @ deltas) ** 2, axis=1) / (1 - weights)
    # A delta's noise is at most its mean square. This identifies a single clean link.
    mean_square = np.mean(deltas**2, axis=1)
    return np.where(mean_square > 0, np.minimum(observed_variance, mean_square), observed_variance)


def _estimate_typical_variance(deltas: np.ndarray, observed_variance: np.ndarray) -> float:
    """The median client's variance, or up to four times that if the deltas are large."""
    median = _compute_lower_median(observed_variance)
    return min(max(median, _compute_lower_median(np.mean(deltas**2, axis=1))), 4 * median)


def _estimate_heterogeneity(
    observed_variance: np.ndarray, noise: np.ndarray, sizes: np.ndarray
) -> float:
    """Fit ``variance - noise = h / size``, relying on the clients that are measured best."""
    level = np.maximum(observed_variance, noise)
    floor = level.min() + _VARIANCE_FLOOR
    precision = (floor / (level + floor)) ** 2
    fitted = np.sum(precision * (observed_variance - noise) / sizes) / np.sum(precision / sizes**2)
    # A small sample of angles cannot establish a heterogeneity of 0.
    return max(float(fitted), 0.1 * float(np.min(observed_variance * sizes)), _VARIANCE_FLOOR)


def _estimate_residual_heterogeneity(
    deltas: np.ndarray, variance: np.ndarray, noise: np.ndarray, sizes: np.ndarray
) -> float:
    """The h that the deltas' spread needs beyond ``noise``, by the method of moments."""
    if len(deltas) < 2:
        return 0.0
    weights = 1 / variance / np.sum(1 / variance)
    spread = weights @ np.mean((deltas - weights @ deltas) ** 2, axis=1)
    leverage = weights * (1 - weights)
    return float((spread - leverage @ noise) / (leverage @ (1 / sizes)))


def _fit_link_noise(cohort: Cohort, observed_variance: np.ndarray) -> np.ndarray:
    """Take v as reported; otherwise fit it, within what fidelity and instability allow."""
    reported = cohort.metric(NOISE_VARIANCE)
    missing = np.isnan(reported)
    if not missing.any():
        return reported
    # With contrast λ = 2F - 1, one copy of an angle has variance 2/λ² - ½.
    contrast = np.clip(2 * cohort.telemetry(FIDELITY) - 1, 0.02, 1.0)
    single_copy_variance = 2 / contrast**2
    single_copy_variance -= single_copy_variance.min()
    instability = cohort.telemetry(INSTABILITY)
    instability -= instability.min()
    lower_bound = single_copy_variance / _TYPICAL_COPIES + instability
    upper_bound = single_copy_variance / _MIN_COPIES + 1000 * instability

    # Links whose noise is too small to explain the variance measure the heterogeneity.
    typical_variance = _compute_lower_median(
        observed_variance[
            upper_bound <= max(_compute_lower_median(observed_variance), upper_bound.min())
        ]
    )
    fitted = np.clip(observed_variance - 1.5 * typical_variance, lower_bound, upper_bound)
    best_link = 0.0 if missing.all() else reported[~missing].min()
    return np.where(missing, best_link + fitted, reported)
