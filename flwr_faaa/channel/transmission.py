"""Phase estimation from counts, with probe states that measure the link's telemetry."""

from collections.abc import Callable

import numpy as np

from flwr_faaa.aggregation.angles import wrap_angle
from flwr_faaa.aggregation.updates import FIDELITY, INSTABILITY, LATENCY, NOISE_VARIANCE, TELEMETRY
from flwr_faaa.channel.base import Transmission
from flwr_faaa.errors import InputError

BELL_PAIRS, LINK_SECONDS = "bell-pairs", "link-seconds"
CLASSICAL_TELEMETRY = dict.fromkeys((*TELEMETRY, BELL_PAIRS, LINK_SECONDS), 0.0) | {FIDELITY: 1.0}
FIDELITY_PROBE_COUNT = 16
NOISE_PROBE_COUNT = 32

CountSampler = Callable[[np.ndarray, np.ndarray, np.ndarray, np.random.Generator], np.ndarray]
DurationSampler = Callable[[int, np.random.Generator], float]


def transmit_qubits(
    phases: np.ndarray,
    rng: np.random.Generator,
    *,
    copies: int,
    sample_counts: CountSampler,
    sample_duration: DurationSampler = lambda qubit_count, rng: 0.0,
    drift: float = 0.0,
) -> Transmission:
    """Send each phase φ as `copies` qubits (|0⟩ + e^{iφ}|1⟩)/√2, and estimate it from the counts.

    Noise probes are known phases, which are estimated like the others. Fidelity probes are
    measured along the state that was sent.

    Args:
        phases: Radians, of shape (angles,).
        rng: The source of all randomness.
        copies: Qubits per phase, at least 2. Half are measured along X and half along Y.
        sample_counts: `(phases, axes, shots, rng)`, with three arrays of shape (states,), returns
            how many of each state's `shots` are found along the equatorial direction `axes`.
        sample_duration: `(qubit_count, rng)` returns the seconds that so many qubits take.
        drift: The standard deviation, in radians, of a phase error drawn for each state.

    Returns:
        The estimates, in (-π, π], with all five telemetry metrics and the duration.
    """
    if copies < 2:
        raise InputError(f"copies must be at least 2, not {copies!r}.")
    probes = rng.uniform(-np.pi, np.pi, NOISE_PROBE_COUNT + FIDELITY_PROBE_COUNT)
    sent = np.concatenate([phases, probes])
    drifted = sent + rng.normal(0, drift, len(sent))
    count = len(phases) + NOISE_PROBE_COUNT
    x_shots = copies // 2
    shots = np.repeat([x_shots, copies - x_shots, copies], [count, count, FIDELITY_PROBE_COUNT])
    axes = np.concatenate([np.zeros(count), np.full(count, np.pi / 2), sent[count:]])
    states = np.concatenate([drifted[:count], drifted])
    frequencies = sample_counts(states, axes, shots, rng) / shots

    estimates = np.arctan2(frequencies[count : 2 * count] - 0.5, frequencies[:count] - 0.5)
    fidelities = frequencies[2 * count :]
    errors = wrap_angle(estimates[len(phases) :] - probes[:NOISE_PROBE_COUNT])
    probe_seconds = sample_duration(len(probes) * copies, rng)
    telemetry = {
        FIDELITY: float(fidelities.mean()),
        INSTABILITY: float(fidelities.var(ddof=1)),
        LATENCY: probe_seconds / (len(probes) * copies),
        NOISE_VARIANCE: float(errors @ errors / NOISE_PROBE_COUNT),
        BELL_PAIRS: float(len(sent) * copies),
    }
    duration = probe_seconds + sample_duration(len(phases) * copies, rng)
    return Transmission(estimates[: len(phases)], telemetry, duration)
