"""A classifier of 8 × 8 images of digits: convolutions, a quantum circuit and a linear layer."""

import torch
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import n_local
from qiskit.quantum_info import SparsePauliOp
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from flwr_faaa.quantum import FastEstimatorQNN
from flwr_faaa.torch import QuantumLayer

NUM_QUBITS = 6

torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other


def create_qnn():
    """One input angle for each qubit, two trained layers, and ⟨Z⟩ and ⟨X⟩ of each qubit."""
    circuit, inputs = QuantumCircuit(NUM_QUBITS), ParameterVector("x", NUM_QUBITS)
    for qubit, angle in enumerate(inputs):
        circuit.ry(angle, qubit)
    ansatz = n_local(NUM_QUBITS, "ry", "crx", "linear", reps=2)
    observables = [
        SparsePauliOp.from_sparse_list([(pauli, [qubit], 1.0)], NUM_QUBITS)
        for pauli in "ZX"
        for qubit in range(NUM_QUBITS)
    ]
    return FastEstimatorQNN(
        circuit=circuit.compose(ansatz),
        observables=observables,
        input_params=inputs,
        weight_params=ansatz.parameters,
    )


def create_model():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 4 * 4, NUM_QUBITS),
        QuantumLayer(create_qnn()),
        nn.Linear(2 * NUM_QUBITS, 10),
    )


def load_data():
    """Training images and labels, then test images and labels."""
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 8 - 1, dtype=torch.float32)
    train, test, train_labels, test_labels = train_test_split(
        images, torch.tensor(digits.target), random_state=0
    )
    return train, train_labels, test, test_labels


def train_model(model, images, labels, seed):
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        for batch in torch.randperm(len(images), generator=generator).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


@torch.no_grad()
def compute_accuracy(model, images, labels):
    return (model(images).argmax(dim=1) == labels).float().mean().item()
