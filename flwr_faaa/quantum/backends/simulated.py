"""Simulated devices, with uniform noise or a real device's calibration, on Aer or the engine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.primitives import BitArray
from qiskit.transpiler import Target, TranspilerError
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel

from flwr_faaa.engine.density.lowering import UnsupportedNoiseError
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends.base import CircuitRequest, Executable
from flwr_faaa.quantum.backends.builtin import SamplerBackend, compile_request, reseed_generator
from flwr_faaa.quantum.backends.noise import (
    UNIFORM_BASIS,
    create_device_noise_model,
    create_uniform_noise_model,
    find_dead_qubits,
    remove_dead_gates,
)
from flwr_faaa.quantum.backends.options import EXACT, BackendOptions
from flwr_faaa.quantum.backends.sampler import DeviceSampler, Registers, Runner

_MAX_ENGINE_QUBITS = 12
"""Beyond this, a density matrix is slower than the statevector that Aer evolves for each shot."""
_MIN_PARALLEL_STATE_BITS = 14
"""On smaller states, Aer's threads only wait for each other, which is slow on a busy machine."""


@dataclass(frozen=True)
class _PassManager:
    """A function with the interface that `Request.pass_manager` needs."""

    run: Callable[[QuantumCircuit], QuantumCircuit]


class UniformNoiseBackend:
    """`exact` with error rates: the circuit and the noise of `aer`, on the engine."""

    is_paid = False
    is_reusable = True

    def __init__(self, options: BackendOptions, seed: np.random.SeedSequence) -> None:
        self.shots, self._options = options.get_shots(EXACT), options
        self._rng = np.random.default_rng(seed)

    def set_seed(self, seed: np.random.SeedSequence) -> None:
        """Restart the shot noise of all compiled circuits."""
        reseed_generator(self._rng, seed)

    def check_support(self, request: CircuitRequest) -> None:
        self.compile_circuit(request)

    def compile_circuit(self, request: CircuitRequest) -> Executable:
        options = self._options
        return compile_request(
            request,
            self.shots,
            self._rng,
            device_options=options.device_options,
            pass_manager=_PassManager(_transpile_to_uniform_basis),
            noise_model=create_uniform_noise_model(*options.get_error_rates()),
            state_preparation_noise=options.state_preparation_noise,
        )


class AerSampler(DeviceSampler):
    """Fully connected qubits, with the same optional noise on each."""

    def __init__(self, name: str, options: BackendOptions, seed: np.random.SeedSequence) -> None:
        super().__init__(name, options, AerSimulator(method="statevector").target)
        self._noise_model = create_uniform_noise_model(*options.get_error_rates())
        self._rng = np.random.default_rng(seed)

    def transpile(self, circuit: QuantumCircuit) -> QuantumCircuit:
        return _transpile_to_uniform_basis(circuit)

    def _runner(self, source: QuantumCircuit, transpiled: QuantumCircuit) -> Runner:
        return _create_aer_runner(transpiled, self._noise_model, self._rng)


class FakeDeviceSampler(DeviceSampler):
    """A snapshot of an IBM device on Aer, which simulates only the qubits in use."""

    def __init__(self, name: str, options: BackendOptions, seed: np.random.SeedSequence) -> None:
        super().__init__(name, options, _load_target(name, options.device_noise))
        self._has_noise = options.device_noise
        self.rng = np.random.default_rng(seed)

    def transpile(self, circuit: QuantumCircuit) -> QuantumCircuit:
        """The circuit in the device's gates. With noise, it avoids dead gates and qubits."""
        try:
            transpiled = super().transpile(circuit)
        except TranspilerError as error:
            raise InputError(
                f"The circuit cannot be mapped to the working gates of {self.name}; those with a "
                f"calibrated error of 1 are excluded. Choose another device. Qiskit: {error}"
            ) from None
        dead_qubits = find_dead_qubits(self._target) & _find_active_qubits(transpiled)
        if dead_qubits and self._has_noise:
            raise InputError(
                f"The circuit needs the dead qubits {sorted(dead_qubits)} of {self.name}, whose "
                "calibrated error is 1. Choose another device."
            )
        return transpiled

    def create_noise_model(self, transpiled: QuantumCircuit) -> NoiseModel:
        """The device's errors on the qubits that `transpiled` uses."""
        if not self._has_noise:
            return NoiseModel()
        return create_device_noise_model(self._target, _find_active_qubits(transpiled))

    def _runner(self, source: QuantumCircuit, transpiled: QuantumCircuit) -> Runner:
        return _create_aer_runner(transpiled, self.create_noise_model(transpiled), self.rng)


