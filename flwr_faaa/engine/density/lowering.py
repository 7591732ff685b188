"""The first pass: a circuit with noise as transfer matrices on one or two qubits."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Parameter

from flwr_faaa.engine.density import transfer
from flwr_faaa.engine.ir.frame import CliffordFrame
from flwr_faaa.engine.ir.gates import AMPLITUDE_LOADER, decompose_instruction, is_symbolic
from flwr_faaa.engine.ir.tape import Angle, Tape
from flwr_faaa.errors import InputError

_TO_Z_BASIS = {"X": ("h",), "Y": ("sdg", "h"), "Z": ()}
_FROM_Z_BASIS = {"X": ("h",), "Y": ("h", "s"), "Z": ()}


class UnsupportedNoiseError(InputError):
    """The density-matrix simulator cannot represent this circuit or noise; Aer may."""


class MeasurementError(NamedTuple):
    """The arguments of `transfer.get_readout_matrix` for one qubit."""

    assignment: np.ndarray = np.eye(2)
    channel: np.ndarray = np.eye(4)


class TransferOperation(NamedTuple):
    """A transfer matrix; or, given the tape node of θ, the three terms of `get_rotation_terms`."""

    qubits: tuple[int, ...]
    matrix: np.ndarray
    node: int | None = None


@dataclass
class TransferCircuit:
    """Qubits keep their source indices; ancillas for midway measurements follow them."""

    tape: Tape
    operations: list[TransferOperation] = field(default_factory=list)
    loaded_qubits: Sequence[int] = ()
    """The qubits that start in the state of the amplitude inputs. The others start in |0⟩."""
    amplitude_columns: Sequence[int] = ()
    measured_qubits: dict[int, int] = field(default_factory=dict)
    """The qubit whose Z component, read-out error included, each reported classical bit reads."""


def lower_noisy_circuit(
    circuit: QuantumCircuit,
    inputs: Sequence[Parameter],
    weights: Sequence[Parameter],
    get_measurement_error: Callable[[int], MeasurementError],
    reported_clbits: Sequence[int] = (),
    observed_qubits: Sequence[int] = (),
) -> TransferCircuit:
    """Decompose `circuit`, without the operations that no output depends on.

    Args:
        circuit: Gates, `Channel`s, resets and measurements, after at most one amplitude loader.
        inputs: The parameters that vary by row.
        weights: The parameters that all rows share.
        get_measurement_error: Maps a qubit's index to the errors of measuring it.
        reported_clbits: The classical bits whose distribution is the output.
        observed_qubits: The qubits on which Pauli observables are measured at the end.
    """
    result = TransferCircuit(Tape(inputs, weights))
    indices = {qubit: index for index, qubit in enumerate(circuit.qubits)}
    items = [item for item in circuit.data if item.name not in ("barrier", "delay")]
    last_use = {indices[q]: position for position, item in enumerate(items) for q in item.qubits}
    last_write = {bit: position for position, item in enumerate(items) for bit in item.clbits}
    reported = {circuit.clbits[index]: index for index in reported_clbits}
    operations = result.operations

    for position, item in enumerate(items):
        qubits = tuple(indices[qubit] for qubit in item.qubits)
        if item.name == "measure":
            assignment, channel = get_measurement_error(qubits[0])
            operations.append(TransferOperation(qubits, channel))
            clbit, recorded = item.clbits[0], qubits[0]
            if clbit not in reported or last_write[clbit] > position:
                operations.append(TransferOperation(qubits, transfer.DEPHASING))
            else:
                if last_use[recorded] > position:
                    recorded = circuit.num_qubits + position
                    operations.append(_lower_gate("cx", qubits[0], recorded))
                result.measured_qubits[reported[clbit]] = recorded
                readout = transfer.get_readout_matrix(assignment, np.eye(4))
                operations.append(TransferOperation((recorded,), readout))
        elif item.name == AMPLITUDE_LOADER:
            result.loaded_qubits = qubits
            result.amplitude_columns = get_amplitude_columns(item, inputs)
        else:
            operations += _lower_instruction(item, qubits, result.tape)

    for qubit in observed_qubits:
        error = get_measurement_error(qubit)
        operations.append(TransferOperation((qubit,), transfer.get_readout_matrix(*error)))
    for column in set(range(len(inputs))).difference(result.amplitude_columns):
        result.tape.record_angle(inputs[column])  # so that every input is checked
    _restrict_to_light_cone(result, {*result.measured_qubits.values(), *observed_qubits})
    return result


def get_amplitude_columns(loader: CircuitInstruction, inputs: Sequence[Parameter]) -> list[int]:
    """The index in `inputs` of each amplitude of `loader`."""
    columns = {parameter: column for column, parameter in enumerate(inputs)}
    if not all(isinstance(value, Parameter) and value in columns for value in loader.params):
        raise UnsupportedNoiseError("With noise, each loaded amplitude must be an input parameter.")
    return [columns[value] for value in loader.params]


def _lower_instruction(
    item: Any, qubits: tuple[int, ...], tape: Tape
) -> Iterator[TransferOperation]:
    if item.name == transfer.CHANNEL:
        yield TransferOperation(qubits, item.operation.matrix)
    elif item.name == "reset":
        yield TransferOperation(qubits, transfer.PREPARATION)
    elif item.is_standard_gate() and not item.params and len(qubits) <= 2:
        yield _lower_gate(item.name, *qubits)
    else:
        for name, targets, angle in decompose_instruction(item, qubits):
            if name in CliffordFrame.GATES:
                yield _lower_gate(name, *targets)
            elif name.strip("I") and (is_symbolic(angle) or angle != 0):
                letters = {q: p for q, p in zip(targets, name, strict=True) if p != "I"}
                yield from _lower_rotation(letters, angle, tape)


def _lower_gate(name: str, *qubits: int) -> TransferOperation:
    return TransferOperation(qubits, transfer.get_gate_matrix(name))


def _lower_rotation(
    letters: Mapping[int, str], angle: Angle, tape: Tape
) -> Iterator[TransferOperation]:
    if len(letters) > 2:  # collect the parity on one qubit, and rotate that
        *controls, target = letters
        ladder = [_lower_gate("cx", control, target) for control in controls]
        yield from _change_basis(letters, _TO_Z_BASIS)
        yield from (*ladder, *_lower_rotation({target: "Z"}, angle, tape), *ladder[::-1])
        yield from _change_basis(letters, _FROM_Z_BASIS)
        return
    terms, node = transfer.get_rotation_terms("".join(letters.values())), tape.record_angle(angle)
    if is_symbolic(angle):
        yield TransferOperation(tuple(letters), terms, node)
    else:
        value = tape.nodes[node].value
        matrix = terms[0] + math.cos(value) * terms[1] + math.sin(value) * terms[2]
        yield TransferOperation(tuple(letters), transfer.remove_rounding_errors(matrix))


def _change_basis(
    letters: Mapping[int, str], gates: Mapping[str, Iterable[str]]
) -> list[TransferOperation]:
    return [_lower_gate(name, qubit) for qubit, letter in letters.items() for name in gates[letter]]


def _restrict_to_light_cone(circuit: TransferCircuit, live_qubits: set[int]) -> None:
    """Drop operations that reach none of `live_qubits`, and prepare the rest's qubits in |0⟩."""
    kept = []
    for operation in reversed(circuit.operations):
        if not live_qubits.isdisjoint(operation.qubits):
            live_qubits.update(operation.qubits)
            kept.append(operation)
    prepared = sorted(live_qubits.difference(circuit.loaded_qubits))
    circuit.operations = [TransferOperation((q,), transfer.PREPARATION) for q in prepared]
    circuit.operations += reversed(kept)
