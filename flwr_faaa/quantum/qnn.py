"""A drop-in replacement for Qiskit Machine Learning's `SamplerQNN`. Pickles name this module."""

import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.primitives import BaseSamplerV2
from qiskit_machine_learning.neural_networks import SamplerQNN

from flwr_faaa.engine.base import Device, DeviceOptions, Precision, Simulator
from flwr_faaa.quantum.network import FastNetwork
from flwr_faaa.quantum.parameter_shift import ShiftRule
from flwr_faaa.quantum.partial_interpret import PartialInterpretSimulator
from flwr_faaa.quantum.readout import InterpretError, Outputs, normalize_measurements
from flwr_faaa.quantum.routes import Request

Interpret = Callable[[int], int | tuple[int, ...]]


def _identity(outcome: int) -> int:
    return outcome


class FastSamplerQNN(FastNetwork, SamplerQNN):
    """`SamplerQNN` on a batched simulator with adjoint gradients.

    It takes the arguments of `SamplerQNN`, and those below. A `sampler` replaces the simulator.

    Args:
        shots: Return frequencies instead of probabilities, and take gradients by the
            parameter-shift rule on frequencies, as a device does. Each call samples anew.
        seed: Makes the sequence of samples reproducible.
        device: "cpu", "cuda", or "auto", which uses a GPU where that is faster.
        precision: "float64" or "float32", for states on a GPU. Results are always float64.
        noise_model: An Aer `NoiseModel`, simulated exactly on a density matrix (docs/noise.md).
        state_preparation_noise: Whether the gates that prepare amplitude inputs have errors.
    """

    _REQUEST_ATTRIBUTES = (*FastNetwork._REQUEST_ATTRIBUTES, "sampler")

    def __init__(
        self,
        *,
        circuit: QuantumCircuit,
        sampler: BaseSamplerV2 | None = None,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None,
        sparse: bool = False,
        interpret: Interpret | None = None,
        output_shape: int | tuple[int, ...] | None = None,
        gradient: Any = None,
        input_gradients: bool = False,
        pass_manager: Any = None,
        shots: int | None = None,
        seed: int | np.random.SeedSequence | None = None,
        device: Device = "auto",
        precision: Precision = "float64",
        noise_model: Any = None,
        state_preparation_noise: bool = True,
    ) -> None:
        self.shots = shots
        self.noise_model, self.state_preparation_noise = noise_model, state_preparation_noise
        if sampler is not None and seed is not None:
            warnings.warn("`seed` does not reach a sampler; seed the sampler.", stacklevel=2)
        super().__init__(
            circuit=circuit,
            sampler=sampler,
            input_params=input_params,
            weight_params=weight_params,
            sparse=sparse,
            interpret=interpret,
            output_shape=output_shape,
            gradient=gradient,
            input_gradients=input_gradients,
        )
        self._set_request(
            Request(
                normalize_measurements(circuit),
                self._input_params,
                self._weight_params,
                sampler,
                gradient,
                pass_manager,
                shots,
                np.random.default_rng(seed),
                DeviceOptions(device, precision),
                noise_model,
                state_preparation_noise,
            )
        )

    def set_interpret(
        self,
        interpret: Interpret | None = None,
        output_shape: int | tuple[int, ...] | None = None,
    ) -> None:
        super().set_interpret(interpret, output_shape)
        self._interpret = interpret or _identity  # the stock lambda cannot be pickled
        self._output_shape = tuple(self._validate_output_shape(self._output_shape))
        self._outputs = Outputs(interpret, self._output_shape)
        self._clear_simulators()

    def _create_simulator(self) -> Simulator:
        try:
            return self._request.create_simulator(self._outputs)
        except InterpretError:
            pass
        return PartialInterpretSimulator(self._request, self._outputs)

    def _select_jacobian_simulator(self, parameter_count: int) -> Simulator:
        # The adjoint method takes a pass for each output, the shift rule two for each parameter.
        if (
            self._outputs.size <= 2 * parameter_count
            or self._request.noise_model is not None
            or isinstance(self.simulator, ShiftRule | PartialInterpretSimulator)
        ):
            return self.simulator
        return self._shift_simulator

    @cached_property
    def _shift_simulator(self) -> ShiftRule:
        return self._request.create_shift_rule(self._outputs)
