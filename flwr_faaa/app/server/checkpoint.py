"""checkpoint.json and history.jsonl, from which a killed run continues with the same bits."""

import base64
import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays, unflatten_arrays
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.app.server.run_directory import FORMAT, HISTORY_FILE, RunIdentity
from flwr_faaa.app.server.state import PendingUpdate, ServerState
from flwr_faaa.errors import InputError
from flwr_faaa.files import read_checksummed_json, write_checksummed_json

_STATE_FILE = "checkpoint.json"


class CheckpointStore:
    """The checkpoint of the run `identity`, whose parameters have the shapes of `layout`."""

    def __init__(self, directory: Path, identity: RunIdentity, layout: Arrays) -> None:
        self._state_path, self._history_path = directory / _STATE_FILE, directory / HISTORY_FILE
        # The id of a run in format 1 comes from its path, which may change.
        self._run_id = identity.run_id if identity.format > 1 else None
        self._layout = layout
        self._history_digest = hashlib.sha256()
        self._saved_client_row_count = 0

    def save(self, state: ServerState, strategy_state: Arrays) -> None:
        """Append the last round's rows, then replace the state, which says how many rows count."""
        rows = {"round": state.rounds[-1], "clients": state.clients[self._saved_client_row_count :]}
        line = json.dumps(rows).encode() + b"\n"
        with self._history_path.open("ab") as history:
            history.write(line)
            history.flush()
            os.fsync(history.fileno())
            history_bytes = history.tell()
        self._history_digest.update(line)
        self._saved_client_row_count = len(state.clients)
        document = {
            "format": FORMAT,
            "run-id": self._run_id,
            "history-bytes": history_bytes,
            "history-sha256": self._history_digest.hexdigest(),
            "parameters": flatten_arrays(state.parameters),
            "strategy": strategy_state,
            "clock": state.elapsed_seconds,
            "local-models": list(state.local_models.items()),
            "late": list(map(_serialize_pending_update, state.pending_updates)),
        }
        write_checksummed_json(self._state_path, _encode_value(document))

    def load(self) -> ServerState | None:
        """The state after the last round that was saved whole, or None if there is none."""
        if not self._state_path.exists():
            self._history_path.unlink(missing_ok=True)
            return None
        document = read_checksummed_json(self._state_path, FORMAT)
        if document.get("run-id") != self._run_id:
            raise InputError(f"{self._state_path} belongs to another run than its run.json.")
        try:
            stored = _decode_value(document)
            if stored["format"] == 1:
                stored["strategy"] = {"momentum-buffer": stored["velocity"]}
            state = ServerState(
                unflatten_arrays(stored["parameters"], self._layout),
                stored["strategy"],
                stored["clock"],
                dict(stored["local-models"]),
                list(map(self._parse_pending_update, stored["late"])),
            )
            byte_count = int(stored["history-bytes"])
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{self._state_path} is damaged: a field is invalid.") from None
        self._load_history(state, byte_count, stored.get("history-sha256"))
        return state

    def _load_history(self, state: ServerState, byte_count: int, checksum: str | None) -> None:
        path = self._history_path
        content = path.read_bytes()[:byte_count] if path.exists() else b""
        self._history_digest.update(content)
        error = InputError(f"{path} is damaged: it does not hold the rounds of the checkpoint.")
        if len(content) < byte_count or checksum not in (None, self._history_digest.hexdigest()):
            raise error
        try:
            lines = [json.loads(line) for line in content.splitlines()]
            state.rounds = [line["round"] for line in lines]
            state.clients = [row for line in lines for row in line["clients"]]
            round_numbers = [row["round"] for row in state.rounds]
        except (KeyError, TypeError, ValueError):
            raise error from None
        if round_numbers != list(range(1, len(lines) + 1)) or not content.endswith(b"\n"):
            raise error
        self._saved_client_row_count = len(state.clients)
        os.truncate(path, byte_count)  # drops the part of a round that was being saved

    def _parse_pending_update(self, stored: dict[str, Any]) -> PendingUpdate:
        reply = stored["update"]
        fields = (reply[key] for key in ("client", "arrays", "num_examples", "metrics"))
        return PendingUpdate(
            stored["client"],
            stored["server_round"],
            unflatten_arrays(stored["start"], self._layout),
            ClientUpdate(*fields, reply["failure"]),  # type: ignore[call-arg]
            stored["arrival"],
        )


def _serialize_pending_update(pending: PendingUpdate) -> dict[str, Any]:
    update = pending.update
    assert update is not None
    return {
        "client": pending.client,
        "server_round": pending.server_round,
        "start": flatten_arrays(pending.base_parameters),
        "arrival": pending.arrival_time,
        "update": {
            "client": update.client,
            "arrays": update.arrays,
            "num_examples": update.num_examples,
            "metrics": dict(update.metrics),
            "failure": update.failure,
        },
    }


def _encode_value(value: Any) -> Any:
    """Arrays and bytes as base 64, which keeps every bit."""
    if isinstance(value, np.ndarray):
        dtype = value.dtype.newbyteorder("<")
        data = base64.b64encode(value.astype(dtype).tobytes()).decode()
        return {"$array": data, "dtype": dtype.str, "shape": list(value.shape)}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    return list(map(_encode_value, value)) if isinstance(value, list | tuple) else value


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode_value, value))
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        data = base64.b64decode(value["$array"])
        return np.frombuffer(data, value["dtype"]).reshape(value["shape"])
    if "$float64" in value:  # format 1 had only vectors
        return np.frombuffer(base64.b64decode(value["$float64"]), "<f8")
    if "$bytes" in value:
        return base64.b64decode(value["$bytes"])
    return {key: _decode_value(item) for key, item in value.items()}
