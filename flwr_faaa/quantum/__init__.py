"""Quantum networks and kernels for Qiskit Machine Learning, on a batched simulator."""

# ruff: noqa: F401
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flwr_faaa.quantum.estimator_qnn import FastEstimatorQNN
    from flwr_faaa.quantum.kernel import FastFidelityKernel
    from flwr_faaa.quantum.qnn import FastSamplerQNN
    from flwr_faaa.quantum.states import statevectors

# Lazy, so that parsing the settings imports neither Qiskit nor Numba.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "estimator_qnn": ["FastEstimatorQNN"],
        "kernel": ["FastFidelityKernel"],
        "qnn": ["FastSamplerQNN"],
        "states": ["statevectors"],
    },
)
