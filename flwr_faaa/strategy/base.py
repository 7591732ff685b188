"""The extension interfaces of strategies, and the base class of strategies that wrap another."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, runtime_checkable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flwr_faaa.aggregation.periods import Arrays
from flwr_faaa.aggregation.report import RoundReport
from flwr_faaa.strategy import flower_state


class StrategyFactory(Protocol):
    """Creates the strategy of one run. `rule=python:module:name` can name one."""

    def __call__(self, *, periods: Arrays, num_rounds: int, options: Mapping[str, Any]) -> Strategy:
        """Return a new strategy.

        Args:
            periods: The period of each parameter, by array name; `inf` marks a linear parameter.
            num_rounds: The number of training rounds.
            options: The JSON object in `rule-options`.
        """


@runtime_checkable
class Checkpointable(Protocol):
    """A strategy whose run can be resumed. A stateless strategy returns an empty dict."""

    def get_state(self) -> Arrays:
        """Everything that later rounds depend on, as numeric arrays of any shape."""

    def set_state(self, state: Arrays) -> None:
        """Restore the result of `get_state` in a new instance, before its first round."""


@runtime_checkable
class WeightReporter(Protocol):
    """A strategy that reports each client's weight, for `clients.csv` and the run's report."""

    def get_report(self, server_round: int) -> RoundReport | None:
        """The report of the round that was just aggregated, keyed by `str(node_id)`."""


@runtime_checkable
class PeriodAware(Protocol):
    """A strategy that handles angles and staleness itself, and so needs no `EuclideanAdapter`."""

    def set_model_periods(self, periods: Arrays) -> None:
        """Receive the model's periods before round 1: by array name, `inf` where linear."""


class StrategyWrapper(Strategy):
    """Delegates every method to `strategy`, including `Checkpointable` and `WeightReporter`."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy

    @property
    def supports_checkpoints(self) -> bool:
        """Whether `get_state` holds the whole state, so that a resumed run is exact."""
        if isinstance(self.strategy, StrategyWrapper):
            return self.strategy.supports_checkpoints
        return isinstance(self.strategy, Checkpointable) or flower_state.is_known(self.strategy)

    def get_state(self) -> Arrays:
        if isinstance(self.strategy, Checkpointable):
            return self.strategy.get_state()
        return flower_state.read_state(self.strategy)

    def set_state(self, state: Arrays) -> None:
        if isinstance(self.strategy, Checkpointable):
            self.strategy.set_state(state)
        else:
            flower_state.write_state(self.strategy, state)

    def get_report(self, server_round: int) -> RoundReport | None:
        if isinstance(self.strategy, WeightReporter):
            return self.strategy.get_report(server_round)
        return None

    def summary(self) -> None:
        self.strategy.summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        flower_state.forget_model(self.strategy)
        return list(self.strategy.configure_train(server_round, arrays, config, grid))

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self.strategy.aggregate_train(server_round, replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        return list(self.strategy.configure_evaluate(server_round, arrays, config, grid))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)


def iter_layers(strategy: Strategy) -> Iterator[Strategy]:
    """Yield `strategy` and those that it wraps. Flower's wrappers also use `.strategy`."""
    yield strategy
    if isinstance(inner := getattr(strategy, "strategy", None), Strategy):
        yield from iter_layers(inner)
