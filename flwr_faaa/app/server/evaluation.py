"""After the last round: score the models and build the run's record."""

import json
from collections import Counter
from dataclasses import replace
from logging import WARNING
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, MessageType
from flwr.common import log

from flwr_faaa.aggregation.arrays import flatten_arrays, unflatten_arrays
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.app import messages
from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.server.context import RunContext
from flwr_faaa.app.server.dispatcher import DEFAULT_TIMEOUT_SECONDS, MessageDispatcher
from flwr_faaa.app.server.grid_view import GridView
from flwr_faaa.app.server.history import NOT_CONNECTED, list_membership_events
from flwr_faaa.app.server.privacy import protects_test_rows, summarize_privacy
from flwr_faaa.app.server.scoring import average_scores, can_score_on
from flwr_faaa.app.server.state import ServerState
from flwr_faaa.channel.transmission import BELL_PAIRS
from flwr_faaa.errors import InputError
from flwr_faaa.flower import records
from flwr_faaa.models.trained import TrainedModel
from flwr_faaa.privacy.scores import compute_private_metrics
from flwr_faaa.results.metrics import SCORES_NOISY, SCORES_SIMULATED
from flwr_faaa.results.provenance import get_dependency_versions
from flwr_faaa.results.record import Row, RunRecord

_MIN_EVALUATION_TIMEOUT_SECONDS = 60.0


def build_run_record(run: RunContext, state: ServerState, busy_clients: set[int]) -> RunRecord:
    """Evaluate the final model. `busy_clients` are still training, and are not asked."""
    if not any(row["clients"] for row in state.rounds):
        reasons = (row["left-out"] for row in reversed(state.clients) if "left-out" in row)
        reason = next(reasons, "the strategy sent no message")
        raise InputError(f"No round had a usable reply, so nothing was trained: {reason}")
    task, clients = run.models.task, run.registry.clients
    evaluations: dict[int, ClientUpdate] = {}
    strategy_metrics: dict[str, Any] = {}
    # The clients' held-out rows are the test rows, whose budget the server's scores spend.
    if not (is_protected := protects_test_rows(run.settings, run.dataset)):
        evaluations, strategy_metrics = _evaluate_on_clients(run, state, busy_clients)
    client_scores = {i: records.select_numeric(u.metrics) for i, u in evaluations.items()}

    summary: dict[str, Any] = {task.primary_metric.name: None}
    if run.scorer:
        summary |= run.scorer.compute_metrics(state.parameters, len(state.rounds))
    elif evaluations:
        summary |= _pool_client_metrics(run, list(evaluations.values()))
    summary |= average_scores(list(client_scores.values()))
    if is_protected and summary[task.primary_metric.name] is None:
        log(WARNING, "No test score can be released privately. Give public rows as test-data.")
    if not all(can_score_on(c) if run.scorer else not c.is_paid for c in clients.values()):
        summary[SCORES_SIMULATED] = True
    if run.settings.privacy.is_enabled:
        request_counts = Counter(
            row["client"] for row in state.clients if row.get("left-out") != NOT_CONNECTED
        )
        share = run.job[messages.BUDGET_SHARE]
        is_evaluated = run.settings.privacy.is_per_record or (is_protected and bool(run.scorer))
        if is_protected or not run.scorer:
            summary[SCORES_NOISY] = True
        summary |= summarize_privacy(run.settings, share, request_counts.values(), is_evaluated)
    is_angle = np.isfinite(flatten_arrays(run.models.periods))
    gpu_names = sorted({row[messages.GPU] for row in state.clients if messages.GPU in row})
    summary |= {
        "metric": task.primary_metric._asdict(),
        "classes": list(task.spec.classes),
        "quantum-parameters": int(is_angle.sum()),
        "classical-parameters": int((~is_angle).sum()),
        BELL_PAIRS: sum(row[BELL_PAIRS] for row in state.rounds),
        "seconds": state.elapsed_seconds,
        "left-out": sum(row["left-out"] for row in state.rounds),
        "limited": sum("limited" in row for row in state.clients),
        "device": ", ".join(gpu_names) or "cpu",
        "precision": run.settings.backend.precision if gpu_names else "float64",
        "simulated": run.is_simulated,
        "clients": [_summarize_client(c, client_scores.get(i, {})) for i, c in clients.items()],
        "membership": list_membership_events(run, state),
        "preprocessing": run.identity.preprocessing,
        "strategy-metrics": strategy_metrics,
        "settings": run.settings.to_stored() | run.components.descriptions,
        "version": get_dependency_versions()["flwr-faaa"],
        "dependencies": dict(get_dependency_versions()),
    }
    rounds = _add_held_out_scores(state, list(client_scores.values()))
    return RunRecord(summary, rounds, state.clients, _build_trained_model(run, state))


