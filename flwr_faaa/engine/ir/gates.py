"""Any unitary instruction as rotations about Pauli operators and the gates that a frame absorbs."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import AnnotatedOperation, Gate, ParameterExpression
from qiskit.circuit.library import HamiltonianGate, PauliEvolutionGate, UnitaryGate
from qiskit.quantum_info import Operator, SparsePauliOp

from flwr_faaa.engine.ir.frame import CliffordFrame
from flwr_faaa.engine.ir.tape import Angle
from flwr_faaa.errors import InputError

AMPLITUDE_LOADER = "ParameterizedInitialize"
"""The instruction inside `raw_feature_vector`."""

_AXES = {"rx": "X", "ry": "Y", "rz": "Z", "rxx": "XX", "ryy": "YY", "rzz": "ZZ", "rzx": "ZX"}
_IDLE = frozenset({"id", "barrier", "delay"})
_MAX_MATRIX_QUBITS = 8


class NotUnitaryError(InputError):
    """The circuit resets a qubit, measures one midway or branches."""


class Step(NamedTuple):
    """A frame's gate, or exp(−i·angle·P/2) with P spelt by `name`: "" is a global phase."""

    name: str
    qubits: Sequence[int]
    angle: Angle = 0.0


def _create_phase_step(angle: Angle) -> Step:
    return Step("", (), -2 * angle)


def decompose_instruction(instruction: Any, qubits: Sequence[int]) -> Iterator[Step]:
    """Decompose a `CircuitInstruction` exactly, global phase included."""
    name, values = instruction.name, instruction.params
    if not instruction.is_standard_gate():
        if name not in _IDLE:
            yield from _decompose_operation(instruction.operation, qubits)
    elif name in CliffordFrame.GATES:
        yield Step(name, qubits)
    elif name in _AXES:
        yield Step(_AXES[name], qubits, values[0])
    elif name in ("h", "x"):
        yield from (Step("z", qubits), Step("Y", qubits, math.pi / 2 if name == "h" else math.pi))
    elif name == "y":
        yield from (Step("Y", qubits, math.pi), _create_phase_step(math.pi / 2))
    elif name in ("sx", "sxdg"):
        angle = math.pi / 2 if name == "sx" else -math.pi / 2
        yield from (Step("X", qubits, angle), _create_phase_step(angle / 2))
    elif name == "p":
        yield from (Step("Z", qubits, values[0]), Step("", (), -values[0]))
    elif name == "u":
        theta, phi, lam = values
        yield from (Step("Z", qubits, lam), Step("Y", qubits, theta), Step("Z", qubits, phi))
        yield Step("", (), -phi - lam)
    elif name not in _IDLE:
        yield from _decompose_circuit(instruction.operation.definition, qubits)


def _decompose_circuit(circuit: QuantumCircuit, qubits: Sequence[int]) -> Iterator[Step]:
    outer = dict(zip(circuit.qubits, qubits, strict=True))
    yield _create_phase_step(circuit.global_phase)
    for instruction in circuit.data:
        yield from decompose_instruction(
            instruction, [outer[qubit] for qubit in instruction.qubits]
        )


def _decompose_operation(operation: Any, qubits: Sequence[int]) -> Iterator[Step]:
    if isinstance(operation, PauliEvolutionGate | HamiltonianGate):
        yield from _decompose_evolution(operation, qubits)
    elif isinstance(operation, UnitaryGate):
        yield from _decompose_unitary(operation.to_matrix(), qubits)
    elif operation.name == AMPLITUDE_LOADER or operation.num_clbits:
        raise NotUnitaryError(f"The circuit is not unitary: it holds '{operation.name}' midway.")
    elif (definition := get_definition(operation)) is not None:
        yield from _decompose_circuit(definition, qubits)
    elif isinstance(operation, Gate):
        if not hasattr(operation, "__array__") or operation.is_parameterized():
            raise InputError(f"The gate '{operation.name}' has no definition and no fixed matrix.")
        yield from _decompose_unitary(Operator(operation).data, qubits)
    else:
        raise NotUnitaryError(f"The circuit is not unitary: it holds '{operation.name}'.")


