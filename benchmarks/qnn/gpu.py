"""Time a loss gradient on the GPU beside TensorCircuit-NG on JAX, and print a Markdown table.

The peer's forms compile in parallel first. Then each simulator is timed alone on the GPU.
"""

import argparse
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple
from unittest.mock import patch

import gpu_peer
import numpy as np
from tasks import Task

TUNING_SHAPES = ["8:1024:48", "12:256:3", "16:64:3", "20:8:3", "24:1:3"]
HELD_OUT_SHAPES = ["10:1000:12", "14:100:8", "18:24:5", "22:3:2"]
TASKS = [
    f"{kind}:{shape}"
    for kind in ("ry", "complex", "reupload")
    for shape in sorted(TUNING_SHAPES + HELD_OUT_SHAPES, key=lambda text: int(text.split(":")[0]))
] + ["real:8:1024:48", "real:12:256:3"]
TOLERANCES = {"float64": 1e-10, "float32": 1e-4}
MAX_CPU_QUBITS = 20
MIN_SECONDS = 0.2


class Timing(NamedTuple):
    seconds: float
    gradient: np.ndarray
    note: Any = None


def time_gradient(compute_gradient: Callable[[np.ndarray], np.ndarray], task: Task) -> Timing:
    """The median of the calls after the first, from weights to a gradient in host memory."""
    gradient, durations = compute_gradient(task.weights), []
    while sum(durations) < MIN_SECONDS:
        start = time.perf_counter()
        compute_gradient(task.weights)
        durations.append(time.perf_counter() - start)
    return Timing(statistics.median(durations), gradient)


def create_gradient_function(task: Task, device: str, precision: str) -> Callable[..., np.ndarray]:
    from ours import build_circuit

    from flwr_faaa.quantum import FastEstimatorQNN

    qnn = FastEstimatorQNN(**build_circuit(task), device=device, precision=precision)
    task.inputs.flags.writeable = False

    def compute_gradient(weights: np.ndarray) -> np.ndarray:
        expectations, pullback = qnn.vjp(task.inputs, weights)
        return pullback(task.compute_output_gradients(expectations[:, 0])[:, None])

    return compute_gradient


def time_ours(text: str, device: str, precision: str) -> Timing:
    """On the GPU, the note is the bytes of states that the kernels read and write."""
    from flwr_faaa.engine.cuda.runtime import get_runtime

    task = Task.parse(text)
    compute_gradient = create_gradient_function(task, device, precision)
    timing = time_gradient(compute_gradient, task)
    if device == "cpu":
        return timing
    with patch.object(get_runtime(), "launch_kernel", wraps=get_runtime().launch_kernel) as spy:
        compute_gradient(task.weights)
    launches = Counter(call.args[0] for call in spy.call_args_list)
    # The readout reads the states, the seed reads and writes, and the last segment only reads.
    transfers = 2 * launches["apply_segment"] + 3 + 4 * launches["invert_segment"] - 2
    values = task.rows << task.qubits + (task.kind not in ("real", "ry"))
    return timing._replace(note=transfers * values * np.dtype(precision).itemsize)


def time_peer(text: str, precision: str, executables: dict[gpu_peer.PeerForm, Any]) -> Timing:
    """The fastest form that fits the GPU, which is the note."""
    import jax
    from ours import build_feature_map

    from flwr_faaa.quantum.states import StatevectorEvaluator

    task, timings = Task.parse(text), []
    states = np.ones((task.rows, 1))
    if task.kind != "reupload":
        feature_map = build_feature_map(task)
        states = StatevectorEvaluator(feature_map, [*feature_map.parameters])(task.inputs)
    for form, serialized in executables.items():
        try:
            compute_gradient = gpu_peer.load_gradient(task, precision, states, serialized)
            timings.append(time_gradient(compute_gradient, task)._replace(note=form))
            print(text, precision, form, f"{1e3 * timings[-1].seconds:.3g} ms", file=sys.stderr)
        except jax.errors.JaxRuntimeError as error:
            print(text, precision, form, str(error)[:100], file=sys.stderr)
    return min(timings, key=lambda timing: timing.seconds)


def measure_gpu() -> tuple[str, float]:
    """The GPU's name, and the bytes per second that a large copy reads plus writes."""
    from cupyx.profiler import benchmark

    from flwr_faaa.engine.cuda.runtime import get_runtime

    runtime = get_runtime()
    source, target = runtime.xp.random.random((2, 1 << 27))
    seconds = np.median(benchmark(runtime.xp.copyto, (target, source), n_repeat=20).gpu_times)
    return runtime.name, 2 * source.nbytes / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=TASKS, metavar="KIND:QUBITS:ROWS:REPS")
    parser.add_argument("--precisions", nargs="+", default=[*TOLERANCES], choices=TOLERANCES)
    parser.add_argument("--contractors", nargs="+", default=["greedy"], help="of the peer")
    arguments = parser.parse_args()
    cases = [(text, precision) for precision in arguments.precisions for text in arguments.tasks]
    context = get_context("spawn")

    with ProcessPoolExecutor(os.cpu_count(), context) as pool:
        compilations = {
            case: {
                form: pool.submit(gpu_peer.compile_gradient, *case, form)
                for form in gpu_peer.list_forms(Task.parse(case[0]), arguments.contractors)
            }
            for case in cases
        }
    with ProcessPoolExecutor(1, context) as process:
        gpu_name, bandwidth = process.submit(measure_gpu).result()
        ours = {
            case: process.submit(time_ours, case[0], "cuda", case[1]).result() for case in cases
        }
        cpu = {
            text: process.submit(time_ours, text, "cpu", "float64").result().seconds
            for text in arguments.tasks
            if Task.parse(text).qubits <= MAX_CPU_QUBITS
        }

    print(
        f"{gpu_name}, copying {bandwidth / 1e12:.2f} TB/s; {os.cpu_count()} cores. Times in ms.\n"
    )
    print("| Circuit | Qubits | Rows | Layers | Precision | Ours | Peer | Peer's form ", end="")
    print("| Lead | Over CPU | Bandwidth |")
    print("|---|--:|--:|--:|---|--:|--:|---|--:|--:|--:|")
    leads: dict[str, list[float]] = {precision: [] for precision in arguments.precisions}
    with ProcessPoolExecutor(1, context) as process:
        for case in cases:
            (text, precision), timing = case, ours[case]
            executables = {form: future.result() for form, future in compilations[case].items()}
            peer = process.submit(time_peer, text, precision, executables).result()
            np.testing.assert_allclose(timing.gradient, peer.gradient, atol=TOLERANCES[precision])
            leads[precision].append(peer.seconds / timing.seconds)
            cells = [*text.split(":"), precision, f"{1e3 * timing.seconds:.3g}"]
            cells += [f"{1e3 * peer.seconds:.4g}", str(peer.note), f"{leads[precision][-1]:.1f}×"]
            cells += [f"{cpu[text] / timing.seconds:.0f}×" if text in cpu else ""]
            print(
                "|",
                " | ".join(cells),
                f"| {timing.note / timing.seconds / bandwidth:.0%} |",
                flush=True,
            )
    for precision, values in leads.items():
        print(f"\nGeometric mean lead in {precision}: {statistics.geometric_mean(values):.1f}×")


if __name__ == "__main__":
    main()
