"""Before round 1: query the clients, agree on a model, and check that the run can proceed."""

import json
import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.serverapp import Grid

from flwr_faaa.aggregation.arrays import flatten_arrays
from flwr_faaa.app import messages
from flwr_faaa.app.client.secrets import derive_run_secret, get_secret_path
from flwr_faaa.app.components import Components, compute_plugin_digests
from flwr_faaa.app.messages import ClientInfo
from flwr_faaa.app.model_pool import ModelPool
from flwr_faaa.app.server.compatibility import (
    check_same_contents,
    check_same_objects,
    compute_content_digests,
    compute_format_1_digests,
)
from flwr_faaa.app.server.context import RunContext
from flwr_faaa.app.server.cost import check_paid_work
from flwr_faaa.app.server.defaults import resolve_training_defaults
from flwr_faaa.app.server.model_selection import select_model
from flwr_faaa.app.server.privacy import compute_round_share, protects_test_rows
from flwr_faaa.app.server.registry import ClientRegistry, FingerprintChangedError
from flwr_faaa.app.server.run_directory import FORMAT, LEDGER_DIRECTORY, RunDirectory, RunIdentity
from flwr_faaa.app.server.scoring import ServerScorer
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import (
    Dataset,
    Samples,
    collect_federation,
    create_dataset,
    read_inputs,
)
from flwr_faaa.data.datasets import is_partitioned_pool
from flwr_faaa.data.options import DEFAULT_CLIENT_COUNT
from flwr_faaa.data.readers.circuits import read_circuit
from flwr_faaa.errors import InputError
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.privacy.scores import is_builtin_task
from flwr_faaa.privacy.training import require_row_gradients
from flwr_faaa.quantum.backends.options import EXACT
from flwr_faaa.strategy.factories import create_strategy
from flwr_faaa.strategy.managed import ManagedStrategy
from flwr_faaa.strategy.options import StrategyOptions


def initialize_run(
    grid: Grid, settings: Settings, components: Components, directory: RunDirectory | None
) -> RunContext:
    """Start a run, or check that it is the one stored in `directory`; then write run.json."""
    stored = directory.stored_identity if directory else None
    if stored:
        check_same_objects(stored, components)
    non_default_keys = settings.get_non_default_keys()
    plugin_digests = compute_plugin_digests(settings, components)
    job = _create_query_job(settings, plugin_digests, directory)
    registry = _register_clients(grid, job, settings, stored, directory)
    clients, dataset, run_id = list(registry.clients.values()), None, job[messages.RUN_ID]
    if registry.simulated_node_count:
        settings = settings.with_node_count(registry.simulated_node_count)
        dataset = components.dataset or create_dataset(settings.data)

    components = _load_circuit(settings, components)
    if stored and stored.spec:
        spec, preprocessing = stored.spec, stored.preprocessing
    else:
        settings, spec, preprocessing = select_model(registry, job, settings, components, dataset)
    models = _create_models(settings, components, spec)
    if not stored:
        angle_count = int(np.isfinite(flatten_arrays(models.periods)).sum())
        settings = resolve_training_defaults(settings, clients, spec, angle_count)
    test = collect_federation(dataset).test if dataset else _read_test_samples(settings, spec)

    if stored and stored.format == 1:
        contents = compute_format_1_digests(stored, clients, spec, test)
    else:
        contents = compute_content_digests(settings, components, plugin_digests, test, run_id)
    if stored:
        check_same_contents(stored, contents)
    identity = stored or RunIdentity(
        run_id=run_id,
        settings=settings.to_stored(),
        contents=contents,
        objects=components.descriptions,
        spec=spec,
        clients=clients,
        non_default_keys=non_default_keys,
        preprocessing=preprocessing,
    )

    strategy = _create_strategy(settings, components, models, is_resumed=stored is not None)
    if directory is None and any(client.is_paid for client in clients):
        raise InputError("A paid back end needs a run directory (out) to keep its job ids in.")
    timeout = check_paid_work(settings, models.noiseless_model, clients)
    job = _confirm_training_job(registry, job, settings, spec)
    scorer = _create_scorer(settings, components, models, clients, dataset, test, run_id)
    if directory and not stored:
        directory.write_identity(identity)
    return RunContext(
        settings, components, identity, registry, models, strategy, job, dataset, scorer, timeout
    )


def _create_query_job(
    settings: Settings, plugin_digests: dict[str, str], directory: RunDirectory | None
) -> dict[str, Any]:
    """The JOB record of the first query, which has no spec."""
    stored = directory.stored_identity if directory else None
    return {
        messages.RUN_ID: stored.run_id if stored else secrets.token_hex(16),
        messages.RUN_FORMAT: stored.format if stored else FORMAT,
        messages.SETTINGS: _format_client_settings(settings),
        messages.VERSIONS: json.dumps(_select_shared_versions(plugin_digests)),
        messages.LEDGER: str(directory.path / LEDGER_DIRECTORY) if directory else "",
    }