def get_definition(operation: Any) -> QuantumCircuit | None:
    """The operation in terms of simpler ones, if it has such a form."""
    if hasattr(operation, "definition") and not isinstance(operation, AnnotatedOperation):
        return operation.definition
    from qiskit.transpiler.passes import HighLevelSynthesis

    wrapper = QuantumCircuit(operation.num_qubits)
    wrapper.append(operation, wrapper.qubits)
    return HighLevelSynthesis(qubits_initially_zero=False)(wrapper)


def _decompose_evolution(gate: Any, qubits: Sequence[int]) -> Iterator[Step]:
    """exp(−iHt) without Trotter error, as `Statevector` has it."""
    if isinstance(gate, HamiltonianGate):
        matrix, time = gate.params
    else:
        parts = gate.operator if isinstance(gate.operator, list) else [gate.operator]
        terms = SparsePauliOp.sum([_to_pauli_sum(part) for part in parts])
        time = gate.time
        if all(terms.paulis.commutes(pauli).all() for pauli in terms.paulis):
            for label, coefficient in terms.to_list():
                yield Step(label[::-1], qubits, 2 * coefficient.real * time)
            return
        _check_matrix_size(qubits)
        matrix = terms.to_matrix()
    energies, basis = np.linalg.eigh(matrix)
    yield from _decompose_unitary(basis.conj().T, qubits)
    yield from _decompose_multiplexer("", qubits, 2 * energies, time)
    yield from _decompose_unitary(basis, qubits)


def _to_pauli_sum(operator: Any) -> SparsePauliOp:
    if isinstance(operator, SparsePauliOp):
        return operator
    return SparsePauliOp.from_sparse_observable(operator)


def _check_matrix_size(qubits: Sequence[int]) -> None:
    if len(qubits) > _MAX_MATRIX_QUBITS:
        raise InputError(
            f"A gate given as a matrix may span {_MAX_MATRIX_QUBITS} qubits, not {len(qubits)}. "
            "Decompose it first."
        )


def _decompose_unitary(matrix: np.ndarray, qubits: Sequence[int]) -> Iterator[Step]:
    """The quantum Shannon decomposition. Qiskit's own rounds gates that are near special ones."""
    from scipy.linalg import cossin, schur

    _check_matrix_size(qubits)
    if not qubits:
        yield _create_phase_step(float(np.angle(matrix[0, 0])))
        return
    half = len(matrix) // 2
    after, angles, before = cossin(matrix.astype(complex), half, half, separate=True)

    def decompose_block_diagonal(upper: np.ndarray, lower: np.ndarray) -> Iterator[Step]:
        squares, basis = schur(upper @ lower.conj().T, output="complex")
        roots = np.sqrt(np.diag(squares))
        yield from _decompose_unitary(roots[:, None] * (basis.conj().T @ lower), qubits[:-1])
        yield from _decompose_multiplexer("Z", qubits, -2 * np.angle(roots))
        yield from _decompose_unitary(basis, qubits[:-1])

    yield from decompose_block_diagonal(*before)
    yield from _decompose_multiplexer("Y", qubits, 2 * angles)
    yield from decompose_block_diagonal(*after)


def _decompose_multiplexer(
    axis: str, qubits: Sequence[int], angles: np.ndarray, scale: Angle = 1.0
) -> Iterator[Step]:
    """A rotation of the last qubit (or a phase) whose angle depends on the state of the others."""
    controls = range(len(qubits) - len(axis))
    for mask, angle in enumerate(walsh_transform(angles) / len(angles)):
        letters = "".join("Z" if mask >> bit & 1 else "I" for bit in controls)
        yield Step(letters + axis, qubits, float(angle) * scale)


def walsh_transform(values: np.ndarray) -> np.ndarray:
    """Σ_j (−1)^parity(j & k) · values[..., j], for each k."""
    result = np.array(values, dtype=float, order="C")  # so that each reshape is a view
    for bit in range(result.shape[-1].bit_length() - 1):
        low, high = result.reshape(-1, 2, 1 << bit).swapaxes(0, 1)
        low[...], high[...] = low + high, low - high
    return result


def is_symbolic(value: Any) -> bool:
    return isinstance(value, ParameterExpression) and bool(value.parameters)
