"""A circuit rewritten so that the two-point shift rule holds for each of its parameters."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Parameter, ParameterExpression
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate
from qiskit.quantum_info import Pauli
from qiskit.transpiler.passes import UnrollForLoops

from flwr_faaa.engine.ir.gates import (
    AMPLITUDE_LOADER,
    decompose_instruction,
    get_definition,
    is_symbolic,
)
from flwr_faaa.engine.ir.lowering import inline_non_gates
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.amplitude import AmplitudeLoader, amplitude_tree, tree_angles

# In each parameter of these gates, probabilities are sinusoids of period 2π.
_SHIFTABLE = frozenset({"rx", "ry", "rz", "p", "u", "rxx", "ryy", "rzz", "rzx", "cp"})


class SlotCircuit:
    """Every angle and amplitude that depends on a parameter becomes a slot of its own.

    `expressions` holds each slot's expression, and `bind_values` maps slot values to those of
    `parameters`. The two differ where an RY/CX tree replaces the amplitude loader.
    """

    def __init__(self, circuit: QuantumCircuit, *, use_trees: bool) -> None:
        self.expressions: list[Any] = []
        self.parameters: list[Parameter] = []
        self.angles: dict[int, Parameter] = {}
        self.amplitude_ranges: list[slice] = []
        self._use_trees = use_trees
        self.circuit = self._rewrite_circuit(
            UnrollForLoops()(circuit) if circuit.has_control_flow_op() else circuit
        )

    def bind_values(self, values: np.ndarray) -> np.ndarray:
        if not (self._use_trees and self.amplitude_ranges):
            return values
        parts, offset = [], 0
        for amplitude_range in self.amplitude_ranges:
            parts += [
                values[:, offset : amplitude_range.start],
                tree_angles(values[:, amplitude_range]),
            ]
            offset = amplitude_range.stop
        return np.hstack([*parts, values[:, offset:]])

    def _create_parameters(self, count: int) -> list[Parameter]:
        # Padded names keep Qiskit's alphabetical order the same as ours.
        first = len(self.parameters)
        self.parameters += [Parameter(f"slot{index:08d}") for index in range(first, first + count)]
        return self.parameters[first:]

    def _create_angle_slot(self, value: Any) -> Any:
        if not is_symbolic(value):
            return value
        [self.angles[len(self.expressions)]] = self._create_parameters(1)
        self.expressions.append(value)
        return self.parameters[-1]

    def _rewrite_circuit(self, circuit: QuantumCircuit) -> QuantumCircuit:
        result = circuit.copy_empty_like()
        result.global_phase = 0
        self._append_instructions(result, inline_non_gates(circuit).data)
        return result

    def _append_instructions(
        self, result: QuantumCircuit, items: Iterable[CircuitInstruction]
    ) -> None:
        for item in items:
            if item.name == AMPLITUDE_LOADER:
                self._append_loader(result, item)
            elif item.is_control_flow():
                self._append_control_flow(result, item)
            elif not any(isinstance(value, ParameterExpression) for value in item.params):
                result._append(item)
            elif item.is_standard_gate() and item.name in _SHIFTABLE:
                # Not `item.replace(params=…)`, whose `operation` keeps the old parameters.
                gate = item.operation.base_class(*map(self._create_angle_slot, item.params))
                result._append(gate, item.qubits, ())
            elif isinstance(item.operation, PauliEvolutionGate | HamiltonianGate):
                self._append_instructions(result, _decompose_evolution(item))
            elif (definition := get_definition(item.operation)) is not None:
                self._append_instructions(result, _remap_qubits(definition, item.qubits))
            else:
                raise InputError(f"'{item.name}' has parameters but no definition in gates.")

    def _append_control_flow(self, result: QuantumCircuit, item: CircuitInstruction) -> None:
        blocks = item.operation.blocks
        if item.name.endswith("_loop") and any(block.parameters for block in blocks):
            raise InputError("The shift rule cannot differentiate a loop that ends at run time.")
        range_count = len(self.amplitude_ranges)
        operation = item.operation.replace_blocks(
            [self._rewrite_circuit(block) for block in blocks]
        )
        if len(self.amplitude_ranges) > range_count:
            raise InputError("Amplitudes cannot be loaded inside a branch or a loop.")
        result.append(operation, item.qubits, item.clbits)

    def _append_loader(self, result: QuantumCircuit, item: CircuitInstruction) -> None:
        first, size = len(self.expressions), len(item.params)
        self.expressions += item.params
        self.amplitude_ranges.append(slice(first, first + size))
        if not self._use_trees:
            result.append(AmplitudeLoader(self._create_parameters(size)), item.qubits)
            return
        used = {q for other in result.data if other.name != "barrier" for q in other.qubits}
        for qubit in item.qubits:
            if qubit in used:
                result.reset(qubit)
        tree = amplitude_tree(len(item.qubits)).assign_parameters(self._create_parameters(size - 1))
        result.compose(tree, item.qubits, inplace=True)


def _remap_qubits(definition: QuantumCircuit, qubits: Sequence[Any]) -> list[CircuitInstruction]:
    outer = dict(zip(definition.qubits, qubits, strict=True))
    return [item.replace(qubits=[outer[q] for q in item.qubits]) for item in definition.data]


def _decompose_evolution(item: CircuitInstruction) -> Iterator[CircuitInstruction]:
    """The engine's gates for it; its own definition is a Trotter step, and so another function."""
    for letters, qubits, angle in decompose_instruction(item, item.qubits):
        if letters.strip("I"):
            rotation = PauliEvolutionGate(Pauli(letters[::-1]), angle / 2)
            yield from _remap_qubits(rotation.definition, qubits)
