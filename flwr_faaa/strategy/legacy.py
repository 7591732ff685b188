"""FAAA-β for Flower's legacy strategy API."""

from typing import Any

from flwr.common import EvaluateRes, FitIns, FitRes, Parameters, Scalar, ndarrays_to_parameters
from flwr.server.client_manager import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import FedAvg

from flwr_faaa.aggregation.periods import Periods
from flwr_faaa.aggregation.reducers import Reducer
from flwr_faaa.aggregation.report import REPORTED_METRICS, RoundReport
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.aggregation.weights import WeightFunction
from flwr_faaa.flower import records
from flwr_faaa.flower.call_stack import get_legacy_round_count
from flwr_faaa.strategy.state import AggregationState


class LegacyFAAA(FedAvg):
    """`FAAA` in place of `flwr.server.strategy.FedAvg`, with the keywords of both.

    Arrays have no names in this API: `periods` is a number, None, a list, or a mapping by
    position ("0", "1", ...).
    """

    def __init__(
        self,
        *,
        alpha: float | None = None,
        gamma: float | None = None,
        delta: float | None = None,
        beta: float | None = None,
        epsilon: float | None = None,
        periods: Periods = "auto",
        anchored: bool = True,
        weigher: WeightFunction | None = None,
        reducer: Reducer | str = "mean",
        stateful: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        exponents = {"alpha": alpha, "gamma": gamma, "delta": delta, "epsilon": epsilon}
        self.aggregator = AggregationState(
            exponents, beta, periods, anchored, weigher, reducer, stateful
        )
        if self.initial_parameters is not None:
            self._begin_round(self.initial_parameters)

    @property
    def reports(self) -> dict[int, RoundReport]:
        return self.aggregator.reports

    def __repr__(self) -> str:
        return f"LegacyFAAA({self.aggregator.format_summary()})"

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        if server_round == 1:
            self.aggregator.begin_run()
        self._begin_round(parameters)
        instructions = super().configure_fit(server_round, parameters, client_manager)
        if not instructions and server_round == get_legacy_round_count():
            self.aggregator.finish_run()
        return instructions

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        updates = [
            _read_result(str(getattr(c, "cid", i)), result) for i, (c, result) in enumerate(results)
        ]
        failed = [_read_failure(i, failure) for i, failure in enumerate(failures)]
        model, report = self.aggregator.finish_round(server_round, updates + failed)
        if model is None and server_round == get_legacy_round_count():
            self.aggregator.finish_run()
        if model is None or (report.left_out and not self.accept_failures):
            return None, dict(report.metrics)
        accepted: list[Any] = [(u.num_examples, u.metrics) for u in report.select_accepted(updates)]
        if self.fit_metrics_aggregation_fn:
            client_metrics = self.fit_metrics_aggregation_fn(accepted)
        else:
            client_metrics = records.mean_metrics(accepted, skip=REPORTED_METRICS)
        return ndarrays_to_parameters(list(model.values())), {**report.metrics, **client_metrics}

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        """FedAvg's result over the clients that have examples; an empty one's loss is often NaN."""
        non_empty = [(client, result) for client, result in results if result.num_examples > 0]
        return super().aggregate_evaluate(server_round, non_empty, failures)

    def _begin_round(self, parameters: Parameters) -> None:
        self.aggregator.begin_round(records.name_by_position(parameters.tensors, ()))


def _read_result(client: str, result: FitRes) -> ClientUpdate:
    try:
        arrays = records.name_by_position(result.parameters.tensors, ())
    except ValueError as error:
        return ClientUpdate(client, failure=f"unreadable array: {error}")
    return ClientUpdate(client, arrays, result.num_examples, result.metrics)


def _read_failure(index: int, failure: tuple[ClientProxy, FitRes] | BaseException) -> ClientUpdate:
    if isinstance(failure, BaseException):
        return ClientUpdate(f"failure {index + 1}", failure=repr(failure))
    return ClientUpdate(failure[0].cid, failure=f"the client reported: {failure[1].status.message}")
