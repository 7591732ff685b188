"""Back ends: the engine, Aer and IBM devices. Importing this package loads none of them."""

from flwr_faaa.quantum.backends.base import (
    CircuitRequest,
    ComputeBackend,
    Executable,
    Expectations,
    Probabilities,
    StateExecutable,
    States,
    compile_states,
)
from flwr_faaa.quantum.backends.cost import Cost, check_budget, estimate_cost
from flwr_faaa.quantum.backends.options import BackendOptions, is_paid
from flwr_faaa.quantum.backends.selection import check_backend, create_backend, open_sampler

__all__ = [
    "BackendOptions",
    "CircuitRequest",
    "ComputeBackend",
    "Cost",
    "Executable",
    "Expectations",
    "Probabilities",
    "StateExecutable",
    "States",
    "check_backend",
    "check_budget",
    "compile_states",
    "create_backend",
    "estimate_cost",
    "is_paid",
    "open_sampler",
]
