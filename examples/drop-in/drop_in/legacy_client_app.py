from flwr.app import Context
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from drop_in import task


class Client(NumPyClient):
    def __init__(self, client):
        self.client = client

    def fit(self, parameters, config):
        rows, labels = task.load_data(self.client, "train")
        angles = task.train(parameters[0], rows, labels)
        angles, fidelities, latencies = task.transmit_angles(angles, self.client, config["round"])
        metrics = {
            "fidelity": float(fidelities.mean()),  # added
            "latency": float(latencies.mean()),  # added
            "instability": float(fidelities.var()),  # added
        }
        return [angles], len(rows), metrics

    def evaluate(self, parameters, config):
        rows, labels = task.load_data(self.client, "test")
        accuracy = task.compute_accuracy(parameters[0], rows, labels)
        return 1 - accuracy, len(rows), {"accuracy": accuracy}


def client_fn(context: Context):
    return Client(context.node_config["partition-id"]).to_client()


app = ClientApp(client_fn=client_fn)
