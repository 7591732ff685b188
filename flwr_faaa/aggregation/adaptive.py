"""The default weights: calibrated in each round, and corrected by each client's history."""

from dataclasses import replace

import numpy as np

from flwr_faaa.aggregation import limits
from flwr_faaa.aggregation.calibration import compute_calibrated_weights, estimate_link_noise
from flwr_faaa.aggregation.history import DECAY, ClientHistory, sample_parameters
from flwr_faaa.aggregation.weights import Cohort, Weights, compute_size_weights

_REPORTED_FACTOR = 0.5
_COUNT = "its example count is implausibly large"
_SIZE = "its update is far larger than the other clients'"
_SCALE = "its update varies far more than the other clients'"
_DIRECTION = "its update has the opposite sign to a descent step"
_LABELS = "its labels contradict the other clients'"


class AdaptiveWeights:
    """A stateful `WeightFunction`.

    Link noise averages out over rounds, and a difference in data does not. So a client that the
    calibrated weights discount regains its share of the examples as far as its residual persists.
    The checks in `limits` then reduce the weights of faulty clients.
    """

    def __init__(self, history: ClientHistory) -> None:
        self.history = history

    def __repr__(self) -> str:
        return "adaptive"

    def __call__(self, cohort: Cohort) -> Weights:
        if not cohort.has_angles and not cohort.has_telemetry.any():
            return compute_size_weights(cohort)
        sizes = limits.limit_counts(cohort.sizes)
        checks = {_COUNT: sizes / cohort.sizes}
        if sizes is not cohort.sizes:
            pairs = zip(cohort.updates, sizes.tolist(), strict=True)
            cohort = replace(cohort, updates=[replace(u, num_examples=n) for u, n in pairs])

        sample, phases = sample_parameters(cohort), cohort.moves()
        records = self.history.read_records(cohort, len(sample[0]), phases.shape[1])
        noise = estimate_link_noise(cohort)
        limits.record_changes(cohort, records, sample, noise)
        participation = len(sizes) / max(len(sizes), self.history.client_count)
        faults = {
            _SIZE: limits.check_size(cohort, records, self.history, noise),
            _SCALE: limits.check_scale(cohort, records, participation),
            _DIRECTION: limits.check_direction(records),
            _LABELS: limits.check_labels(cohort, records, participation),
        }
        factors = np.minimum.reduce(list(faults.values()))

        calibrated = compute_calibrated_weights(cohort)
        persistence = _update_persistence(records, phases, calibrated.angles * factors)
        self.history.write_records(cohort, records)
        angles = sizes * factors * _restore(calibrated.angles / sizes, persistence)
        linear = sizes * factors * _restore(calibrated.linear / sizes, persistence)
        gain = calibrated.gain + (1 - calibrated.gain) * (angles @ persistence) / angles.sum()
        return Weights(angles, linear, float(gain), _describe_limits(cohort, checks | faults))


def _update_persistence(records: np.ndarray, phases: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The fraction of each client's summed residuals that independent noise does not explain."""
    angle_count = phases.shape[1]
    if not angle_count:
        return np.zeros(len(phases))
    residuals = phases - weights @ phases / weights.sum()
    records["residual_sum"] = DECAY * records["residual_sum"] + residuals
    energy = DECAY**2 * records["residual_energy"] + np.mean(residuals**2, axis=1)
    records["residual_energy"] = energy
    # For independent residuals, the sum's mean square is `energy`, within this sampling error.
    expected = (1 + 4 / np.sqrt(angle_count)) * energy
    signal = np.maximum(np.mean(records["residual_sum"] ** 2, axis=1) - expected, 0)
    return signal / np.maximum(signal + energy, np.finfo(float).tiny)


def _restore(weights_per_example: np.ndarray, persistence: np.ndarray) -> np.ndarray:
    relative = weights_per_example / weights_per_example.max()
    return relative + persistence * (1 - relative)


def _describe_limits(cohort: Cohort, checks: dict[str, np.ndarray]) -> dict[str, str]:
    reasons, table = list(checks), np.array(list(checks.values()))
    return {
        cohort.updates[index].client: reasons[table[:, index].argmin()]
        for index in np.flatnonzero(table.min(axis=0) < _REPORTED_FACTOR).tolist()
    }
