"""From the clients' summaries to the model that they all train."""

from collections.abc import Sequence
from typing import Any

from flwr_faaa.app.components import Components
from flwr_faaa.app.server.defaults import resolve_model_defaults
from flwr_faaa.app.server.privacy import collect_private_statistics
from flwr_faaa.app.server.registry import ClientRegistry
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import (
    Dataset,
    DataSummary,
    check_sites,
    format_preprocessing,
)
from flwr_faaa.errors import InputError
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.models.factories import create_model_factory
from flwr_faaa.tasks.factories import BUILTIN_TASKS, create_task, create_task_spec


def select_model(
    registry: ClientRegistry,
    job: dict[str, Any],
    settings: Settings,
    components: Components,
    dataset: Dataset | None,
) -> tuple[Settings, ModelSpec, list[str]]:
    """The settings with the model's defaults resolved, its spec, and the preprocessing as text."""
    clients = list(registry.clients.values())
    summaries = [client.summary for client in clients if client.summary]
    if dataset is None:  # a simulation compares its sites as it loads them
        check_sites({c.name: c.summary for c in clients if c.summary}, settings.data)
    if settings.privacy.is_enabled:
        settings, summaries = collect_private_statistics(registry, job, settings, dataset)
    settings = resolve_model_defaults(settings, clients)
    spec = _create_spec(settings, components, summaries)
    return settings, spec, format_preprocessing(summaries, spec.encoder)


def _create_spec(
    settings: Settings,
    components: Components,
    summaries: Sequence[DataSummary],
) -> ModelSpec:
    task_spec = create_task_spec(summaries, settings.training.loss)
    if settings.data.task not in ("auto", *BUILTIN_TASKS):
        plugin = {"name": settings.data.task, "options": settings.data.task_options}
        task_spec = task_spec.model_copy(update=plugin)
    task = create_task(task_spec, components.task_class)
    factory = components.model_factory or create_model_factory(settings.model, components.circuit)
    spec = factory.create_spec(summaries, task, settings.encoding)
    if not isinstance(spec, ModelSpec):
        raise InputError(f"create_spec returned a {type(spec).__name__}; expected a ModelSpec.")
    return spec.model_copy(
        update={"model": settings.model.model, "options": settings.model.options, "task": task_spec}
    )
