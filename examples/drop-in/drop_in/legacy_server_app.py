import numpy as np
from flwr.app import Context
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.serverapp import ServerApp

from drop_in import task
from flwr_faaa import LegacyFAAA  # was: from flwr.server.strategy import FedAvg


def mean_accuracy(results):
    accuracy = sum(n * metrics["accuracy"] for n, metrics in results) / sum(n for n, _ in results)
    print(f"Test accuracy {accuracy:.3f}")
    return {"accuracy": accuracy}


def server_fn(context: Context):
    strategy = LegacyFAAA(
        min_fit_clients=5,
        min_evaluate_clients=5,
        min_available_clients=5,
        initial_parameters=ndarrays_to_parameters([np.zeros(task.QUBITS)]),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        evaluate_metrics_aggregation_fn=mean_accuracy,
    )
    config = ServerConfig(num_rounds=context.run_config["num-server-rounds"])
    return ServerAppComponents(strategy=strategy, config=config)


app = ServerApp(server_fn=server_fn)
