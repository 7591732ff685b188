"""status.json: the progress of a run on real nodes, for `deploy status`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr_faaa.app import messages
from flwr_faaa.app.server.scoring import average_scores
from flwr_faaa.app.server.state import ServerState
from flwr_faaa.files import read_json, write_json
from flwr_faaa.results.metrics import SCORES_SIMULATED
from flwr_faaa.tasks import MetricSpec

FORMAT = 1
_STATUS_FILE = "status.json"


def read_status(directory: Path) -> dict[str, Any] | None:
    """The run's status, or None before its first round has ended.

    The keys are `round`, `round-count`, `metric` (a column of rounds.csv), `value` (None if
    nothing has been scored), `scores-simulated`, and `sites`. That maps each site's name to the
    `round` and UTC `time` of its last usable reply, and its `error` in the last round, if any.
    """
    path = directory / _STATUS_FILE
    return read_json(path, FORMAT) if path.exists() else None


def write_status(directory: Path, state: ServerState, round_count: int, metric: MetricSpec) -> None:
    """Update the status with the last round of `state`."""
    status = read_status(directory) or {"format": FORMAT, "sites": {}, "value": None}
    server_round, now = len(state.rounds), datetime.now(UTC).isoformat(timespec="seconds")
    status |= {"round": server_round, "round-count": round_count}
    status[SCORES_SIMULATED] = SCORES_SIMULATED in state.rounds[-1]
    status.setdefault("metric", metric.name)
    rows = [row for row in state.clients if row["round"] == server_round]
    for row in rows:
        site = status["sites"].setdefault(row["client"], {})
        site["error"] = row.get("left-out")
        if site["error"] is None:
            site |= {"round": server_round, "time": now}

    held_out = messages.HELD_OUT + metric.name
    if state.rounds[-1].get(metric.name) is not None:
        status |= {"metric": metric.name, "value": state.rounds[-1][metric.name]}
    elif status["metric"] == held_out or status["value"] is None:
        status |= {"metric": held_out} if held_out in (means := average_scores(rows)) else {}
        status["value"] = means.get(held_out, status["value"])
    write_json(directory / _STATUS_FILE, status)
