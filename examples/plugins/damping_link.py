"""A link whose qubits undergo amplitude damping: `links=python:damping_link:DampingLink`."""

from dataclasses import dataclass

import numpy as np

from flwr_faaa.channel import transmit_qubits


@dataclass(frozen=True)
class DampingLink:
    damping: float = 0.3  # the probability that |1⟩ decays to |0⟩
    copies: int = 256
    latency: float = 1e-3  # seconds per qubit

    def __post_init__(self):
        if not 0 <= self.damping <= 1:
            raise ValueError(f"damping must be from 0 to 1, not {self.damping}")

    def transmit_phases(self, phases, rng):
        return transmit_qubits(
            phases,
            rng,
            copies=self.copies,
            sample_counts=self.sample_counts,
            sample_duration=lambda qubit_count, rng: qubit_count * self.latency,
        )

    def sample_counts(self, phases, axes, shots, rng):
        # Damping multiplies the equatorial part of the Bloch vector by √(1 - damping).
        projection = np.sqrt(1 - self.damping) * np.cos(phases - axes)
        return rng.binomial(shots, (1 + projection) / 2)
