"""The test scores of private runs with default settings.

    python benchmarks/privacy.py [CASE...] [--seeds N]

Privacy noise is secret, so the figures vary between calls within their intervals.
"""

import argparse
import logging

import numpy as np
from sklearn import datasets

from flwr_faaa.data import DataOptions, collect_federation, create_dataset
from flwr_faaa.experiment import simulate
from flwr_faaa.experiment.statistics import estimate_mean

# For each case: its settings, the loader of its table, and its values of dp-epsilon.
CASES = {
    "default": ({}, None, (4, 1)),
    "replacement": ({}, None, (1.82, 0.468)),  # ε = 4 and 1 for replacing one row by another
    "client": ({"dp-unit": "client"}, None, (4,)),
    "digits": ({"data": "digits"}, None, (4,)),
    "breast-cancer": ({}, lambda: datasets.load_breast_cancer(return_X_y=True), (4, 1)),
    "diabetes": ({}, lambda: datasets.load_diabetes(return_X_y=True, scaled=False), (4,)),
}


def print_case(name: str, seed_count: int) -> None:
    values, load_table, epsilons = CASES[name]

    def load_data(seed: int):  # a data set's own test rows are public, and so scored exactly
        return load_table and collect_federation(
            create_dataset(DataOptions(seed=seed), load_table())
        )

    for epsilon in epsilons:
        runs = (
            simulate(values | {"dp-epsilon": epsilon, "seed": seed}, data=load_data(seed)).summary
            for seed in range(seed_count)
        )
        scores = np.array([100 * summary[summary["metric"]["name"]] for summary in runs])
        print(
            f"| {name} | {epsilon} | {estimate_mean(scores):.1f} | {scores.min():.1f} |", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| case | ε | accuracy or R² (%) | worst seed |")
    for case in arguments.cases or CASES:
        print_case(case, arguments.seeds)
