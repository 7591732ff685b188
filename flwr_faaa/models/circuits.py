"""Building and serialising the circuits of the built-in models."""

import base64
import io
import itertools
import re
import struct
import uuid
from functools import lru_cache

from qiskit import QuantumCircuit, qpy
from qiskit.circuit import Parameter, ParameterVector, library

from flwr_faaa.errors import InputError
from flwr_faaa.models.options import ModelOptions
from flwr_faaa.quantum.amplitude import create_amplitude_loader

ROTATIONS = {
    "real-amplitudes": ["ry"],
    "efficient-su2": ["ry", "rz"],
    "qfedinf": ["rx", "rz", "rx"],
}
"""The trained gates on each qubit in a layer, by `ansatz`."""
# x[0] is a ParameterVector's name, and _x_0_ what Qiskit makes of it in OpenQASM 3.
_INPUT_NAME = re.compile(r"_*x(\[\d+\]|_*\d*_*)")


def split_parameters(circuit: QuantumCircuit) -> tuple[list[Parameter], list[Parameter]]:
    """The inputs, which are named x, and the weights, each in natural order (2 before 10)."""

    def get_sort_key(parameter: Parameter) -> list[str]:
        return [part.zfill(12) for part in re.split(r"(\d+)", parameter.name)]

    ordered = sorted(circuit.parameters, key=get_sort_key)
    inputs = [p for p in ordered if _INPUT_NAME.fullmatch(p.name)]
    return inputs, [p for p in ordered if not _INPUT_NAME.fullmatch(p.name)]


def rename_parameters(circuit: QuantumCircuit, name: str) -> QuantumCircuit:
    """`circuit` with its parameters, in Qiskit's order, as one vector called `name`."""
    return circuit.assign_parameters(ParameterVector(name, circuit.num_parameters))


def create_ansatz(options: ModelOptions, qubit_count: int, depth: int) -> QuantumCircuit:
    """`depth` entangling layers of the kind that `options` describe."""
    rotations = ROTATIONS[options.ansatz]
    if options.ansatz == "qfedinf":
        return _create_chain_layers(rotations, qubit_count, depth)
    entanglers = [options.entangler] if qubit_count > 1 else []
    entanglement = options.entanglement.replace("-", "_")
    return library.n_local(qubit_count, rotations, entanglers, entanglement, reps=depth)


def _create_chain_layers(rotations: list[str], qubit_count: int, depth: int) -> QuantumCircuit:
    """qFedInf's layers (Zhao 2023). Its chain starts at the most significant qubit."""
    if not depth:
        raise InputError("ansatz=qfedinf needs a depth of at least 1.")
    circuit = QuantumCircuit(qubit_count)
    angles = iter(ParameterVector("θ", depth * qubit_count * len(rotations)))
    for _ in range(depth):
        for control in range(qubit_count - 1, 0, -1):
            circuit.cx(control, control - 1)
        for qubit, rotation in itertools.product(range(qubit_count), rotations):
            getattr(circuit, rotation)(next(angles), qubit)
    return circuit


def add_amplitude_loader(
    circuit: QuantumCircuit, loader: QuantumCircuit | None = None
) -> QuantumCircuit:
    """`circuit` if it has inputs; otherwise a copy after `loader`, by default the engine's."""
    if split_parameters(circuit)[0]:
        return circuit
    if loader is None:  # its parameters are named x already; renaming takes quadratic time
        return circuit.compose(create_amplitude_loader(circuit.num_qubits), front=True)
    return circuit.compose(rename_parameters(loader, "x"), front=True)


def combine_user_circuits(
    feature_map: QuantumCircuit | None, ansatz: QuantumCircuit | None
) -> QuantumCircuit | None:
    """One circuit whose inputs are named x, or None if neither part is given."""
    parts = [part for part in (feature_map, ansatz) if part is not None]
    if not parts:
        return None
    if parts[0].num_qubits != parts[-1].num_qubits:
        raise InputError(
            f"The feature map has {parts[0].num_qubits} qubits "
            f"and the ansatz {parts[1].num_qubits}."
        )
    if not all(part.num_parameters for part in parts):
        raise InputError("A feature map or an ansatz needs parameters.")
    if len(parts) == 2 and set(parts[0].parameters) & set(parts[1].parameters):
        raise InputError("The feature map and the ansatz share a parameter.")
    if ansatz is None:
        circuit = QuantumCircuit(parts[0].num_qubits)
    else:
        circuit = rename_parameters(ansatz, "θ")
    if feature_map is not None and not is_amplitude_loader(feature_map):
        circuit.compose(rename_parameters(feature_map, "x"), front=True, inplace=True)
    return circuit


def is_amplitude_loader(circuit: QuantumCircuit) -> bool:
    """Whether `circuit` is Qiskit Machine Learning's `raw_feature_vector`."""
    return circuit.count_ops() == create_amplitude_loader(1).count_ops()


def dump_qpy(circuit: QuantumCircuit) -> bytes:
    """QPY in the oldest version that this Qiskit writes, which the most releases can read."""
    stream = io.BytesIO()
    qpy.dump(circuit, stream, version=qpy.QPY_COMPATIBILITY_VERSION)
    return stream.getvalue()


def encode_circuit(circuit: QuantumCircuit) -> str:
    """QPY in base 64, without the random identifiers that would make equal circuits differ."""
    names = [parameter.name for parameter in circuit.parameters]
    canonical = circuit.assign_parameters(
        [Parameter(name, uuid=uuid.uuid5(uuid.NAMESPACE_OID, name)) for name in names]
    )
    canonical.name = "model"
    return base64.b64encode(_sort_symbol_tables(dump_qpy(canonical), canonical)).decode()


def _sort_symbol_tables(content: bytes, circuit: QuantumCircuit) -> bytes:
    """Qiskit writes the symbols of an expression in the order of a set, which varies."""
    tables = [getattr(value, "parameters", ()) for step in circuit.data for value in step.params]
    entries = {
        re.escape(b"pp" + struct.pack("!QH", 0, len(name := p.name.encode())) + p.uuid.bytes + name)
        for table in tables
        if len(table) > 1
        for p in table
    }
    if not entries:
        return content
    entry = re.compile(b"|".join(entries))
    table = re.compile(b"(?:%s){2,}" % entry.pattern)
    return table.sub(lambda match: b"".join(sorted(entry.findall(match[0]))), content)


@lru_cache(maxsize=16)
def decode_circuit(text: str) -> QuantumCircuit:
    """The inverse of `encode_circuit`. The result is cached: copy it before changing it."""
    content = base64.b64decode(text)
    if (version := qpy.get_qpy_version(io.BytesIO(content))) > qpy.QPY_VERSION:
        raise InputError(
            f"The model's circuit has QPY version {version}, and this Qiskit reads up to "
            f"{qpy.QPY_VERSION}. Upgrade Qiskit and flwr-faaa."
        )
    return qpy.load(io.BytesIO(content))[0]
