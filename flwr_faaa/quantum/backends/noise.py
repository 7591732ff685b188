"""The noise models of the built-in back ends, and the usable part of a device."""

from collections.abc import Callable, Collection

from qiskit.transpiler import InstructionProperties, Target
from qiskit_aer.noise import NoiseModel, ReadoutError, depolarizing_error
from qiskit_aer.noise.device import basic_device_gate_errors, basic_device_readout_errors

UNIFORM_BASIS = ("u", "cx")


def create_uniform_noise_model(gate_error: float, readout_error: float) -> NoiseModel:
    """Depolarizing errors on `cx` and, a tenth as large, on `u`; and flips of measured bits."""
    model = NoiseModel(basis_gates=[*UNIFORM_BASIS])
    if gate_error:
        model.add_all_qubit_quantum_error(depolarizing_error(gate_error, 2), "cx")
        model.add_all_qubit_quantum_error(depolarizing_error(gate_error / 10, 1), "u")
    if readout_error:
        row = [1 - readout_error, readout_error]
        model.add_all_qubit_readout_error(ReadoutError([row, row[::-1]]))
    return model


def create_device_noise_model(device: Target, qubits: Collection[int]) -> NoiseModel:
    """Aer's model of `qubits` of a device. That of a whole device takes seconds to build."""
    part = _filter_target(device, lambda gate_qubits, _: set(gate_qubits).issubset(qubits))
    model = NoiseModel(basis_gates=list(part.operation_names))
    for name, gate_qubits, error in basic_device_gate_errors(target=part):
        model.add_quantum_error(error, name, gate_qubits)
    for gate_qubits, error in basic_device_readout_errors(target=part):
        model.add_readout_error(error, gate_qubits)
    return model


def find_dead_qubits(device: Target) -> set[int]:
    """The qubits with a one-qubit instruction whose calibration failed."""
    return {
        gate_qubits[0]
        for name in device.operation_names
        for gate_qubits, properties in device[name].items()
        if _is_dead(properties) and len(gate_qubits) == 1
    }


def remove_dead_gates(device: Target) -> Target:
    """`device` without the two-qubit gates that are dead or act on a dead qubit."""
    dead_qubits = find_dead_qubits(device)

    def is_usable(gate_qubits: tuple[int, ...], properties: InstructionProperties | None) -> bool:
        is_alive = not _is_dead(properties) and dead_qubits.isdisjoint(gate_qubits)
        return is_alive or len(gate_qubits) == 1

    return _filter_target(device, is_usable)


def _is_dead(properties: InstructionProperties | None) -> bool:
    """IBM reports an error of 1 for an instruction whose calibration failed."""
    return properties is not None and (properties.error or 0) >= 1


def _filter_target(
    device: Target, is_kept: Callable[[tuple[int, ...], InstructionProperties | None], bool]
) -> Target:
    result = Target(
        num_qubits=device.num_qubits, dt=device.dt, qubit_properties=device.qubit_properties
    )
    for name in device.operation_names:
        operation, locations = device.operation_from_name(name), device[name]
        if None in locations:  # available on all qubits, such as control flow
            result.add_instruction(operation, name=name)
        elif kept := {q: props for q, props in locations.items() if is_kept(q, props)}:
            result.add_instruction(operation, kept, name=name)
    return result
