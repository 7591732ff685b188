"""The extension interfaces of the uplink."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np


class LinkUnavailableError(ConnectionError):
    """The link transmits nothing in this round, so the client is left out."""


@dataclass(frozen=True)
class Transmission:
    """The result of one round on one link.

    Attributes:
        phases: The phases as the server receives them, in radians, of shape (angles,).
        telemetry: Metrics for the reply, such as `fidelity` and `noise-variance`.
        duration: Simulated seconds, which count towards `round-deadline`.
    """

    phases: np.ndarray
    telemetry: Mapping[str, float] = field(default_factory=dict)
    duration: float = 0.0


class Link(Protocol):
    """A channel from a client to the server. It keeps no state between calls."""

    def transmit_phases(self, phases: np.ndarray, rng: np.random.Generator) -> Transmission:
        """Transmit `phases`, of shape (angles,) and in (-π, π], or raise `LinkUnavailableError`.

        `rng` is seeded by the run, the client and the round, and must be the only randomness.
        """


class Topology(Protocol):
    """Which link each client has in each round."""

    def get_link(self, client_index: int, server_round: int) -> Link | None:
        """The link, or None for a noiseless classical channel. Rounds start at 1, clients at 0."""

    def compute_digest(self) -> str:
        """Text that changes with the links, and is the same in every process."""


@dataclass(frozen=True)
class EncodedAngles:
    """Angles as phases.

    Attributes:
        phases: In (-π, π], of shape (angles,).
        decode: Maps the received phases back to angles.
        gain: The factor by which `decode` reduces a phase error.
    """

    phases: np.ndarray
    decode: Callable[[np.ndarray], np.ndarray]
    gain: float = 1.0


class AngleCodec(Protocol):
    """How trained angles become phases: the `uplink` setting."""

    def encode_angles(
        self, angles: np.ndarray, base: np.ndarray, periods: np.ndarray
    ) -> EncodedAngles:
        """Encode the trained `angles`, given the global model `base`. Shapes are (angles,)."""
