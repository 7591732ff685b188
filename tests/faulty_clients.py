"""A faulty client in a simulation, and the clients that a run has limited."""

from flwr_faaa.app.client import client


def make_first_client_faulty(monkeypatch, factor, offset=0):
    """Multiply client 0's delta by `factor`, and add `offset` to its last parameter."""
    train_one_round = client.train_one_round

    def train_with_fault(node, model, start, *arguments):
        trained = train_one_round(node, model, start, *arguments)
        if node.index == 0:
            trained["0"] = start["0"] + factor * (trained["0"] - start["0"])
            trained["0"][-1] += offset
        return trained

    monkeypatch.setattr(client, "train_one_round", train_with_fault)


def get_limited_clients(run):
    return {row["client"] for row in run.clients if "limited" in row}