class FakeDeviceBackend:
    """A device snapshot on the engine; on Aer if the circuit is too wide or has control flow."""

    is_paid = False
    is_reusable = True

    def __init__(self, sampler: FakeDeviceSampler, options: BackendOptions) -> None:
        self._sampler, self._options, self._aer_backend = sampler, options, SamplerBackend(sampler)
        self.shots = sampler.default_shots

    def set_seed(self, seed: np.random.SeedSequence) -> None:
        """Restart the shot noise of all compiled circuits."""
        reseed_generator(self._sampler.rng, seed)

    def check_support(self, request: CircuitRequest) -> None:
        self.compile_circuit(request)

    def compile_circuit(self, request: CircuitRequest) -> Executable:
        self._aer_backend.check_support(request)
        try:
            return compile_request(
                request,
                self.shots,
                self._sampler.rng,
                pass_manager=_PassManager(self._sampler.transpile),
                noise_model=self if self._options.device_noise else None,
                state_preparation_noise=self._options.state_preparation_noise,
            )
        except UnsupportedNoiseError as error:
            if not self._options.state_preparation_noise:
                raise InputError(
                    f"state-preparation-noise=false needs the engine. {error}"
                ) from None
            return self._aer_backend.compile_circuit(request)

    def create_noise_model(self, transpiled: QuantumCircuit) -> NoiseModel:
        """Implements `NoiseModelFactory`."""
        if (qubit_count := len(_find_active_qubits(transpiled))) > _MAX_ENGINE_QUBITS:
            raise UnsupportedNoiseError(
                f"The circuit uses {qubit_count} qubits of {self._sampler.name}; the engine "
                f"simulates up to {_MAX_ENGINE_QUBITS}."
            )
        return self._sampler.create_noise_model(transpiled)


def _transpile_to_uniform_basis(circuit: QuantumCircuit) -> QuantumCircuit:
    """The circuit in `u` and `cx`: errors on gates that a circuit lacks would have no effect."""
    return transpile(circuit, basis_gates=[*UNIFORM_BASIS], optimization_level=1, seed_transpiler=0)


@cache
def _load_target(name: str, excludes_dead_gates: bool) -> Target:
    from qiskit_ibm_runtime import fake_provider

    # By class, because the provider builds every device, and some warn when they are built.
    classes = [value for value in vars(fake_provider).values() if hasattr(value, "backend_name")]
    devices: dict[str, Any] = {device.backend_name: device for device in classes}
    if name not in devices:
        raise InputError(f"There is no {name}. Choose from: {', '.join(sorted(devices))}")
    target = devices[name]().target
    return remove_dead_gates(target) if excludes_dead_gates else target


def _find_active_qubits(circuit: QuantumCircuit) -> set[int]:
    items = [item for item in circuit.data if item.name != "barrier"]
    return {circuit.find_bit(qubit).index for item in items for qubit in item.qubits}


def _create_aer_runner(
    circuit: QuantumCircuit, noise_model: NoiseModel, rng: np.random.Generator
) -> Runner:
    state_bits = len(_find_active_qubits(circuit)) * (1 if noise_model.is_ideal() else 2)
    thread_count = 1 if state_bits < _MIN_PARALLEL_STATE_BITS else 0  # 0 is one for each core
    simulator = AerSimulator(noise_model=noise_model, max_parallel_threads=thread_count)

    def run_batches(batches: list[np.ndarray], shots: int) -> Iterator[Registers]:
        for rows in batches:
            if circuit.parameters:
                circuits, binds = [circuit], [dict(zip(circuit.parameters, rows.T, strict=True))]
            else:
                circuits, binds = [circuit] * len(rows), None
            # Aer repeats its shots for one seed, and shifts them by one for the next seed.
            seed = int(rng.integers(2**62))
            job = simulator.run(circuits, parameter_binds=binds, shots=shots, seed_simulator=seed)
            result = job.result()
            outcomes = [_expand_counts(result.data(row)["counts"]) for row in range(len(rows))]
            yield _split_registers(circuit, rng.permuted(np.array(outcomes), axis=1))

    return run_batches


def _expand_counts(counts: dict[str, int]) -> np.ndarray:
    return np.repeat([int(outcome, 16) for outcome in counts], list(counts.values()))


def _split_registers(circuit: QuantumCircuit, outcomes: np.ndarray) -> Registers:
    registers = {}
    for register in circuit.cregs:
        bits = [(outcomes & (1 << circuit.find_bit(bit).index)) != 0 for bit in register]
        registers[register.name] = BitArray.from_bool_array(np.stack(bits, -1), order="little")
    return registers
