"""What `FAAA` and `LegacyFAAA` share: their keywords, the global model, reports and logging."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from logging import INFO, WARNING, getLogger

from flwr.common import log

from flwr_faaa.aggregation.adaptive import AdaptiveWeights
from flwr_faaa.aggregation.aggregator import CircularAggregator
from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.aggregation.calibration import compute_calibrated_weights
from flwr_faaa.aggregation.history import ClientHistory
from flwr_faaa.aggregation.inference import infer_angles
from flwr_faaa.aggregation.layout import reconcile_round
from flwr_faaa.aggregation.periods import (
    Period,
    Periods,
    get_period_entries,
    is_auto,
    resolve_periods,
)
from flwr_faaa.aggregation.reducers import Mean, Reducer, resolve_reducer
from flwr_faaa.aggregation.report import RoundReport
from flwr_faaa.aggregation.updates import REAL_KINDS, TELEMETRY, ClientUpdate, validate_updates
from flwr_faaa.aggregation.weights import PowerLawWeights, WeightFunction
from flwr_faaa.errors import FaaaError, InputError, JobFailedError
from flwr_faaa.flower.call_stack import reject_incompatible_wrappers


class AggregationState:
    """Applies a `CircularAggregator` round by round, and keeps each round's report.

    Attributes:
        history: What the default weights remember of each client; empty for other weights.
        is_managed: Set by this package's ServerApp, which checks its own privacy settings and
            records the rounds itself. Nothing is logged, and only the last report is kept.
    """

    def __init__(
        self,
        exponents: dict[str, float | None],
        beta: float | None,
        periods: Periods,
        anchored: bool,
        weigher: WeightFunction | None,
        reducer: Reducer | str,
        stateful: bool,
    ) -> None:
        given = {name: value for name, value in exponents.items() if value is not None}
        if given and weigher:
            raise InputError(f"Give either weigher or {', '.join(given)}, not both.")
        self._warns_of_missing_telemetry = weigher is None
        self._expects_angles = bool(given or weigher or beta is not None or not anchored)
        self.history = ClientHistory()
        if given:
            weigher = PowerLawWeights(**given)
        elif weigher is None:
            weigher = AdaptiveWeights(self.history) if stateful else compute_calibrated_weights
        beta = 1.0 if beta is None else beta
        self.rule = CircularAggregator(weigher, beta, periods, anchored, resolve_reducer(reducer))
        self.is_managed = False
        self.reports: dict[int, RoundReport] = {}
        self.begin_run()

    @property
    def array_names(self) -> list[str]:
        return list(self._model)

    def set_model_periods(self, periods: Arrays) -> None:
        if is_auto(self.rule.periods):
            self.rule = replace(self.rule, periods=periods)

    def begin_run(self) -> None:
        self._model: Arrays = {}
        self._period_entries: dict[str, Period] = {}
        self.history.vectors.clear()
        self._has_aggregated = False
        self._failure: FaaaError | None = None

    def begin_round(self, model: Arrays) -> None:
        """Store the global model, and raise before the clients train if it is unusable."""
        if not self.is_managed:
            reject_incompatible_wrappers()
        for name, array in model.items():
            if array.dtype.kind not in REAL_KINDS:
                raise InputError(f"The array {name!r} holds {array.dtype}, not real numbers.")
        if model:  # a server can start empty and let the clients create the first model
            if not is_auto(self.rule.periods):
                resolve_periods(self._select_periods(model), model)
            self._model = model

    def finish_round(
        self, server_round: int, updates: Sequence[ClientUpdate]
    ) -> tuple[Arrays | None, RoundReport]:
        """Return the next model, or None if no update is valid, and the round's report."""
        model, report = self._aggregate(updates)
        if self.is_managed:
            self.reports.clear()
        else:
            self._log_round(server_round, updates, report)
        self.reports[server_round] = report
        self._has_aggregated |= model is not None
        if not self._has_aggregated:
            self._failure = _create_failure(updates, report)
        return model, report

    def finish_run(self) -> None:
        """Raise if there were training rounds and none had a usable reply."""
        if self._failure and not self._has_aggregated:
            raise self._failure

    def format_summary(self) -> str:
        rule = self.rule
        weights = getattr(rule.weigher, "__name__", rule.weigher)
        return f"weights={weights}, beta={rule.beta}, anchored={rule.anchored}"

    def _aggregate(self, updates: Sequence[ClientUpdate]) -> tuple[Arrays | None, RoundReport]:
        allow_any_layout = not (self._has_aggregated and self._model)
        reconciled = reconcile_round(self._model, updates, allow_any_layout)
        base, rule = reconciled.base, self.rule
        valid, left_out = validate_updates(reconciled.updates, base)
        if valid and is_auto(rule.periods):
            periods, base, is_certain = infer_angles(base, valid, self._expects_angles)
            # The linear mean of the deltas is right for angles and for other parameters.
            is_linear = not (is_certain or self._expects_angles) and rule.reducer == Mean()
            rule = replace(rule, periods=periods, beta=0.0 if is_linear else rule.beta)
        elif valid:
            rule = replace(rule, periods=self._select_periods(base))
        model, report = rule.aggregate_valid(base, valid, left_out)
        return model and reconciled.restore_constants(model), report

    def _select_periods(self, model: Arrays) -> list[Period]:
        """`periods` describes the whole model, and still applies once only a subset is shared."""
        entries = self._period_entries
        # Positional names shift when an array is left out, so they identify nothing in a subset.
        if not model.keys() < entries.keys() or all(name.isdecimal() for name in model):
            self._period_entries = entries = get_period_entries(self.rule.periods, model)
        return [entries[name] for name in model]

    def _log_round(
        self, server_round: int, updates: Sequence[ClientUpdate], report: RoundReport
    ) -> None:
        for client, reason in report.left_out.items():
            log(WARNING, "Round %d: left out client %s: %s", server_round, client, reason)
        previous = self.reports.get(server_round - 1)
        for client, reason in report.limited.items():
            if not (previous and client in previous.limited):
                log(WARNING, "Round %d: limited client %s: %s", server_round, client, reason)
        if not report.weights:
            log(WARNING, "Round %d: no usable reply, so the model is unchanged.", server_round)
            return
        if getLogger("flwr").isEnabledFor(INFO):
            for line in report.format_lines():
                log(INFO, "Round %d: %s", server_round, line)
        if self._warns_of_missing_telemetry and not any(
            key in update.metrics for update in updates for key in TELEMETRY
        ):
            self._warns_of_missing_telemetry = False
            log(
                WARNING,
                "No client sent telemetry (the metrics fidelity, latency and instability), so "
                "clients are weighted by their example counts alone.",
            )


def _create_failure(updates: Sequence[ClientUpdate], report: RoundReport) -> FaaaError:
    counts = Counter(report.left_out.values()).most_common(3)
    reasons = "; ".join(f"{reason} ({count} of {len(updates)})" for reason, count in counts)
    error_class = JobFailedError if all(update.failure for update in updates) else InputError
    return error_class(f"No round had a usable reply. In the last round: {reasons or 'no reply'}.")
