"""How often the default rule limits an honest client, over randomly drawn jobs.

    python benchmarks/accuracy_limits.py [--runs N] [--first-seed N] [--files FILE...]

A seed determines a job's data, model, partition, clients, links and noise. No client is faulty.
"""

import argparse
import logging
from collections import Counter
from pathlib import Path

import numpy as np
from sklearn import datasets

from flwr_faaa.errors import InputError
from flwr_faaa.experiment import simulate
from flwr_faaa.results.record import RunRecord

TABLES = ("breast_cancer", "wine", "iris", "diabetes")
MODELS = (
    *[{}] * 4,
    {"model": "vqc"},
    {"model": "pegasos"},
    {"ansatz": "efficient-su2", "depth": 2},
    {"encoding": "zz"},
    {"encoding": "pauli", "data-uploads": 2, "depth": 2},
    {"gate-error": "0,0.1,0.01", "readout-error": "0.05,0"},
    {"shots": 128},
    {"optimizer": "adam"},
    {"optimizer": "l-bfgs"},
)
PARTITIONS = (
    {"partition": "iid"},
    {"partition": "by-class"},
    *({"dirichlet-alpha": alpha} for alpha in (0.05, 0.2, 0.5, 2.0)),
)
LINKS = ("ideal", "metro", "metro", "high", "two-bad", "mostly-bad")


def draw_job(seed: int, files: list[str]) -> tuple[str, dict, tuple | None]:
    """The data's name, the settings, and the rows unless the settings name them."""
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    name, rows = choose("human-worm-mini", "random DNA", "imbalanced DNA", *TABLES, *files), None
    client_count = choose(3, 4, 5, 5, 6, 12, 30)
    settings = {"seed": seed, "num-clients": client_count} | choose(*MODELS)
    if "shots" in settings:  # parameter shift on many clients would take most of the time
        settings["num-clients"] = client_count = min(client_count, 4)
    settings |= {"links": choose(*LINKS), "uplink": choose("scaled", "scaled", "phase")}
    settings |= {"size-skew": choose(0.0, 0.0, 0.7)}
    if name != "diabetes":
        settings |= choose(*PARTITIONS)
    if client_count > 4 and rng.random() < 0.2:
        settings["clients-per-round"] = max(3, client_count // 3)
    if name in TABLES:
        rows = getattr(datasets, f"load_{name}")(return_X_y=True)
    elif name.endswith(" DNA"):
        share, bias = (0.5, 0.0) if name == "random DNA" else (0.2, 0.1)
        labels = (rng.random(600) < share).astype(int)
        profiles = [np.full(4, 0.25), (1 + bias * np.array([1, -1, -1, 1])) / 4]
        rows = ["".join(rng.choice(list("ACGT"), 80, p=profiles[c])) for c in labels], labels
    else:
        settings["data"] = name
        settings["rows-per-client"] = (2400 if name in files else 600) // max(6, client_count)
    return Path(name).name, settings, rows


def run_job(seed: int, files: list[str]) -> RunRecord | None:
    """None if the drawn settings do not apply to the drawn data."""
    name, settings, rows = draw_job(seed, files)
    try:
        run = simulate(settings, data=rows)
    except InputError:
        return None
    if limited := Counter((r["client"], r["limited"]) for r in run.clients if "limited" in r):
        print(name, settings, dict(limited), flush=True)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=500, help="jobs to draw")
    parser.add_argument("--first-seed", type=int, default=40_000)
    parser.add_argument("--files", nargs="+", default=[], help="further DNA files")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    counts: Counter[str] = Counter()
    for seed in range(options.first_seed, options.first_seed + options.runs):
        if run := run_job(seed, options.files):
            limited_count = sum("limited" in row for row in run.clients)
            counts.update({"runs": 1, "runs with a limited client": int(limited_count > 0)})
            counts.update({"updates": len(run.clients), "limited updates": limited_count})
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
