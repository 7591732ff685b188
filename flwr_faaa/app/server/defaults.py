"""Defaults that depend on the data and the model. The server resolves them once, before round 1."""

import math
from collections.abc import Sequence
from typing import Any

from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.options import LOCAL_TRAINING_ROUNDS
from flwr_faaa.app.settings import Settings
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.models.options import (
    GRADIENT_FREE_OPTIMIZERS,
    LOCAL_FINAL_RATE,
    LOCAL_LEARNING_RATE,
    MAX_SHIFTED_ANGLES,
    SERVER_ADAM,
    SHALLOW_DEPTH,
)

RESOLVED_KEYS = frozenset(
    {
        *("num-clients", "depth", "logit-scale", "optimizer", "num-server-rounds"),
        *("learning-rate", "final-rate", "batch-size", "correct-skew"),
        *("dp-clip", "dp-statistics-share"),
    }
)
"""The keys that this module can fill in."""

_LOCAL_TRAINING_KEYS = {
    *("local-steps", "proximal", "correct-skew"),
    *("server-momentum", "server-final-rate", "dp-unit"),
}
_ARCHITECTURE_KEYS = ("depth", "logit-scale")
_MIN_ROUNDS, _MAX_ROUNDS = 15, 250
_UNCENTERED_MIN_ROUNDS = 60
_SHALLOW_MIN_ROUNDS, _DEEP_ANGLE_COUNT = 20, 48
_MAX_SAMPLING_FACTOR = 4
_MAX_CLIENT_ROUNDS = 2000  # with many clients, each round already covers many rows
_PRIVATE_ROUNDS = 40
_PRIVATE_DEPTHS = ((0, SHALLOW_DEPTH), (100, 5), (1000, 11))  # by `_compute_signal_to_noise`
_NOISY_LINEAR_RATE, _LINEAR_RATE_SIGNAL_TO_NOISE = 0.05, 500
_LARGE_ANGLE_COUNT, _LARGE_MODEL_BATCH_SIZE = 256, 64


def resolve_model_defaults(settings: Settings, clients: Sequence[ClientInfo]) -> Settings:
    """`settings` with the keys filled in that the model's spec depends on."""
    backend = settings.backend
    is_costly = (
        _uses_shots(settings, clients)
        or bool(backend.gate_error)
        or settings.training.optimizer in GRADIENT_FREE_OPTIMIZERS
    )
    settings = settings.with_values({"num-clients": len(clients)})
    if settings.privacy.is_enabled and not is_costly:
        return _fill_unset(settings, {"depth": _choose_private_depth(settings, clients)})
    return _fill_unset(settings, {"depth": SHALLOW_DEPTH} if is_costly else {})


def resolve_training_defaults(
    settings: Settings, clients: Sequence[ClientInfo], spec: ModelSpec, angle_count: int
) -> Settings:
    """`settings` with the remaining keys filled in, for a model with `angle_count` angles."""
    values: dict[str, Any] = {}
    if settings.model.is_variational:
        values = {key: spec.architecture.get(key.replace("-", "_")) for key in _ARCHITECTURE_KEYS}
    # One estimate of the circuit's gradient per round trains only a linear read-out well.
    is_estimated = angle_count > MAX_SHIFTED_ANGLES and _uses_shots(settings, clients)
    is_estimated &= not settings.privacy.is_per_record
    values["dp-clip"] = settings.privacy.max_norm
    if not _uses_server_adam(
        settings, is_estimated and spec.architecture.get("readout") != "linear"
    ):
        values |= {"num-server-rounds": LOCAL_TRAINING_ROUNDS, "correct-skew": True}
        values |= {"learning-rate": LOCAL_LEARNING_RATE, "final-rate": LOCAL_FINAL_RATE}
        return _fill_unset(settings, values)
    values |= {"optimizer": SERVER_ADAM, "correct-skew": False}
    # Adam moves every angle by about the rate, so this fixes the length of a step.
    values["learning-rate"] = round(min(0.2, 0.8 / math.sqrt(max(1, angle_count))), 4)
    round_count = _choose_round_count(settings, clients, spec, angle_count)
    values["num-server-rounds"] = round_count = settings.rounds.num_server_rounds or round_count
    values["final-rate"] = 0.3 if round_count < _SHALLOW_MIN_ROUNDS else 0.1
    if settings.privacy.is_per_record and spec.architecture.get("readout") == "linear":
        # Under noise, Adam takes a random walk in the weights of rare outcomes.
        factor = max(1, _compute_signal_to_noise(settings, clients) / _LINEAR_RATE_SIGNAL_TO_NOISE)
        values["learning-rate"] = min(
            values["learning-rate"], round(_NOISY_LINEAR_RATE * factor, 4)
        )
    if angle_count >= _LARGE_ANGLE_COUNT:
        values["batch-size"] = _LARGE_MODEL_BATCH_SIZE
    return _fill_unset(settings, values)


