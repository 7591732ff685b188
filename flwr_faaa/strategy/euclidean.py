"""Runs a strategy that has no notion of periods on a model that holds angles."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from logging import WARNING

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from flwr_faaa.aggregation.angles import compute_dispersion, unwrap_angles
from flwr_faaa.aggregation.inference import infer_angles
from flwr_faaa.aggregation.periods import Arrays, Periods, is_auto, resolve_periods
from flwr_faaa.aggregation.report import RoundReport, compute_diagnostics
from flwr_faaa.aggregation.updates import STALENESS, ClientUpdate, get_rejection_reason
from flwr_faaa.aggregation.weights import Cohort
from flwr_faaa.flower import records
from flwr_faaa.strategy import flower_state
from flwr_faaa.strategy.base import StrategyWrapper


class EuclideanAdapter(StrategyWrapper):
    """Prepares the replies for any Message-API strategy, such as Flower's `FedMedian`.

    The wrapped strategy receives only valid replies, each with one `ArrayRecord` "arrays" and one
    `MetricRecord` "metrics". Angles are unwrapped around the global model, the example count is
    divided by 1 + staleness, and only the metrics that every reply has are kept.

    Args:
        strategy: The strategy to wrap.
        periods: As for `FAAA`. By default, the replies decide about the model's only float array.
        unwrap: False passes the angles on as they were received.
    """

    def __init__(self, strategy: Strategy, periods: Periods = "auto", unwrap: bool = True) -> None:
        super().__init__(strategy)
        self.periods, self.unwrap = periods, unwrap
        self._count_key = getattr(strategy, "weighted_by_key", records.NUM_EXAMPLES)
        self._model: Arrays = {}
        self._model_periods: Arrays = {}
        self._last_report: dict[int, RoundReport] = {}

    def set_model_periods(self, periods: Arrays) -> None:
        if is_auto(self.periods):
            self.periods = periods

    def get_report(self, server_round: int) -> RoundReport | None:
        """The last round's report. Its `weights` are empty if the strategy has none."""
        report = self._last_report.get(server_round)
        inner = report and super().get_report(server_round)
        if report is None or inner is None:
            return report
        left_out, metrics = report.left_out | inner.left_out, report.metrics | inner.metrics
        return RoundReport(inner.weights, left_out, metrics, inner.limited)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._model = records.to_arrays(arrays)
        self._model_periods = resolve_periods(self.periods, self._model)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        messages, updates, left_out = [], [], {}
        for reply in replies:
            update = self._read_reply(reply)
            if reason := get_rejection_reason(update, self._model):
                log(
                    WARNING, "Round %d: left out client %s: %s", server_round, update.client, reason
                )
                left_out[update.client] = reason
            else:
                messages.append(reply)
                updates.append(update)
        if updates and self.unwrap and is_auto(self.periods):
            inferred = infer_angles(self._model, updates, expects_angles=False)
            self._model_periods = resolve_periods(inferred.periods, self._model)
        cohort = Cohort(updates, self._model, self._model_periods)
        counts = cohort.sizes / (1 + np.nan_to_num(cohort.metric(STALENESS)))
        self._last_report = {server_round: self._create_report(cohort, counts, left_out)}
        if not updates:
            return None, None
        if (counts != cohort.sizes).any():
            pairs = zip(updates, counts.tolist(), strict=True)
            updates = [replace(update, num_examples=count) for update, count in pairs]
        contents = self._build_contents(updates)
        for content, update in zip(contents, updates, strict=True):
            content[records.ARRAYS] = records.to_record(self._unwrap_arrays(update.arrays))
        return super().aggregate_train(server_round, _replace_contents(messages, contents))

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        usable = [(m, u) for m in replies if (u := self._read_reply(m)).has_examples]
        if not usable:
            return None
        messages, updates = zip(*usable, strict=True)
        adapted = _replace_contents(messages, self._build_contents(updates))
        return super().aggregate_evaluate(server_round, adapted)

    def _read_reply(self, reply: Message) -> ClientUpdate:
        client = str(reply.metadata.src_node_id)
        return records.read_reply(reply, client, list(self._model), self._count_key)

    def _unwrap_arrays(self, arrays: Arrays) -> Arrays:
        # Flower's optimizers pair arrays by position, so the order must be the model's.
        if not self.unwrap:
            return {name: arrays[name] for name in self._model}
        return {
            name: unwrap_angles(arrays[name], base, self._model_periods[name].reshape(base.shape))
            for name, base in self._model.items()
        }

    def _build_contents(self, updates: Sequence[ClientUpdate]) -> list[RecordDict]:
        metrics = [records.select_numeric(update.metrics) for update in updates]
        common_keys = [key for key in metrics[0] if all(key in others for others in metrics)]
        return [
            RecordDict(
                {
                    records.METRICS: MetricRecord(
                        {key: values[key] for key in common_keys}
                        | {self._count_key: update.num_examples}
                    )
                }
            )
            for update, values in zip(updates, metrics, strict=True)
        ]

    def _create_report(
        self, cohort: Cohort, counts: np.ndarray, left_out: dict[str, str]
    ) -> RoundReport:
        metrics: dict[str, float] = {"clients": len(counts), "left-out": len(left_out)}
        if not len(counts):
            return RoundReport({}, left_out, metrics)
        weights = counts / counts.sum() if flower_state.is_size_weighted(self.strategy) else None
        metrics |= compute_diagnostics(cohort, weights)
        metrics["dispersion"] = max(
            compute_dispersion([u.arrays[name] for u in cohort.updates], base, cohort.periods[name])
            for name, base in cohort.model.items()
        )
        metrics |= {"undefined-angles": 0, "gain": 1.0}
        return RoundReport(
            {} if weights is None else cohort.key_by_client(weights), left_out, metrics
        )


def _replace_contents(replies: Sequence[Message], contents: list[RecordDict]) -> list[Message]:
    """New messages, because Flower's robust strategies empty the records that they receive."""
    return [
        records.create_message(content, reply.metadata)
        for reply, content in zip(replies, contents, strict=True)
    ]
