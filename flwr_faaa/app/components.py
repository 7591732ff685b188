"""Objects that take the place of settings when the server and clients share one process."""

from dataclasses import dataclass, field
from typing import Any

from flwr.serverapp.strategy import Strategy
from qiskit import QuantumCircuit

from flwr_faaa.app.settings import Settings
from flwr_faaa.config.plugins import compute_plugin_digest, is_plugin
from flwr_faaa.data import Dataset
from flwr_faaa.models.base import ModelFactory
from flwr_faaa.quantum.backends import ComputeBackend

PLUGIN_KEYS = ("rule", "model", "task", "links", "data", "backend")


@dataclass(frozen=True)
class Components:
    """Each None is built from the settings instead.

    Attributes:
        descriptions: For each setting that an object replaces, how the run's files name it.
        secret: Replaces the user's secret file, in a run that is never resumed.
        is_baseline: Only the run's final score is read, so earlier rounds are not scored.
    """

    dataset: Dataset | None = None
    strategy: Strategy | None = None
    model_factory: ModelFactory | None = None
    task_class: Any = None
    links: Any = None
    backend: ComputeBackend | None = None
    circuit: QuantumCircuit | None = None
    descriptions: dict[str, str] = field(default_factory=dict)
    secret: bytes | None = None
    is_baseline: bool = False


def list_plugins(settings: Settings) -> list[tuple[str, str]]:
    """The (key, name) of each plugin that `settings` name. Imports none of them."""
    values, defaults = settings.to_flat(), Settings.get_flat_defaults()
    names = [(key, values[key]) for key in PLUGIN_KEYS if key != "backend" and key in values]
    names += [("backend", name) for name in dict.fromkeys(settings.backend.backends)]
    return [(key, name) for key, name in names if name != defaults[key] and is_plugin(key, name)]


def compute_plugin_digests(settings: Settings, components: Components) -> dict[str, str]:
    """Import each plugin that no object replaces, and return its digest under `key=name`."""
    return {
        f"{key}={name}": compute_plugin_digest(key, name)
        for key, name in list_plugins(settings)
        if key not in components.descriptions
    }
