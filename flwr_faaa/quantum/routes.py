"""Chooses what runs a circuit: the exact engine, the engine with shots, Aer or a sampler."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.primitives import BaseSamplerV2, StatevectorSampler
from qiskit.quantum_info import SparsePauliOp

from flwr_faaa.engine.base import (
    DEFAULT_DEVICE_OPTIONS,
    DeviceOptions,
    Simulator,
    StatevectorSimulator,
)
from flwr_faaa.engine.cpu.expressions import Expressions
from flwr_faaa.engine.ir.gates import AMPLITUDE_LOADER, NotUnitaryError
from flwr_faaa.engine.ir.lowering import lower_circuit
from flwr_faaa.engine.ir.program import build_program
from flwr_faaa.engine.ir.readout import Readout, build_pauli_readout, is_diagonal
from flwr_faaa.engine.ir.tape import Tape
from flwr_faaa.engine.selection import create_simulator
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.parameter_shift import ShiftRule
from flwr_faaa.quantum.readout import Outputs, build_bin_readout, defer_measurements, strip_layout
from flwr_faaa.quantum.sampling import EngineSource, ProbabilitySource, SamplerSource
from flwr_faaa.quantum.slots import SlotCircuit

_MAX_DEFERRED_QUBITS = 16
"""Resets and midway measurements take a qubit each; past this many in all, Aer runs the circuit."""


@dataclass(frozen=True)
class Request:
    """A circuit and how to run it. Pickles name this class, so new fields need defaults."""

    circuit: QuantumCircuit
    inputs: Sequence[Parameter]
    weights: Sequence[Parameter]
    sampler: BaseSamplerV2 | None
    gradient: Any
    pass_manager: Any
    shots: int | None
    rng: np.random.Generator
    device_options: DeviceOptions = DEFAULT_DEVICE_OPTIONS
    noise_model: Any = None
    """An Aer `NoiseModel`, or a `NoiseModelFactory`."""
    state_preparation_noise: bool = True
    """Whether amplitude inputs are prepared by gates that have the errors of `noise_model`."""

    @property
    def is_exact(self) -> bool:
        """Whether the caller asked for no shots, sampler or gradient object."""
        return self.sampler is None and self.gradient is None and self.shots is None

    def create_simulator(self, outputs: Outputs) -> Simulator:
        """A simulator of the probabilities of `circuit`, which must have measurements."""
        if self.noise_model is not None:
            return self.compile_with_noise(outputs)
        loads_amplitudes = AMPLITUDE_LOADER in self.circuit.count_ops()
        if self.is_exact and not (loads_amplitudes and self.pass_manager):
            with suppress(NotUnitaryError):
                circuit = self.transpile(self.circuit)
                return self.compile_on_engine(circuit, self.inputs, self.weights, outputs)
        return self.create_shift_rule(outputs)

    def create_shift_rule(
        self, outputs: Outputs, eigenvalues: np.ndarray | None = None
    ) -> ShiftRule:
        """Like `create_simulator`, always with parameter-shift gradients; see `ShiftRule`."""
        source: ProbabilitySource | None = None
        if self.sampler is None and self.gradient is None and self.pass_manager is None:
            slots = SlotCircuit(self.circuit, use_trees=False)
            source = self._create_engine_source(slots.circuit, outputs)
        if source is None:
            slots = SlotCircuit(self.circuit, use_trees=True)
            circuit = self.transpile(slots.circuit)
            if self.sampler is None:
                source = self._create_engine_source(circuit, outputs)
            elif isinstance(self.sampler, StatevectorSampler) and _has_midway_reset(circuit):
                raise InputError(
                    "A statevector sampler follows one random branch of a reset, so its counts "
                    "would be wrong. Leave `sampler` out, or pass Aer's."
                )
            source = source or SamplerSource(circuit, self.sampler, outputs, self.shots, self.rng)
        expressions = self.record_slots(slots)
        return ShiftRule(slots, expressions, source, outputs, self.gradient, eigenvalues)

    def record_slots(self, slots: SlotCircuit) -> Expressions:
        """The value of each slot as a function of `inputs` and `weights`."""
        tape = Tape(self.inputs, self.weights)
        nodes = [tape.record_angle(expression) for expression in slots.expressions]
        for parameter in self.inputs:
            tape.record_angle(parameter)  # so that every input is checked
        return Expressions(tape, nodes)

    def compile_on_engine(
        self,
        circuit: QuantumCircuit,
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter],
        measurement: Outputs | Sequence[SparsePauliOp],
    ) -> StatevectorSimulator:
        """An exact simulator of probabilities or observables. Raises `NotUnitaryError`."""
        unitary = defer_measurements(circuit)
        if unitary.num_qubits > circuit.num_qubits:
            used = {qubit for item in unitary.data for qubit in item.qubits}
            if len(used) > _MAX_DEFERRED_QUBITS:
                raise NotUnitaryError("The circuit resets or measures too many qubits midway.")
        lowered = lower_circuit(unitary, inputs, weights)
        readout: Readout
        if isinstance(measurement, Outputs):
            program = build_program(lowered, is_readout_diagonal=True)
            readout = build_bin_readout(program, unitary, measurement)
        else:
            program = build_program(lowered, is_readout_diagonal=is_diagonal(measurement))
            readout = build_pauli_readout(program, measurement)
        return create_simulator(program, readout, self.device_options)

    def compile_with_noise(
        self, measurement: Outputs | Sequence[SparsePauliOp], eigenvalues: np.ndarray | None = None
    ) -> Simulator:
        """`create_noisy_simulator`, whose import loads Aer."""
        from flwr_faaa.quantum.noise.compilation import create_noisy_simulator

        return create_noisy_simulator(self, measurement, eigenvalues)

    def transpile(self, circuit: QuantumCircuit) -> QuantumCircuit:
        """The result of `pass_manager`, if there is one, without its layout."""
        if self.pass_manager is None:
            return circuit
        return strip_layout(self.pass_manager.run(circuit))

    def _create_engine_source(
        self, circuit: QuantumCircuit, outputs: Outputs
    ) -> ProbabilitySource | None:
        try:
            simulator = self.compile_on_engine(circuit, [*circuit.parameters], [], outputs)
        except NotUnitaryError:
            return None
        return EngineSource(circuit, simulator, self.shots, self.rng)


def _has_midway_reset(circuit: QuantumCircuit) -> bool:
    has_reset = "reset" in circuit.count_ops()
    return has_reset and defer_measurements(circuit).num_qubits > circuit.num_qubits
