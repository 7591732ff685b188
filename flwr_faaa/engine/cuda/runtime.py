"""The GPU of this process: its memory, and launching kernels on it."""

import os
import tempfile
import time
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from flwr_faaa.engine.cuda.compilation import load_kernel
from flwr_faaa.engine.resources import format_size
from flwr_faaa.errors import InputError, JobFailedError

MEMORY_TIMEOUT_SECONDS = 120.0
"""How long a call waits for other processes to free GPU memory."""

_MIN_CAPABILITY = (7, 5)
_WORKSPACE_FRACTION = 1 / 8
_CACHE_FRACTION = 1 / 16
_RETAINED_FRACTION = 1 / 128  # up to this, a process does not ask how much memory is free


class GpuUnavailableError(InputError):
    """The extra, the driver or a GPU is missing."""


class Runtime:
    """The first visible GPU; `CUDA_VISIBLE_DEVICES` selects another.

    Processes share it without coordination: each call takes at most half of the free memory, and
    gives it back if the GPU is more than half full.
    """

    def __init__(self) -> None:
        if not (find_spec("cupy") and find_spec("numba_cuda_mlir")):
            raise GpuUnavailableError(
                "device = 'cuda' needs an extra: pip install 'flwr-faaa[cuda]'."
            )
        import cupy

        try:
            properties = cupy.cuda.runtime.getDeviceProperties(0)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            has_driver = "InsufficientDriver" not in str(error)
            cause = "found no usable GPU" if has_driver else "needs an NVIDIA driver for CUDA 13"
            raise GpuUnavailableError(f"device = 'cuda' {cause} ({error}).") from None
        self.name: str = properties["name"].decode()
        self.capability = (properties["major"], properties["minor"])
        if self.capability < _MIN_CAPABILITY:
            raise GpuUnavailableError(
                f"device = 'cuda' needs compute capability 7.5; {self.name} is older."
            )
        self.total_bytes: int = properties["totalGlobalMem"]
        self.max_shared_bytes: int = properties["sharedMemPerBlockOptin"]
        self.xp: Any = cupy
        """The array module."""
        self._pool = cupy.cuda.MemoryPool()
        self._kernels: dict[tuple[str, str], Any] = {}

    def launch_kernel(
        self,
        name: str,
        precision: str,
        grid: tuple[int, int],
        *arguments: tuple[Any, ...],
        shared_bytes: int = 0,
    ) -> None:
        """Queue a kernel on the current stream; `grid` is (blocks, threads per block)."""
        kernel = self._kernels.get((name, precision)) or self._load_kernel(name, precision)
        if grid[0]:
            kernel(grid[:1], grid[1:], (*chain(*arguments),), shared_mem=shared_bytes)

    def is_resident(self, array: Any) -> bool:
        """Whether `array` is in GPU memory, as opposed to being a NumPy array."""
        return not isinstance(array, np.ndarray)

    def to_device(self, array: Any) -> Any:
        """A NumPy array, or a CUDA array with `__dlpack__`, as C-contiguous float64 on the GPU."""
        if isinstance(array, np.ndarray):
            result = self.xp.empty(array.shape)
            result.set(array)
            return result
        if not isinstance(array, self.xp.ndarray):
            array = self.xp.from_dlpack(array)
        if array.device.id != 0:
            raise InputError(
                f"An array is on GPU {array.device.id}, and the engine uses GPU 0. "
                "Select the GPU with CUDA_VISIBLE_DEVICES."
            )
        return array.astype(np.float64, order="C", copy=False)

    def to_host(self, array: Any) -> np.ndarray:
        """`array` as a NumPy array. Waits for the kernels that compute it."""
        if isinstance(array, np.ndarray):
            return array
        return (array if isinstance(array, self.xp.ndarray) else self.to_device(array)).get()

    def get_workspace_bytes(self, requested_bytes: int) -> int:
        """How much of `requested_bytes` one call should allocate at a time."""
        if requested_bytes <= self.total_bytes * _RETAINED_FRACTION:
            return requested_bytes
        available = self.xp.cuda.runtime.memGetInfo()[0] + self._pool.free_bytes()
        return int(min(requested_bytes, self.total_bytes * _WORKSPACE_FRACTION, available / 2))

    def can_cache(self) -> bool:
        """Whether this process uses so little memory that it may keep more between calls."""
        return self._pool.used_bytes() <= self.total_bytes * _CACHE_FRACTION

    def run_with_memory[Result](
        self, compute: Callable[[], Result], evict: Callable[[], None]
    ) -> Result:
        """Call `compute`, again and again while the GPU is out of memory.

        Args:
            compute: Allocates from this process's pool.
            evict: Drops the caller's caches.
        """
        deadline, delay = time.monotonic() + MEMORY_TIMEOUT_SECONDS, 0.001
        while True:
            try:
                with self.xp.cuda.Device(0), self.xp.cuda.using_allocator(self._pool.malloc):
                    result = compute()
            except self.xp.cuda.memory.OutOfMemoryError:
                pass  # the traceback holds the arrays of `compute` until this block ends
            else:
                if self._should_release():
                    evict()
                    self._pool.free_all_blocks()
                return result
            evict()
            self._pool.free_all_blocks()
            if time.monotonic() > deadline:
                raise JobFailedError(
                    f"{self.name} had too little of its {format_size(self.total_bytes)} free for "
                    f"{MEMORY_TIMEOUT_SECONDS:g} s. Run fewer processes on it, or use fewer qubits."
                )
            time.sleep(delay := min(2 * delay, 1.0))

    def _should_release(self) -> bool:
        if self._pool.total_bytes() <= self.total_bytes * _RETAINED_FRACTION:
            return False
        return self.xp.cuda.runtime.memGetInfo()[0] < self.total_bytes / 2

    def _load_kernel(self, name: str, precision: str) -> Any:
        symbol, cubin = load_kernel(name, precision, self.capability)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "kernel.cubin")
            path.write_bytes(cubin)
            kernel = self.xp.RawModule(path=str(path)).get_function(symbol)
            kernel.max_dynamic_shared_size_bytes = self.max_shared_bytes - kernel.shared_size_bytes
        self._kernels[name, precision] = kernel
        return kernel


def get_runtime() -> Runtime:
    """This process's `Runtime`. Raises `GpuUnavailableError`, which says what is missing."""
    return _create_runtime(os.getpid())


@cache
def _create_runtime(_process_id: int) -> Runtime:
    return Runtime()