def _pool_client_metrics(run: RunContext, evaluations: list[ClientUpdate]) -> dict[str, Any]:
    """The task's metrics on all clients' held-out rows together."""
    parts = [json.loads(str(update.metrics[messages.STATISTICS])) for update in evaluations]
    totals = {key: np.sum([part[key] for part in parts], axis=0) for key in parts[0]}
    if run.settings.privacy.is_enabled:
        row_count = sum(int(update.num_examples) for update in evaluations)
        return compute_private_metrics(run.models.task, totals, row_count)
    return run.models.task.compute_metrics(totals)


def _build_trained_model(run: RunContext, state: ServerState) -> TrainedModel:
    models, correct_skew = (
        run.models,
        bool(run.settings.training.resolve_personal_options().correct_skew),
    )
    model = TrainedModel(
        models.spec,
        state.parameters,
        np.zeros(models.task.output_count),
        factory=run.components.model_factory,
        task_class=run.components.task_class,
    )
    if not run.settings.rounds.is_personalized:
        return model
    personalized = {
        client.name: replace(
            model,
            arrays=unflatten_arrays(run.compute_personal_vector(state, index), state.parameters),
            output_offset=models.get_output_offset(client.class_counts, correct_skew),
        )
        for index, client in run.registry.clients.items()
    }
    return replace(model, personalized_models=personalized)


def _evaluate_on_clients(
    run: RunContext, state: ServerState, busy_clients: set[int]
) -> tuple[dict[int, ClientUpdate], dict[str, Any]]:
    """The replies of the clients that scored held-out rows, and the strategy's aggregate."""
    registry, server_round = run.registry, len(state.rounds)
    nodes = registry.get_connected_nodes(server_round + 1)
    view = GridView(registry.grid, sorted(nodes.keys() - busy_clients))
    arrays = records.to_record(state.parameters)
    contents = view.read_requests(
        run.strategy.configure_evaluate(server_round, arrays, ConfigRecord(), view)
    )
    for client, content in contents.items():
        content[messages.JOB] = run.build_job_record(state, client, {})
    deadline = None if run.is_simulated else run.settings.rounds.round_deadline
    timeout = max(deadline or DEFAULT_TIMEOUT_SECONDS, _MIN_EVALUATION_TIMEOUT_SECONDS)
    replies = MessageDispatcher(registry.grid, registry.node_names).send_and_collect(
        {nodes[client]: content for client, content in contents.items()},
        MessageType.EVALUATE,
        timeout,
    )
    evaluations = {}
    for client in contents:
        update = ClientUpdate(str(client), failure="no reply")
        if reply := replies.get(nodes[client]):
            update = records.read_reply(reply, str(client), (), messages.NUM_EXAMPLES)
        if update.failure:
            name = registry.clients[client].name
            log(WARNING, "Evaluation: left out %s: %s", name, update.failure)
        elif update.has_examples:
            evaluations[client] = update
    normalized = [view.create_reply(u, MessageType.EVALUATE) for u in evaluations.values()]
    metrics = run.strategy.aggregate_evaluate(server_round, normalized) if normalized else None
    return evaluations, {k: v for k, v in (metrics or {}).items() if np.isfinite(v).all()}


def _add_held_out_scores(state: ServerState, final_scores: list[Row]) -> list[Row]:
    """Clients score a round's model when they next train, so their rows count a round earlier."""
    rows_by_round: dict[int, list[Row]] = {len(state.rounds): final_scores}
    for row in state.clients:
        rows_by_round.setdefault(row["round"] - row.get("staleness", 0) - 1, []).append(row)
    return [row | average_scores(rows_by_round.get(row["round"], [])) for row in state.rounds]


def _summarize_client(client: ClientInfo, scores: Row) -> dict[str, Any]:
    description = {"name": client.name, "rows": client.row_count, "backend": client.backend}
    return description | {"class-counts": client.class_counts} | scores
