"""Expectation values of Pauli sums: exact on the engine, or estimated from measurements."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from qiskit import ClassicalRegister, QiskitError, QuantumCircuit
from qiskit.circuit.library import HGate, SdgGate
from qiskit.quantum_info import Operator, PauliList, SparseObservable, SparsePauliOp

from flwr_faaa.engine.base import InputPullback, Pullback, Simulator
from flwr_faaa.engine.ir.gates import NotUnitaryError
from flwr_faaa.engine.ir.lowering import inline_non_gates
from flwr_faaa.engine.resources import require_memory
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.readout import REGISTER, Outputs, strip_layout
from flwr_faaa.quantum.routes import Request


def create_estimator(request: Request, observables: Sequence[Any]) -> Simulator:
    """A simulator with one output for each of `observables`; see `Expectations`."""
    if not len(observables):
        raise InputError("`observables` is empty.")
    pauli_sums = [to_pauli_sum(observable, request.circuit) for observable in observables]
    circuit = remove_final_measurements(request.circuit)
    if request.noise_model is not None:
        if request.shots is None and request.pass_manager is None:
            return replace(request, circuit=circuit).compile_with_noise(pauli_sums)
    elif request.is_exact:  # a pass manager changes no noiseless expectation value
        with suppress(NotUnitaryError):
            return request.compile_on_engine(circuit, request.inputs, request.weights, pauli_sums)
    labels = dict.fromkeys(label for terms in pauli_sums for label in terms.paulis.to_labels())
    groups = PauliList([*labels]).group_qubit_wise_commuting()
    parts = [_create_group_estimator(request, circuit, group, pauli_sums) for group in groups]
    return parts[0] if len(parts) == 1 else _SimulatorSum(parts)


def to_pauli_sum(observable: Any, circuit: QuantumCircuit) -> SparsePauliOp:
    """`observable` on the qubits of `circuit`, whose layout is applied if it is narrower."""
    try:
        if isinstance(observable, SparseObservable):
            observable = SparsePauliOp.from_sparse_observable(observable)
        elif isinstance(observable, Operator):
            observable = SparsePauliOp.from_operator(observable, atol=1e-14, rtol=0)
        elif isinstance(observable, Mapping):
            observable = SparsePauliOp([*observable], [*observable.values()])
        terms = SparsePauliOp(observable).simplify(atol=0, rtol=0)
        coefficients = terms.coeffs.astype(complex)
    except (QiskitError, TypeError, ValueError) as error:
        raise InputError(
            f"An observable is not a Pauli sum with numeric coefficients: {error}"
        ) from None
    if not np.isfinite(coefficients).all() or np.abs(coefficients.imag).max() > 1e-10:
        raise InputError("An observable's coefficients must be real and finite.")
    layout = circuit.layout
    if layout and len(layout.final_index_layout()) == terms.num_qubits < circuit.num_qubits:
        terms = terms.apply_layout(layout)
    if terms.num_qubits != circuit.num_qubits:
        raise InputError(
            f"An observable has {terms.num_qubits} qubits and the circuit {circuit.num_qubits}."
        )
    return terms


def remove_final_measurements(circuit: QuantumCircuit) -> QuantumCircuit:
    """A copy of `circuit` without its final measurements and its layout."""
    result = strip_layout(inline_non_gates(circuit))
    if "measure" in result.count_ops() and not result.has_control_flow_op():
        result.remove_final_measurements()
    return result


def _create_group_estimator(
    request: Request, circuit: QuantumCircuit, group: PauliList, pauli_sums: Sequence[SparsePauliOp]
) -> Simulator:
    """Estimates the terms in `group`, which commute qubit-wise, from one measured circuit."""
    has_x, has_z = group.x.any(axis=0), group.z.any(axis=0)
    qubits = np.flatnonzero(has_x | has_z).tolist() or [0]
    measured = circuit.copy()
    if any(register.name == REGISTER for register in measured.cregs):
        raise InputError(f"Rename the register '{REGISTER}': it holds midway measurements.")
    measured.add_register(register := ClassicalRegister(len(qubits), REGISTER))
    # A label exempts a gate from the noise model's errors on its name, as in the exact values.
    is_ideal = request.noise_model is not None and request.pass_manager is None
    gate_label = "basis_change" if is_ideal else None
    for qubit in np.flatnonzero(has_x).tolist():
        if has_z[qubit]:
            measured.append(SdgGate(label=gate_label), [qubit])
        measured.append(HGate(label=gate_label), [qubit])
    measured.measure(qubits, register)

    require_memory(8 * len(pauli_sums) << len(qubits), f"Measuring {len(qubits)} qubits")
    outcomes, labels = np.arange(1 << len(qubits)), set(group.to_labels())
    eigenvalues = np.zeros((len(outcomes), len(pauli_sums)))
    for output, terms in enumerate(pauli_sums):
        for label, coefficient in terms.to_list():
            if label in labels:
                mask = sum((label[-1 - qubit] != "I") << bit for bit, qubit in enumerate(qubits))
                signs = (-1.0) ** np.bitwise_count(outcomes & mask)
                eigenvalues[:, output] += coefficient.real * signs
    outputs = Outputs(None, (len(outcomes),))
    request = replace(request, circuit=measured)
    if request.noise_model is not None:
        return request.compile_with_noise(outputs, eigenvalues)
    return request.create_shift_rule(outputs, eigenvalues)


class _SimulatorSum:
    """A `Simulator` whose outputs are the sums of those of `parts`."""

    def __init__(self, parts: Sequence[Simulator]) -> None:
        self._parts = parts

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.sum([part.compute_outputs(inputs, weights) for part in self._parts], axis=0)

    def compute_vjp(self, inputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Pullback]:
        outputs, pullbacks = zip(
            *(p.compute_vjp(inputs, weights) for p in self._parts), strict=True
        )

        def pullback(output_gradients: np.ndarray) -> np.ndarray:
            return np.sum([part(output_gradients) for part in pullbacks], axis=0)

        return np.sum(outputs, axis=0), pullback

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        results = [part.compute_input_vjp(inputs, weights) for part in self._parts]

        def pullback(output_gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            gradients = [part(output_gradients) for _, part in results]
            input_gradients, weight_gradients = zip(*gradients, strict=True)
            return np.sum(input_gradients, axis=0), np.sum(weight_gradients, axis=0)

        return np.sum([outputs for outputs, _ in results], axis=0), pullback

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        first, *others = self._parts
        jacobian = first.compute_jacobian(inputs, weights, include_inputs=include_inputs)
        for part in others:
            jacobian += part.compute_jacobian(inputs, weights, include_inputs=include_inputs)
        return jacobian
