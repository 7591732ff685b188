"""A drop-in replacement for Qiskit Machine Learning's `EstimatorQNN`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit.primitives import BaseEstimatorV2
from qiskit.quantum_info import SparseObservable, SparsePauliOp
from qiskit.quantum_info.operators.base_operator import BaseOperator
from qiskit_machine_learning.neural_networks import EstimatorQNN

from flwr_faaa.engine.base import Device, DeviceOptions, Precision, Simulator
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.estimator_primitive import create_primitive_simulator
from flwr_faaa.quantum.expectations import create_estimator
from flwr_faaa.quantum.network import FastNetwork
from flwr_faaa.quantum.routes import Request


class FastEstimatorQNN(FastNetwork, EstimatorQNN):
    """`EstimatorQNN` on a batched simulator with adjoint gradients.

    It takes the arguments of `EstimatorQNN`, and those below. Results are exact by default, as with
    the stock estimator. An `estimator` replaces the simulator, and receives `default_precision`.

    Args:
        observables: One output for each: a Hermitian operator such as a `SparsePauliOp`, or a
            label such as "IZ". The default is Z on every qubit. The layout of a transpiled circuit
            is applied to observables that are narrower than it.
        shots: Measure each group of qubit-wise commuting terms this many times, and take gradients
            by the parameter-shift rule. An `estimator` receives the precision 1/√shots.
        seed: Makes the sequence of samples reproducible.
        device: "cpu", "cuda", or "auto", which uses a GPU where that is faster.
        precision: "float64" or "float32", for states on a GPU. Results are always float64.
        noise_model: An Aer `NoiseModel`, simulated exactly on a density matrix (docs/noise.md).
        state_preparation_noise: Whether the gates that prepare amplitude inputs have errors.
    """

    def __init__(
        self,
        *,
        circuit: QuantumCircuit,
        estimator: BaseEstimatorV2 | None = None,
        observables: Any = None,
        input_params: Sequence[Parameter] | None = None,
        weight_params: Sequence[Parameter] | None = None,
        gradient: Any = None,
        input_gradients: bool = False,
        default_precision: float = 0.015625,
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
        if estimator is not None and seed is not None:
            warnings.warn("`seed` does not reach an estimator; seed the estimator.", stacklevel=2)
        super().__init__(
            circuit=circuit,
            estimator=estimator,
            observables=_list_observables(observables, circuit),
            input_params=input_params,
            weight_params=weight_params,
            gradient=gradient,
            input_gradients=input_gradients,
            default_precision=default_precision,
        )
        self._user_estimator = estimator
        self._set_request(
            Request(
                circuit.copy(),
                self._input_params,
                self._weight_params,
                None,
                gradient,
                pass_manager if circuit.layout is None else None,
                shots,
                np.random.default_rng(seed),
                DeviceOptions(device, precision),
                noise_model,
                state_preparation_noise,
            )
        )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "estimator":
            self._user_estimator = value
            self._clear_simulators()

    def _create_simulator(self) -> Simulator:
        request = self._request
        widths = [getattr(observable, "num_qubits", 0) or 0 for observable in self._observables]
        if request.pass_manager is not None and max(widths) > request.circuit.num_qubits:
            # The observables act on the physical qubits, so only the transpiled circuit fits them.
            circuit = request.pass_manager.run(request.circuit)
            request = replace(request, circuit=circuit, pass_manager=None)
        if self._user_estimator is None and request.gradient is None:
            return create_estimator(request, self._observables)
        if request.noise_model is not None:
            raise InputError(
                "`noise_model` does not reach an `estimator` or a `gradient`. Leave them out, or "
                "give the noise model to Aer's estimator."
            )
        precision = self._default_precision if request.shots is None else request.shots**-0.5
        return create_primitive_simulator(
            request, self._observables, self._user_estimator, precision
        )


def _list_observables(observables: Any, circuit: QuantumCircuit) -> Sequence[Any]:
    if observables is None:
        # The stock default ignores the layout, and so measures the wrong physical qubits.
        layout = circuit.layout
        qubits = layout.final_index_layout() if layout else range(circuit.num_qubits)
        terms = [("Z" * len(qubits), qubits, 1.0)]
        return (SparsePauliOp.from_sparse_list(terms, circuit.num_qubits),)
    if isinstance(observables, BaseOperator | SparseObservable | Mapping | str):
        return (observables,)
    if not (observables := list(observables)):
        raise InputError("`observables` is empty.")
    return observables
