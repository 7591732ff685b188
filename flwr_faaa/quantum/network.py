"""The base class of `FastSamplerQNN` and `FastEstimatorQNN`."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter
from qiskit_machine_learning.neural_networks import NeuralNetwork

from flwr_faaa.engine.base import Simulator
from flwr_faaa.engine.resources import require_memory
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.routes import Request
from flwr_faaa.quantum.validation import (
    ShapeError,
    to_float_array,
    validate_input_shape,
    validate_shots,
)


class FastNetwork(NeuralNetwork):
    """A `NeuralNetwork` that validates its arguments and delegates to a `Simulator`.

    Subclasses also inherit from a Qiskit network, and call `_set_request` in their constructor.
    """

    _REQUEST_ATTRIBUTES: tuple[str, ...] = (
        "gradient",
        "shots",
        "noise_model",
        "state_preparation_noise",
    )
    """Attributes that are also fields of the request. Assigning one recompiles the circuit."""

    noise_model: Any = None
    state_preparation_noise = True
    _request: Request
    _input_params: list[Parameter]
    _weight_params: list[Parameter]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "shots":
            validate_shots(value)
        super().__setattr__(name, value)
        if name in self._REQUEST_ATTRIBUTES and hasattr(self, "_request"):
            self._request = replace(self._request, **{name: value})
            self._clear_simulators()

    def __getstate__(self) -> dict[str, Any]:
        # Simulators cache states computed from the user's rows, which a stored model must not hold.
        return {name: value for name, value in vars(self).items() if not _is_simulator(name)}

    @cached_property
    def simulator(self) -> Simulator:
        """The compiled circuit. It takes flat float64 arrays and does not validate their shapes."""
        return self._create_simulator()

    @cached_property
    def weight_periods(self) -> np.ndarray:
        """The shift of each weight that leaves the circuit unchanged, or `np.inf` if none does."""
        from flwr_faaa.quantum.periods import compute_weight_periods

        request = self._request
        return compute_weight_periods(request.circuit, request.inputs, request.weights)

    def forward(self, input_data: ArrayLike | None, weights: ArrayLike | None) -> Any:
        """The outputs, of shape (..., *output_shape), for inputs of shape (..., num_inputs)."""
        rows, batch_shape = self._flatten_inputs(input_data)
        outputs = self.simulator.compute_outputs(rows, self._flatten_weights(weights))
        if (shape := batch_shape + self._output_shape) != outputs.shape:
            outputs = outputs.reshape(shape)
        return _to_sparse(outputs) if self._sparse else outputs

    def backward(self, input_data: ArrayLike | None, weights: ArrayLike | None) -> tuple[Any, Any]:
        """The Jacobians by the inputs and by the weights, each (..., *output_shape, parameters).

        The first is None unless `input_gradients` is set; either is None without such parameters.
        """
        rows, batch_shape = self._flatten_inputs(input_data)
        weights = self._flatten_weights(weights)
        input_count = self._num_inputs if self._input_gradients else 0
        if not (parameter_count := input_count + self._num_weights):
            return None, None
        shape = (*batch_shape, *self._output_shape, parameter_count)
        require_memory(16 * math.prod(shape), f"The Jacobian of {len(rows):,} rows")
        simulator = self._select_jacobian_simulator(parameter_count)
        jacobian = simulator.compute_jacobian(rows, weights, include_inputs=bool(input_count))
        parts = np.split(jacobian.reshape(shape), [input_count], axis=-1)
        convert = _to_sparse if self._sparse else np.ascontiguousarray
        by_inputs, by_weights = (convert(part) if part.shape[-1] else None for part in parts)
        return by_inputs, by_weights

    _forward, _backward = forward, backward

    def vjp(
        self, inputs: ArrayLike | None, weights: ArrayLike | None
    ) -> tuple[Any, Callable[[ArrayLike], np.ndarray]]:
        """The result of `forward`, and its pullback.

        The pullback maps a loss's gradient by the outputs, of their shape, to its gradient by the
        weights, of shape (num_weights,) and summed over the rows. Without shots it costs about two
        `forward` calls, whatever the numbers of weights and outputs.
        """
        rows, batch_shape = self._flatten_inputs(inputs)
        outputs, flat_pullback = self.simulator.compute_vjp(rows, self._flatten_weights(weights))
        shape, flat_shape = batch_shape + self._output_shape, outputs.shape

        def pullback(output_gradients: ArrayLike) -> np.ndarray:
            gradients = to_float_array(output_gradients)
            if gradients.shape != shape:
                raise ShapeError(
                    f"The output gradients must have the shape {shape}, not {gradients.shape}."
                )
            return flat_pullback(
                gradients if shape == flat_shape else gradients.reshape(flat_shape)
            )

        if shape != flat_shape:
            outputs = outputs.reshape(shape)
        return _to_sparse(outputs) if self._sparse else outputs, pullback

    @abstractmethod
    def _create_simulator(self) -> Simulator:
        """Compile `_request`."""

    def _select_jacobian_simulator(self, parameter_count: int) -> Simulator:
        return self.simulator

    def _set_request(self, request: Request) -> None:
        """Compile now, so that the constructor rejects a circuit that cannot run."""
        self._request = request
        self.simulator = self._create_simulator()

    def _clear_simulators(self) -> None:
        for name in [*filter(_is_simulator, vars(self))]:
            delattr(self, name)

    def _reparameterize_circuit(self, circuit: QuantumCircuit, *_: Any) -> QuantumCircuit:
        """Only validates the parameters: the stock renaming takes quadratic time."""
        listed, present = [*self._input_params, *self._weight_params], set(circuit.parameters)
        if len(listed) != len(present) or set(listed) != present:
            names = sorted(parameter.name for parameter in present.symmetric_difference(listed))
            raise InputError(
                "`input_params` and `weight_params` must together list each of the circuit's "
                f"{len(present)} parameters once; they list {len(listed)}"
                + (f", and differ in {', '.join(names[:5])}." if names else ".")
            )
        return circuit

    def _flatten_inputs(self, inputs: ArrayLike | None) -> tuple[np.ndarray, tuple[int, ...]]:
        """The inputs as a matrix, and their leading dimensions."""
        rows = to_float_array(inputs)
        if rows.ndim == 2 and rows.shape[1] == self._num_inputs:
            return rows, rows.shape[:1]
        validate_input_shape(rows.shape or (1,), self._num_inputs)
        batch_shape = rows.shape[:-1] or (1,)
        return rows.reshape(math.prod(batch_shape), self._num_inputs), batch_shape

    def _flatten_weights(self, weights: ArrayLike | None) -> np.ndarray:
        values = to_float_array(weights)
        if values.size != self._num_weights:
            raise ShapeError(f"The circuit has {self._num_weights} weights, not {values.size}.")
        return values.ravel()


def _is_simulator(attribute_name: str) -> bool:
    return attribute_name.endswith("simulator")


def _to_sparse(array: np.ndarray) -> Any:
    from sparse import COO

    return COO.from_numpy(array)
