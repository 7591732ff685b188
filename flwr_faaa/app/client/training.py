"""A client's local training."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays
from flwr_faaa.app import messages
from flwr_faaa.app.client.node import NodeContext
from flwr_faaa.app.messages import derive_seed_sequence
from flwr_faaa.errors import InputError
from flwr_faaa.models.base import Model
from flwr_faaa.models.context import TrainingContext
from flwr_faaa.models.options import TrainingOptions

_KEYS_SET_BY_STRATEGIES = {"learning-rate", "final-rate", "local-steps", "batch-size", "proximal"}


def train_one_round(
    node: NodeContext,
    model: Model,
    start: Arrays,
    server_round: int,
    config: Mapping[str, Any],
    options: TrainingOptions | None = None,
) -> Arrays:
    """Train `model` from `start` on the node's rows.

    Args:
        config: The strategy's config, whose training keys override the settings for this round.
        options: Replaces the run's settings of local training.
    """
    context = create_training_context(node, start, server_round, config, options)
    return fit_checked_parameters(model, start, context)


def create_training_context(
    node: NodeContext,
    start: Arrays,
    server_round: int,
    config: Mapping[str, Any],
    options: TrainingOptions | None = None,
) -> TrainingContext:
    """The node's rows and settings for one round. The arguments are `train_one_round`'s."""
    settings, models, rows = node.settings, node.job.models, node.shard.train
    options = options or settings.client_training
    if overrides := {key: config[key] for key in _KEYS_SET_BY_STRATEGIES & config.keys()}:
        options = options.parse(options.to_flat() | overrides, "the strategy's config")
    seed = derive_seed_sequence(settings.seed, messages.TRAINING, node.index, server_round)
    return TrainingContext(
        inputs=models.spec.encoder.encode(rows),
        targets=models.task.encode_targets(rows),
        task=models.task,
        options=options,
        rng=np.random.default_rng(seed),
        server_round=server_round,
        round_count=settings.rounds.round_count,
        output_offset=node.get_output_offset(options),
        config=config,
        create_secret_rng=partial(node.create_secret_rng, flatten_arrays(start)),
    )


def fit_checked_parameters(model: Model, start: Arrays, context: TrainingContext) -> Arrays:
    """`model.fit_parameters`, or `InputError` if its result has other shapes than `start`."""
    trained = model.fit_parameters(start, context)
    shapes = {name: np.shape(array) for name, array in trained.items()}
    if shapes != (expected := {name: array.shape for name, array in start.items()}):
        raise InputError(f"fit_parameters returned the shapes {shapes}; expected {expected}.")
    return {name: np.asarray(trained[name], np.float64) for name in start}


def train_personal_model(node: NodeContext, start: Arrays, server_round: int) -> Arrays:
    """A round of local training for `server-adam`'s personal model, on the noiseless simulator."""
    options = node.settings.training.resolve_personal_options()
    return train_one_round(node, node.job.models.noiseless_model, start, server_round, {}, options)


def train_local_baseline(node: NodeContext) -> Arrays:
    """What the client would have learnt in as many steps alone, on the noiseless simulator."""
    settings, model = node.settings, node.job.models.noiseless_model
    rng = np.random.default_rng(derive_seed_sequence(settings.seed, messages.INITIALIZATION))
    parameters = model.init_parameters(rng)
    # A model that never leaves the client needs no mask.
    options = settings.training.resolve_personal_options().model_copy(update={"pegasos_mask": 0.0})
    for server_round in range(1, settings.rounds.round_count + 1):
        parameters = train_one_round(node, model, parameters, server_round, {}, options)
    return parameters
