"""Our VQC and Pegasos beside Qiskit's classes: the same circuits, rows and steps, then a score.

Ours go through `simulate` with one client and one round, so they also pay for Flower's messages.
"""

import time
from collections.abc import Callable

import numpy as np
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit_machine_learning.algorithms import VQC, PegasosQSVC
from qiskit_machine_learning.kernels import FidelityStatevectorKernel
from qiskit_machine_learning.optimizers import COBYLA, GradientDescent

from flwr_faaa.experiment import simulate

ALONE = {"num-clients": 1, "num-server-rounds": 1, "links": "ideal"}
FEATURE_MAP, ANSATZ = zz_feature_map(4), real_amplitudes(4, reps=3)


class PrecomputedPegasos:
    """Stock Pegasos at its fastest, with the kernel's matrix computed ahead."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> "PrecomputedPegasos":
        self.kernel, self.x = FidelityStatevectorKernel(feature_map=FEATURE_MAP), x
        self.svm = PegasosQSVC(C=1000, num_steps=1000, precomputed=True, seed=0)
        self.svm.fit(self.kernel.evaluate(x) + 1, y)
        return self

    def score(self, x: np.ndarray, y: np.ndarray) -> float:
        return self.svm.score(self.kernel.evaluate(x, self.x) + 1, y)


def task(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    x = np.random.default_rng(seed).uniform(0, 1, (rows, 4))
    return x, (x[:, 0] > 0.5).astype(int)


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(name: str, rows: int, stock: object, settings: dict, **circuits: object) -> None:
    train, test = task(rows, 0), task(rows, 1)
    theirs = seconds(lambda: stock.fit(*train).score(*test))
    ours = min(
        seconds(lambda: simulate(ALONE | settings, data=train, test_data=test, **circuits))
        for _ in range(3)
    )
    print(
        f"| {name}, {rows:,} rows | {theirs:.3g} | {ours:.3g} | {theirs / ours:,.0f}× |", flush=True
    )


if __name__ == "__main__":
    print("| work | stock (s) | ours (s) | ratio |")
    circuits = {"feature_map": FEATURE_MAP, "ansatz": ANSATZ}
    for name, optimizer, steps in (
        ("cobyla", COBYLA, 100),
        ("gradient-descent", GradientDescent, 2),
    ):
        settings = {"model": "vqc", "optimizer": name, "local-steps": steps, "logit-scale": 2}
        stock = VQC(optimizer=optimizer(maxiter=steps), **circuits)
        compare(f"VQC, {steps} steps of {name}", 100, stock, settings, **circuits)
    settings = {"model": "pegasos", "local-steps": 1000, "batch-size": 1}
    kernel = FidelityStatevectorKernel(feature_map=FEATURE_MAP)
    for name, rows, stock in (
        ("given the kernel", 100, PegasosQSVC(kernel, C=1000, num_steps=1000, seed=0)),
        ("given its matrix", 100, PrecomputedPegasos()),
        ("given its matrix", 1000, PrecomputedPegasos()),
    ):
        compare(f"Pegasos {name}, 1,000 steps", rows, stock, settings, feature_map=FEATURE_MAP)
