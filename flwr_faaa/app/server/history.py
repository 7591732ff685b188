"""The rows of rounds.csv and clients.csv."""

import math
from collections.abc import Mapping, Sequence
from logging import INFO, WARNING

from flwr.common import log

from flwr_faaa.aggregation.report import RoundReport
from flwr_faaa.aggregation.updates import STALENESS, TELEMETRY, ClientUpdate, to_float_or_nan
from flwr_faaa.app import messages
from flwr_faaa.app.server.context import RunContext
from flwr_faaa.app.server.scoring import can_score_on, is_scored_round
from flwr_faaa.app.server.state import ServerState
from flwr_faaa.channel.transmission import BELL_PAIRS, LINK_SECONDS
from flwr_faaa.results.metrics import SCORES_SIMULATED
from flwr_faaa.results.record import Row

NOT_CONNECTED = "not connected"

_MAX_GPU_NAME_LENGTH = 100


def record_round(
    run: RunContext,
    state: ServerState,
    updates: Sequence[ClientUpdate],
    report: RoundReport,
    absent: Mapping[int, str],
) -> None:
    """Append and log the round's rows. `absent` holds the reason for each missing reply."""
    server_round, round_count = len(state.rounds) + 1, run.settings.rounds.round_count
    metric = run.models.task.primary_metric.name
    columns = [*TELEMETRY, STALENESS, BELL_PAIRS, LINK_SECONDS, metric, messages.HELD_OUT_ROWS]
    columns += (messages.HELD_OUT + metric, messages.PERSONAL + metric)
    rows: dict[int, Row] = {index: {"left-out": reason} for index, reason in absent.items()}
    rows |= {int(update.client): _build_client_row(update, report, columns) for update in updates}
    # A simulated delay or outage is part of the experiment, and no fault.
    level = INFO if run.is_simulated else WARNING
    for index, row in sorted(rows.items()):
        client = run.registry.clients[index]
        if client.is_paid:
            row[SCORES_SIMULATED] = 1
        state.clients.append({"round": server_round, "client": client.name} | row)
        if "left-out" in row:
            log(level, "Round %d: left out %s: %s", server_round, client.name, row["left-out"])
        if "limited" in row:
            log(WARNING, "Round %d: limited %s: %s", server_round, client.name, row["limited"])

    summary: Row = {"round": server_round}
    is_scored = is_scored_round(server_round, round_count, run.components.is_baseline)
    if run.scorer and not run.scorer.is_private and is_scored:
        scores = run.scorer.compute_metrics(state.parameters, server_round)
        summary |= {key: scores[key] for key in (metric, "loss") if scores.get(key) is not None}
    summary |= report.metrics | {"seconds": state.elapsed_seconds}
    summary[BELL_PAIRS] = sum(row.get(BELL_PAIRS, 0) for row in rows.values())
    if absent:
        summary["absent"] = len(absent)
    if not all(map(can_score_on, run.registry.clients.values())):
        summary[SCORES_SIMULATED] = 1
    state.rounds.append(summary)
    shown = {
        "link-seconds" if k == "seconds" and run.is_simulated else k: v for k, v in summary.items()
    }
    text = ", ".join(f"{key} {value:.4g}" for key, value in list(shown.items())[1:])
    log(INFO, "Round %d of %d: %s", server_round, round_count, text)


def list_membership_events(run: RunContext, state: ServerState) -> list[Row]:
    """When each client joined after round 1, left or rejoined."""
    absences = {
        (r["client"], r["round"]) for r in state.clients if r.get("left-out") == NOT_CONNECTED
    }
    clients = run.registry.clients.values()
    events = [(c.first_round, c.name, "joined") for c in clients if c.first_round > 1]
    for name, server_round in absences:
        if (name, server_round - 1) not in absences:
            events.append((server_round, name, "left"))
        if (name, server_round + 1) not in absences and server_round < len(state.rounds):
            events.append((server_round + 1, name, "rejoined"))
    return [{"round": r, "client": name, "event": event} for r, name, event in sorted(events)]


def _build_client_row(update: ClientUpdate, report: RoundReport, columns: Sequence[str]) -> Row:
    values = {"rows": update.num_examples, "weight": report.weights.get(update.client)}
    values |= {key: update.metrics[key] for key in columns if key in update.metrics}
    row: Row = {k: v for k, v in values.items() if math.isfinite(to_float_or_nan(v))}
    if messages.GPU in update.metrics:
        row[messages.GPU] = str(update.metrics[messages.GPU])[:_MAX_GPU_NAME_LENGTH]
    if update.client in report.left_out:
        row["left-out"] = report.left_out[update.client]
    if update.client in report.limited:
        row["limited"] = report.limited[update.client]
    return row