def _confirm_training_job(
    registry: ClientRegistry, query_job: dict[str, Any], settings: Settings, spec: ModelSpec
) -> dict[str, Any]:
    """The JOB record of the rounds, once each client has confirmed that it can run the model."""
    clients = list(registry.clients.values())
    job = query_job | {messages.SETTINGS: _format_client_settings(settings)}
    job[messages.SPEC] = spec.model_dump_json()
    has_noise = settings.backend.gate_error or settings.backend.readout_error
    if not registry.simulated_node_count or has_noise or any(c.backend != EXACT for c in clients):
        registry.query_clients(job)
    if settings.privacy.is_enabled:
        job[messages.BUDGET_SHARE] = compute_round_share(settings, clients)
    return job


def _load_circuit(settings: Settings, components: Components) -> Components:
    if components.circuit is not None or not settings.model.circuit:
        return components
    return replace(components, circuit=read_circuit(Path(settings.model.circuit).expanduser()))


def _create_models(settings: Settings, components: Components, spec: ModelSpec) -> ModelPool:
    models = ModelPool(spec, settings.backend, components)
    if settings.privacy.is_per_record:
        require_row_gradients(models.noiseless_model)
    return models


def _create_scorer(
    settings: Settings,
    components: Components,
    models: ModelPool,
    clients: list[ClientInfo],
    dataset: Dataset | None,
    test: Samples | None,
    run_id: str,
) -> ServerScorer | None:
    """None without `test`, or if privacy covers it and no noise would suffice."""
    if test is None:
        return None
    if dataset is None or not protects_test_rows(settings, dataset):
        return ServerScorer(models, test, clients, settings)
    are_rows_the_unit = settings.privacy.is_per_record or is_partitioned_pool(dataset)
    if not (are_rows_the_unit and is_builtin_task(models.task)):
        return None
    secret = components.secret or derive_run_secret(run_id)
    return ServerScorer(models, test, clients, settings, secret)


def _register_clients(
    grid: Grid,
    job: dict[str, Any],
    settings: Settings,
    stored: RunIdentity | None,
    directory: RunDirectory | None,
) -> ClientRegistry:
    registry = ClientRegistry(grid, job, stored.clients if stored else ())
    expected_count = settings.data.num_clients or DEFAULT_CLIENT_COUNT
    # Format 1 stores no clients, and had the same ones in every round.
    next_round = directory.count_saved_rounds() + 1 if directory and registry.clients else 1
    try:
        registry.wait_for_clients(expected_count, settings.rounds.quorum, next_round)
    except FingerprintChangedError as error:
        if not (stored and settings.privacy.is_enabled):
            raise
        hint = f"A private run also needs the secret that it started with: {get_secret_path()}."
        raise InputError(f"{error} {hint}") from None
    client_count = max(
        len(registry.clients), 0 if registry.simulated_node_count else expected_count
    )
    for key in ("clients-per-round", "quorum"):
        if settings.rounds.to_flat()[key] > client_count:
            raise InputError(f"{key} exceeds the {client_count} clients.")
    return registry


def _format_client_settings(settings: Settings) -> str:
    """Nodes get no strategy settings, so they never resolve `rule`."""
    server_only = StrategyOptions.get_field_names()
    return json.dumps({k: v for k, v in settings.to_stored().items() if k not in server_only})


def _select_shared_versions(plugin_digests: dict[str, str]) -> dict[str, str]:
    shared = {k: v for k, v in plugin_digests.items() if k.startswith(("model=", "task="))}
    return messages.get_protocol_versions() | shared


def _create_strategy(
    settings: Settings, components: Components, models: ModelPool, is_resumed: bool
) -> ManagedStrategy:
    strategy = create_strategy(
        settings.strategy,
        periods=models.periods,
        num_rounds=settings.rounds.round_count,
        strategy=components.strategy,
        seed=settings.seed,
        server_adam=settings.training.server_adam_rates,
    )
    if settings.privacy.is_enabled and strategy.required_metrics:
        names = ", ".join(sorted(strategy.required_metrics))
        raise InputError(f"The strategy needs {names}, which private clients withhold.")
    if is_resumed and not strategy.supports_checkpoints:
        raise InputError(
            "The run cannot be resumed: its strategy has no get_state and set_state, so the "
            "checkpoint may lack its state. Without any state, get_state can return {}."
        )
    return strategy


def _read_test_samples(settings: Settings, spec: ModelSpec) -> Samples | None:
    if not settings.data.test_data:
        return None
    task = "classification" if spec.task.classes else "regression"
    options = settings.with_values({"task": task}).data
    return read_inputs(
        Path(settings.data.test_data).expanduser(), spec.encoder, options, labelled=True
    )
