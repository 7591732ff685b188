"""Time a square kernel matrix of FastFidelityKernel beside FidelityStatevectorKernel.

The feature map is `zz_feature_map`. `train` is K(x, x), and `test` is K(x, y).
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from qiskit.circuit.library import zz_feature_map
from qiskit_machine_learning.kernels import FidelityStatevectorKernel
from side_by_side import parse_arguments, print_table, update_minima

from flwr_faaa.quantum import FastFidelityKernel

CASES = [f"{kind}:{qubits}:1000" for kind in ("train", "test") for qubits in (4, 8, 12)]
KERNELS = (FastFidelityKernel, FidelityStatevectorKernel)


def measure_case(case: str, clock: Callable[[], float]) -> dict[str, float]:
    kind, qubit_count, row_count = case.split(":")
    shape = (1 if kind == "train" else 2, int(row_count), int(qubit_count))
    rows, feature_map = np.random.default_rng(0).random(shape), zz_feature_map(shape[2])
    ours, peer = (partial(kernel(feature_map=feature_map).evaluate, *rows) for kernel in KERNELS)
    ours()
    seconds: dict[str, float] = {}
    update_minima(seconds, {"Ours": ours, "FidelityStatevectorKernel": peer}, clock)
    return seconds


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, CASES)
    print_table((case, measure_case(case, arguments.clock)) for case in arguments.cases)
