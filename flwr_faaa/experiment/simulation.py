"""One run in this process, through the same ServerApp and ClientApp as on Ray and real nodes."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flwr.serverapp.strategy import Strategy
from qiskit import QuantumCircuit

from flwr_faaa.app.components import Components
from flwr_faaa.app.server import run_in_process
from flwr_faaa.app.server.run_directory import load_settings
from flwr_faaa.app.settings import Settings
from flwr_faaa.config.plugins import PYTHON_PREFIX, check_interface
from flwr_faaa.config.sources import normalize_keys
from flwr_faaa.data import Dataset, create_dataset
from flwr_faaa.errors import InputError
from flwr_faaa.models.base import ModelFactory
from flwr_faaa.models.circuits import combine_user_circuits, is_amplitude_loader
from flwr_faaa.quantum.backends import ComputeBackend
from flwr_faaa.results.record import RunRecord
from flwr_faaa.tasks.factories import TaskClass

type LabelledRows = tuple[Any, Any]

# Their references go into the settings, since they decide which other keys apply.
_REFERENCED_KEYS = ("model", "task", "backend")


def simulate(
    settings: Mapping[str, Any] | None = None,
    *,
    data: LabelledRows | list[LabelledRows] | Dataset | None = None,
    test_data: LabelledRows | None = None,
    feature_map: QuantumCircuit | None = None,
    ansatz: QuantumCircuit | None = None,
    strategy: Strategy | None = None,
    model: ModelFactory | None = None,
    task: TaskClass | None = None,
    links: Any = None,
    backend: ComputeBackend | None = None,
    out: str | Path | None = None,
) -> RunRecord:
    """Train a federation, and return its record: `.accuracy`, `.summary`, `.model`, `.rounds`, ...

    Args:
        settings: Keys and values as for `flwr-faaa run --set`.
        data: `(X, y)` with sequences, a table of shape (rows, features) or images of shape
            (rows, height, width); a list with such a pair per client; or a `Dataset`.
        test_data: `(X, y)`; by default the test rows are split from the data.
        feature_map: A circuit whose parameters take a row's features.
        ansatz: A circuit whose parameters are trained.
        strategy: Any Message-API strategy, in place of `rule`.
        model: A `ModelFactory`.
        task: A class that implements `Task`.
        links: A `Link`, a list of them that repeats over the clients, or a `Topology`.
        backend: A `ComputeBackend`.
        out: A directory for the run's files and report. Without one, nothing is written.
    """
    values = normalize_keys({**(settings or {})} | ({"out": out} if out else {}))
    circuit = combine_user_circuits(feature_map, ansatz)
    objects = {"data": data, "test-data": test_data, "circuit": circuit, "rule": strategy}
    objects |= {"model": model, "task": task, "links": links, "backend": backend}
    descriptions = {key: _describe_object(obj) for key, obj in objects.items() if obj is not None}
    if conflicts := descriptions.keys() & values.keys():
        raise InputError(f"{', '.join(conflicts)} is given by a setting and by an argument.")
    for key, interface in (("model", ModelFactory), ("backend", ComputeBackend)):
        if inspect.isclass(objects[key]):
            raise InputError(f"{key}= must be an instance, and not a class.")
        if key in descriptions:
            check_interface(objects[key], interface, f"{key}=")
    if circuit is not None and model is not None:
        raise InputError("feature_map and ansatz configure the built-in models, not model=.")
    if feature_map is not None and is_amplitude_loader(feature_map):
        values.setdefault("encoding", "raw")

    defaults = Settings.get_flat_defaults()
    values |= {k: v if k in _REFERENCED_KEYS else defaults[k] for k, v in descriptions.items()}
    parsed = load_settings(values)
    components = Components(
        dataset=create_dataset(parsed.data, data, test_data),
        strategy=strategy,
        model_factory=model,
        task_class=task,
        links=links,
        backend=backend,
        circuit=circuit,
        descriptions=descriptions,
    )
    return run_in_process(parsed, components, store=parsed.run.out is not None)


def _describe_object(value: object) -> str:
    if isinstance(value, tuple | list | QuantumCircuit):
        return "(in memory)"
    named: Any = value if inspect.isclass(value) or inspect.isfunction(value) else type(value)
    return f"{PYTHON_PREFIX}{named.__module__}:{named.__qualname__}"
