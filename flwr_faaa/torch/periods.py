"""The periods of a module's parameters, in the form that `FAAA` and `Uplink` take."""

import numpy as np
import torch
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import EstimatorQNN, SamplerQNN

from flwr_faaa.quantum.network import FastNetwork
from flwr_faaa.quantum.periods import compute_weight_periods
from flwr_faaa.torch.layer import QuantumLayer


def get_periods(module: torch.nn.Module) -> dict[str, np.ndarray | None]:
    """The `periods` argument of `FAAA` and `Uplink` for `module.state_dict()`, with the same keys.

    The weights of each `QuantumLayer` or `TorchConnector` get their circuit's periods, and all
    other entries None, which means linear. A parameter that several layers share is periodic only
    where they agree. For the legacy API, whose arrays have no names, pass `list(result.values())`.
    """
    periods: dict[int, np.ndarray] = {}
    for submodule in module.modules():
        for parameter in submodule.parameters(recurse=False):
            current = _get_parameter_periods(submodule, parameter)
            previous = periods.get(id(parameter), current)
            periods[id(parameter)] = np.where(current == previous, current, np.inf)
    periodic = {key: values for key, values in periods.items() if np.isfinite(values).any()}
    state = module.state_dict(keep_vars=True)
    return {name: periodic.get(id(tensor)) for name, tensor in state.items()}


def _get_parameter_periods(owner: torch.nn.Module, parameter: torch.Tensor) -> np.ndarray:
    if not isinstance(owner, QuantumLayer | TorchConnector) or parameter is not owner.weight:
        return np.array(np.inf)
    qnn = owner.qnn if isinstance(owner, QuantumLayer) else owner.neural_network
    if isinstance(qnn, FastNetwork):
        return qnn.weight_periods
    if isinstance(qnn, SamplerQNN | EstimatorQNN):
        return compute_weight_periods(qnn.circuit, qnn.input_params or [], qnn.weight_params or [])
    return np.array(np.inf)
