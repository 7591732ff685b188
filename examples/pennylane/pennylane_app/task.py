"""A two-qubit PennyLane classifier of two interleaved half moons."""

import numpy as np
import pennylane as qml
from sklearn.datasets import make_moons

ANGLE_SHAPE = (3, 2, 3)  # layers, qubits, and the three angles of a rotation


@qml.qnode(qml.device("default.qubit", wires=2))
def circuit(angles, rows):
    for layer in angles:
        qml.AngleEmbedding(rows, wires=[0, 1], rotation="Y")
        qml.StronglyEntanglingLayers(layer[None], wires=[0, 1])
    return qml.expval(qml.PauliZ(0))


def load_data(seed):
    rows, labels = make_moons(100, noise=0.1, random_state=seed)
    return rows, 2 * labels - 1


def train_angles(angles, rows, targets):
    def compute_loss(angles):
        return qml.math.mean((circuit(angles, rows) - targets) ** 2)

    angles, optimizer = qml.numpy.array(angles), qml.AdamOptimizer(0.1)
    for _ in range(8):
        angles = optimizer.step(compute_loss, angles)
    return angles.numpy()


def compute_accuracy(angles, rows, targets):
    return float(np.mean(np.sign(circuit(angles, rows)) == targets))
