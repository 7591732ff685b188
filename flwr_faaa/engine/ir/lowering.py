"""The first pass: each instruction as Pauli rotations and Clifford gates, in the true basis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Gate, Parameter

from flwr_faaa.engine.ir.frame import CliffordFrame
from flwr_faaa.engine.ir.gates import (
    AMPLITUDE_LOADER,
    NotUnitaryError,
    decompose_instruction,
    is_symbolic,
)
from flwr_faaa.engine.ir.tape import ADD, Tape


class Operation(NamedTuple):
    """One of `CliffordFrame.GATES` if `node` is None; else exp(−i·θ·P/2).

    `name` then spells P with a letter of IXYZ for each of `qubits`, and tape node `node` is θ.
    """

    name: str
    qubits: Sequence[int]
    node: int | None = None


class LoweredInstruction(NamedTuple):
    """An instruction of the circuit, and the operations that equal it up to a global phase.

    Measurements, initial resets, delays and the amplitude loader have no operations.
    """

    source: CircuitInstruction
    qubits: Sequence[int]
    operations: Sequence[Operation]


@dataclass(frozen=True)
class LoweredCircuit:
    """A unitary circuit with final measurements. Its qubits are numbered without the idle ones."""

    qubit_indices: Sequence[int]
    """Each qubit's index in the source circuit."""
    tape: Tape
    instructions: Sequence[LoweredInstruction]
    amplitude_indices: np.ndarray
    """Pairs of an amplitude and the input column that it starts as; empty to start from |0⟩."""
    measured_qubits: dict[int, int]
    """The qubit that each classical bit reads."""
    phase_node: int
    """The tape node that holds −2 times the global phase, if lowered with `whole_state`."""


def inline_non_gates(circuit: QuantumCircuit) -> QuantumCircuit:
    """A copy with composite non-gate instructions inlined: they may hide resets or measurements."""
    result = circuit.copy_empty_like()
    for item in circuit.data:
        is_primitive = item.is_standard_gate() or item.name == AMPLITUDE_LOADER
        if not (is_primitive or isinstance(item.operation, Gate)):
            definition = getattr(item.operation, "definition", None)
            if definition is not None:
                result.compose(inline_non_gates(definition), item.qubits, item.clbits, inplace=True)
                continue
        result._append(item)
    return result


def lower_circuit(
    circuit: QuantumCircuit,
    inputs: Sequence[Parameter],
    weights: Sequence[Parameter],
    *,
    whole_state: bool = False,
) -> LoweredCircuit:
    """Decompose `circuit`, or raise `NotUnitaryError`.

    Args:
        circuit: Unitary, apart from initial resets, one amplitude loader and final measurements.
        inputs: The parameters that vary by row.
        weights: The parameters that all rows share.
        whole_state: Keep idle qubits and the global phase, which no measurement depends on.
    """
    circuit = inline_non_gates(circuit)
    items = [item for item in circuit.data if item.name != "barrier"]
    used = {qubit for item in items if item.name != "delay" for qubit in item.qubits}
    kept = [i for i, qubit in enumerate(circuit.qubits) if whole_state or qubit in used]
    numbers = {circuit.qubits[index]: number for number, index in enumerate(kept)}
    tape = Tape(inputs, weights)
    phase_node = tape.record_angle(-2 * circuit.global_phase if whole_state else 0.0)
    amplitude_indices = np.empty((0, 2), np.int64)
    instructions: list[LoweredInstruction] = []
    measured_qubits: dict[int, int] = {}
    modified: set[int] = set()
    measured: set[int] = set()

    for item in items:
        if item.name == "delay" and item.qubits[0] not in numbers:
            continue
        qubits = [numbers[qubit] for qubit in item.qubits]
        operations: list[Operation] = []
        instructions.append(LoweredInstruction(item, qubits, operations))
        if item.name == "measure":
            measured_qubits[circuit.find_bit(item.clbits[0]).index] = qubits[0]
            measured.update(qubits)
        if item.name in ("measure", "delay"):
            continue
        if not measured.isdisjoint(qubits):
            raise NotUnitaryError("The circuit is not unitary: it measures a qubit midway.")
        is_initial = modified.isdisjoint(qubits)
        if is_initial and item.name == "reset":
            continue
        modified.update(qubits)
        if is_initial and not len(amplitude_indices) and _loads_inputs(item, tape):
            columns = [tape.input_columns[value] for value in item.params]
            amplitude_indices = _map_amplitudes(qubits, columns)
            continue
        for name, targets, angle in decompose_instruction(item, qubits):
            if name in CliffordFrame.GATES:
                operations.append(Operation(name, targets))
            elif name.strip("I"):
                if is_symbolic(angle) or angle != 0:
                    operations.append(Operation(name, targets, tape.record_angle(angle)))
            elif whole_state:
                phase_node = tape.record_operation(ADD, phase_node, tape.record_angle(angle))

    for column in set(range(len(inputs))).difference(amplitude_indices[:, 1].tolist()):
        tape.record_angle(inputs[column])  # so that kernels check every input
    return LoweredCircuit(kept, tape, instructions, amplitude_indices, measured_qubits, phase_node)


def _loads_inputs(item: CircuitInstruction, tape: Tape) -> bool:
    return item.name == AMPLITUDE_LOADER and all(
        isinstance(value, Parameter) and value in tape.input_columns for value in item.params
    )


def _map_amplitudes(qubits: list[int], columns: list[int]) -> np.ndarray:
    index = np.arange(len(columns))
    amplitudes = sum((index >> bit & 1) << qubit for bit, qubit in enumerate(qubits))
    return np.column_stack([amplitudes, columns])
