"""One run from the first query to the report, and Flower's ServerApp around it."""

import gc
import secrets
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from logging import INFO

from flwr.app import Context
from flwr.common import log
from flwr.serverapp import Grid, ServerApp

from flwr_faaa.app.client import create_client_app
from flwr_faaa.app.components import Components
from flwr_faaa.app.server.checkpoint import CheckpointStore
from flwr_faaa.app.server.context import RunContext
from flwr_faaa.app.server.evaluation import build_run_record
from flwr_faaa.app.server.initialization import initialize_run
from flwr_faaa.app.server.run_directory import RunDirectory, load_settings, open_run_directory
from flwr_faaa.app.server.runner import RoundRunner
from flwr_faaa.app.server.status import write_status
from flwr_faaa.app.settings import Settings
from flwr_faaa.blas import limit_blas_threads
from flwr_faaa.channel.topology import load_topology
from flwr_faaa.data import create_dataset
from flwr_faaa.flower.grid import SharedContentGrid
from flwr_faaa.flower.logs import suppress_info_logs
from flwr_faaa.models.factories import BUILTIN_MODELS
from flwr_faaa.models.optimizers import SCIPY_OPTIMIZERS
from flwr_faaa.results.metrics import format_headlines
from flwr_faaa.results.provenance import NON_DEFAULT_KEYS, write_run_config
from flwr_faaa.results.record import RunRecord

type RoundCallback = Callable[[int, int], object]
"""Called with the round that has just been saved, and the run's number of rounds."""


def create_server_app(components: Components | None = None) -> ServerApp:
    """A ServerApp that takes its settings from Flower's run config."""
    app = ServerApp()

    @app.main()
    def run_from_config(grid: Grid, context: Context) -> None:
        given = Settings.select_given_values(context.run_config)
        record = run_federation(grid, load_settings(given), components, store=True)
        for label, text in format_headlines(record.summary).items():
            log(INFO, "%s: %s", label, text)
        log(INFO, "The results are in %s", record.directory)

    return app


def run_federation(
    grid: Grid,
    settings: Settings,
    components: Components | None = None,
    *,
    store: bool = False,
    on_round: RoundCallback | None = None,
) -> RunRecord:
    """Train on the nodes of `grid`.

    Args:
        grid: Nodes that run this package's ClientApp.
        settings: From `load_settings`, which adds those that a resumed run has stored.
        components: Objects in place of settings; the ClientApp needs the same.
        store: Whether each round, the result and the report go to the run directory.
        on_round: Called after each round.
    """
    with open_run_directory(settings.run) if store else nullcontext() as directory:
        return _run(grid, settings, components or Components(), directory, on_round)


def run_in_process(
    settings: Settings,
    components: Components | None = None,
    *,
    store: bool = False,
    on_round: RoundCallback | None = None,
) -> RunRecord:
    """`run_federation` with a node in this process for each client, and no progress messages."""
    components = components or Components()
    dataset = components.dataset or create_dataset(settings.data)
    load_topology(settings.channel, components.links)  # an invalid link is no node's fault
    secret = None if store else secrets.token_bytes(32)
    components = replace(components, dataset=dataset, secret=secret)
    grid = SharedContentGrid(create_client_app(components), dataset.count_clients())
    with suppress_info_logs():
        return run_federation(grid, settings, components, store=store, on_round=on_round)


def _includes_baselines(settings: Settings, is_stored: bool) -> bool:
    """A baseline's score depends on the training rows without noise, so privacy turns it off."""
    is_requested = settings.run.baselines != "none" if settings.run.baselines else is_stored
    return is_requested and not settings.privacy.is_enabled


def _run_rounds(
    run: RunContext, directory: RunDirectory | None, on_round: RoundCallback | None
) -> RoundRunner:
    checkpoints = directory and CheckpointStore(directory.path, run.identity, run.models.periods)
    runner = RoundRunner(run, checkpoints.load() if checkpoints else None)
    state, round_count = runner.state, run.settings.rounds.round_count
    if run.settings.run.resume:
        log(INFO, "Resuming after round %d.", len(state.rounds))
    while len(state.rounds) < round_count:
        runner.run_round()
        gc.collect(0)  # Flower's record views are reference cycles that hold the round's arrays
        if directory and checkpoints:
            directory.update_clients(run.identity, run.registry.clients)
            checkpoints.save(state, run.strategy.get_state())
            if not run.is_simulated:
                write_status(directory.path, state, round_count, run.models.task.primary_metric)
        if on_round:
            on_round(len(state.rounds), round_count)
    return runner


def _run(
    grid: Grid,
    settings: Settings,
    components: Components,
    directory: RunDirectory | None,
    on_round: RoundCallback | None,
) -> RunRecord:
    run = initialize_run(grid, settings, components, directory)
    uses_scipy = run.settings.training.optimizer in SCIPY_OPTIMIZERS
    is_builtin = run.models.spec.model in BUILTIN_MODELS  # a user's model may have large products
    with limit_blas_threads(include_scipy=uses_scipy) if is_builtin else nullcontext():
        runner = _run_rounds(run, directory, on_round)
        record = build_run_record(run, runner.state, runner.get_busy_clients())
    given_keys = run.identity.non_default_keys  # format 1 did not store them
    given_keys = settings.get_non_default_keys() if given_keys is None else given_keys
    changed_keys = {*given_keys, *components.descriptions}
    record.summary[NON_DEFAULT_KEYS] = [key for key in record.settings if key in changed_keys]
    if run.dataset is not None and _includes_baselines(settings, is_stored=directory is not None):
        from flwr_faaa.app.server.baselines import compute_baselines

        record.summary.update(compute_baselines(run, run.dataset, run_in_process))
    if directory is None:
        return record
    from flwr_faaa.results.report import write_report

    record = replace(record, directory=directory.path)
    write_run_config(
        directory.path, record.summary, components.descriptions, settings.run.baselines
    )
    record.save(directory.path)
    write_report(record, directory.path)
    return record
