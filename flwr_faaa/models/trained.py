"""A trained model: predictions in scikit-learn's manner, and storage.

Reading a run needs neither Qiskit nor the engine, so they are imported on first use.
"""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flwr_faaa.aggregation.arrays import Arrays, flatten_arrays, unflatten_arrays
from flwr_faaa.config.plugins import PYTHON_PREFIX
from flwr_faaa.data import as_samples
from flwr_faaa.errors import InputError
from flwr_faaa.files import read_json, write_json
from flwr_faaa.models.base import Model, ModelFactory, ModelSpec
from flwr_faaa.tasks import Task, create_task
from flwr_faaa.tasks.classification import convert_class_names, softmax

if TYPE_CHECKING:
    from qiskit import QuantumCircuit

FORMAT = 2
FILE_NAME = "model.json"


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel:
    """A model with its parameters, on the noiseless simulator.

    `X` is what the model was trained on: a list of sequences, an array or DataFrame of shape
    (rows, features), or images of shape (rows, height, width).

    Attributes:
        spec: The encoder, architecture and task.
        arrays: The parameters by name.
        output_offset: Added to the outputs; a personalised model's log class shares.
        personalized_models: By client name.
        allow_plugin: Whether a `python:` reference in `spec` may be imported.
        factory, task_class: Objects in place of those that `spec` names.
    """

    spec: ModelSpec
    arrays: Arrays
    output_offset: np.ndarray
    personalized_models: dict[str, "TrainedModel"] = field(default_factory=dict)
    allow_plugin: bool = True
    factory: ModelFactory | None = None
    task_class: Any = None

    def __repr__(self) -> str:
        return f"TrainedModel({self.spec.model}, classes={self.classes_.tolist()})"

    def __getstate__(self) -> dict[str, Any]:
        # The cached task and model hold values that were computed from the caller's rows.
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def parameters(self) -> np.ndarray:
        """All parameters as one vector; for a built-in model, the angles come first."""
        return flatten_arrays(self.arrays)

    @property
    def classes_(self) -> np.ndarray:
        """The labels, in the order of `predict_proba`'s columns; integers if all are."""
        return convert_class_names(self.spec.task.classes)

    @cached_property
    def task(self) -> Task:
        self.check_plugins_allowed()
        return create_task(self.spec.task, self.task_class)

    def compute_outputs(self, X: Any) -> np.ndarray:
        """Shape (rows, outputs): logits, Pegasos's margins, or a standardised prediction."""
        inputs = self._encode_inputs(X)
        return self._model.compute_outputs(self.arrays, inputs) + self.output_offset

    def predict(self, X: Any) -> np.ndarray:
        """A label or a value for each row."""
        return self.task.decode_outputs(self.compute_outputs(X))["prediction"]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Shape (rows, classes)."""
        if not self.spec.task.classes:
            raise InputError("A regression model has no class probabilities; use predict.")
        return softmax(self.compute_outputs(X))

    def score(self, X: Any, y: Any = None) -> float:
        """The task's primary metric, accuracy or R², on the rows `X` with the targets `y`."""
        task = self.task
        kind: Any = "classification" if task.spec.classes else "regression"
        samples = as_samples(self.spec.encoder.convert_inputs(X), y, kind)
        targets = task.encode_targets(samples)
        statistics = task.compute_statistics(self.compute_outputs(samples), targets)
        return task.compute_metrics(statistics)[task.primary_metric.name]

    def for_client(self, name: str) -> "TrainedModel":
        """The personalised model of the client `name`."""
        if name not in self.personalized_models:
            choices = ", ".join(self.personalized_models) or "none: the run had personalize=none"
            raise InputError(f"{name!r} has no personalised model. Clients with one: {choices}.")
        return self.personalized_models[name]

    def circuit(self) -> "QuantumCircuit":
        """The trained circuit in standard gates; its parameters take `circuit_inputs`."""
        from flwr_faaa.models.export import bind_trained_circuit

        return bind_trained_circuit(self.spec, self.parameters)

    def circuit_inputs(self, X: Any) -> np.ndarray:
        """For each row, the values of the exported circuit's parameters."""
        from flwr_faaa.models.export import convert_circuit_inputs

        return convert_circuit_inputs(self.spec, self._encode_inputs(X))

    def export(self, path: str | Path) -> None:
        """Write the trained circuit to a new OpenQASM 3 (.qasm) or QPY (.qpy) file."""
        from flwr_faaa.models.export import write_circuit

        write_circuit(self.circuit(), Path(path))

    def check_plugins_allowed(self) -> None:
        """Raise `InputError` if using this model would import code that was not asked for."""
        for name in (self.spec.model, self.spec.task.name):
            if name.startswith(PYTHON_PREFIX) and not self.allow_plugin:
                raise InputError(
                    f"This model needs {name}, and importing it runs its code. If you trust it, "
                    "add --allow-plugin, or allow_plugin=True in Python."
                )

    def save(self, path: Path) -> None:
        """Write the model to the JSON file `path`."""
        document = {
            "format": FORMAT,
            "blueprint": self.spec.model_dump(mode="json"),
            "shapes": {name: array.shape for name, array in self.arrays.items()},
            **self._serialize_values(),
            "personal": {n: m._serialize_values() for n, m in self.personalized_models.items()},
        }
        write_json(path, document)

    @classmethod
    def load(cls, path: str | Path, *, allow_plugin: bool = False) -> "TrainedModel":
        """Read a model file, or that of the run directory `path`. It imports no plugin yet."""
        path = Path(path).expanduser()
        path = path / FILE_NAME if path.is_dir() else path
        stored = read_json(path, FORMAT)
        try:
            stored = _migrate_format_1(stored) if stored["format"] == 1 else stored
            spec = ModelSpec.model_validate(stored["blueprint"])
            layout = {name: np.empty(shape) for name, shape in stored["shapes"].items()}

            def create_model(values: dict[str, Any]) -> "TrainedModel":
                arrays = unflatten_arrays(np.array(values["parameters"], float), layout)
                return cls(spec, arrays, np.array(values["prior"]), allow_plugin=allow_plugin)

            personalized = {name: create_model(v) for name, v in stored["personal"].items()}
            return replace(create_model(stored), personalized_models=personalized)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"{path} is damaged, or is not a model file.") from None

    @cached_property
    def _model(self) -> Model:
        from flwr_faaa.models.factories import get_spec_factory
        from flwr_faaa.quantum.backends.builtin import EngineBackend

        task = self.task
        factory = self.factory or get_spec_factory(self.spec)
        return factory.build_model(self.spec, task, EngineBackend())

    def _encode_inputs(self, X: Any) -> np.ndarray:
        return self.spec.encoder.encode(self.spec.encoder.convert_inputs(X))

    def _serialize_values(self) -> dict[str, Any]:
        return {"parameters": self.parameters.tolist(), "prior": self.output_offset.tolist()}


def _migrate_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had only the built-in classifiers, with the architecture at the top level."""
    architecture = dict(stored["blueprint"])
    spec = {key: architecture.pop(key) for key in ("model", "encoder")}
    spec |= {"task": {"classes": architecture.pop("classes")}, "architecture": architecture}
    return stored | {"blueprint": spec, "shapes": {"0": [len(stored["parameters"])]}}
