"""Expectation values from a user's estimator primitive, and derivatives from a gradient object."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.primitives import BaseEstimatorV2
from qiskit.quantum_info import SparsePauliOp

from flwr_faaa.quantum.expectations import (
    create_estimator,
    remove_final_measurements,
    to_pauli_sum,
)
from flwr_faaa.quantum.parameter_shift import ShiftRule
from flwr_faaa.quantum.readout import Outputs, strip_layout
from flwr_faaa.quantum.routes import Request
from flwr_faaa.quantum.sampling import EngineSource, ProbabilitySource, get_job_result
from flwr_faaa.quantum.slots import SlotCircuit


def create_primitive_simulator(
    request: Request,
    observables: Sequence[Any],
    estimator: BaseEstimatorV2 | None,
    precision: float,
) -> ShiftRule:
    """A simulator of `observables` on `estimator`, or on the engine if that is None.

    Derivatives come from `request.gradient`, or else from the parameter-shift rule.
    """
    pauli_sums = [to_pauli_sum(observable, request.circuit) for observable in observables]
    slots = SlotCircuit(remove_final_measurements(request.circuit), use_trees=True)
    circuit = slots.circuit
    if request.pass_manager is not None:
        circuit = request.pass_manager.run(circuit)
        pauli_sums = [terms.apply_layout(circuit.layout) for terms in pauli_sums]
        circuit = strip_layout(circuit)
    source: ProbabilitySource
    if estimator is None:
        engine_request = replace(
            request,
            circuit=circuit,
            inputs=[*circuit.parameters],
            weights=[],
            gradient=None,
            pass_manager=None,
        )
        simulator = create_estimator(engine_request, pauli_sums)
        source = EngineSource(circuit, simulator, None, request.rng)
    else:
        source = _EstimatorSource(circuit, pauli_sums, estimator, precision)
    return _EstimatorShiftRule(request, slots, source, pauli_sums)


class _EstimatorSource:
    """One job with one pub for each call."""

    batch_bytes = float("inf")

    def __init__(
        self,
        circuit: QuantumCircuit,
        observables: Sequence[SparsePauliOp],
        estimator: BaseEstimatorV2,
        precision: float,
    ) -> None:
        self.circuit, self._observables = circuit, observables
        self._estimator, self._precision = estimator, precision

    def __call__(self, values: np.ndarray) -> np.ndarray:
        pub = (self.circuit, self._observables, values[:, None])  # broadcasts to (rows, outputs)
        job = self._estimator.run([pub], precision=self._precision)
        [result] = get_job_result(job, "Estimator")
        return np.asarray(result.data.evs, float).reshape(len(values), len(self._observables))


class _EstimatorShiftRule(ShiftRule):
    """The shift rule is linear in the source's values, so it holds for expectation values too."""

    def __init__(
        self,
        request: Request,
        slots: SlotCircuit,
        source: ProbabilitySource,
        observables: Sequence[SparsePauliOp],
    ) -> None:
        outputs = Outputs(None, (len(observables),))
        super().__init__(slots, request.record_slots(slots), source, outputs, request.gradient)
        self._observables = observables

    def _run_gradient_object(self, values: np.ndarray, selected: np.ndarray) -> np.ndarray:
        output_count = len(self._observables)
        circuit_count = len(values) * output_count
        job = self._gradient.run(
            [self._source.circuit] * circuit_count,
            [*self._observables] * len(values),
            np.repeat(self._bind_values(values), output_count, axis=0),
            parameters=[[self._slots.angles[slot] for slot in selected]] * circuit_count,
        )
        gradients = np.real(get_job_result(job, "Estimator").gradients)
        return gradients.reshape(len(values), output_count, len(selected)).swapaxes(1, 2)
