"""Time a gradient through FastEstimatorQNN beside TensorCircuit-NG on JAX, in float64.

The outputs are ⟨Z⟩ on each qubit, and the loss is their squared error. The peer's time is that of
its fastest form in `peers.py`. With shortcuts, it gets the encoded states at no cost, and may apply
the ansatz as one matrix.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from peers import tensorcircuit
from side_by_side import parse_arguments, print_table, update_minima
from z_tasks import ZTask, create_network

CASES = [
    f"{kind}:{qubits}:{rows}"
    for kind in ("angle", "reupload")
    for qubits in (4, 8, 12)
    for rows in (16, 1024)
]


def measure_case(case: str, clock: Callable[[], float]) -> dict[str, float]:
    task = ZTask.parse(case)
    qnn = create_network(task)

    def compute_gradient() -> np.ndarray:
        outputs, pullback = qnn.vjp(task.inputs, task.weights)
        return pullback(outputs - task.labels) * (2 / task.rows)

    variants = {"TensorCircuit": task.inline_encoding()}
    if task.kind == "angle":
        variants["With shortcuts"] = task
    seconds: dict[str, float] = {}
    for name, variant in variants.items():
        for form in tensorcircuit(variant):
            form.gradient(task.weights)  # compiles
            functions = {"Ours": compute_gradient, name: partial(form.gradient, task.weights)}
            update_minima(seconds, functions, clock)
    return seconds


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, CASES)
    print_table((case, measure_case(case, arguments.clock)) for case in arguments.cases)
