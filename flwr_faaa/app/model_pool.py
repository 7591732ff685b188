"""One model spec, built for each back end that needs it."""

from functools import cached_property
from pathlib import Path

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.app.components import Components
from flwr_faaa.models.base import Model, ModelSpec
from flwr_faaa.models.factories import build_checked_model, get_spec_factory
from flwr_faaa.quantum.backends import BackendOptions, ComputeBackend, create_backend, is_paid
from flwr_faaa.quantum.backends.builtin import EngineBackend
from flwr_faaa.quantum.backends.options import ClientBackend, is_builtin
from flwr_faaa.tasks import create_task


class ModelPool:
    """Builds a model once for each back end; with shots, for each seed unless `is_reusable`."""

    def __init__(self, spec: ModelSpec, options: BackendOptions, components: Components) -> None:
        self.spec, self._options, self._backend = spec, options, components.backend
        self.task = create_task(spec.task, components.task_class)
        self.factory = components.model_factory or get_spec_factory(spec)
        self._shared_models: dict[ClientBackend, Model] = {}
        self._latest_backends: dict[ClientBackend, ComputeBackend] = {}

    @cached_property
    def noiseless_model(self) -> Model:
        """The model on the exact, noiseless engine."""
        backend = EngineBackend(device_options=self._options.device_options)
        return build_checked_model(self.factory, self.spec, self.task, backend)

    @cached_property
    def periods(self) -> Arrays:
        return {k: np.asarray(v, float) for k, v in self.noiseless_model.get_periods().items()}

    def get_model(self, key: ClientBackend, seed: np.random.SeedSequence, ledger: Path) -> Model:
        """The model on a back end; `seed` draws its shots, and `ledger` records paid jobs."""
        if key in self._shared_models:
            if self.has_shots(key):
                self._latest_backends[key].set_seed(seed)  # type: ignore[attr-defined]
            return self._shared_models[key]
        options = key.apply_to(self._options)
        backend = create_run_backend(key.name, options, self._backend, seed, ledger)
        self._latest_backends[key] = backend
        model = build_checked_model(self.factory, self.spec, self.task, backend)
        if not self.has_shots(key) or getattr(backend, "is_reusable", False):
            self._shared_models[key] = model
        return model

    def find_exact_model(self, key: ClientBackend) -> Model | None:
        """An earlier result of `get_model`, if its back end draws no shots and so needs no seed."""
        model = self._shared_models.get(key)
        return None if model is None or self.has_shots(key) else model

    def get_gpu_name(self, key: ClientBackend) -> str | None:
        """The GPU, if any, that has run the latest result of `get_model` for this back end."""
        return getattr(self._latest_backends[key], "gpu_name", None)

    def has_shots(self, key: ClientBackend) -> bool:
        """Whether a back end on which `get_model` was called draws shots."""
        backend = self._latest_backends[key]
        return backend.shots is not None or backend.is_paid

    def get_output_offset(self, class_counts: dict[str, int], correct_skew: bool) -> np.ndarray:
        """What a client with `class_counts` adds to the outputs in training."""
        if correct_skew and getattr(self.noiseless_model, "uses_output_offset", True):
            return self.task.compute_output_offset(class_counts)
        return np.zeros(self.task.output_count)


def create_run_backend(
    name: str,
    options: BackendOptions,
    given: ComputeBackend | None,
    seed: np.random.SeedSequence,
    ledger: Path,
) -> ComputeBackend:
    """`create_backend`, or the user's object `given` with its seed set."""
    if given is None:
        return create_backend(name, options, seed, ledger)
    if hasattr(given, "set_seed"):
        given.set_seed(seed)
    return given


def is_backend_paid(name: str, options: BackendOptions, given: ComputeBackend | None) -> bool:
    """Whether the back end is billed. This opens no built-in device."""
    if is_builtin(name):
        return is_paid(name)
    return create_run_backend(name, options, given, np.random.SeedSequence(0), Path()).is_paid
