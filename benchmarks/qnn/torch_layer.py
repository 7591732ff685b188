"""Time a training step through QuantumLayer beside PennyLane's TorchLayer, in float64.

The model is a linear layer, the circuit and another linear layer. A step is the forward pass, a
squared-error loss, the backward pass and an SGD update, so the circuit's inputs always change.
"""

from collections.abc import Callable
from itertools import product

import numpy as np
import pennylane as qml
import torch
from side_by_side import parse_arguments, print_table, update_minima
from z_tasks import ZTask, create_network

from flwr_faaa.torch import QuantumLayer

CASES = [f"angle:{qubits}:{rows}" for qubits in (4, 8, 12) for rows in (16, 128, 1024)]
PEERS = {"default.qubit": "backprop", "lightning.qubit": "adjoint"}
FEATURE_COUNT = 8

# Backpropagation keeps every intermediate state, so it is fastest on chunks that fit the cache.
_CHUNK_AMPLITUDES = (1 << 16, 1 << 18)


def create_torch_layer(task: ZTask, device_name: str, is_fused: bool) -> torch.nn.Module:
    """With `is_fused`, one Rot gate replaces each pair of RY and RZ."""
    wires = range(task.qubits)

    @qml.qnode(qml.device(device_name, wires), interface="torch", diff_method=PEERS[device_name])
    def circuit(inputs: torch.Tensor, weight: torch.Tensor) -> list:
        for name, qubits, index, feature in task.inline_encoding().gates:
            if name == "cx":
                qml.CNOT(qubits)
            elif name == "rx":
                qml.RX(inputs[..., feature], qubits)
            elif not is_fused:
                getattr(qml, name.upper())(weight[index], qubits)
            elif name == "ry":
                qml.Rot(weight.new_zeros(()), weight[index], weight[index + task.qubits], qubits)
        return [qml.expval(qml.Z(wire)) for wire in wires]

    return qml.qnn.TorchLayer(circuit, {"weight": len(task.weights)})


def create_step(task: ZTask, layer: torch.nn.Module, chunk_rows: int) -> Callable[[], np.ndarray]:
    """A training step that returns the circuit's gradient."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURE_COUNT, task.qubits), layer, torch.nn.Linear(task.qubits, 1)
    )
    layer.load_state_dict({"weight": torch.tensor(task.weights)})
    features, targets = torch.randn(task.rows, FEATURE_COUNT), torch.randn(task.rows, 1)
    chunks = [*zip(features.split(chunk_rows), targets.split(chunk_rows), strict=True)]
    # The rate is large enough to change the inputs, and small enough to keep results comparable.
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-13 / task.rows)

    def run_step() -> np.ndarray:
        optimizer.zero_grad()
        for inputs, expected in chunks:
            torch.nn.functional.mse_loss(model(inputs), expected, reduction="sum").backward()
        optimizer.step()
        return layer.weight.grad.numpy()

    return run_step


def measure_case(case: str, clock: Callable[[], float]) -> dict[str, float]:
    task = ZTask.parse(case)
    ours = create_step(task, QuantumLayer(create_network(task)), task.rows)
    ours()
    seconds: dict[str, float] = {}
    for name, method in PEERS.items():
        sizes = {min(task.rows, amplitudes >> task.qubits) for amplitudes in _CHUNK_AMPLITUDES}
        forms = product(sizes, (False, True)) if method == "backprop" else [(task.rows, False)]
        for chunk_rows, is_fused in forms:
            peer = create_step(task, create_torch_layer(task, name, is_fused), chunk_rows)
            update_minima(seconds, {"Ours": ours, name: peer}, clock, tolerance=1e-7 * task.rows)
    return seconds


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    arguments = parse_arguments(__doc__, CASES)
    print_table((case, measure_case(case, arguments.clock)) for case in arguments.cases)
