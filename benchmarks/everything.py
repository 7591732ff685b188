"""Each feature through Python, the command line and `flwr run`, at its usual size and ten times it.

    python benchmarks/everything.py [cli] [python] [ray]

The inputs are random: DNA whose classes differ in their share of G and C, a table, and images.
"""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from process_usage import FLWR_FAAA, measure, measure_median

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from flower_cli import simulator  # noqa: E402
from toy import make_gc_dataset, write_csv  # noqa: E402

FEATURES = {
    "qnn": {},
    "vqc": {"model": "vqc"},
    "pegasos": {"model": "pegasos"},
    "zz map": {"encoding": "zz"},
    "personalised": {"personalize": "euclidean"},
    "private": {"dp-epsilon": 4},
    "Flower's FedMedian": {"rule": "fedmedian"},
    "re-uploading": {"encoding": "zz", "data-uploads": 3, "depth": 3},
    "gate errors": {"gate-error": 0.01},
    "regression on a table": {"data": "usual-table.csv"},
    "images": {"data": "usual-images.npz"},
    "deadline": {"links": "slow-clean", "round-deadline": 3000},
    "shots": {"shots": 1024},
}
SIZES = {
    "usual": {},
    "rows": {},
    "clients": {"num-clients": 50},
    "rounds": {"num-server-rounds": 150},
    "parameters": {"depth": 119},
}


def build_settings(feature: dict, size: str, directory: Path) -> dict:
    values = {"data": "usual.csv"} | feature | SIZES[size]
    if size in ("rows", "clients"):
        values["data"] = values["data"].replace("usual", "large")
    if "depth" in values and values.get("model") == "pegasos":
        values["k"] = 3  # 16 times the operator's entries
        del values["depth"]
    return values | {"data": str(directory / values["data"])}


def format_assignments(values: dict) -> list[str]:
    return [f"--set={key}={value}" for key, value in values.items()]


def print_row(name: str, cells: list) -> None:
    print(
        "|",
        " | ".join([name, *(f"{c:.2f}" if isinstance(c, float) else c for c in cells)]),
        "|",
        flush=True,
    )


def time_python(directory: Path) -> None:
    # Imported late: a child process's peak memory counts this one's at the time of the fork.
    from flwr_faaa.experiment import simulate

    def measure_seconds(values: dict) -> float:
        start = time.perf_counter()
        simulate(values)
        return time.perf_counter() - start

    for name, feature in FEATURES.items():
        simulate(build_settings(feature, "usual", directory) | {"num-server-rounds": 1})  # imports
        runs = [build_settings(feature, size, directory) for size in SIZES]
        print_row(f"`simulate`, {name}", [measure_seconds(v) for v in runs])


def time_command_line(directory: Path) -> None:
    def measure_seconds(*arguments: str) -> float:
        return measure([*FLWR_FAAA, *arguments], cwd=directory).seconds

    runs = {size: format_assignments(build_settings({}, size, directory)) for size in SIZES}
    print_row(
        "`run`", [measure_seconds("run", f"--out={size}", *values) for size, values in runs.items()]
    )
    print_row("`report`", [measure_seconds("report", size) for size in SIZES])
    print_row(
        "`predict`",
        [
            measure_seconds("predict", size, build_settings({}, size, directory)["data"])
            for size in SIZES
        ],
    )
    print_row(
        "`data`",
        [measure_seconds("data", build_settings({}, size, directory)["data"]) for size in SIZES],
    )
    print_row(
        "`sweep`, 10 runs",
        [measure_seconds("sweep", f"--out=sweep-{s}", *v) for s, v in runs.items()],
    )
    print("--help:", measure_median(9, [*FLWR_FAAA, "--help"]))


def time_ray(directory: Path) -> None:
    with simulator(directory) as flower:

        def measure_seconds(values: dict) -> float:
            config = " ".join(f"{key}={json.dumps(value)}" for key, value in values.items())
            start = time.perf_counter()
            status, log = flower.run(ROOT, config, nodes=values.get("num-clients", 5))
            if status != "finished:completed":
                raise SystemExit(log)
            return time.perf_counter() - start

        print_row(
            "`flwr run`", [measure_seconds(build_settings({}, size, directory)) for size in SIZES]
        )


def write_numeric_data(directory: Path, name: str, row_count: int) -> None:
    rng = np.random.default_rng(row_count)
    features = rng.normal(size=(row_count, 10))
    table = np.column_stack([features, features @ rng.normal(size=10) + rng.normal(size=row_count)])
    header = ",".join([*"abcdefghij", "target"])
    np.savetxt(directory / f"{name}-table.csv", table, "%.4f", ",", header=header, comments="")
    labels = rng.integers(2, size=row_count)
    images = rng.random((2, 8, 8))[labels] + rng.random((row_count, 8, 8))
    np.savez(directory / f"{name}-images.npz", X=images, y=labels)


if __name__ == "__main__":
    interfaces = {"cli": time_command_line, "python": time_python, "ray": time_ray}
    with TemporaryDirectory() as scratch:
        for name, rows in (("usual", 625), ("large", 6250)):
            write_csv(Path(scratch, f"{name}.csv"), *make_gc_dataset(rows, seed=rows))
            write_numeric_data(Path(scratch), name, rows)
        print_row("seconds", ["usual", *(f"10× {size}" for size in list(SIZES)[1:])])
        for name in sys.argv[1:] or interfaces:
            interfaces[name](Path(scratch))
