"""Runs the CUDA kernels' Python source on the CPU, with a coroutine for each thread.

Array indices are bounds-checked, and uninitialized memory holds NaN.
"""

import importlib.util
import sys
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from greenlet import getcurrent, greenlet

from flwr_faaa.engine.cuda.runtime import Runtime


class EmulatedCuda:
    """The part of `numba_cuda_mlir.cuda` that the kernels use."""

    def __init__(self):
        self.threadIdx, self.blockIdx, self.blockDim = (SimpleNamespace(x=0) for _ in range(3))
        self.local = SimpleNamespace(array=lambda size, dtype: np.zeros(size, dtype))
        self.shared = SimpleNamespace(array=lambda size, dtype: self.shared_memory)

    @staticmethod
    def jit(**options):
        return lambda function: function

    @staticmethod
    def popc(value):
        return int(value).bit_count()

    def syncthreads(self):
        getcurrent().parent.switch()

    def syncthreads_and(self, value):
        return all(self._exchange(value))

    def shfl_xor_sync(self, mask, value, lane_mask):
        return self._exchange(value)[self.threadIdx.x ^ lane_mask]

    def _exchange(self, value):
        self._posted[self.threadIdx.x] = value
        self.syncthreads()
        return self._published

    def run_block(self, kernel, arguments):
        threads = [greenlet(lambda: kernel(*arguments)) for _ in range(self.blockDim.x)]
        while not threads[0].dead:
            self._posted = [None] * len(threads)
            for self.threadIdx.x, thread in enumerate(threads):
                thread.switch()
            self._published = self._posted
            assert len({thread.dead for thread in threads}) == 1, "threads diverge at a barrier"


@cache
def load_kernel_module():
    cuda = EmulatedCuda()
    loops = SimpleNamespace(unroll=lambda items, count=None: items, nounroll=lambda items: items)
    modules = {
        "numba_cuda_mlir": SimpleNamespace(cuda=cuda),
        "numba_cuda_mlir.cuda.experimental": loops,
    }
    spec = importlib.util.find_spec("flwr_faaa.engine.cuda.kernels")
    module = importlib.util.module_from_spec(spec)
    with patch.dict(sys.modules, modules):
        spec.loader.exec_module(module)
    return module


class PoisoningNumpy:
    def __getattr__(self, name):
        return getattr(np, name)

    @staticmethod
    def empty(shape, dtype=float):
        return np.full(shape, np.nan, dtype)


class EmulatedRuntime(Runtime):
    name = "emulated GPU"
    capability = (9, 0)
    total_bytes = 1 << 30
    max_shared_bytes = 1 << 13
    xp = PoisoningNumpy()

    def __init__(self):
        self.launched = []

    def launch_kernel(self, name, precision, grid, *arguments, shared_bytes=0):
        module = load_kernel_module()
        cuda, kernel = module.cuda, module.get_kernels(precision)[name]
        arguments = [structure._make(to_pointers(structure, precision)) for structure in arguments]
        self.launched.append(name)
        cuda.blockDim.x = grid[1]
        for cuda.blockIdx.x in range(grid[0]):
            cuda.shared_memory = self.xp.empty(
                shared_bytes // np.dtype(precision).itemsize, precision
            )
            with np.errstate(all="ignore"):
                cuda.run_block(kernel, arguments)

    def to_device(self, array):
        return array.copy()

    def get_workspace_bytes(self, requested_bytes):
        return requested_bytes

    def can_cache(self):
        return True

    def run_with_memory(self, compute, evict):
        return compute()


def to_pointers(structure, precision):
    """The fields, checked against their annotations, with arrays as flat views."""
    for value, annotation in zip(structure, type(structure).__annotations__.values(), strict=True):
        if annotation is int:
            assert type(value) is int
            yield value
            continue
        [dtype] = annotation.__metadata__
        assert not value.size or value.dtype == (precision if dtype == "precision" else dtype)
        assert value.flags.c_contiguous
        yield value.reshape(-1)
