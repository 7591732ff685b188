"""From a back end's name to the back end, or to its sampler."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flwr_faaa.config.plugins import create_plugin
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends.base import ComputeBackend
from flwr_faaa.quantum.backends.options import (
    AER,
    EXACT,
    BackendOptions,
    check_backend_name,
    is_builtin,
)

if TYPE_CHECKING:
    from qiskit.primitives import BaseSamplerV2

    from flwr_faaa.quantum.backends.sampler import DeviceSampler


def create_backend(
    name: str, options: BackendOptions, seed: np.random.SeedSequence, ledger: Path
) -> ComputeBackend:
    """The back end called `name`.

    Args:
        name: One entry of `options.backends`.
        options: Shots, noise and budget. Of a list of error rates, the first applies.
        seed: Another for each client and round; see `open_sampler`.
        ledger: The directory in which a paid device records its jobs.
    """
    if not is_builtin(name):
        check_backend_name(name)
        plugin = create_plugin("backend", name, options.backend_options, ComputeBackend)
        if hasattr(plugin, "set_seed"):
            plugin.set_seed(seed)
        return plugin
    from flwr_faaa.quantum.backends.builtin import EngineBackend, SamplerBackend

    if name == EXACT and not any(options.get_error_rates()):
        return EngineBackend(options.get_shots(name), seed, options.device_options)
    from flwr_faaa.quantum.backends import simulated

    if name == EXACT:
        return simulated.UniformNoiseBackend(options, seed)
    sampler = _create_sampler(name, options, seed, ledger)
    if isinstance(sampler, simulated.FakeDeviceSampler):
        return simulated.FakeDeviceBackend(sampler, options)
    return SamplerBackend(sampler)


def open_sampler(
    backend: str, options: BackendOptions, seed: np.random.SeedSequence, ledger: Path
) -> BaseSamplerV2 | None:
    """A sampler of untranspiled, measured circuits, or None for `exact`.

    Give each client and round its own `seed`: it draws a simulator's shot noise, and tells one
    paid request from another. Only paid devices create and use the `ledger` directory.
    """
    return None if backend == EXACT else _create_sampler(backend, options, seed, ledger)


def check_backend(backend: str, options: BackendOptions, num_qubits: int) -> None:
    """Refuse a back end that is unknown, not installed or too small. No job is sent."""
    if backend == EXACT:
        return
    if not is_builtin(backend):
        create_backend(backend, options, np.random.SeedSequence(0), Path())
        return
    from flwr_faaa.quantum.backends.builtin import check_qubit_count

    check_qubit_count(
        _create_sampler(backend, options, np.random.SeedSequence(0), Path()), num_qubits
    )


def _create_sampler(
    backend: str, options: BackendOptions, seed: np.random.SeedSequence, ledger: Path
) -> DeviceSampler:
    check_backend_name(backend)
    if not is_builtin(backend):
        raise InputError(f"{backend} is a plugin, which has no sampler; use `create_backend`.")
    if backend == AER:
        from flwr_faaa.quantum.backends.simulated import AerSampler

        return AerSampler(backend, options, seed)
    if find_spec("qiskit_ibm_runtime") is None:
        raise InputError(f"{backend} needs IBM's runtime: pip install 'flwr-faaa[ibm]'")
    if backend.startswith("fake_"):
        from flwr_faaa.quantum.backends.simulated import FakeDeviceSampler

        return FakeDeviceSampler(backend, options, seed)
    from flwr_faaa.quantum.backends.ibm import IBMSampler

    return IBMSampler(backend, options, seed, ledger)
