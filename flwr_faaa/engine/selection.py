"""Chooses the device that runs a program."""

import os
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from flwr_faaa.engine.base import DeviceOptions, InputPullback, Pullback, StatevectorSimulator
from flwr_faaa.engine.ir.program import Program
from flwr_faaa.engine.ir.readout import Readout
from flwr_faaa.errors import InputError

if TYPE_CHECKING:
    from flwr_faaa.engine.cuda.runtime import Runtime

MIN_GPU_COST = 1 << 25
"""`auto` uses the GPU from this many rows × values per state × rotations."""

MEASURED_CAPABILITIES: tuple[tuple[int, int], ...] = ()
"""`auto` chooses only GPUs of a compute capability on which the engine has been timed."""


def create_simulator(
    program: Program, readout: Readout | None, options: DeviceOptions
) -> StatevectorSimulator:
    """A simulator of `program`. Without a `readout`, it only computes states."""
    if options.device == "cuda":
        from flwr_faaa.engine.cuda.runtime import get_runtime

        return _create_gpu_simulator(program, readout, options, get_runtime())
    if options.device == "auto" and MEASURED_CAPABILITIES and _has_gpu_software():
        return _AutoSimulator(program, readout, options)
    return _create_cpu_simulator(program, readout)


def _has_gpu_software() -> bool:
    """False if there can be no GPU. Unlike opening one, this takes no time."""
    from ctypes import CDLL

    with suppress(OSError):
        return bool(find_spec("cupy") and CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1"))
    return False


def _create_cpu_simulator(program: Program, readout: Readout | None) -> StatevectorSimulator:
    from flwr_faaa.engine.cpu.simulator import CpuSimulator

    return CpuSimulator(program, readout)


def _create_gpu_simulator(
    program: Program, readout: Readout | None, options: DeviceOptions, runtime: "Runtime"
) -> StatevectorSimulator:
    from flwr_faaa.engine.cuda.simulator import CudaSimulator

    simulator = CudaSimulator(program, readout, options.precision, runtime)
    if options.gpu_log is not None:
        options.gpu_log.add(runtime.name)
    return simulator


class _AutoSimulator:
    """Sends large batches to the GPU. The choice depends on shapes alone, so runs repeat."""

    def __init__(self, program: Program, readout: Readout | None, options: DeviceOptions) -> None:
        self._program, self._readout, self._options = program, readout, options
        self._cpu = _create_cpu_simulator(program, readout)
        rotation_count = len(program.rotations) - program.encoding_length or len(program.rotations)
        self._row_cost = rotation_count << program.index_bits

    @property
    def accepts_device_arrays(self) -> bool:
        return self._gpu is not None

    def compute_outputs(self, inputs: Any, weights: Any) -> Any:
        return self._select(inputs, weights).compute_outputs(inputs, weights)

    def compute_vjp(self, inputs: Any, weights: Any) -> tuple[Any, Pullback]:
        return self._select(inputs, weights).compute_vjp(inputs, weights)

    def compute_input_vjp(self, inputs: Any, weights: Any) -> tuple[Any, InputPullback]:
        return self._select(inputs, weights).compute_input_vjp(inputs, weights)

    def compute_jacobian(self, inputs: Any, weights: Any, *, include_inputs: bool) -> Any:
        simulator = self._select(inputs, weights)
        return simulator.compute_jacobian(inputs, weights, include_inputs=include_inputs)

    def compute_row_vjp(self, inputs: Any, weights: Any, output_gradients: Any) -> Any:
        return self._select(inputs, weights).compute_row_vjp(inputs, weights, output_gradients)

    def compute_stored_states(self, inputs: Any, weights: Any) -> Any:
        return self._select(inputs, weights).compute_stored_states(inputs, weights)

    def _select(self, inputs: Any, weights: Any) -> StatevectorSimulator:
        is_on_host = isinstance(inputs, np.ndarray) and isinstance(weights, np.ndarray)
        if is_on_host and len(inputs) * self._row_cost < MIN_GPU_COST:
            return self._cpu
        return self._gpu or self._cpu

    @cached_property
    def _gpu(self) -> StatevectorSimulator | None:
        from flwr_faaa.engine.cuda.runtime import get_runtime

        with suppress(InputError):  # there is no GPU, or the state does not fit it
            if (runtime := get_runtime()).capability in MEASURED_CAPABILITIES:
                return _create_gpu_simulator(self._program, self._readout, self._options, runtime)
        return None
