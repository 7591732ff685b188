"""Time a noisy loss gradient beside other density-matrix simulators, and print a Markdown table.

All run in one process on one core. The measure is CPU time, and the weights change at each call.
A form that takes the rows in batches is timed on one batch, and scaled to all rows.
"""

import argparse
import os
import time
from collections.abc import Callable

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import numpy as np
from noisy_peers import NOISY_PEERS, NoisyForm, compute_encoded_states, create_aer_noise_model
from ours import build_circuit
from tasks import Task

from flwr_faaa.quantum import FastEstimatorQNN

TASKS = [f"{kind}:{qubits}:96" for kind in ("real", "reupload") for qubits in (4, 6, 8)]
MEASUREMENT_SECONDS = 0.4


def create_own_form(task: Task, row_count: int) -> NoisyForm:
    qnn = FastEstimatorQNN(**build_circuit(task), noise_model=create_aer_noise_model())
    inputs, labels = task.inputs[:row_count], task.labels[:row_count, None]

    def compute_gradient(weights: np.ndarray) -> np.ndarray:
        expectations, pullback = qnn.vjp(inputs, weights)
        return pullback((expectations - labels) * (2 / task.rows))

    return NoisyForm("ours", row_count, compute_gradient)


def measure_cpu_time(function: Callable[[np.ndarray], np.ndarray], weights: np.ndarray) -> float:
    """The shortest of repeated calls."""
    shortest, deadline = np.inf, time.process_time() + MEASUREMENT_SECONDS
    while time.process_time() < deadline:
        weights, start = weights + 0.01, time.process_time()
        function(weights)
        shortest = min(shortest, time.process_time() - start)
    return shortest


def time_form(task: Task, form: NoisyForm) -> float:
    """Milliseconds for all rows, after checking the gradient against ours."""
    expected = create_own_form(task, form.row_count).compute_gradient(task.weights)
    np.testing.assert_allclose(form.compute_gradient(task.weights), expected, atol=1e-10)
    return 1e3 * measure_cpu_time(form.compute_gradient, task.weights) * task.rows / form.row_count


def format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="real|reupload:QUBITS:ROWS")
    parser.add_argument("--peers", nargs="*", default=[*NOISY_PEERS], choices=NOISY_PEERS)
    arguments = parser.parse_args()
    print(
        "| Circuit | Qubits | Rows | Peers evolve | Ours |", " | ".join(arguments.peers), "| Lead |"
    )
    print("|---|--:|--:|---" + "|--:" * (len(arguments.peers) + 2) + "|")
    for task in map(Task.parse, arguments.tasks):
        own_form, own_time = create_own_form(task, task.rows), np.inf
        states = compute_encoded_states(task)
        times: dict[str, dict[str, float]] = {}
        for peer in arguments.peers:
            own_time = min(own_time, time_form(task, own_form))
            for form in NOISY_PEERS[peer](task, states):
                by_peer = times.setdefault(form.name, {})
                by_peer[peer] = min(by_peer.get(peer, np.inf), time_form(task, form))
        for name, by_peer in times.items():
            cells = [task.kind, task.qubits, task.rows, name]
            cells += map(format_number, (own_time, *by_peer.values()))
            lead = format_number(min(by_peer.values()) / own_time)
            print("|", " | ".join(map(str, cells)), f"| {lead}× |", flush=True)
    print("\nCPU time in ms.")


if __name__ == "__main__":
    main()
