"""FAAA-β for Flower's Message API."""

from collections.abc import Callable, Iterable, Sequence
from logging import INFO, WARNING
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result

from flwr_faaa.aggregation.periods import Arrays, Periods
from flwr_faaa.aggregation.reducers import Reducer
from flwr_faaa.aggregation.report import REPORTED_METRICS, RoundReport
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.aggregation.weights import WeightFunction
from flwr_faaa.flower import records
from flwr_faaa.strategy.state import AggregationState

_DEFAULT_METRICS_AGGREGATOR = FedAvg().train_metrics_aggr_fn


class FAAA(FedAvg):
    """Fidelity-aware angular aggregation (Nanayakkara and Pokhrel), in place of `FedAvg`.

    Clients add `fidelity`, `latency` and `instability` to their training metrics.
    `reports[round]` holds each client's weight, or the reason it was left out.

    Args:
        alpha, gamma, delta: The exponents of fidelity, latency and instability. Giving any of
            them, or `epsilon`, selects the paper's Eq. (1), and the others default to 1.
            Without them, weights are calibrated from the round itself.
        beta: 1, the default, takes the circular mean of the deltas, and 0 their linear mean.
        epsilon: Eq. (1)'s ε. By default, the cohort's median of each quantity.
        periods: A number or None (linear) for all arrays, a list with an entry per array, or a
            mapping by name pattern. By default, angles are inferred from the replies: a model
            without telemetry or wrapped values gets FedAvg's result.
        anchored: False measures angles from zero, as the paper writes its rule.
        weigher: A function from `Cohort` to `Weights`, for weights of your own.
        reducer: "mean", "median", "trimmed-mean", or a `Reducer` of your own.
        stateful: False makes the default weights judge each round alone, without the clients'
            history and the checks that limit a faulty client.
        numpy_clients: True addresses clients that are `NumPyClient`s.
        *args, **kwargs: Those of `FedAvg`.
    """

    def __init__(
        self,
        *args: Any,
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
        numpy_clients: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if numpy_clients:
            self.arrayrecord_key, self.configrecord_key = records.FIT_ARRAYS, records.FIT_CONFIG
        exponents = {"alpha": alpha, "gamma": gamma, "delta": delta, "epsilon": epsilon}
        self.aggregator = AggregationState(
            exponents, beta, periods, anchored, weigher, reducer, stateful
        )
        self._sent_messages: list[Message] = []

    @property
    def reports(self) -> dict[int, RoundReport]:
        return self.aggregator.reports

    def set_model_periods(self, periods: Arrays) -> None:
        """Use `periods` unless the constructor was given some."""
        self.aggregator.set_model_periods(periods)

    def get_report(self, server_round: int) -> RoundReport | None:
        return self.reports.get(server_round)

    def get_state(self) -> Arrays:
        """Each client's history, by node id."""
        return dict(self.aggregator.history.vectors)

    def set_state(self, state: Arrays) -> None:
        self.aggregator.history.vectors = dict(state)

    def summary(self) -> None:
        log(INFO, "\t├──> FAAA-β: %s", self.aggregator.format_summary())
        super().summary()

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """`Strategy.start`, which here raises if no training round had a usable reply."""
        self.aggregator.begin_run()
        result = super().start(*args, **kwargs)
        self.aggregator.finish_run()
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self.aggregator.begin_round(records.to_arrays(arrays))
        self._sent_messages = list(super().configure_train(server_round, arrays, config, grid))
        return list(self._sent_messages)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        updates, by_client = self._read_replies(replies)
        if not updates and self.fraction_train == 0:
            return None, None
        model, report = self.aggregator.finish_round(server_round, updates)
        if model is None:
            return None, MetricRecord(dict(report.metrics))
        accepted = report.select_accepted(updates)
        client_metrics = self._aggregate_metrics(
            accepted, by_client, self.train_metrics_aggr_fn, skip=REPORTED_METRICS
        )
        return records.to_record(model), MetricRecord(report.metrics | client_metrics)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._sent_messages = list(super().configure_evaluate(server_round, arrays, config, grid))
        if self.arrayrecord_key == records.FIT_ARRAYS:
            content = RecordDict({records.EVALUATE_ARRAYS: arrays, records.EVALUATE_CONFIG: config})
            for message in self._sent_messages:
                message.content = content
        return list(self._sent_messages)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        accepted = []
        updates, by_client = self._read_replies(replies)
        for update in updates:
            if update.has_examples:
                accepted.append(update)
            else:
                reason = update.failure or "no examples"
                log(WARNING, "Evaluation: left out client %s: %s", update.client, reason)
        if not accepted:
            return None
        return MetricRecord(
            self._aggregate_metrics(accepted, by_client, self.evaluate_metrics_aggr_fn)
        )

    def _read_replies(
        self, replies: Iterable[Message]
    ) -> tuple[list[ClientUpdate], dict[str, Message]]:
        """An update for each node that was asked or that replied, and the replies by node."""
        unanswered = {m.metadata.message_id: m.metadata.dst_node_id for m in self._sent_messages}
        unanswered.pop("", None)  # a message has no id until it is sent
        self._sent_messages = []
        names = self.aggregator.array_names
        updates, by_client = [], {}
        for reply in replies:
            # The SuperLink sends the error of a lost node, so look the node up by message id.
            node = unanswered.pop(reply.metadata.reply_to_message_id, reply.metadata.src_node_id)
            updates.append(records.read_reply(reply, str(node), names, self.weighted_by_key))
            by_client[str(node)] = reply
        updates += [
            ClientUpdate(str(node), failure="no reply in time") for node in unanswered.values()
        ]
        return updates, by_client

    def _aggregate_metrics(
        self,
        accepted: Sequence[ClientUpdate],
        replies: dict[str, Message],
        aggregate_fn: Callable,
        skip: Sequence[str] = (),
    ) -> dict:
        """Average the clients' metrics. Flower's default fails when their keys differ."""
        if aggregate_fn is _DEFAULT_METRICS_AGGREGATOR:
            return records.mean_metrics(((u.num_examples, u.metrics) for u in accepted), skip)
        contents = []
        for update in accepted:
            content = replies[update.client].content
            if records.is_from_numpy_client(content):
                metrics = {**update.metrics, self.weighted_by_key: update.num_examples}
                content = RecordDict({"metrics": MetricRecord(records.select_numeric(metrics))})
            contents.append(content)
        return dict(aggregate_fn(contents, self.weighted_by_key))
