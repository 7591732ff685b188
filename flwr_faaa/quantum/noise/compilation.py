"""From a request with a noise model to its simulator."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, runtime_checkable

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.quantum_info import SparsePauliOp
from qiskit_aer.noise import NoiseModel

from flwr_faaa.engine.base import Simulator
from flwr_faaa.engine.density.lowering import lower_noisy_circuit
from flwr_faaa.engine.density.program import DensityProgram, build_density_program, list_qubits
from flwr_faaa.engine.density.readout import build_expectation_readout, build_probability_readout
from flwr_faaa.engine.density.simulator import DensitySimulator, require_state_memory
from flwr_faaa.engine.density.transfer import CHANNEL
from flwr_faaa.engine.ir.gates import NotUnitaryError
from flwr_faaa.engine.ir.lowering import inline_non_gates
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.noise.attachment import NoiseTable
from flwr_faaa.quantum.noise.readout_only import LinearMapSimulator, compute_response_matrix
from flwr_faaa.quantum.noise.shots import NoisySource
from flwr_faaa.quantum.noise.state_preparation import (
    DensityTreeSimulator,
    TreeSimulator,
    expand_loaders,
    transpile_after_loader,
)
from flwr_faaa.quantum.parameter_shift import ShiftRule
from flwr_faaa.quantum.readout import Outputs, get_reported_registers
from flwr_faaa.quantum.routes import Request
from flwr_faaa.quantum.slots import SlotCircuit


@runtime_checkable
class NoiseModelFactory(Protocol):
    """Stands for a noise model that is too large to build for qubits that are not in use."""

    def create_noise_model(self, transpiled: QuantumCircuit) -> NoiseModel:
        """The errors on the qubits of `transpiled`."""


def create_noisy_simulator(
    request: Request,
    measurement: Outputs | Sequence[SparsePauliOp],
    eigenvalues: np.ndarray | None = None,
) -> Simulator:
    """A simulator of `request.circuit` under `request.noise_model`.

    Args:
        request: With `shots`, outputs are frequencies and gradients follow the shift rule.
        measurement: `Outputs` of a measured circuit; or observables, without shots or transpiling.
        eigenvalues: As for `ShiftRule`.
    """
    validate_noisy_request(request)
    circuit, inputs = inline_non_gates(request.circuit), request.inputs
    loader_columns: list[list[int]] = []
    if _has_noisy_state_preparation(request):
        circuit, inputs, loader_columns = expand_loaders(circuit, inputs)
    circuit = transpile_after_loader(circuit, request.transpile)
    noise_model = request.noise_model
    if isinstance(noise_model, NoiseModelFactory):
        noise_model = noise_model.create_noise_model(circuit)
    table = NoiseTable(noise_model)
    request = replace(request, circuit=table.attach_errors(circuit), inputs=inputs)

    if request.shots is None:
        exact = _compile_exact(request, table, measurement, eigenvalues)
        return DensityTreeSimulator(exact, loader_columns) if loader_columns else exact
    assert isinstance(measurement, Outputs)
    slots = SlotCircuit(request.circuit, use_trees=False)
    expressions = request.record_slots(slots)

    def compile_slots(inputs: Sequence[Parameter], weights: Sequence[Parameter]) -> Simulator:
        slot_request = replace(request, circuit=slots.circuit, inputs=inputs, weights=weights)
        return _compile_exact(slot_request, table, measurement)

    source = NoisySource(
        slots, expressions.depends_on_input, compile_slots, request.shots, request.rng
    )
    sampled = ShiftRule(slots, expressions, source, measurement, None, eigenvalues)
    return TreeSimulator(sampled, loader_columns) if loader_columns else sampled


def validate_noisy_request(request: Request) -> None:
    """Raise `InputError` if another field of `request` conflicts with its noise model."""
    if not isinstance(request.noise_model, NoiseModel | NoiseModelFactory):
        name = type(request.noise_model).__name__
        raise InputError(f"`noise_model` must be an Aer NoiseModel, not {name}.")
    if request.sampler is not None or request.gradient is not None:
        raise InputError(
            "`noise_model` does not reach a `sampler` or a `gradient`. Leave them out, or give "
            "the noise model to Aer's sampler."
        )
    if request.device_options.device == "cuda":
        raise InputError("Noise is simulated on the CPU, so device = 'cuda' cannot apply.")


def _has_noisy_state_preparation(request: Request) -> bool:
    """Without errors on its gates, loading a state directly is equal and faster."""
    if not request.state_preparation_noise:
        return False
    if isinstance(request.noise_model, NoiseModelFactory):
        return True
    noisy_gates = set(request.noise_model.noise_instructions) - {"measure"}
    if request.pass_manager is None:
        noisy_gates &= {"ry", "cx"}
    return bool(noisy_gates or request.noise_model._custom_noise_passes)


def _compile_exact(
    request: Request,
    table: NoiseTable,
    measurement: Outputs | Sequence[SparsePauliOp],
    eigenvalues: np.ndarray | None = None,
) -> Simulator:
    """`request.circuit` holds its errors, apart from those of measurements."""
    circuit = request.circuit
    if not isinstance(measurement, Outputs):
        supports = [(terms.paulis.x | terms.paulis.z).any(axis=0) for terms in measurement]
        program = _build_program(request, table, [], np.flatnonzero(np.any(supports, 0)).tolist())
        return DensitySimulator(program, build_expectation_readout(program, measurement))

    clbits = [
        circuit.find_bit(bit).index for bits in get_reported_registers(circuit) for bit in bits
    ]
    if table.has_only_readout_errors and CHANNEL not in circuit.count_ops():
        with suppress(NotUnitaryError):
            ideal = Outputs(None, (1 << len(clbits),))
            simulator = request.compile_on_engine(circuit, request.inputs, request.weights, ideal)
            sources = {
                circuit.find_bit(item.clbits[0]).index: circuit.find_bit(item.qubits[0]).index
                for item in circuit.data
                if item.name == "measure"
            }
            assignments = [
                table.get_measurement_error(sources[bit]).assignment
                if bit in sources
                else np.eye(2)
                for bit in clbits
            ]
            matrix = compute_response_matrix(assignments, measurement)
            return LinearMapSimulator(
                simulator, matrix if eigenvalues is None else matrix @ eigenvalues
            )
    program = _build_program(request, table, clbits, [])
    readout = build_probability_readout(program, clbits, measurement.map_outcomes, measurement.size)
    if eigenvalues is not None:
        readout = readout._replace(matrix=eigenvalues.T @ readout.matrix, is_probability=False)
    return DensitySimulator(program, readout)


def _build_program(
    request: Request, table: NoiseTable, clbits: Sequence[int], observed_qubits: Sequence[int]
) -> DensityProgram:
    lowered = lower_noisy_circuit(
        request.circuit,
        request.inputs,
        request.weights,
        table.get_measurement_error,
        clbits,
        observed_qubits,
    )
    require_state_memory(len(list_qubits(lowered)))
    return build_density_program(lowered)
