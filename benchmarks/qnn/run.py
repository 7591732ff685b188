"""Time FastSamplerQNN beside other simulators, and print a Markdown table.

Each simulator runs in a process of its own, one after another, on all cores.
"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from peers import PEER_MODULES, PEERS
from tasks import Task

OURS = "FastSamplerQNN"
TASKS = [
    *(f"real:{qubits}:96" for qubits in (4, 6, 8, 10, 12, 14, 16)),
    *(f"{kind}:{qubits}:96" for kind in ("zz", "complex", "reupload") for qubits in (4, 8, 12)),
    *("real:4:1", "complex:4:1", "complex:12:1", "real:4:10000", "complex:4:10000"),
    *("reupload:4:10000", "complex:6:10000", "real:8:10000", "complex:8:10000"),
]
REPEAT_SECONDS = 0.4
"""How long each function is repeated for; the minimum time counts."""


class Timing(NamedTuple):
    gradient: float
    forward: float
    first: float
    """Seconds from before the imports to the first gradient, in the process's first task."""
    values: list[np.ndarray]


def measure_min_time(function: Callable[[np.ndarray], Any], weights: np.ndarray) -> float:
    minimum, start_time = np.inf, time.perf_counter()
    while (start := time.perf_counter()) - start_time < REPEAT_SECONDS:
        function(weights)
        minimum = min(minimum, time.perf_counter() - start)
    return minimum


def time_simulator(simulator: str, text: str) -> Timing:
    task, start_time = Task.parse(text), time.perf_counter()
    if simulator == OURS:
        from ours import create_forms
    else:
        create_forms = PEERS[simulator]
    times, values = [], []
    for forward, gradient in create_forms(task):
        weight_gradient, first = gradient(task.weights), time.perf_counter() - start_time
        values.append(np.append(weight_gradient, forward(task.weights)))
        times.append(
            [
                measure_min_time(gradient, task.weights),
                measure_min_time(forward, task.weights),
                first,
            ]
        )
    return Timing(*np.min(times, axis=0), values)


def time_in_new_process(simulator: str, tasks: list[str]) -> list[Timing]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return [process.submit(time_simulator, simulator, task).result() for task in tasks]


def format_number(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="KIND:QUBITS:ROWS[:REPS]")
    installed = [name for name in PEERS if find_spec(PEER_MODULES[name])]
    parser.add_argument("--peers", nargs="*", default=installed, choices=installed)
    arguments = parser.parse_args()
    tasks, peers = arguments.tasks, arguments.peers

    with TemporaryDirectory() as cache:
        os.environ["NUMBA_CACHE_DIR"] = cache
        [uncached] = time_in_new_process(OURS, tasks[:1])
        results = {name: time_in_new_process(name, tasks) for name in (OURS, *peers)}

    print("| Circuit | Qubits | Rows |", " | ".join(results), "| Lead | Forward | Forward lead |")
    print("|---" + "|--:" * (len(results) + 5) + "|")
    for task, ours, *others in zip(tasks, *results.values(), strict=True):
        for peer, timing in zip(peers, others, strict=True):
            for values in timing.values:
                message = f"{peer} disagrees on {task}"
                np.testing.assert_allclose(values, ours.values[0], atol=1e-10, err_msg=message)
        gradient, forward = np.min([timing[:2] for timing in others or [ours]], axis=0)
        cells = task.split(":")[:3] + [
            format_number(1e3 * timing.gradient) for timing in (ours, *others)
        ]
        cells += [f"{gradient / ours.gradient:.1f}×", format_number(1e3 * ours.forward)]
        print("|", " | ".join(cells), f"| {forward / ours.forward:.1f}× |")
    firsts = " | ".join(f"{1e3 * timings[0].first:,.0f}" for timings in results.values())
    print("| first result |", " | ".join(tasks[0].split(":")[1:3]), f"| {firsts} | | | |")
    print(f"\nTimes in ms. With no kernel on disk, our first result takes {uncached.first:.1f} s.")


if __name__ == "__main__":
    main()
