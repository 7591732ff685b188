"""Time and memory to aggregate a round, beside Flower's FedAvg, and the import time.

python benchmarks/aggregation.py [--clients 250 1000 4000] [--parameters 10000] [--repeats 9]

The exit status is 1 if a target is missed.
"""

import argparse
import logging
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from statistics import median
from types import SimpleNamespace

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg

from flwr_faaa import FAAA, LegacyFAAA
from flwr_faaa.experiment.grid import InProcessGrid

TARGET_CLIENTS, TARGET_RATIO, TARGET_MEGABYTES = 1000, 2.0, 500
TARGET_GROWTH, TARGET_IMPORT_SECONDS = 1.5, 0.1
RULES = {
    "FAAA()": {},
    "FAAA(periods=2π)": {"periods": 2 * np.pi},
    "Eq. (1), beta=0.8": {"alpha": 1, "beta": 0.8},
}
IMPORT = """
import time, flwr.server.strategy, flwr.serverapp.strategy
start = time.perf_counter()
from flwr_faaa import FAAA, LegacyFAAA
print(time.perf_counter() - start)
"""

Reply = tuple[np.ndarray, int, dict[str, float]]
Job = Callable[[], object]


def sample_round(clients: int, parameters: int, dtype: str) -> tuple[np.ndarray, list[Reply]]:
    rng = np.random.default_rng(0)
    start = rng.uniform(-np.pi, np.pi, parameters).astype(dtype)
    replies = []
    for _ in range(clients):
        trained = start + rng.normal(0, 0.2, parameters)
        fidelity, latency, instability = rng.uniform([0.8, 0, 0], [1, 0.1, 1e-3]).tolist()
        metrics = {"fidelity": fidelity, "latency": latency, "instability": instability}
        replies.append((trained.astype(dtype), int(rng.integers(50, 200)), metrics))
    return start, replies


def create_message_jobs(start: np.ndarray, replies: list[Reply]) -> dict[str, Job]:
    grid = InProcessGrid(ClientApp(), len(replies))

    def create_job(strategy: FedAvg) -> Job:
        requests = strategy.configure_train(1, ArrayRecord([start]), ConfigRecord(), grid)
        messages = []
        for message, (trained, size, metrics) in zip(requests, replies, strict=True):
            record = MetricRecord({"num-examples": size, **metrics})
            content = RecordDict({"arrays": ArrayRecord([trained]), "metrics": record})
            messages.append(Message(content, reply_to=message))
        return lambda: strategy.aggregate_train(1, messages)

    return {"FedAvg": create_job(FedAvg())} | {
        name: create_job(FAAA(**keywords)) for name, keywords in RULES.items()
    }


def create_legacy_jobs(start: np.ndarray, replies: list[Reply]) -> dict[str, Job]:
    def create_job(strategy_class: type[LegacyFedAvg], **keywords: float) -> Job:
        strategy = strategy_class(initial_parameters=ndarrays_to_parameters([start]), **keywords)
        results: list = [
            (
                SimpleNamespace(cid=str(index)),
                FitRes(Status(Code.OK, ""), ndarrays_to_parameters([trained]), size, metrics),
            )
            for index, (trained, size, metrics) in enumerate(replies)
        ]
        return lambda: strategy.aggregate_fit(1, results, [])

    faaa_jobs = {name: create_job(LegacyFAAA, **keywords) for name, keywords in RULES.items()}
    return {"FedAvg": create_job(LegacyFedAvg)} | faaa_jobs


def measure_median_seconds(jobs: dict[str, Job], repeats: int) -> dict[str, float]:
    """Median CPU seconds. The jobs are interleaved, so that load affects them equally."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            start_time = time.process_time()
            job()
            seconds[name].append(time.process_time() - start_time)
    return {name: median(values) for name, values in seconds.items()}


def measure_peak_megabytes(job: Job) -> float:
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, nargs="+", default=[250, TARGET_CLIENTS, 4000])
    parser.add_argument("--parameters", type=int, default=10_000)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)

    missed = []
    print(f"{'API':12} {'dtype':8} {'clients':>7} {'rule':18} {'ms':>7} {'x FedAvg':>8} {'MB':>6}")
    for api, create_jobs in {"message": create_message_jobs, "legacy": create_legacy_jobs}.items():
        for dtype in arguments.dtypes:
            baseline_cost: dict[str, float] = {}
            for clients in sorted(arguments.clients):
                jobs = create_jobs(*sample_round(clients, arguments.parameters, dtype))
                times = measure_median_seconds(jobs, arguments.repeats)
                for name, seconds in times.items():
                    ratio, megabytes = seconds / times["FedAvg"], measure_peak_megabytes(jobs[name])
                    row = f"{api:12} {dtype:8} {clients:7} {name:18}"
                    print(f"{row} {1e3 * seconds:7.1f} {ratio:8.2f} {megabytes:6.1f}", flush=True)
                    growth = seconds / clients / baseline_cost.setdefault(name, seconds / clients)
                    exceeds_target = ratio > TARGET_RATIO or megabytes > TARGET_MEGABYTES
                    if name in RULES and (
                        growth > TARGET_GROWTH or (clients == TARGET_CLIENTS and exceeds_target)
                    ):
                        missed.append(row)

    command = [sys.executable, "-c", IMPORT]
    seconds = median(float(subprocess.check_output(command)) for _ in range(5))
    print(f"Importing both strategies after Flower's own: {seconds:.3f} s")
    if seconds > TARGET_IMPORT_SECONDS:
        missed.append("import")
    for row in missed:
        print("Missed a target:", row)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
