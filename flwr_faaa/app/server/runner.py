"""One round on the server, through the strategy's public methods.

`Strategy.start` can neither resume nor collect a late reply, so this module takes its place.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
from flwr.app import ConfigRecord, MessageType

from flwr_faaa.aggregation.angles import compute_wrapped_delta
from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays
from flwr_faaa.aggregation.limits import CLASS_SHARE
from flwr_faaa.aggregation.report import RoundReport
from flwr_faaa.aggregation.updates import STALENESS, ClientUpdate, get_rejection_reason
from flwr_faaa.app import messages
from flwr_faaa.app.messages import derive_seed_sequence
from flwr_faaa.app.server.collector import RealTimeCollector, VirtualTimeCollector
from flwr_faaa.app.server.context import RunContext
from flwr_faaa.app.server.dispatcher import DEFAULT_TIMEOUT_SECONDS, poll_until_timeout
from flwr_faaa.app.server.grid_view import GridView
from flwr_faaa.app.server.history import NOT_CONNECTED, record_round
from flwr_faaa.app.server.sampling import sample_clients
from flwr_faaa.app.server.scoring import is_scored_round
from flwr_faaa.app.server.state import PendingUpdate, ServerState
from flwr_faaa.errors import InputError, RunTimeoutError
from flwr_faaa.flower import records


class RoundRunner:
    """Advances `state`, which is a checkpoint's or else the initial one."""

    def __init__(self, run: RunContext, state: ServerState | None) -> None:
        self._run, self._options = run, run.settings.rounds
        if state is None:
            state = ServerState(_init_parameters(run))
        else:
            run.strategy.set_state(state.strategy_state)
        self.state = state
        collector_class = VirtualTimeCollector if run.is_simulated else RealTimeCollector
        self._collector = collector_class(
            run.registry,
            self._options,
            run.reply_timeout,
            state.elapsed_seconds,
            state.pending_updates,
        )

    def get_busy_clients(self) -> set[int]:
        """The clients that are still training."""
        return {index for index, p in self._collector.pending.items() if p.update is None}

    def run_round(self) -> None:
        state, collector, server_round = self.state, self._collector, len(self.state.rounds) + 1
        nodes = self._wait_for_quorum(server_round)
        sampled = sample_clients(list(self._run.registry.clients), self._run.settings, server_round)
        idle = [index for index in sampled if index in nodes and index not in collector.pending]
        view = GridView(self._run.registry.grid, idle)
        requests = self._build_requests(view, server_round)
        arrived = collector.exchange(server_round, {nodes[i]: r for i, r in requests.items()})

        updates = [self._apply_staleness_policy(pending, server_round) for pending in arrived]
        report = self._aggregate_updates(view, self._add_class_shares(updates), server_round)
        for pending in arrived:
            if str(pending.client) not in report.left_out:
                self._keep_local_model(pending)
        state.elapsed_seconds = collector.now
        state.pending_updates = [p for p in collector.pending.values() if p.update]
        absent = {i: NOT_CONNECTED for i in self._run.registry.clients if i not in nodes}
        for index, pending in collector.pending.items():
            absent[index] = f"no reply yet to round {pending.server_round}"
        record_round(self._run, state, updates, report, absent)

    def _wait_for_quorum(self, server_round: int) -> dict[int, int]:
        for _ in poll_until_timeout(DEFAULT_TIMEOUT_SECONDS):
            nodes = self._run.registry.get_connected_nodes(server_round)
            if len(nodes) >= self._options.quorum:
                return nodes
        raise RunTimeoutError(
            f"Fewer than quorum = {self._options.quorum} clients were connected for an hour. "
            "Resume the run later."
        )

    def _build_requests(self, view: GridView, server_round: int) -> dict[int, tuple]:
        run, state, round_count = self._run, self.state, self._options.round_count
        arrays = records.to_record(state.parameters)
        contents = view.read_requests(
            run.strategy.configure_train(server_round, arrays, ConfigRecord(), view)
        )
        was_scored, is_scored = (
            is_scored_round(index, round_count, run.components.is_baseline)
            for index in (server_round - 1, server_round)
        )
        extra = {
            messages.ROUND: server_round,
            messages.SCORE_HELD_OUT_ROWS: was_scored,
            messages.SCORE_TRAIN_ROWS: is_scored or bool(run.strategy.required_metrics),
        }
        requests = {}
        for client, content in contents.items():
            content[messages.JOB] = run.build_job_record(state, client, extra)
            sent = content[messages.ARRAYS]
            base = state.parameters
            if sent is not arrays:
                base = records.read_model(sent, state.parameters, run.strategy)
            requests[client] = content, PendingUpdate(client, server_round, base)
        return requests

    def _apply_staleness_policy(self, pending: PendingUpdate, server_round: int) -> ClientUpdate:
        """The update relative to the current model, or one whose `failure` says what is wrong."""
        assert pending.update is not None
        staleness, limit = server_round - pending.server_round, self._options.max_staleness
        update = replace(pending.update, metrics={**pending.update.metrics, STALENESS: staleness})
        declared = self._run.registry.clients[pending.client].row_count
        if reason := get_rejection_reason(update, self.state.parameters):
            return replace(update, failure=reason)
        if staleness > limit:
            reason = f"{staleness} rounds late, and max-staleness is {limit}"
            return ClientUpdate(update.client, metrics=update.metrics, failure=reason)
        if update.num_examples != declared:
            reason = f"num-examples is {update.num_examples}, but the client declared {declared}"
            return replace(update, failure=reason)
        if not staleness:
            return update
        parameters, periods = self.state.parameters, self._run.models.periods
        return replace(
            update,
            arrays=rebase_arrays(update.arrays, pending.base_parameters, parameters, periods),
        )

    def _add_class_shares(self, updates: list[ClientUpdate]) -> list[ClientUpdate]:
        """Add the largest fraction of any one class that each client declared."""
        declared = {str(i): c.class_counts for i, c in self._run.registry.clients.items()}
        totals: Counter[str] = Counter()
        for counts in declared.values():
            totals.update(counts)

        def add_share(update: ClientUpdate) -> ClientUpdate:
            shares = [n / totals[name] for name, n in declared[update.client].items() if n > 0]
            return replace(update, metrics={**update.metrics, CLASS_SHARE: max(shares, default=1)})

        is_exact = totals and not self._run.settings.privacy.is_enabled
        return list(map(add_share, updates)) if is_exact else updates

    def _aggregate_updates(
        self, view: GridView, updates: list[ClientUpdate], server_round: int
    ) -> RoundReport:
        strategy, quorum = self._run.strategy, self._options.quorum
        left_out = {update.client: update.failure for update in updates if update.failure}
        usable = [update for update in updates if not update.failure]
        report = RoundReport({})
        if len(usable) < quorum:  # the strategy's state must not advance either
            reason = f"{len(usable)} usable replies, and the quorum is {quorum}"
            left_out |= {update.client: reason for update in usable}
        else:
            replies = [view.create_reply(update, MessageType.TRAIN) for update in usable]
            arrays, _ = strategy.aggregate_train(server_round, replies)
            report = strategy.get_report(server_round) or report
            left_out |= report.left_out
            if arrays is None:
                left_out = {u.client: "the strategy returned no model" for u in usable} | left_out
            else:
                self.state.parameters = {
                    name: np.asarray(array, np.float64)
                    for name, array in records.to_arrays(arrays).items()
                }
        counts = {"clients": len(updates) - len(left_out), "left-out": len(left_out)}
        return replace(report, left_out=left_out, metrics=counts | report.metrics | counts)

    def _keep_local_model(self, pending: PendingUpdate) -> None:
        content = pending.update and pending.update.metrics.get(messages.LOCAL_MODEL)
        if not isinstance(content, bytes):
            return
        base, local_models = flatten_arrays(pending.base_parameters), self.state.local_models
        if len(content) == base.nbytes and np.isfinite(local := np.frombuffer(content)).all():
            local_models[pending.client] = [local_models.get(pending.client, [base])[-1], local]


def rebase_arrays(trained: Arrays, base: Arrays, current: Arrays, periods: Arrays) -> Arrays:
    """Apply a late client's delta, measured from the `base` that it started from, to `current`."""
    return {
        name: array + compute_wrapped_delta(base[name], trained[name], periods[name])
        for name, array in current.items()
    }


def _init_parameters(run: RunContext) -> Arrays:
    rng = np.random.default_rng(derive_seed_sequence(run.settings.seed, messages.INITIALIZATION))
    parameters = run.models.noiseless_model.init_parameters(rng)
    shapes = {name: np.shape(array) for name, array in parameters.items()}
    expected = {name: array.shape for name, array in run.models.periods.items()}
    if shapes != expected:
        raise InputError(f"init_parameters has the shapes {shapes}, but get_periods {expected}.")
    return {name: np.asarray(parameters[name], np.float64) for name in expected}
