"""Our ClientApp, with faults that a test injects through marker files beside the node's data."""

import time
from pathlib import Path

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.clientapp import ClientApp

from flwr_faaa.app import client


def get_marker_path(directory, name, server_round, kind):
    """A test creates `hang`, `raise` or `nan`. The client creates `started`."""
    return directory / f"{name}-{server_round}-{kind}.marker"


def apply_injected_faults(message, context):
    config = context.node_config
    server_round = message.metadata.group_id
    key = Path(config["data"]).parent, config["name"], server_round
    get_marker_path(*key, "started").write_text(str(np.random.normal()))  # noqa: NPY002
    while get_marker_path(*key, "hang").exists():
        time.sleep(0.1)
    if get_marker_path(*key, "raise").exists():
        raise RuntimeError("a message that quotes a sample")
    reply = client.app(message, context)
    if get_marker_path(*key, "nan").exists():
        for name, record in reply.content.array_records.items():
            reply.content[name] = ArrayRecord(
                {k: Array(a.numpy() * np.nan) for k, a in record.items()}
            )
    return reply


class FaultInjectingApp(ClientApp):
    def __call__(self, message, context):
        is_training = message.metadata.message_type == "train"
        return (apply_injected_faults if is_training else client.app)(message, context)


app = FaultInjectingApp()
