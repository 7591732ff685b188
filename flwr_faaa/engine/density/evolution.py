"""Runs the kernels on batches of states, in threads. Results do not depend on the threads."""

import threading
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from flwr_faaa.engine import resources
from flwr_faaa.engine.cpu.simd import LANES
from flwr_faaa.engine.density import kernel
from flwr_faaa.engine.density.kernel import KernelBuffers, KernelPass
from flwr_faaa.engine.density.program import DensityProgram

_JOB_COST = 1 << 20  # values processed; enough to outweigh waking a thread
_MAX_JOB_COST = 1 << 29  # so that an interrupt is seen within a second
_THREAD_BYTES = 1 << 30  # the workspaces of all threads together, beyond the first
_MAX_RETAINED_BYTES = 64 << 20
_NO_MATRIX = np.empty((0, 0))

_thread_state = threading.local()


class StateBatch(NamedTuple):
    """States that are stored as the components `indices`. `owner` keeps the `addresses` valid."""

    addresses: np.ndarray
    indices: np.ndarray
    owner: object

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, indices: np.ndarray) -> "StateBatch":
        """One state for each row of `matrix`."""
        matrix = np.ascontiguousarray(matrix)
        return cls(matrix.ctypes.data + 8 * len(indices) * np.arange(len(matrix)), indices, matrix)


class Evolution:
    """The steps of `program` from `start` to `stop`, as a linear map of states."""

    def __init__(self, program: DensityProgram, start: int, stop: int) -> None:
        self._program = program.kernel_program
        steps, length = self._program.steps[start:stop], 4**program.qubit_count
        self.depends_on_input = bool(steps["depends_on_input"].any())
        self._cost = length + int(steps["target_length"].sum())
        segment_length = kernel.choose_segment_length(stop - start, length)
        factor_count = int((steps["product"] - steps["first_factor"]).max(initial=0))
        self._passes = [
            KernelPass(mode, start, stop, length, segment_length, factor_count) for mode in range(3)
        ]
        self._qubit_count = program.qubit_count

    def evolve_states(
        self, angles: np.ndarray, states: StateBatch, indices: np.ndarray, *, adjoint: bool = False
    ) -> np.ndarray:
        """The components `indices` of the evolved `states`; `adjoint` evolves observables back."""
        targets = np.empty((len(states.addresses), len(indices)))
        buffers = KernelBuffers(
            angles, states.addresses, states.indices, indices, targets, *[_NO_MATRIX] * 3
        )
        self._run_kernel(kernel.MODE_EVOLVE_ADJOINT if adjoint else kernel.MODE_EVOLVE, buffers)
        return targets

    def differentiate_states(
        self,
        angles: np.ndarray,
        states: StateBatch,
        indices: np.ndarray,
        gradients: np.ndarray,
        *,
        include_states: bool = False,
    ) -> KernelBuffers:
        """Backpropagate `gradients` by the result of `evolve_states`, and return the buffers."""
        count = len(states.addresses)
        buffers = KernelBuffers(
            angles,
            states.addresses,
            states.indices,
            indices,
            targets=np.empty((count, len(indices))),
            target_gradients=np.ascontiguousarray(gradients),
            angle_gradients=np.zeros((count, angles.shape[1])),
            source_gradients=np.empty((count, include_states * len(states.indices))),
        )
        self._run_kernel(kernel.MODE_DIFFERENTIATE, buffers)
        return buffers

    def _run_kernel(self, mode: int, buffers: KernelBuffers) -> None:
        run_pass, kernel_pass = kernel.get_evolution_kernel(), self._passes[mode]
        size = kernel.get_workspace_size(self._program, kernel_pass)
        purpose = f"A noisy gradient on {self._qubit_count} qubits"
        resources.require_memory(8 * size, purpose)

        def run_job(first: int, stop: int) -> None:
            run_pass(self._program, kernel_pass, buffers, _get_workspace(size), first, stop)

        cost = self._cost * (4 if mode == kernel.MODE_DIFFERENTIATE else 1)
        _run_jobs(run_job, len(buffers.addresses), cost, 1 + _THREAD_BYTES // (8 * size))


def compute_inner_products(states: StateBatch, vectors: np.ndarray) -> np.ndarray:
    """Shape (states, vectors). The stored length must be a multiple of `LANES`."""
    contract, products = (
        kernel.get_contraction_kernel(),
        np.zeros((len(states.addresses), len(vectors))),
    )

    def run_job(first: int, stop: int) -> None:
        contract(states.addresses, vectors, products, False, first, stop)

    _run_jobs(run_job, len(products), vectors.size // 2)
    return products


def add_combinations(states: StateBatch, coefficients: np.ndarray, sums: np.ndarray) -> None:
    """Add Σᵣ coefficients[r, k] · states[r] to each `sums[k]`."""
    contract, coefficients = kernel.get_contraction_kernel(), np.ascontiguousarray(coefficients)

    def run_job(first: int, stop: int) -> None:
        contract(states.addresses, sums, coefficients, True, LANES * first, LANES * stop)

    _run_jobs(run_job, sums.shape[1] // LANES, LANES * coefficients.size // 2)


def _run_jobs(
    run_job: Callable[[int, int], None], count: int, item_cost: int, max_threads: int = 1 << 30
) -> None:
    """Call `run_job(first, stop)` on ranges that cover `count` items."""
    cost = count * item_cost
    if cost < 2 * _JOB_COST:
        return run_job(0, count)
    thread_count = min(resources.get_thread_count(), max_threads, cost // _JOB_COST)
    job_count = min(count, thread_count * (1 + cost // (thread_count * _MAX_JOB_COST)))

    def run_range(bounds: tuple[int, int]) -> bool:
        run_job(*bounds)
        return True

    bounds = [count * job // job_count for job in range(job_count + 1)]
    resources.run_in_threads(run_range, [*pairwise(bounds)], thread_count)
    return None


def _get_workspace(size: int) -> np.ndarray:
    """This thread's workspace. It is kept, since page faults can cost as much as the gates."""
    workspace = getattr(_thread_state, "workspace", _NO_MATRIX)
    if len(workspace) < size:
        workspace = np.empty(size)
        if workspace.nbytes <= _MAX_RETAINED_BYTES:
            _thread_state.workspace = workspace
    return workspace
