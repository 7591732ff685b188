"""What the server and its clients tell each other, besides the parameters."""

from functools import cache
from importlib.metadata import version

import numpy as np
from pydantic import BaseModel, Field

from flwr_faaa.data import DataSummary

# Records of a message: the model, the strategy's config, the app's own config, and a reply's
# numeric metrics and other results.
ARRAYS, CONFIG, JOB, METRICS, RESULTS = "arrays", "config", "job", "metrics", "results"

# Keys of the JOB record.
SETTINGS, SPEC, VERSIONS, RUN_ID, RUN_FORMAT = "settings", "spec", "versions", "run-id", "format"
LEDGER, ROUND, FINGERPRINT, PERSONAL_MODEL = "ledger", "server-round", "fingerprint", "personal"
SCORE_TRAIN_ROWS, SCORE_HELD_OUT_ROWS = "score-train-rows", "score-held-out-rows"
BUDGET_SHARE = "budget-share"  # of a private run; in a query without a spec, it asks for statistics

# Keys of the METRICS and RESULTS records. A prefix goes before the name of the task's metric.
NUM_EXAMPLES, HELD_OUT_ROWS = "num-examples", "held-out-rows"
CLIENT_INFO, LOCAL_MODEL, STATISTICS = "client-info", "local", "statistics"
GPU = "gpu"
HELD_OUT, PERSONAL, LOCAL_ONLY = "held-out-", "personal-", "local-only-"

LINK_ERROR_CODE = 0
"""Marks an outage of the simulated link, which is part of the experiment and no fault."""
TIMEOUT_ERROR_CODE = 100
"""Marks a client's `RunTimeoutError`. Flower's own codes are all smaller."""

# The purposes of the random streams that are derived from the run's seed.
INITIALIZATION, SAMPLING, TRAINING, TRAINING_SHOTS, CLIENT_SHOTS, SERVER_SHOTS = range(100, 106)


class ClientInfo(BaseModel):
    """A client's reply to the server's first query. All but `summary` is stored with the run.

    Attributes:
        index: The node's `partition-id`.
        simulated_node_count: The size of Flower's simulation; None on a node with its own data.
        row_count: The number of training rows, which each update must repeat.
        fingerprint: Changes with the node's rows or link.
        budgets: The node's limits on paid work, as flat settings.
        first_round: Set by the server: the round in which the client joined.
    """

    index: int = Field(ge=0)
    name: str
    simulated_node_count: int | None
    row_count: int
    class_counts: dict[str, int]
    fingerprint: str
    backend: str
    is_paid: bool
    budgets: dict[str, int | float]
    summary: DataSummary | None = None
    first_round: int = 1


def derive_seed_sequence(seed: int, *key: int) -> np.random.SeedSequence:
    """The stream for `key`: a purpose, then any client index and round."""
    return np.random.SeedSequence(seed, spawn_key=key)


@cache
def get_protocol_versions() -> dict[str, str]:
    """The releases on which the server and its nodes must agree; Qiskit's without its patch."""
    return {"flwr-faaa": version("flwr-faaa"), "qiskit": ".".join(version("qiskit").split(".")[:2])}
