"""Exact accounting for Gaussian noise, as Gaussian differential privacy (Dong, Roth and Su, 2022).

A release with sensitivity Δ and noise of standard deviation σ has μ = Δ / σ. Any adaptive sequence
of releases is exactly as private as a single one whose μ² is the sum of theirs.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

THRESHOLD_DELTA_FRACTION = 0.01
"""The fraction of a run's δ that is reserved for releasing the names of classes and categories."""

_BISECTION_STEPS = 100
_ASYMPTOTIC_TAIL = 30.0  # erfc underflows from about 38 standard deviations on


@dataclass(frozen=True)
class PrivacyCost:
    """What releases have spent, or what a budget allows.

    Attributes:
        mu_squared: The sum of (sensitivity / standard deviation)² over the releases.
        delta: The probability that a name which only one row has was released.
    """

    mu_squared: float = 0.0
    delta: float = 0.0

    @property
    def mu(self) -> float:
        return math.sqrt(self.mu_squared)

    def compute_epsilon(self, delta: float) -> float:
        """The smallest ε at which the releases together are (ε, `delta`)-private."""
        return compute_epsilon(self.mu, delta - self.delta)


def sum_costs(costs: Iterable[PrivacyCost]) -> PrivacyCost:
    """The cost of all `costs` on the same rows."""
    costs = list(costs)
    return PrivacyCost(math.fsum(c.mu_squared for c in costs), math.fsum(c.delta for c in costs))


@lru_cache
def compute_budget(epsilon: float, delta: float) -> PrivacyCost:
    """The largest cost that is (`epsilon`, `delta`)-private."""
    reserved = THRESHOLD_DELTA_FRACTION * delta
    mu = _bisect(lambda mu: compute_delta(mu, epsilon) <= delta - reserved)[0]
    return PrivacyCost(mu**2, reserved)


def compute_epsilon(mu: float, delta: float) -> float:
    """The smallest ε at which Gaussian noise with this `mu` is (ε, `delta`)-private."""
    if delta <= 0:
        return math.inf
    if mu == 0 or compute_delta(mu, 0) <= delta:
        return 0.0
    return _bisect(lambda epsilon: compute_delta(mu, epsilon) > delta)[1]


def compute_delta(mu: float, epsilon: float) -> float:
    """The exact δ(ε) of Gaussian noise with this `mu` (Balle and Wang, 2018)."""
    lower, upper = epsilon / mu - mu / 2, epsilon / mu + mu / 2
    if upper < _ASYMPTOTIC_TAIL:
        return _compute_tail(lower) - math.exp(epsilon) * _compute_tail(upper)
    # exp(ε) φ(upper) = φ(lower), and this lower bound on Mills's ratio can only overstate δ.
    mills_ratio = (1 - upper**-2 + 3 * upper**-4 - 15 * upper**-6) / upper
    return _compute_tail(lower) - math.exp(-(lower**2) / 2) / math.sqrt(math.tau) * mills_ratio


def _compute_tail(x: float) -> float:
    return math.erfc(x / math.sqrt(2)) / 2


def _bisect(is_below: Callable[[float], bool]) -> tuple[float, float]:
    """A tight interval around the positive number at which `is_below` turns false."""
    low, high = 0.0, 1.0
    while is_below(high):
        low, high = high, 2 * high
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_below(middle) else (low, middle)
    return low, high
