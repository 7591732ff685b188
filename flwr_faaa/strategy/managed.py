"""The strategy as this package's ServerApp calls it: seeded, non-blocking and checked."""

import copy
import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flwr_faaa.aggregation.periods import Arrays
from flwr_faaa.errors import JobFailedError
from flwr_faaa.flower import records
from flwr_faaa.strategy.base import StrategyWrapper, iter_layers

_SNAPSHOT_ATTRIBUTE = "_flwr_faaa_snapshot"
_GLOBAL_RANDOM_LOCK = threading.RLock()


class ManagedStrategy(StrategyWrapper):
    """What `create_strategy` returns.

    Flower's strategies sample with the global `random` module, and wait until a minimum number of
    nodes is connected. Here the module is seeded, the minimums are capped at the grid's node
    count, and every node evaluates.

    Attributes:
        required_metrics: The union of the layers' `required_metrics`: the client metrics that they
            read, other than link telemetry.
    """

    def __init__(
        self,
        strategy: Strategy,
        seed: int,
        required_metrics: Iterable[str] = (),
        snapshots: Iterable["AttributeSnapshot"] = (),
    ) -> None:
        super().__init__(strategy)
        self._layers = list(iter_layers(strategy))
        declared = (getattr(layer, "required_metrics", ()) for layer in self._layers)
        self.required_metrics = frozenset(required_metrics).union(*declared)
        self._seed, self._snapshots = seed, list(snapshots)
        self._model: Arrays = {}
        self._mark_run_changes()

    def set_state(self, state: Arrays) -> None:
        with self._tracking_changes():
            super().set_state({key: np.array(array) for key, array in state.items()})

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._model = records.to_arrays(arrays)
        with self._tracking_changes(), self._controlling_sampling(server_round, grid):
            messages = super().configure_train(server_round, arrays, config, grid)
        return sorted(messages, key=lambda message: message.metadata.dst_node_id)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        with self._tracking_changes():
            record, metrics = super().aggregate_train(server_round, list(replies))
        if record is None:
            return None, metrics
        result = records.read_model(record, self._model, self.strategy)
        if not all(np.isfinite(array).all() for array in result.values()):
            name = type(self._layers[-1]).__name__
            raise JobFailedError(f"{name} returned a non-finite value in round {server_round}.")
        return records.to_record(result), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        with self._tracking_changes(), self._controlling_sampling(server_round, grid):
            messages = super().configure_evaluate(server_round, arrays, config, grid)
        return sorted(messages, key=lambda message: message.metadata.dst_node_id)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        with self._tracking_changes():
            return super().aggregate_evaluate(server_round, list(replies))

    @contextmanager
    def _controlling_sampling(self, server_round: int, grid: Grid) -> Iterator[None]:
        node_count = len(list(grid.get_node_ids()))
        with _GLOBAL_RANDOM_LOCK, ExitStack() as restore:
            restore.callback(random.setstate, random.getstate())
            random.seed(f"{self._seed}/{server_round}")
            for layer in self._layers:
                overrides = {
                    "min_train_nodes": min(getattr(layer, "min_train_nodes", 0), node_count),
                    "min_available_nodes": 0,
                    "min_evaluate_nodes": 0,
                    "fraction_evaluate": 1.0,
                }
                for name in overrides.keys() & vars(layer).keys():
                    restore.callback(setattr, layer, name, getattr(layer, name))
                    setattr(layer, name, overrides[name])
            yield

    @contextmanager
    def _tracking_changes(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._mark_run_changes()

    def _mark_run_changes(self) -> None:
        for snapshot in self._snapshots:
            snapshot.mark_run_changes()


class AttributeSnapshot:
    """The attributes that a user's strategy object had before a run.

    A run uses the object itself, so that its owner can inspect it afterwards. The next run first
    restores the snapshot, except for the attributes that the owner has assigned since.
    """

    def __init__(self, strategy: Strategy, layers: list[Strategy]) -> None:
        self._strategy = strategy
        attributes = vars(strategy)
        if previous := attributes.pop(_SNAPSHOT_ATTRIBUTE, None):
            previous._restore()
        self._initial = dict(attributes)
        shared = {id(layer): layer for layer in layers}
        for name, value in attributes.items():
            with suppress(Exception):  # a lock or an open file cannot be copied, and is shared
                self._initial[name] = copy.deepcopy(value, dict(shared))
        self._left_by_run: dict[str, Any] = {}
        attributes[_SNAPSHOT_ATTRIBUTE] = self

    def mark_run_changes(self) -> None:
        self._left_by_run = dict(vars(self._strategy))

    def _restore(self) -> None:
        attributes = vars(self._strategy)
        for name, value in self._left_by_run.items():
            if name in attributes and attributes[name] is value:
                if name in self._initial:
                    attributes[name] = self._initial[name]
                else:
                    del attributes[name]
