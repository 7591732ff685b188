"""The app's own model, data and link, in NumPy. It does not depend on FAAA."""

import numpy as np

QUBITS = 8
TRUE_ANGLES = np.linspace(-3.1, 3.1, QUBITS)
PHASE_NOISE = [0.02, 0.02, 0.05, 0.8, 1.0]  # radians, by client


def compute_scores(angles, rows):
    """Qubit j rotates by RY(x_j) and then RY(θ_j); the score is the sum of their ⟨Z⟩."""
    return np.cos(rows + angles).sum(axis=1)


def load_data(client, split):
    rng = np.random.default_rng([client, split == "test"])
    rows = rng.uniform(-np.pi, np.pi, (200, QUBITS))
    return rows, compute_scores(TRUE_ANGLES, rows) > 0


def train(angles, rows, labels):
    for _ in range(30):
        errors = 1 / (1 + np.exp(-2 * compute_scores(angles, rows))) - labels
        angles = angles + 2 * errors @ np.sin(rows + angles) / len(rows)
    return angles


def compute_accuracy(angles, rows, labels):
    return float(np.mean((compute_scores(angles, rows) > 0) == labels))


def transmit_angles(angles, client, server_round):
    """The angles as they arrive, and the fidelities and latencies of 32 probes on the same link."""
    rng = np.random.default_rng([client, server_round, 1])
    noise = PHASE_NOISE[client % len(PHASE_NOISE)]
    fidelities = np.cos(rng.normal(0, noise, 32) / 2) ** 2
    return rng.normal(angles, noise), fidelities, rng.exponential(0.01, 32)
