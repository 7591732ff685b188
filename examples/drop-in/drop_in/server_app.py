import numpy as np
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp

from drop_in import task
from flwr_faaa import FAAA  # was: from flwr.serverapp.strategy import FedAvg

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    rounds = context.run_config["num-server-rounds"]
    strategy = FAAA(min_train_nodes=5, min_evaluate_nodes=5, min_available_nodes=5)
    result = strategy.start(grid, ArrayRecord([np.zeros(task.QUBITS)]), num_rounds=rounds)
    print(f"Test accuracy {result.evaluate_metrics_clientapp[rounds]['accuracy']:.3f}")
