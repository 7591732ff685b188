from flwr.app import Context
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from flwr_faaa.channel import Uplink
from pennylane_app import task


class Client(NumPyClient):
    def __init__(self, client_index):
        self.rows, self.targets = task.load_data(seed=1 + client_index)

    def fit(self, parameters, config):
        return [task.train_angles(parameters[0], self.rows, self.targets)], len(self.rows), {}


def client_fn(context: Context):
    return Client(context.node_config["partition-id"]).to_client()


app = ClientApp(client_fn=client_fn, mods=[Uplink("two-bad", seed=0)])
