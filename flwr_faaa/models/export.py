"""A built-in model's trained circuit, in standard gates."""

from pathlib import Path

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter

from flwr_faaa.errors import InputError
from flwr_faaa.files import write_atomically
from flwr_faaa.models import circuits
from flwr_faaa.models.base import ModelSpec
from flwr_faaa.models.factories import BUILTIN_MODELS
from flwr_faaa.quantum.amplitude import amplitude_tree, tree_angles


def get_spec_circuit(spec: ModelSpec) -> QuantumCircuit | None:
    """The untrained circuit of a built-in model, without any amplitude loader; else None."""
    if spec.model not in BUILTIN_MODELS:
        return None
    return circuits.decode_circuit(str(spec.architecture["circuit"]))


def bind_trained_circuit(spec: ModelSpec, parameters: np.ndarray) -> QuantumCircuit:
    """The circuit with the leading `parameters` as its weights, and its inputs still free."""
    gates = _require_trainable_circuit(spec)
    circuit = circuits.add_amplitude_loader(gates, amplitude_tree(gates.num_qubits))
    inputs, weights = circuits.split_parameters(circuit)
    # Padded names keep their order through OpenQASM 3, which has no parameter vectors.
    digit_count = len(str(len(inputs)))
    names = {old: Parameter(f"x_{index:0{digit_count}}") for index, old in enumerate(inputs)}
    return circuit.assign_parameters(dict(zip(weights, parameters, strict=False)) | names)


def convert_circuit_inputs(spec: ModelSpec, inputs: np.ndarray) -> np.ndarray:
    """Map encoded rows to the values of the free parameters of `bind_trained_circuit`."""
    has_inputs = circuits.split_parameters(_require_trainable_circuit(spec))[0]
    return inputs if has_inputs else tree_angles(inputs)


def write_circuit(circuit: QuantumCircuit, path: Path) -> None:
    """Write a new OpenQASM 3 (.qasm) or QPY (.qpy) file, whole or not at all."""
    from qiskit import qasm3

    if path.suffix not in (".qasm", ".qpy"):
        raise InputError(f"{path} must end in .qasm (OpenQASM 3) or .qpy.")
    if path.exists():
        raise InputError(f"{path} exists; choose another name.")
    try:
        content = circuits.dump_qpy(circuit) if path.suffix == ".qpy" else qasm3.dumps(circuit)
    except qasm3.QASM3ExporterError as error:
        raise InputError(f"OpenQASM 3 cannot express this circuit; use .qpy. {error}") from None
    write_atomically(path, content)


def _require_trainable_circuit(spec: ModelSpec) -> QuantumCircuit:
    circuit = get_spec_circuit(spec)
    if circuit is None:
        raise InputError(f"Only built-in models can be exported, and this one is {spec.model}.")
    if not circuits.split_parameters(circuit)[1]:
        raise InputError("Pegasos trains an operator, not a circuit: there is none to export.")
    return circuit
