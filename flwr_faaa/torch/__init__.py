"""Quantum layers for PyTorch. Requires the `torch` extra."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'flwr_faaa.torch requires PyTorch: pip install "flwr-faaa[torch]"', name="torch"
    )

from flwr_faaa.torch.layer import QuantumLayer
from flwr_faaa.torch.periods import get_periods

__all__ = ["QuantumLayer", "get_periods"]
