"""Clipping and Gaussian noise."""

import hashlib
import hmac
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike


class GaussianMechanism:
    """The noise of one reply.

    It is a function of `key` and of the exact values. So a repeated request gets the same reply,
    which reveals nothing new, and two different values never get noise that would cancel.

    Args:
        key: A secret that also depends on everything in the request.
    """

    def __init__(self, key: bytes) -> None:
        self._state = hmac.new(key, digestmod=hashlib.sha256)

    @property
    def release_id(self) -> str:
        """Equal for two mechanisms only if they have returned the same. It reveals no noise."""
        return hashlib.sha256(self._state.digest()).hexdigest()[:32]

    def add_noise(self, values: ArrayLike, deviation: float) -> np.ndarray:
        """`values` plus independent Gaussian noise with the standard deviation `deviation`."""
        exact = np.asarray(values, np.float64)
        self._state.update(np.append(exact, deviation))
        rng = np.random.default_rng(int.from_bytes(self._state.digest()))
        return exact + rng.normal(0, deviation, exact.shape)

    def release_counts(
        self, counts: Mapping[str, int], deviation: float, delta: float
    ) -> dict[str, int]:
        """The noisy counts above a threshold that a count of 1 passes with probability `delta`."""
        names = sorted(name for name, count in counts.items() if count)
        noisy = self.add_noise([counts[name] for name in names], deviation).tolist()
        threshold = compute_threshold(deviation, delta)
        return {name: round(n) for name, n in zip(names, noisy, strict=True) if n > threshold}


def compute_threshold(deviation: float, delta: float) -> float:
    """What 1 plus noise with this `deviation` exceeds with probability `delta`."""
    return 1 - NormalDist(0, deviation).inv_cdf(delta)


def sum_clipped_rows(rows: np.ndarray, max_norm: float) -> np.ndarray:
    """The sum over `rows`, of shape (rows, size), each scaled down to at most `max_norm`.

    A row without a finite norm counts as zero.
    """
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if not (is_finite := np.isfinite(norms)).all():
        rows, norms = rows[is_finite], norms[is_finite]
    return (max_norm / np.maximum(norms, max_norm)) @ rows
