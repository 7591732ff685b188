"""The interface of a data set."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from flwr_faaa.data.samples import Samples
from flwr_faaa.files import compute_json_digest


@dataclass(frozen=True)
class Shard:
    """One client's training rows, and the rows on which it evaluates a model."""

    name: str
    train: Samples
    held_out: Samples


@runtime_checkable
class Dataset(Protocol):
    """The rows of a simulated federation. Every process must get the same rows from it."""

    def count_clients(self) -> int:
        """The number of shards."""

    def load_shard(self, client_index: int) -> Shard:
        """The rows of one client, for 0 ≤ `client_index` < `count_clients()`."""

    def load_test_samples(self) -> Samples | None:
        """The rows that score the global model; None for the clients' held-out rows together."""

    def compute_digest(self) -> str:
        """Text that changes whenever the rows do, and is equal in every process."""


@dataclass(frozen=True)
class FederatedDataset:
    """A `Dataset` whose rows are all in memory."""

    shards: list[Shard]
    test: Samples

    def count_clients(self) -> int:
        return len(self.shards)

    def load_shard(self, client_index: int) -> Shard:
        return self.shards[client_index]

    def load_test_samples(self) -> Samples:
        return self.test

    def compute_digest(self) -> str:
        shards = [
            [
                shard.name,
                shard.train.columns,
                shard.train.fingerprint(),
                shard.held_out.fingerprint(),
            ]
            for shard in self.shards
        ]
        return compute_json_digest([shards, self.test.fingerprint()])
