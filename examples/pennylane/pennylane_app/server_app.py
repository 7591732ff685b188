import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from flwr_faaa import FAAA
from pennylane_app import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    initial_angles = np.random.default_rng(0).uniform(-np.pi, np.pi, task.ANGLE_SHAPE)
    strategy = FAAA(numpy_clients=True, min_train_nodes=5, fraction_evaluate=0)
    num_rounds = context.run_config["num-server-rounds"]
    result = strategy.start(grid, ArrayRecord([initial_angles]), num_rounds=num_rounds)

    (angles,) = result.arrays.to_numpy_ndarrays()
    print(f"Test accuracy {task.compute_accuracy(angles, *task.load_data(seed=0)):.3f}")
