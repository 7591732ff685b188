"""Runs on noisy devices, as Markdown tables: their time, their accuracy, and unequal devices."""

import argparse
import resource
import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Message
from qiskit.circuit.library import real_amplitudes

from flwr_faaa import FAAA
from flwr_faaa.experiment import simulate
from flwr_faaa.quantum.amplitude import amplitude_tree
from flwr_faaa.quantum.backends import BackendOptions, open_sampler

GATE_ERRORS = (0, 0.001, 0.01, 0.03, 0.1)
DNA, DIGITS, SHOTS = {"depth": 3}, {"data": "digits", "depth": 3}, {"shots": 1024}
ERROR_JOBS = {
    "DNA": DNA,
    "DNA, shots": DNA | SHOTS,
    "Digits": DIGITS,
    "Digits, shots": DIGITS | SHOTS,
    "Digits, ideal preparation": DIGITS | {"state-preparation-noise": False},
}

SNAPSHOTS = {"backend": "fake_torino,fake_brisbane,fake_manila,fake_yorktown,fake_melbourne"}
RATES, SKEW = {"gate-error": "0.001,0.003,0.01,0.03,0.1"}, {"partition": "by-class"}
DEVICE_JOBS = {
    "DNA, snapshots": DNA | SNAPSHOTS,
    "DNA, rates, shots": DNA | RATES | SHOTS,
    "DNA, rates, shots, by class": DNA | RATES | SHOTS | SKEW,
    "Digits, rates": DIGITS | RATES,
    "Digits, rates, by class": DIGITS | RATES | SKEW,
}
TEMPERATURES = (1.0, 0.25)


class DeviceWeightedFAAA(FAAA):
    """FAAA with each client's data share scaled down by its device's error, after Q-RAIL.

    The errors are scaled to [0, 1]; their softmax at `temperature` is mixed with equal weights.
    """

    def __init__(self, errors: np.ndarray, temperature: float) -> None:
        super().__init__()
        softmax = np.exp(-(errors - errors.min()) / np.ptp(errors) / temperature)
        factors = 0.9 * softmax / softmax.mean() + 0.1
        self.factors = factors / factors.max()

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        replies = list(replies)
        for reply in replies:
            [metrics] = reply.content.metric_records.values()
            metrics["num-examples"] *= float(self.factors[reply.metadata.src_node_id])
        return super().aggregate_train(server_round, replies)


def compute_error_budget(device: str) -> float:
    """The sum of the calibrated errors over the DNA job's transpiled circuit."""
    sampler = open_sampler(device, BackendOptions(), np.random.SeedSequence(0), Path())
    circuit = amplitude_tree(4).compose(real_amplitudes(4, reps=3)).measure_all(inplace=False)
    transpiled = sampler.transpile(circuit)
    return sum(
        sampler._target[item.name][tuple(transpiled.find_bit(q).index for q in item.qubits)].error
        for item in transpiled.data
        if item.name != "barrier"
    )


def format_accuracy(settings: dict, seeds: Sequence[int], create_strategy: Any = None) -> str:
    """The mean test accuracy in percent, and that of the worst seed."""
    accuracies = [
        100
        * simulate(
            settings | {"seed": seed}, strategy=create_strategy and create_strategy()
        ).accuracy
        for seed in seeds
    ]
    return f"{np.mean(accuracies):.1f} ({min(accuracies):.1f})"


def print_row(*cells: object, is_header: bool = False) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if is_header:
        print("|---" + "|--:" * (len(cells) - 1) + "|")


def print_gate_error_table(seeds: Sequence[int], name_filter: str) -> None:
    print_row("`gate-error`", *GATE_ERRORS, is_header=True)
    for name, job in ERROR_JOBS.items():
        if name_filter in name:
            print_row(name, *(format_accuracy(job | {"gate-error": e}, seeds) for e in GATE_ERRORS))


def print_device_table(seeds: Sequence[int], name_filter: str) -> None:
    headers = [f"Device weights, T = {temperature:g}" for temperature in TEMPERATURES]
    print_row("Job", "`fedavg`", "`faaa`", *headers, is_header=True)
    for name, job in DEVICE_JOBS.items():
        if name_filter not in name:
            continue
        if "backend" in job:
            errors = np.array([*map(compute_error_budget, job["backend"].split(","))])
        else:
            errors = np.array(job["gate-error"].split(","), float)
        job = job | {"links": "ideal"}
        cells = [format_accuracy(job | {"rule": rule}, seeds) for rule in ("fedavg", "faaa")]
        for temperature in TEMPERATURES:
            cells.append(
                format_accuracy(job, seeds, partial(DeviceWeightedFAAA, errors, temperature))
            )
        print_row(name, *cells)


def print_time_table(mnist: str, name_filter: str) -> None:
    jobs = {"Digits": {"data": "digits"}, "MNIST": {"data": mnist, "rows-per-client": 1000}}
    print_row("Job", "Rounds", "Accuracy", "Seconds", "CPU seconds", "Peak GiB", is_header=True)
    for name, job in jobs.items():
        if name_filter in name:
            start, cpu_start = time.perf_counter(), time.process_time()
            record = simulate(job | {"gate-error": 0.01})
            times = f"{time.perf_counter() - start:.1f}", f"{time.process_time() - cpu_start:.1f}"
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
            print_row(
                name,
                record.rounds[-1]["round"],
                f"{100 * record.accuracy:.1f}",
                *times,
                f"{peak:.1f}",
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["time", "gate-error", "devices"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", default="", help="Run the jobs whose name contains this.")
    parser.add_argument("--mnist", default="mnist", help="A directory of IDX files to use instead.")
    arguments = parser.parse_args()
    if arguments.table == "time":
        print_time_table(arguments.mnist, arguments.only)
    else:
        print_table = print_device_table if arguments.table == "devices" else print_gate_error_table
        print_table(range(100, 100 + arguments.seeds), arguments.only)


if __name__ == "__main__":
    main()
