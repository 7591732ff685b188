"""Which bits a circuit reports, and which output each outcome counts towards."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from qiskit import ClassicalRegister, QuantumCircuit
from qiskit.circuit import Qubit

from flwr_faaa.engine.ir.lowering import inline_non_gates
from flwr_faaa.engine.ir.program import Program
from flwr_faaa.engine.ir.readout import BinReadout, compute_outcomes
from flwr_faaa.errors import InputError

REGISTER = "meas"


class InterpretError(InputError):
    """`interpret` gives no valid index for an outcome. Any `__cause__` is what it raised."""


@dataclass(frozen=True)
class Outputs:
    """A network's `interpret` and `output_shape`. Pickled networks name this class."""

    interpret: Callable[[int], Any] | None
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def map_outcomes(self, outcomes: Iterable[int]) -> np.ndarray:
        """The flat output index of each outcome."""
        results = outcomes if self.interpret is None else [*map(self._call_interpret, outcomes)]
        try:
            indices = np.asarray(results)
        except ValueError:  # results of different lengths
            indices = np.empty(1, object)
        indices = indices.reshape(len(indices), -1)
        limits = np.array(self.shape)
        if indices.dtype.kind not in "biu" or indices.shape[1] != len(limits):
            raise InterpretError(
                f"`interpret` must return integers that index the shape {self.shape}."
            )
        if (outside := ((indices < -limits) | (indices >= limits)).any(axis=1)).any():
            raise InterpretError(
                f"An outcome is interpreted as {indices[outside][0].tolist()}, "
                f"outside the output shape {self.shape}. Change `interpret` or `output_shape`."
            )
        columns = tuple(indices.T.astype(np.int64))
        return np.asarray(np.ravel_multi_index(columns, self.shape, mode="wrap"))

    def _call_interpret(self, outcome: int) -> Any:
        assert self.interpret is not None
        try:
            return self.interpret(outcome)
        except Exception as error:
            raise InterpretError(f"`interpret({outcome})` raised {error!r}.") from error


def normalize_measurements(circuit: QuantumCircuit) -> QuantumCircuit:
    """A copy without a layout, measured into a register named `meas` wherever that is possible.

    Qiskit Machine Learning misreads other names, and applies a layout a second time.
    """
    layout, body = circuit.layout, inline_non_gates(circuit.copy())
    measurements = [
        (body.find_bit(item.qubits[0]).index, body.find_bit(item.clbits[0]).index)
        for item in body.data
        if item.name == "measure"
    ]
    if body.has_control_flow_op() and measurements:
        return strip_layout(body)
    if layout and sorted(measurements) == [(index, index) for index in range(body.num_qubits)]:
        # Every physical qubit was measured after transpiling, so the layout still applies.
        body.remove_final_measurements()
        measurements = []
    has_register = any(register.name == REGISTER for register in body.cregs)
    if measurements:
        return strip_layout(body, None if has_register else body.num_clbits)
    result = strip_layout(body, None if body.has_control_flow_op() else 0)
    qubits = layout.final_index_layout() if layout else range(body.num_qubits)
    result.add_register(register := ClassicalRegister(len(qubits), REGISTER))
    result.measure(qubits, register)
    return result


def strip_layout(circuit: QuantumCircuit, num_clbits: int | None = None) -> QuantumCircuit:
    """A copy without layout or global phase; given `num_clbits`, with one classical register."""
    if num_clbits is None:
        result = QuantumCircuit(circuit.qubits, circuit.clbits, *circuit.qregs, *circuit.cregs)
    else:
        result = QuantumCircuit(circuit.qubits, *circuit.qregs)
        if num_clbits:
            result.add_register(ClassicalRegister(bits=circuit.clbits, name=REGISTER))
    for variable in circuit.iter_declared_vars():
        result.add_uninitialized_var(variable)
    for item in circuit.data:
        result._append(item)
    return result


def get_reported_registers(circuit: QuantumCircuit) -> list[ClassicalRegister]:
    """As in `SamplerQNN`: `meas` if there is one, or else all, the first least significant."""
    return [register for register in circuit.cregs if register.name == REGISTER] or circuit.cregs


def defer_measurements(circuit: QuantumCircuit) -> QuantumCircuit:
    """An equivalent circuit that adds an ancilla for each reset and midway measurement."""
    result = circuit.copy_empty_like()
    items = [item for item in circuit.data if item.name not in ("barrier", "delay")]
    last_change = {
        qubit: index
        for index, item in enumerate(items)
        for qubit in item.qubits
        if item.name != "measure"
    }
    modified: set[Qubit] = set()
    for index, item in enumerate(items):
        if item.name == "reset" and modified.isdisjoint(item.qubits):
            continue
        modified.update(item.qubits)
        midway = item.name == "measure" and last_change.get(item.qubits[0], -1) > index
        if midway or item.name == "reset":
            result.add_bits([ancilla := Qubit()])
            if midway:
                result.cx(item.qubits[0], ancilla)
                result.measure(ancilla, item.clbits[0])
            else:
                result.swap(item.qubits[0], ancilla)
        else:
            result._append(item)
    return result


def build_bin_readout(program: Program, circuit: QuantumCircuit, outputs: Outputs) -> BinReadout:
    """The readout of `program` that reports what its measured source `circuit` would."""
    registers = get_reported_registers(circuit)
    clbits = [circuit.find_bit(bit).index for register in registers for bit in register]
    outcomes = compute_outcomes(program, clbits)
    if outputs.interpret is None:
        return BinReadout(outputs.map_outcomes(outcomes), outputs.size)
    distinct, positions = np.unique(outcomes, return_inverse=True)
    return BinReadout(outputs.map_outcomes(distinct.tolist())[positions], outputs.size)
