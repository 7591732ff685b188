"""The built-in back ends: the engine, and any `DeviceSampler`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from flwr_faaa.engine.base import DEFAULT_DEVICE_OPTIONS, DeviceOptions
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends.base import (
    CircuitRequest,
    Executable,
    Expectations,
    StateExecutable,
    States,
)
from flwr_faaa.quantum.backends.options import is_paid
from flwr_faaa.quantum.expectations import create_estimator
from flwr_faaa.quantum.readout import Outputs, normalize_measurements
from flwr_faaa.quantum.routes import Request
from flwr_faaa.quantum.states import StatevectorEvaluator

if TYPE_CHECKING:
    from flwr_faaa.quantum.backends.sampler import DeviceSampler


class EngineBackend:
    """The engine: exact outputs with adjoint gradients, or `shots` draws with the shift rule."""

    is_paid = False
    is_reusable = True

    def __init__(
        self,
        shots: int | None = None,
        seed: int | np.random.SeedSequence | None = None,
        device_options: DeviceOptions = DEFAULT_DEVICE_OPTIONS,
    ) -> None:
        self.shots = shots
        self.device_options = replace(device_options, gpu_log=set())
        self._rng = np.random.default_rng(seed)

    @property
    def gpu_name(self) -> str | None:
        """The GPU that has run any of this back end's circuits so far."""
        return min(self.device_options.gpu_log or (), default=None)

    def set_seed(self, seed: np.random.SeedSequence) -> None:
        """Restart the shot noise of all compiled circuits."""
        reseed_generator(self._rng, seed)

    def check_support(self, request: CircuitRequest) -> None:
        if isinstance(request.measurement, States):
            self.compile_states(request)
        else:
            self.compile_circuit(request)

    def compile_circuit(self, request: CircuitRequest) -> Executable:
        return compile_request(request, self.shots, self._rng, device_options=self.device_options)

    def compile_states(self, request: CircuitRequest) -> StateExecutable:
        if self.shots is not None:
            raise InputError(f"Statevectors are exact, so shots = {self.shots} cannot apply.")
        return StatevectorEvaluator(
            request.circuit, request.input_params, request.weight_params, self.device_options
        )


class SamplerBackend:
    """Aer, a device snapshot or an IBM device, with gradients by the shift rule."""

    def __init__(self, sampler: "DeviceSampler") -> None:
        self.shots = sampler.default_shots
        self.is_paid = is_paid(sampler.name)
        self._sampler = sampler

    def check_support(self, request: CircuitRequest) -> None:
        if isinstance(request.measurement, States):
            raise InputError(f"{self._sampler.name} gives no statevectors; use backend=exact.")
        check_qubit_count(self._sampler, request.circuit.num_qubits)

    def compile_circuit(self, request: CircuitRequest) -> Executable:
        self.check_support(request)
        return compile_request(request, self.shots, np.random.default_rng(0), sampler=self._sampler)


def reseed_generator(rng: np.random.Generator, seed: np.random.SeedSequence) -> None:
    """Restart `rng` in place, for every object that holds it."""
    rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def check_qubit_count(sampler: "DeviceSampler", num_qubits: int) -> None:
    """Raise `InputError` if the device behind `sampler` has fewer than `num_qubits` qubits."""
    if num_qubits > sampler.num_qubits:
        raise InputError(
            f"The circuit has {num_qubits} qubits and {sampler.name} has {sampler.num_qubits}. "
            "Use fewer qubits or a larger device."
        )


def compile_request(
    request: CircuitRequest, shots: int | None, rng: np.random.Generator, **fields: Any
) -> Executable:
    """Compile probabilities or expectation values; `fields` are further fields of `Request`."""
    circuit, measurement = request.circuit, request.measurement
    if isinstance(measurement, States):
        raise InputError("Only `compile_states` gives statevectors, and only without noise.")
    config = Request(
        circuit, request.input_params, request.weight_params, None, None, None, shots, rng
    )
    config = replace(config, **fields)
    if isinstance(measurement, Expectations):
        return create_estimator(config, measurement.observables)
    outputs = Outputs(measurement.interpret, measurement.get_output_shape(circuit))
    return replace(config, circuit=normalize_measurements(circuit)).create_simulator(outputs)
