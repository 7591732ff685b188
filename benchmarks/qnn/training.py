"""Training with FastSamplerQNN: beside the stock network, as the job grows, and at 20 qubits."""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from ours import build_network, create_forms
from qiskit_machine_learning.algorithms import NeuralNetworkClassifier
from qiskit_machine_learning.neural_networks import SamplerQNN
from qiskit_machine_learning.optimizers import ADAM, COBYLA, SLSQP
from run import measure_min_time
from tasks import Task

from flwr_faaa.quantum import FastSamplerQNN


def time_call(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def fit_classifier(task: Task, kind: type, optimizer: Any) -> np.ndarray:
    model = NeuralNetworkClassifier(
        build_network(task, kind), optimizer=optimizer, initial_point=task.weights
    )
    return model.fit(task.inputs, (task.labels > 0).astype(int)).weights


def compare_with_stock() -> None:
    task = Task("zz", 4, 96)
    for optimizer in (SLSQP(maxiter=2), COBYLA(maxiter=50)):
        fast, ours = min(
            (time_call(partial(fit_classifier, task, FastSamplerQNN, optimizer)) for _ in range(3)),
            key=lambda result: result[0],
        )
        slow, theirs = time_call(partial(fit_classifier, task, SamplerQNN, optimizer))
        print(
            f"fit with {type(optimizer).__name__}: stock {slow:.3g} s, ours {fast:.3g} s, "
            f"{slow / fast:,.0f}×; weights differ by {np.abs(ours - theirs).max():.0e}"
        )


def measure_scaling() -> None:
    for rows, reps in ((500, 3), (5000, 3), (500, 39)):
        task = Task("real", 10, rows, reps)
        [form] = create_forms(task)
        form.gradient(task.weights)
        seconds = measure_min_time(form.gradient, task.weights)
        print(f"10 qubits, {rows} rows, {len(task.weights)} weights: {1e3 * seconds:.3g} ms")


def measure_twenty_qubits() -> None:
    task = Task("zz", 20, 100)
    [form] = create_forms(task)
    seconds, _ = time_call(partial(form.gradient, task.weights))
    fit_classifier(task, FastSamplerQNN, ADAM(maxiter=1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    print(f"20 qubits, 100 rows: {seconds:.3g} s a gradient; with a fit, {peak / 1e6:.0f} MB peak")


if __name__ == "__main__":
    measure_twenty_qubits()
    measure_scaling()
    compare_with_stock()