def _compute_signal_to_noise(settings: Settings, clients: Sequence[ClientInfo]) -> float:
    """The largest sum of all rows' clipped gradients over its noise, for the whole run."""
    mu = settings.privacy.budget.mu * math.sqrt(1 - (settings.privacy.dp_statistics_share or 0))
    return mu * sum(client.row_count for client in clients) / math.sqrt(len(clients))


def _choose_private_depth(settings: Settings, clients: Sequence[ClientInfo]) -> int:
    """Each angle gets noise of its own, so depth pays only if the gradients are precise."""
    if not settings.privacy.is_per_record or settings.encoding.encoding == "one-hot":
        return SHALLOW_DEPTH
    ratio = _compute_signal_to_noise(settings, clients)
    return max(depth for minimum, depth in _PRIVATE_DEPTHS if ratio >= minimum)


def _uses_shots(settings: Settings, clients: Sequence[ClientInfo]) -> bool:
    return any(client.is_paid or settings.backend.get_shots(client.backend) for client in clients)


def _uses_server_adam(settings: Settings, needs_many_steps: bool) -> bool:
    """`optimizer=auto` means `server-adam`, unless the run needs or configures local training."""
    if settings.training.optimizer is not None:
        return settings.training.optimizer == SERVER_ADAM
    return (
        settings.model.is_variational
        and _LOCAL_TRAINING_KEYS.isdisjoint(settings.get_non_default_keys())
        and not settings.strategy.requires_accuracies
        and (settings.rounds.num_server_rounds or _MIN_ROUNDS) >= _MIN_ROUNDS
        and not needs_many_steps
    )


def _choose_round_count(
    settings: Settings, clients: Sequence[ClientInfo], spec: ModelSpec, angle_count: int
) -> int:
    # Inputs that share a large common component make the loss ill-conditioned.
    is_centered = spec.encoder.encoding == "kmer-contrast"
    class_count = len(spec.task.classes)
    round_count = max(
        _MIN_ROUNDS if is_centered else _UNCENTERED_MIN_ROUNDS,
        _SHALLOW_MIN_ROUNDS if angle_count < _DEEP_ANGLE_COUNT else 0,
        2 * math.sqrt(angle_count),
        10 * class_count if class_count > 2 else 0,
        min(sum(c.row_count for c in clients) / 100, _MAX_CLIENT_ROUNDS / len(clients)),
    )
    if settings.privacy.is_per_record:  # every round passes through all rows
        round_count = _PRIVATE_ROUNDS if is_centered else _UNCENTERED_MIN_ROUNDS
    sample_size = settings.rounds.clients_per_round or len(clients)
    round_count *= min(_MAX_SAMPLING_FACTOR, max(1, len(clients) / sample_size))
    if round_count <= _MIN_ROUNDS:
        return _MIN_ROUNDS
    return min(_MAX_ROUNDS, 10 * math.ceil(round_count / 10))


def _fill_unset(settings: Settings, values: dict[str, Any]) -> Settings:
    keys = set(settings.get_unset_keys()) - settings.get_inactive_keys().keys()
    return settings.with_values({k: v for k, v in values.items() if k in keys and v is not None})
