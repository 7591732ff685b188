"""Client weights: the paper's Eq. (1) and the poster's rules."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from flwr_faaa.aggregation.angles import TWO_PI, wrap_angle
from flwr_faaa.aggregation.periods import Arrays
from flwr_faaa.aggregation.updates import (
    FIDELITY,
    INSTABILITY,
    LATENCY,
    TELEMETRY,
    ClientUpdate,
    to_float_or_nan,
)
from flwr_faaa.errors import InputError

ACCURACY = "accuracy"
_ANGLE_SAMPLE_SIZE = 128  # estimates a client's variance to about 12 %


@dataclass(frozen=True)
class Cohort:
    """The valid replies of a round: the argument of a `weigher`.

    Attributes:
        updates: The replies. Every per-client array below is in this order.
        model: The global model that they started from, by array name.
        periods: By array name, the flat array of periods, with `inf` where linear.
    """

    updates: Sequence[ClientUpdate]
    model: Arrays
    periods: Arrays
    _columns: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def sizes(self) -> np.ndarray:
        """The example counts, of shape (clients,)."""
        return np.array([update.num_examples for update in self.updates], dtype=np.float64)

    @cached_property
    def has_angles(self) -> bool:
        return any(np.isfinite(periods).any() for periods in self.periods.values())

    @cached_property
    def has_telemetry(self) -> np.ndarray:
        """Whether each client sent any link metric, of shape (clients,)."""
        return np.logical_or.reduce([~np.isnan(self.metric(key)) for key in TELEMETRY])

    def key_by_client(self, values: np.ndarray) -> dict[str, float]:
        """Map each client's id to its entry in `values`, of shape (clients,)."""
        return dict(zip((update.client for update in self.updates), values.tolist(), strict=True))

    def metric(self, key: str) -> np.ndarray:
        """Each client's value of the metric `key`, of shape (clients,); NaN where missing."""
        if key not in self._columns:
            values = [to_float_or_nan(u.metrics.get(key, math.nan)) for u in self.updates]
            self._columns[key] = np.array(values)
        return self._columns[key].copy()

    def telemetry(self, key: str) -> np.ndarray:
        """`metric(key)`, with the cohort's worst value where missing, or the ideal if all are."""
        values = self.metric(key)
        is_missing = np.isnan(values)
        if key == FIDELITY:
            return np.where(is_missing, values[~is_missing].min(initial=1.0), values)
        return np.where(is_missing, values[~is_missing].max(initial=0.0), values)

    def moves(self) -> np.ndarray:
        """The wrapped deltas of a sample of the angles, in radians: shape (clients, sample)."""
        return self._sampled_phases.copy()

    @cached_property
    def _sampled_phases(self) -> np.ndarray:
        angles = {name: np.flatnonzero(np.isfinite(p)) for name, p in self.periods.items()}
        stride = max(1, math.ceil(sum(map(len, angles.values())) / _ANGLE_SAMPLE_SIZE))
        columns = [np.empty((len(self.updates), 0))]
        for name, index in angles.items():
            if len(index := index[::stride]):
                values = np.array([u.arrays[name].take(index) for u in self.updates], np.float64)
                scale = TWO_PI / self.periods[name][index]
                columns.append(wrap_angle((values - self.model[name].take(index)) * scale))
        return np.hstack(columns)


class Weights(NamedTuple):
    """Unnormalized weights, of shape (clients,), for the angles and the linear parameters."""

    angles: np.ndarray
    linear: np.ndarray
    gain: float = 1.0
    """The factor on the angles' step."""
    limited: Mapping[str, str] = {}
    """By client id, why the client's weight was reduced as that of a faulty one."""


WeightFunction = Callable[[Cohort], Weights]


@dataclass(frozen=True)
class PowerLawWeights:
    """Eq. (1): w ∝ |D| F^α / ((τ + ε)^γ (σ² + ε)^δ), computed in log space."""

    alpha: float = 1.0
    gamma: float = 1.0
    delta: float = 1.0
    epsilon: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 <= to_float_or_nan(value) < 1e100:
                raise InputError(f"{name} must be a finite number of at least 0, not {value!r}.")

    def __call__(self, cohort: Cohort) -> Weights:
        log_weights = np.log(cohort.sizes)
        for exponent, values in (
            (self.alpha, cohort.telemetry(FIDELITY)),
            (-self.gamma, self._add_epsilon(cohort.telemetry(LATENCY))),
            (-self.delta, self._add_epsilon(cohort.telemetry(INSTABILITY))),
        ):
            term = np.log(np.maximum(values, np.finfo(np.float64).tiny))
            log_weights += exponent * (term - term.max())
        weights = np.exp(log_weights - log_weights.max())
        return Weights(weights, weights)

    def _add_epsilon(self, values: np.ndarray) -> np.ndarray:
        if self.epsilon is not None:
            return values + self.epsilon
        # An ε on the quantity's own scale: units cancel, and a single zero cannot dominate.
        return values + (np.median(values) or values.mean())


def compute_size_weights(cohort: Cohort) -> Weights:
    """FedAvg's weights."""
    return Weights(cohort.sizes, cohort.sizes)


def compute_uniform_weights(cohort: Cohort) -> Weights:
    """The poster's plain mean."""
    ones = np.ones(len(cohort.updates))
    return Weights(ones, ones)


def compute_accuracy_weights(cohort: Cohort) -> Weights:
    """The clients' `accuracy` metrics, scaled to [0.1, 1]; a missing one gives 0.1."""
    accuracy = cohort.metric(ACCURACY)
    known = accuracy[np.isfinite(accuracy)]
    if not known.size or known.min() == known.max():
        return compute_uniform_weights(cohort)
    scaled = (accuracy - known.min()) / (known.max() - known.min())
    weights = 0.1 + 0.9 * np.where(np.isfinite(scaled), scaled, 0.0)
    return Weights(weights, weights)


def compute_best_pick_weights(cohort: Cohort) -> Weights:
    """The accuracy weights of at least 0.5; the other clients get none."""
    weights = compute_accuracy_weights(cohort).angles
    weights_above_threshold = np.where(weights >= 0.5, weights, 0.0)
    return Weights(weights_above_threshold, weights_above_threshold)
