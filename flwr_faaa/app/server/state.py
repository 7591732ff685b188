"""The server's state between rounds."""

import math
from dataclasses import dataclass, field

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.results.record import Row


@dataclass
class PendingUpdate:
    """A client's training, from the round in which it began until the server takes its reply."""

    client: int
    server_round: int
    base_parameters: Arrays
    update: ClientUpdate | None = None
    arrival_time: float = math.inf


@dataclass
class ServerState:
    """Everything that the next round depends on, and the table rows of the finished rounds.

    Attributes:
        strategy_state: The strategy's `get_state()` as it was loaded from a checkpoint.
        local_models: Each client's last two trained models as vectors, for personalisation.
        pending_updates: Replies that have been received, and arrive in a later round.
    """

    parameters: Arrays
    strategy_state: Arrays = field(default_factory=dict)
    elapsed_seconds: float = 0.0
    local_models: dict[int, list[np.ndarray]] = field(default_factory=dict)
    pending_updates: list[PendingUpdate] = field(default_factory=list)
    rounds: list[Row] = field(default_factory=list)
    clients: list[Row] = field(default_factory=list)
