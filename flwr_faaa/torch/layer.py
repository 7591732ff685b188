"""A quantum network as a `torch.nn.Module`."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from flwr_faaa.engine.base import Simulator
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.network import FastNetwork
from flwr_faaa.quantum.validation import ShapeError, validate_input_shape


class QuantumLayer(torch.nn.Module):
    """Maps inputs of shape (..., num_inputs) to outputs of shape (..., *output_shape).

    Outputs have the dtype and device of the inputs. One adjoint pass gives the gradients by the
    weights and, if they require one, by the inputs, whatever `qnn.input_gradients` is.

    Args:
        qnn: A `FastSamplerQNN` or `FastEstimatorQNN`.
        initial_weights: Shape (num_weights,). By default uniform in [-1, 1], as in
            `TorchConnector`, from PyTorch's generator.
        device: The device of `weight`.
        dtype: The dtype of `weight`; by default that of `initial_weights`, or PyTorch's default.

    Attributes:
        weight: The only parameter, in the order of `qnn.weight_params`.
    """

    def __init__(
        self,
        qnn: FastNetwork,
        initial_weights: ArrayLike | Tensor | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(qnn, FastNetwork):
            raise InputError(
                f"`qnn` must be a FastSamplerQNN or FastEstimatorQNN, not {type(qnn).__name__}."
            )
        self.qnn = qnn
        if initial_weights is None:
            weight = torch.empty(qnn.num_weights, device=device, dtype=dtype)
        else:
            weight = torch.as_tensor(initial_weights, device=device, dtype=dtype).detach().clone()
            weight = weight.to(_get_float_dtype(weight, torch.get_default_dtype()))
        self.weight = torch.nn.Parameter(weight)
        self._validate_weight(weight)
        if initial_weights is None:
            self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sample `weight` uniformly from [-1, 1]."""
        torch.nn.init.uniform_(self.weight, -1, 1)

    def extra_repr(self) -> str:
        qnn = self.qnn
        return (
            f"{type(qnn).__name__}, num_inputs={qnn.num_inputs}, num_weights={qnn.num_weights}, "
            f"output_shape={qnn.output_shape}"
        )

    def forward(self, inputs: Tensor | None = None) -> Tensor:
        """The network's outputs. Omit `inputs` if the circuit has no input parameters."""
        if torch.compiler.is_compiling():  # it would rewrite the engine's NumPy calls
            return torch.compiler.disable(self._compute_outputs)(inputs)
        return self._compute_outputs(inputs)

    def _compute_outputs(self, inputs: Tensor | None) -> Tensor:
        qnn, weight = self.qnn, self.weight
        if inputs is None:
            inputs = weight.new_empty(0)
        elif not isinstance(inputs, Tensor):
            raise InputError(f"`inputs` must be a tensor, not {type(inputs).__name__}.")
        validate_input_shape(inputs.shape, qnn.num_inputs)
        self._validate_weight(weight)
        batch_shape, output_shape = inputs.shape[:-1], qnn.output_shape
        is_flat = len(batch_shape) == len(output_shape) == 1
        rows = inputs if is_flat else inputs.reshape(math.prod(batch_shape), qnn.num_inputs)
        dtype = _get_float_dtype(rows, weight.dtype)
        if torch.is_grad_enabled() and (rows.requires_grad or weight.requires_grad):
            outputs = _SimulatorFunction.apply(rows, weight, qnn.simulator, dtype)
        else:
            arrays = _to_arrays(qnn.simulator, rows, weight)
            outputs = _to_tensor(qnn.simulator.compute_outputs(*arrays), rows.device, dtype)
        return outputs if is_flat else outputs.reshape(*batch_shape, *output_shape)

    def _validate_weight(self, weight: Tensor) -> None:
        if weight.shape != (self.qnn.num_weights,):
            raise ShapeError(
                f"The weights must have the shape ({self.qnn.num_weights},), "
                f"not {tuple(weight.shape)}."
            )


class _SimulatorFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, simulator: Simulator, dtype: torch.dtype
    ) -> Tensor:
        context.simulator = simulator
        context.save_for_backward(rows, weight)
        outputs, context.pullback = _compute_vjp(context, rows, weight)
        return _to_tensor(outputs, rows.device, dtype)

    @staticmethod
    def backward(context: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "QuantumLayer has no second derivatives: `create_graph` must be False."
            )
        rows, weight = context.saved_tensors
        # A pullback holds the final states. Release it now, because a loss kept for logging keeps
        # this context alive; another pass over a retained graph computes the states again.
        pullback = context.pullback or _compute_vjp(context, rows, weight)[1]
        context.pullback = None
        gradients = pullback(*_to_arrays(context.simulator, *output_gradients))
        input_gradient = None
        if context.needs_input_grad[0]:
            input_gradient, gradients = gradients
            input_gradient = _to_tensor(input_gradient, rows.device, rows.dtype)
        return input_gradient, _to_tensor(gradients, weight.device, weight.dtype), None, None


def _compute_vjp(context: Any, rows: Tensor, weight: Tensor) -> tuple[Any, Any]:
    simulator = context.simulator
    method = simulator.compute_input_vjp if context.needs_input_grad[0] else simulator.compute_vjp
    return method(*_to_arrays(simulator, rows, weight))


def _get_float_dtype(tensor: Tensor, default: torch.dtype) -> torch.dtype:
    if tensor.is_complex():
        raise InputError(f"Inputs and weights must be real, not {tensor.dtype}.")
    return tensor.dtype if tensor.is_floating_point() else default


def _to_arrays(simulator: Simulator, *tensors: Tensor) -> list[Any]:
    """Float64 arrays for `simulator`: on the GPU if the first tensor is there and it allows it."""
    first = tensors[0]
    if first.is_cuda and getattr(simulator, "accepts_device_arrays", False):
        return [tensor.detach().to(first.device, torch.float64) for tensor in tensors]
    # NumPy has no bfloat16; it converts the other dtypes with less overhead than PyTorch.
    tensors = tuple(t.float() if t.dtype is torch.bfloat16 else t for t in tensors)
    return [np.ascontiguousarray(tensor.numpy(force=True), float) for tensor in tensors]


def _to_tensor(array: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)
    return tensor.to(device, dtype)
