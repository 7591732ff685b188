"""Three ways to describe a link: by its noise, by its hardware, or by recorded telemetry."""

import math
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
from pydantic import Field

from flwr_faaa.aggregation.updates import FIDELITY, INSTABILITY
from flwr_faaa.channel.base import LinkUnavailableError, Transmission
from flwr_faaa.channel.teleport import sample_aer_counts, sample_analytic_counts
from flwr_faaa.channel.transmission import transmit_qubits
from flwr_faaa.config.group import SettingsGroup

LIGHT_KM_PER_SECOND = 2e5


class TeleportationLink(SettingsGroup):
    """The base class of the built-in links, whose noise is depolarization and phase drift."""

    kind: ClassVar[str]
    """Identifies the subclass in digests."""
    copies: int = Field(ge=2, le=10**9)
    """Teleportations per angle: half are measured along X, half along Y."""
    drift: float = Field(0.0, ge=0, le=100)
    """Standard deviation, in radians, of a phase error drawn for each angle and probe batch."""
    outage: float = Field(0.0, ge=0, le=1)
    """The probability that the link is down for a round."""

    @property
    @abstractmethod
    def contrast(self) -> float:
        """λ, the factor on the Bloch vector. Without drift, the fidelity is (1 + λ) / 2."""

    @property
    def phase_error(self) -> float:
        return self.drift

    @abstractmethod
    def sample_duration(self, qubit_count: int, rng: np.random.Generator) -> float:
        """Draw the seconds that teleporting `qubit_count` qubits takes."""

    def transmit_phases(self, phases: np.ndarray, rng: np.random.Generator) -> Transmission:
        return self.teleport_phases(phases, rng, self.copies, "exact")

    def teleport_phases(
        self, phases: np.ndarray, rng: np.random.Generator, copies: int, teleportation: str
    ) -> Transmission:
        """`transmit_phases` with the given number of copies and `teleportation` setting."""
        if rng.random() < self.outage:
            raise LinkUnavailableError("the link was down")
        sampler = sample_aer_counts if teleportation == "aer" else sample_analytic_counts
        return transmit_qubits(
            phases,
            rng,
            copies=copies,
            sample_counts=partial(sampler, contrast=self.contrast),
            sample_duration=self.sample_duration,
            drift=self.phase_error,
        )


class DepolarizingLink(TeleportationLink):
    """A Bell pair with a two-qubit depolarizing error."""

    kind = "depolarizing"
    depolarizing: float = Field(ge=0, le=1)
    latency: float | None = Field(None, ge=0)
    """Mean seconds per qubit; 1 / copies by default."""

    @property
    def contrast(self) -> float:
        return 1 - self.depolarizing

    def sample_duration(self, qubit_count: int, rng: np.random.Generator) -> float:
        return float(
            rng.gamma(qubit_count, 1 / self.copies if self.latency is None else self.latency)
        )


class FiberLink(TeleportationLink):
    """Fiber with a heralding station in the middle, and a memory at each end."""

    kind = "fiber"
    length_km: float = Field(ge=0, le=500)
    attenuation: float = Field(0.2, ge=0, le=10)
    """dB per km."""
    detector_efficiency: float = Field(0.9, gt=0, le=1)
    source_rate: float = Field(1e6, gt=0)
    """Attempts per second, if the herald's round trip allows that rate."""
    memory_coherence: float = Field(1.0, gt=0)
    """Seconds in which a stored qubit's Bloch vector shrinks by a factor of e."""
    pair_fidelity: float = Field(0.98, ge=0.25, le=1)

    @property
    def success_probability(self) -> float:
        """The probability that an attempt heralds a pair: both photons must be detected."""
        transmission = 10 ** (-self.attenuation * self.length_km / 10)
        return max(transmission * self.detector_efficiency**2 / 2, 1e-300)

    @property
    def flight_seconds(self) -> float:
        return self.length_km / LIGHT_KM_PER_SECOND

    @property
    def attempt_seconds(self) -> float:
        return max(1 / self.source_rate, self.flight_seconds)

    @property
    def contrast(self) -> float:
        # The data qubit decays for a geometric number of attempts; the receiver's qubit decays
        # until the correction bits arrive.
        werner = (4 * self.pair_fidelity - 1) / 3
        decay = -math.expm1(-self.attempt_seconds / self.memory_coherence)
        storage_factor = (
            self.success_probability
            * (1 - decay)
            / (decay + self.success_probability * (1 - decay))
        )
        return werner * storage_factor * math.exp(-self.flight_seconds / self.memory_coherence)

    def sample_duration(self, qubit_count: int, rng: np.random.Generator) -> float:
        # A negative binomial, drawn as its gamma-Poisson mixture so that huge counts stay in range.
        failures = rng.gamma(qubit_count, (1 - self.success_probability) / self.success_probability)
        attempts = qubit_count + (rng.poisson(failures) if failures < 1e15 else failures)
        return float(attempts * self.attempt_seconds + qubit_count * self.flight_seconds)


class RecordedLink(TeleportationLink):
    """The link that would have given one row of recorded telemetry."""

    kind = "recorded"
    copies: int = Field(1024, ge=2, le=10**9)
    fidelity: float = Field(ge=0, le=1)
    latency: float = Field(0.0, ge=0)
    instability: float = Field(0.0, ge=0, le=0.25)

    @property
    def phase_error(self) -> float:
        # Drift s adds about s⁴/8 to the fidelity's variance, up to what the infidelity allows.
        excess = self.instability - self.fidelity * (1 - self.fidelity) / self.copies
        max_drift = math.sqrt(-2 * math.log(max(2 * self.fidelity - 1, 1e-3)))
        return min((8 * max(excess, 0.0)) ** 0.25, abs(max_drift))

    @property
    def contrast(self) -> float:
        return min(1.0, max(2 * self.fidelity - 1, 0.0) * math.exp(self.phase_error**2 / 2))

    def sample_duration(self, qubit_count: int, rng: np.random.Generator) -> float:
        return qubit_count * self.latency

    def teleport_phases(
        self, phases: np.ndarray, rng: np.random.Generator, copies: int, teleportation: str
    ) -> Transmission:
        result = super().teleport_phases(phases, rng, copies, teleportation)
        recorded = {FIDELITY: self.fidelity, INSTABILITY: self.instability}
        return replace(result, telemetry={**result.telemetry, **recorded})
