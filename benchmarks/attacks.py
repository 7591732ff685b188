"""Faulty and malicious clients for accuracy.py. The attacks are those of ByzFL, at its defaults."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from flwr_faaa.aggregation.angles import wrap_angle
from flwr_faaa.data import FederatedDataset
from flwr_faaa.flower import records
from flwr_faaa.strategy.base import StrategyWrapper

type Forgery = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps a client's own delta, and the honest clients' of shape (clients, size), to what it sends."""


def add_to_last_parameter(own: np.ndarray, honest: np.ndarray) -> np.ndarray:
    return own + 100 * (np.arange(len(own)) == len(own) - 1)


LABEL_FLIPPING = "label flipping"
ATTACKS: dict[str, Forgery] = {
    "sign flipping": lambda own, honest: -honest.mean(axis=0),
    "inner-product manipulation": lambda own, honest: -2 * honest.mean(axis=0),
    "a little is enough": lambda own, honest: honest.mean(axis=0) + 1.5 * honest.std(0, ddof=1),
    "mimic": lambda own, honest: honest[0],
}
FAULTS: dict[str, Forgery] = {
    "negated": lambda own, honest: -own,
    "times 10": lambda own, honest: 10 * own,
    "times 1000": lambda own, honest: 1000 * own,
    "zero": lambda own, honest: 0 * own,
    "100 added to a bias": add_to_last_parameter,
}


class ForgeUpdates(StrategyWrapper):
    """Replaces the deltas of the first `attacker_count` clients before `strategy` sees them."""

    def __init__(self, strategy, forge: Forgery, attacker_count: int) -> None:
        super().__init__(strategy)
        self._forge, self._attacker_count = forge, attacker_count

    def configure_train(self, server_round, arrays, config, grid):
        ((self._name, self._model),) = records.to_arrays(arrays).items()
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round, replies):
        replies = sorted(replies, key=lambda reply: reply.metadata.src_node_id)
        values = [records.to_arrays(reply.content[records.ARRAYS])[self._name] for reply in replies]
        deltas = wrap_angle(np.array(values) - self._model)
        for reply, own in zip(replies[: self._attacker_count], deltas, strict=False):
            forged = self._model + self._forge(own, deltas[self._attacker_count :])
            reply.content[records.ARRAYS] = records.to_record({self._name: forged})
        return super().aggregate_train(server_round, replies)


def flip_labels(dataset: FederatedDataset, attacker_count: int) -> FederatedDataset:
    """Reverse the order of the classes in the first clients' training rows."""
    classes, shards = np.unique(dataset.test.labels), list(dataset.shards)
    for index, shard in enumerate(shards[:attacker_count]):
        labels = classes[::-1][np.searchsorted(classes, shard.train.labels)]
        shards[index] = replace(shard, train=replace(shard.train, labels=labels))
    return FederatedDataset(shards, dataset.test)
