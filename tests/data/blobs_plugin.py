"""A user's data set, written with documented names only."""

from sklearn.datasets import make_blobs

from flwr_faaa.data import Shard, as_samples


class Blobs:
    def __init__(self, client_count=3):
        self.client_count = client_count

    def count_clients(self):
        return self.client_count

    def load_shard(self, client_index):
        X, y = make_blobs(50, centers=[[0, 0], [5, 5]], random_state=client_index)
        train, held_out = as_samples(X[:40], y[:40]), as_samples(X[40:], y[40:])
        return Shard(f"lab-{client_index}", train, held_out)

    def load_test_samples(self):
        return None

    def compute_digest(self):
        return f"blobs-{self.client_count}"
