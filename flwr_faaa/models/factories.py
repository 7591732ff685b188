"""From the `model` setting to a `ModelFactory`."""

from collections.abc import Callable
from pathlib import Path

from qiskit import QuantumCircuit

from flwr_faaa.config.plugins import check_interface, create_plugin
from flwr_faaa.data.readers.circuits import read_circuit
from flwr_faaa.models.base import Model, ModelFactory, ModelSpec
from flwr_faaa.models.options import ModelOptions
from flwr_faaa.models.pegasos import PegasosFactory
from flwr_faaa.models.variational import VariationalFactory
from flwr_faaa.quantum.backends import ComputeBackend
from flwr_faaa.tasks import Task

BUILTIN_MODELS: dict[str, Callable[[ModelOptions, QuantumCircuit | None], ModelFactory]] = {
    "qnn": VariationalFactory,
    "vqc": VariationalFactory,
    "pegasos": PegasosFactory,
}


def create_model_factory(
    options: ModelOptions, user_circuit: QuantumCircuit | None = None
) -> ModelFactory:
    """The factory that `options` describe. `user_circuit` takes the place of the `circuit` file."""
    if options.model not in BUILTIN_MODELS:
        return create_plugin("model", options.model, options.options, ModelFactory)
    if user_circuit is None and options.circuit:
        user_circuit = read_circuit(Path(options.circuit).expanduser())
    return BUILTIN_MODELS[options.model](options, user_circuit)


def get_spec_factory(spec: ModelSpec) -> ModelFactory:
    """The factory that builds the model of `spec`. It imports a plugin, and reads no file."""
    return create_model_factory(ModelOptions.parse({"model": spec.model, "options": spec.options}))


def build_checked_model(
    factory: ModelFactory, spec: ModelSpec, task: Task, backend: ComputeBackend
) -> Model:
    """`factory.build_model`, or `InputError` if its result is not a `Model`."""
    model = factory.build_model(spec, task, backend)
    check_interface(model, Model, f"What {type(factory).__name__}.build_model returned")
    return model
