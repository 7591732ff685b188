"""The log that a server or node keeps of its runs and messages: one JSON object per line."""

import hashlib
import json
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr.app import Array, Message

from flwr_faaa.deploy.bundles import Bundle
from flwr_faaa.deploy.directories import open_private

# Longer values are logged as a size and a SHA-256. Instructions repeat the model in every round.
_MAX_REPLY_VALUE_LENGTH = 10_000
_MAX_INSTRUCTION_VALUE_LENGTH = 200


@dataclass(frozen=True)
class AuditLog:
    """An append-only file that several processes may share."""

    path: Path

    def record_event(self, event: str, **fields: Any) -> None:
        """Append one entry with the current time."""
        entry = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "event": event}
        entry |= {key.replace("_", "-"): value for key, value in fields.items()}
        self.path.parent.mkdir(mode=0o700, exist_ok=True)
        # One unbuffered write, so that the entries of two processes cannot interleave.
        with open(self.path, "ab", buffering=0, opener=open_private) as file:
            file.write(json.dumps(entry, default=str).encode() + b"\n")

    def record_run(self, run_id: int, bundle: Bundle) -> None:
        """Append the app and the run config of a new run."""
        app = {"app": bundle.name, "client_app": bundle.client_app, "digest": bundle.digest}
        self.record_event("run", run_id=str(run_id), **app, run_config=bundle.run_config)

    def record_message(self, event: str, site: str, message: Message) -> None:
        """Append the records, or the error, of a message to or from `site`."""
        metadata = message.metadata
        is_reply = bool(metadata.reply_to_message_id)
        limit = _MAX_REPLY_VALUE_LENGTH if is_reply else _MAX_INSTRUCTION_VALUE_LENGTH
        if message.has_error():
            body: dict[str, Any] = {"error": _summarize_value(message.error.reason, limit)}
        else:
            body = {
                "content": {
                    name: {key: _summarize_value(value, limit) for key, value in record.items()}
                    for name, record in message.content.items()
                }
            }
        header = {"run_id": str(metadata.run_id), "site": site, "type": metadata.message_type}
        self.record_event(event, **header, round=metadata.group_id, **body)


def _summarize_value(value: Any, max_length: int) -> Any:
    if isinstance(value, Array):
        return _summarize_value(value.data, max_length)
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN
    if not isinstance(value, bytes):
        if len(text := str(value)) <= max_length:
            is_list = isinstance(value, list)
            return [_summarize_value(item, max_length) for item in value] if is_list else value
        value = text.encode()
    return {"bytes": len(value), "sha256": hashlib.sha256(value).hexdigest()}
