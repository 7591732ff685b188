"""A strategy: FedAvg, with each client's row count scaled by a power of its link's fidelity."""

from flwr.serverapp.strategy import FedAvg


class FidelityWeighted(FedAvg):
    def __init__(self, exponent=8.0):
        super().__init__()
        self.exponent = exponent

    def aggregate_train(self, server_round, replies):
        # Replies are already validated, and their angles unwrapped around the global model.
        replies = list(replies)
        for reply in replies:
            metrics = reply.content["metrics"]
            metrics["num-examples"] *= metrics["fidelity"] ** self.exponent
        return super().aggregate_train(server_round, replies)

    # With these two methods a run can be resumed. This strategy keeps nothing between rounds.
    def get_state(self):
        return {}

    def set_state(self, state):
        pass
