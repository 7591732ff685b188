"""Every private name of Flower that we use. Check this package when Flower is upgraded.

This module has what the apps and strategies need. Only deployments import the submodules.
"""

import secrets
from collections.abc import Mapping
from typing import Any

from flwr.app import Message
from flwr.common import constant
from flwr.common.constant import ErrorCode
from flwr.supercore.logger import update_console_handler
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "ErrorCode",
    "Run",
    "update_console_handler",
]


def create_run() -> Run:
    """A new in-process run. An enclosing or concurrent run keeps the process's task identity."""
    # Creating a Message requires some identity.
    for name, value in (("run_id", 1), ("task_id", 1), ("node_id", constant.SUPERLINK_NODE_ID)):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, value)
    return Run.create_empty(secrets.randbits(62))


def set_message_identity(message: Message, run_id: int, message_id: str) -> None:
    message.metadata.__dict__.update(_run_id=run_id, _message_id=message_id)


def create_unchecked_record[Record](
    record_class: type[Record], values: Mapping[str, Any]
) -> Record:
    """A Flower record of `values`, whose types the caller guarantees.

    Flower checks each value on insertion, which is a third of a small client's round.
    """
    record = record_class()
    record.__dict__["_data"].update(values)
    return record


def get_record_values(record: object) -> dict[str, Any]:
    """The dictionary inside a Flower record, for reading. Its own accessors are slower."""
    return record.__dict__["_data"]
