"""The main job as a whole process, beside the job that a user would write with stock Qiskit.

The two differ in model and optimiser. The stock job has the same clients and rows, and is spared
Flower, the links, the score of each round, the baselines and the report.
"""

import os
import sys
from tempfile import TemporaryDirectory

from process_usage import FLWR_FAAA, measure, measure_median


def run_stock_job() -> None:
    import numpy as np
    from qiskit.circuit.library import real_amplitudes, zz_feature_map
    from qiskit_machine_learning.algorithms import VQC
    from qiskit_machine_learning.optimizers import COBYLA

    from flwr_faaa import data

    federation, options = (
        data.load_federation(data.DataOptions()),
        data.EncodingOptions(encoding="zz"),
    )
    shards = [shard.train for shard in federation.shards]
    encode = data.fit_encoder([data.summarise(rows, options) for rows in shards], options).encode

    def train(rows: data.Samples, start: np.ndarray) -> VQC:
        ansatz, optimizer = real_amplitudes(4, reps=3), COBYLA(maxiter=25)
        vqc = VQC(
            feature_map=zz_feature_map(4), ansatz=ansatz, optimizer=optimizer, initial_point=start
        )
        # One-hot labels, since stock VQC fails on a shard with one class.
        return vqc.fit(encode(rows), np.eye(2)[(rows.labels == "worm").astype(int)])

    weights = np.random.default_rng(0).uniform(-np.pi, np.pi, 16)
    for _ in range(10):
        models = [train(rows, weights) for rows in shards]
        weights = np.mean([model.weights for model in models], axis=0)
    predicted = models[0].neural_network.forward(encode(federation.test), weights).argmax(axis=1)
    print(f"{100 * np.mean(predicted == (federation.test.labels == 'worm')):.1f} %  test accuracy")


def main() -> None:
    with TemporaryDirectory() as directory:
        options = {"cwd": directory, "env": os.environ | {"NUMBA_CACHE_DIR": directory}}
        print("first run, compiling its kernels:", measure([*FLWR_FAAA, "run"], **options))
        ours = measure_median(5, [*FLWR_FAAA, "run"], **options)
    print(f"flwr-faaa run: {ours}; {ours.output.splitlines()[0]}", flush=True)
    stock = measure([sys.executable, __file__, "stock"])
    print(f"stock VQC: {stock}; {stock.output.strip()}")
    print(f"ratio: {stock.seconds / ours.seconds:.0f}")


if __name__ == "__main__":
    run_stock_job() if sys.argv[1:] == ["stock"] else main()
