"""Server optimizers: they treat a strategy's step as a descent direction, on the circle."""

from abc import abstractmethod
from collections.abc import Iterable

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flwr_faaa.aggregation.angles import compute_wrapped_delta
from flwr_faaa.aggregation.arrays import flatten_arrays, unflatten_arrays
from flwr_faaa.aggregation.inference import infer_angles
from flwr_faaa.aggregation.periods import Arrays, Periods, is_auto, resolve_periods
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.errors import InputError
from flwr_faaa.flower import records
from flwr_faaa.strategy.base import StrategyWrapper
from flwr_faaa.strategy.flower_state import select_prefix

MOMENTUM_BUFFER = "momentum-buffer"
_SQUARE_BUFFER, _STEP_COUNT = "square-buffer", "step-count"
_INNER_PREFIX = "inner."
_BETA_1, _BETA_2, _EPSILON = 0.7, 0.9, 1e-9


class ServerOptimizer(StrategyWrapper):
    """Replaces the delta from the global model to the wrapped strategy's result."""

    def __init__(
        self, strategy: Strategy, final_rate: float, num_rounds: int | None, periods: Periods
    ) -> None:
        if not 0 < final_rate <= 1:
            raise InputError(f"final_rate must be above 0 and at most 1, not {final_rate!r}.")
        if final_rate != 1 and not num_rounds:
            raise InputError(f"final_rate={final_rate} requires num_rounds.")
        super().__init__(strategy)
        self.final_rate, self.num_rounds, self.periods = final_rate, num_rounds or 1, periods
        self._model: Arrays = {}
        self._flat_periods = np.empty(0)
        self._buffers: Arrays = {}

    @abstractmethod
    def compute_step(self, delta: np.ndarray, progress: float) -> np.ndarray | None:
        """Update the buffers, and return the step, or None to keep the strategy's result.

        Args:
            delta: The wrapped delta, as one vector over the arrays in order.
            progress: 0 in round 1, and 1 in round `num_rounds`.
        """

    def set_model_periods(self, periods: Arrays) -> None:
        if is_auto(self.periods):
            self.periods = periods

    def get_state(self) -> Arrays:
        """The buffers, and the wrapped strategy's state."""
        return {_INNER_PREFIX + key: a for key, a in super().get_state().items()} | self._buffers

    def set_state(self, state: Arrays) -> None:
        self._buffers = {key: a for key, a in state.items() if not key.startswith(_INNER_PREFIX)}
        super().set_state(select_prefix(state, _INNER_PREFIX))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._model = records.to_arrays(arrays)
        self._flat_periods = flatten_arrays(resolve_periods(self.periods, self._model))
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        record, metrics = super().aggregate_train(server_round, replies)
        if record is None:
            return None, metrics
        result = records.read_model(record, self._model, self.strategy)
        if is_auto(self.periods):
            ends = [ClientUpdate("model", self._model), ClientUpdate("result", result)]
            periods = infer_angles(self._model, ends, expects_angles=False).periods
            self._flat_periods = flatten_arrays(resolve_periods(periods, self._model))
        base = flatten_arrays(self._model)
        delta = compute_wrapped_delta(base, flatten_arrays(result), self._flat_periods)
        step = self.compute_step(delta, (server_round - 1) / max(1, self.num_rounds - 1))
        if step is None:
            return record, metrics
        return records.to_record(unflatten_arrays(base + step, result)), metrics


class ServerMomentum(ServerOptimizer):
    """v = momentum·v + wrap(result - θ) and θ' = θ + rate·v, around any strategy's result.

    Args:
        strategy: The strategy to wrap.
        momentum: From 0 to below 1.
        final_rate: The rate in round `num_rounds`. It decays geometrically from 1 in round 1.
        num_rounds: The number of training rounds; required if `final_rate` is not 1.
        periods: As for `FAAA`. By default, the step decides about the model's only float array.
    """

    def __init__(
        self,
        strategy: Strategy,
        momentum: float = 0.0,
        final_rate: float = 1.0,
        num_rounds: int | None = None,
        periods: Periods = "auto",
    ) -> None:
        if not 0 <= momentum < 1:
            raise InputError(f"momentum must be at least 0 and below 1, not {momentum!r}.")
        super().__init__(strategy, final_rate, num_rounds, periods)
        self.momentum = momentum

    def compute_step(self, delta: np.ndarray, progress: float) -> np.ndarray | None:
        rate = self.final_rate**progress
        if rate == 1 and not self.momentum:
            return None
        buffer = self.momentum * self._buffers.get(MOMENTUM_BUFFER, 0.0) + delta
        self._buffers[MOMENTUM_BUFFER] = buffer
        return np.asarray(rate * buffer)


class ServerAdam(ServerOptimizer):
    """Adam with Nesterov momentum, for clients that take one gradient step per round.

    The step is independent of the clients' step size, and at most about `learning_rate` in each
    parameter. β₁ = 0.7 and β₂ = 0.9 suit runs of tens to hundreds of rounds.

    Args:
        strategy: The strategy to wrap.
        learning_rate: The rate in round 1.
        final_rate: The fraction of it that remains in round `num_rounds`, along a cosine.
        num_rounds: The number of training rounds; required if `final_rate` is not 1.
        periods: As for `FAAA`. By default, the step decides about the model's only float array.
    """

    def __init__(
        self,
        strategy: Strategy,
        learning_rate: float,
        final_rate: float = 1.0,
        num_rounds: int | None = None,
        periods: Periods = "auto",
    ) -> None:
        if not 0 < learning_rate < np.inf:
            raise InputError(f"learning_rate must be positive and finite, not {learning_rate!r}.")
        super().__init__(strategy, final_rate, num_rounds, periods)
        self.learning_rate = learning_rate

    def compute_step(self, delta: np.ndarray, progress: float) -> np.ndarray:
        count = self._buffers.get(_STEP_COUNT, np.zeros(1)) + 1
        mean = _BETA_1 * self._buffers.get(MOMENTUM_BUFFER, 0.0) + (1 - _BETA_1) * delta
        square = _BETA_2 * self._buffers.get(_SQUARE_BUFFER, 0.0) + (1 - _BETA_2) * delta**2
        self._buffers = {_STEP_COUNT: count, MOMENTUM_BUFFER: mean, _SQUARE_BUFFER: square}
        direction = (_BETA_1 * mean + (1 - _BETA_1) * delta) / (1 - _BETA_1 ** (count + 1))
        scale = np.sqrt(square / (1 - _BETA_2**count)) + _EPSILON
        decay = self.final_rate + (1 - self.final_rate) * np.cos(progress * np.pi / 2) ** 2
        return np.asarray(self.learning_rate * decay * direction / scale)
