"""Scores on the server: of its test rows, and averages of those that clients report."""

import hmac
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays
from flwr_faaa.app import messages
from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.model_pool import ModelPool
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import Samples
from flwr_faaa.models.base import Model
from flwr_faaa.privacy.mechanism import GaussianMechanism
from flwr_faaa.privacy.scores import compute_private_metrics, release_scores
from flwr_faaa.quantum.backends.options import ClientBackend, is_builtin, is_paid
from flwr_faaa.results.record import Row

_MAX_SCORED_ROUNDS = 40
_MAX_INTERMEDIATE_ROWS_WITH_SHOTS = 400


class ServerScorer:
    """Scores the server's test rows on the clients' back ends, which take the rows in turn.

    The noiseless simulator stands in for a paid device, and for a plugin on a real node, which the
    server never imports.

    Args:
        secret: The run's secret, if privacy covers `test`. Only the final model may then be scored,
            with noise that spends the whole budget of these rows.
    """

    def __init__(
        self,
        models: ModelPool,
        test: Samples,
        clients: Sequence[ClientInfo],
        settings: Settings,
        secret: bytes | None = None,
    ) -> None:
        self._models, self._seed = models, settings.seed
        self._secret, self._privacy = secret, settings.privacy
        if secret:  # with known draws, one row's shots would shift those of the later rows
            self._seed = int.from_bytes(hmac.digest(secret, b"server shots", "sha256"))
        self._round_count = settings.rounds.round_count
        self._final_metrics: Row | None = None
        self._inputs = models.spec.encoder.encode(test)
        self._targets = models.task.encode_targets(test)
        self._backends = [
            settings.backend.select_backend(c.backend, c.index) if can_score_on(c) else None
            for c in clients
        ]

    @property
    def is_private(self) -> bool:
        return self._secret is not None

    def compute_metrics(self, parameters: Arrays, server_round: int) -> Row:
        """The task's metrics. Before the final round, back ends with shots score a subset."""
        is_final = server_round == self._round_count
        if is_final and self._final_metrics:
            return self._final_metrics
        task, keys = self._models.task, self._backends
        models = {key: self._get_model(key, server_round) for key in dict.fromkeys(keys)}
        stride = 1
        if not is_final and any(key and self._models.has_shots(key) for key in models):
            stride = -(-len(self._targets) // _MAX_INTERMEDIATE_ROWS_WITH_SHOTS)
        inputs, targets = np.ascontiguousarray(self._inputs[::stride]), self._targets[::stride]
        if len(models) == 1:
            outputs = models[keys[0]].compute_outputs(parameters, inputs)
        else:
            outputs = np.empty((len(inputs), task.output_count))
            for key, model in models.items():
                rows = np.resize([other == key for other in keys], len(inputs))
                outputs[rows] = model.compute_outputs(parameters, inputs[rows])
        if self._secret is not None:
            request = b"server scores" + flatten_arrays(parameters).tobytes()
            mechanism = GaussianMechanism(hmac.digest(self._secret, request, "sha256"))
            totals = release_scores(task, outputs, targets, self._privacy.budget.mu, mechanism)
            return compute_private_metrics(task, totals, len(targets))
        metrics = task.compute_metrics(task.compute_statistics(outputs, targets))
        if is_final:
            if hasattr(task, "compute_ranking_metrics"):
                metrics |= task.compute_ranking_metrics(outputs, targets)
            self._final_metrics = metrics
        return metrics

    def _get_model(self, key: ClientBackend | None, server_round: int) -> Model:
        if key is None:
            return self._models.noiseless_model
        seed = messages.derive_seed_sequence(self._seed, messages.SERVER_SHOTS, server_round)
        return self._models.get_model(key, seed, Path())


def can_score_on(client: ClientInfo) -> bool:
    """Whether the server can run the client's back end itself, at no cost."""
    is_trusted = is_builtin(client.backend) or client.simulated_node_count is not None
    return is_trusted and not client.is_paid and not is_paid(client.backend)


def is_scored_round(server_round: int, round_count: int, is_baseline: bool) -> bool:
    """Whether the model after `server_round` is scored. A long run scores evenly spaced rounds."""
    interval = -(-round_count // _MAX_SCORED_ROUNDS)
    return server_round == round_count or (server_round % interval == 0 and not is_baseline)


def average_scores(rows: Sequence[Row]) -> dict[str, Any]:
    """Each held-out, personal and local-only score in `rows`, averaged by held-out row count."""
    prefixes = (messages.HELD_OUT, messages.PERSONAL, messages.LOCAL_ONLY)
    scored = [row for row in rows if row.get(messages.HELD_OUT_ROWS, 0) > 0]
    keys = dict.fromkeys(key for row in scored for key in row if key.startswith(prefixes))
    keys.pop(messages.HELD_OUT_ROWS, None)
    averages = {}
    for key in keys:
        pairs = [(row[key], row[messages.HELD_OUT_ROWS]) for row in scored if key in row]
        scores, row_counts = zip(*pairs, strict=True)
        averages[key] = float(np.average(scores, weights=row_counts))
    return averages
