"""Reductions on the GPU, and the readouts that are built from them."""

from typing import Any, Protocol

import numpy as np

from flwr_faaa.engine.cuda.arguments import (
    WARP_BITS,
    Indices,
    Ranges,
    SeedBuffers,
    StateBuffers,
    Teams,
    Terms,
)
from flwr_faaa.engine.cuda.runtime import Runtime
from flwr_faaa.engine.ir.readout import BinReadout, PauliReadout

_BLOCK_THREADS = 128
_MIN_PART_BITS = 8  # values that one team sums
_MAX_PART_COUNT_BITS = 13  # enough teams for one row to fill a GPU


def compute_grid(thread_count: int) -> tuple[int, int]:
    """A launch grid with at least `thread_count` threads."""
    return -(-thread_count // _BLOCK_THREADS), _BLOCK_THREADS


def _get_part_size(index_bits: int) -> int:
    return 1 << min(index_bits, max(_MIN_PART_BITS, index_bits - _MAX_PART_COUNT_BITS))


def _get_lane_bits(mean_length: float) -> int:
    return min(WARP_BITS, int(mean_length // 8).bit_length())


class RangeSum:
    """Sums the ranges between consecutive `starts` in each row of an array."""

    def __init__(self, runtime: Runtime, starts: Any) -> None:
        self.sum_count = len(starts) - 1
        self._runtime, self._starts = runtime, runtime.xp.asarray(starts, np.int64)
        self._lane_bits = _get_lane_bits(starts[-1] / self.sum_count)

    def sum_values(self, source: Any, row_count: int, row_stride: int, stride: int = 1) -> Any:
        """Shape (rows, ranges), in float64; see `Ranges`."""
        return self.run_kernel("sum_ranges", source, row_count, (row_stride, stride))

    def run_kernel(
        self, name: str, source: Any, row_count: int, strides: tuple[int, int], *arguments: Any
    ) -> Any:
        """`sum_values` with the kernel `name`, which takes further `arguments`."""
        sums = self._runtime.xp.empty((row_count, self.sum_count))
        teams = Teams(sums, row_count, self.sum_count, self._lane_bits)
        ranges = Ranges(source, self._starts, *strides)
        precision = "float64" if source.itemsize == 8 else "float32"
        grid = compute_grid(sums.size << self._lane_bits)
        self._runtime.launch_kernel(name, precision, grid, teams, ranges, *arguments)
        return sums


class BinnedSquares:
    """Sums the squares of entries `indices[k]` of each row into output `bins[k]`."""

    def __init__(
        self, runtime: Runtime, indices: np.ndarray | None, bins: np.ndarray, output_count: int
    ) -> None:
        order = np.argsort(bins.astype(np.min_scalar_type(output_count)), kind="stable")
        self._order = Indices(
            runtime.xp.asarray(order if indices is None else indices[order], np.int32)
        )
        # Large bins are summed in parts, so that even one row has many teams.
        sizes, part_size = (
            np.bincount(bins, minlength=output_count),
            _get_part_size(len(bins).bit_length() - 1),
        )
        part_counts = np.maximum(-(-sizes // part_size), 1)
        first_parts, first_entries = (np.append(0, np.cumsum(c)) for c in (part_counts, sizes))
        starts = np.repeat(first_entries[:-1] - first_parts[:-1] * part_size, part_counts)
        starts += np.arange(len(starts)) * part_size
        self._parts = RangeSum(runtime, np.append(starts, len(bins)))
        self._totals = RangeSum(runtime, first_parts) if len(starts) > output_count else None
        self.row_bytes = 8 * (len(starts) + output_count)

    def sum_squares(self, source: Any, entry_size: int) -> Any:
        """Shape (rows, outputs). An entry is `entry_size` adjacent values of `source`."""
        strides = (source.shape[1], entry_size)
        sums = self._parts.run_kernel("sum_squares", source, len(source), strides, self._order)
        return self._totals.sum_values(sums, *sums.shape) if self._totals else sums


class DeviceReadout(Protocol):
    row_bytes: int
    """The memory that `compute_outputs` allocates for each row."""

    def compute_outputs(self, buffers: StateBuffers) -> Any:
        """Shape (rows, outputs)."""

    def seed_adjoint(self, buffers: StateBuffers, seed: SeedBuffers) -> None:
        """Write `seed.adjoint_states`."""


class DeviceBins:
    """A `BinReadout` on the GPU."""

    def __init__(
        self, runtime: Runtime, precision: str, readout: BinReadout, index_bits: int
    ) -> None:
        self._runtime, self._precision = runtime, precision
        self._squares = BinnedSquares(runtime, None, readout.bins, readout.output_count)
        padding = (0, max(0, (1 << min(index_bits, WARP_BITS)) - len(readout.bins)))
        self._bins = Indices(runtime.xp.asarray(np.pad(readout.bins.astype(np.int32), padding)))
        self.row_bytes = self._squares.row_bytes

    def compute_outputs(self, buffers: StateBuffers) -> Any:
        return self._squares.sum_squares(buffers.states, 1 << buffers.imaginary_bits)

    def seed_adjoint(self, buffers: StateBuffers, seed: SeedBuffers) -> None:
        name, grid = "seed_from_probabilities", compute_grid(buffers.states.size)
        self._runtime.launch_kernel(name, self._precision, grid, buffers, seed, self._bins)


class DeviceTerms:
    """A `PauliReadout` on the GPU."""

    def __init__(
        self, runtime: Runtime, precision: str, readout: PauliReadout, index_bits: int
    ) -> None:
        self._runtime, self._precision = runtime, precision
        # A term of weight zero for each output carries a NaN in the state to every output.
        terms = readout.terms.tolist()
        empty_outputs = set(range(readout.output_count)).difference(term[3] for term in terms)
        terms = sorted(
            terms + [(0, 0, 0.0, output) for output in empty_outputs], key=lambda t: t[3]
        )
        masks = [(x, z, output) for x, z, _, output in terms]
        coefficients = runtime.xp.asarray([term[2] for term in terms])
        self._terms = Terms(runtime.xp.asarray(masks, np.int64), coefficients, len(terms))
        part_size = _get_part_size(index_bits)
        part_count = (1 << index_bits) // part_size
        self._lane_bits, self._sum_count = _get_lane_bits(part_size), len(terms) * part_count
        starts = np.searchsorted([term[3] for term in terms], range(readout.output_count + 1))
        self._totals = RangeSum(runtime, starts * part_count)
        self.row_bytes = 8 * (self._sum_count + readout.output_count)

    def compute_outputs(self, buffers: StateBuffers) -> Any:
        sums = self._runtime.xp.empty((buffers.row_count, self._sum_count))
        teams = Teams(sums, len(sums), self._sum_count, self._lane_bits)
        grid = compute_grid(sums.size << self._lane_bits)
        self._runtime.launch_kernel("sum_terms", self._precision, grid, teams, buffers, self._terms)
        return self._totals.sum_values(sums, *sums.shape)

    def seed_adjoint(self, buffers: StateBuffers, seed: SeedBuffers) -> None:
        name, grid = "seed_from_expectations", compute_grid(buffers.states.size)
        self._runtime.launch_kernel(name, self._precision, grid, buffers, seed, self._terms)
