"""The state of each row after the steps that depend on no weight."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from flwr_faaa.engine.cpu.expressions import Expressions
from flwr_faaa.engine.cpu.simd import LANES
from flwr_faaa.engine.density.amplitudes import AmplitudeStates
from flwr_faaa.engine.density.cache import get_shared_cache
from flwr_faaa.engine.density.evolution import Evolution, StateBatch
from flwr_faaa.engine.density.program import DensityProgram
from flwr_faaa.engine.diagnosis import raise_non_finite_error

_MAX_BATCH_BYTES = 64 << 20


class StateEncoder:
    """Computes each row's encoded state once, and keeps the components that can be nonzero."""

    def __init__(self, program: DensityProgram, angles: Expressions) -> None:
        self._program, self._angles = program, angles
        self._evolution = Evolution(program, 0, program.encoding_length)
        self._cache = get_shared_cache(program.compute_digest())
        self._latest: tuple[object, StateBatch | None] = None, None  # spares a lookup for each row
        self.amplitude_columns = np.array(program.circuit.amplitude_columns, np.int64)
        self.amplitude_states = AmplitudeStates(
            [program.initial_digits[qubit] for qubit in program.circuit.loaded_qubits]
        )

    @cached_property
    def indices(self) -> np.ndarray:
        """The components that the encoding can reach, padded with others to whole vectors."""
        kernel_program = self._program.kernel_program
        ones = np.zeros_like(kernel_program.entry_terms)
        ones[:, 0] = 1  # with positive entries, nothing cancels
        pattern = replace(self._program, kernel_program=kernel_program._replace(entry_terms=ones))
        initial = self.amplitude_states.indices
        [state] = Evolution(pattern, 0, pattern.encoding_length).evolve_states(
            np.zeros((1, len(pattern.angle_nodes))),
            StateBatch.from_matrix(np.ones((1, len(initial))), initial),
            np.arange(4**pattern.qubit_count),
        )
        is_reached = state != 0
        is_reached[np.flatnonzero(~is_reached)[: -np.count_nonzero(is_reached) % LANES]] = True
        return np.flatnonzero(is_reached)

    def split_rows(self, row_count: int) -> list[slice]:
        """Batches of rows whose states together take bounded memory."""
        size = max(
            1, _MAX_BATCH_BYTES // (8 * (len(self.indices) + len(self._program.angle_nodes)))
        )
        return [slice(first, first + size) for first in range(0, row_count, size)]

    def validate_rows(self, inputs: np.ndarray, weights: np.ndarray) -> None:
        """Raise `InputError` unless the values are finite and the amplitudes can be normalized."""
        is_valid = np.isfinite(inputs).all() and np.isfinite(weights).all()
        if is_valid and len(self.amplitude_columns):
            magnitudes = np.abs(inputs[:, self.amplitude_columns]).max(axis=1)
            is_valid = ((magnitudes >= 1e-140) & (magnitudes <= 1e140)).all()
        if not is_valid:
            raise_non_finite_error(inputs, weights, self.amplitude_columns)

    def compute_initial_states(self, inputs: np.ndarray) -> StateBatch:
        """The states before the first step."""
        states = np.ones((len(inputs), 1))
        if len(self.amplitude_columns):
            states = self.amplitude_states.compute_states(inputs[:, self.amplitude_columns])
        return StateBatch.from_matrix(states, self.amplitude_states.indices)

    def encode_batches(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> Iterator[tuple[slice, StateBatch]]:
        """The encoded states of each batch of `split_rows`."""
        slices = self.split_rows(len(inputs))
        if len(slices) > 1:
            self.validate_rows(inputs, weights)
        for rows in slices:
            key, (latest_key, states) = (len(inputs[rows]), inputs[rows].tobytes()), self._latest
            if states is None or key != latest_key:
                self._latest = key, (states := self._encode_rows(inputs[rows], weights))
            yield rows, states

    def _encode_rows(self, inputs: np.ndarray, weights: np.ndarray) -> StateBatch:
        self.validate_rows(inputs, weights)
        content, size = inputs.tobytes(), 8 * inputs.shape[1]
        keys = [content[size * row : size * row + size] for row in range(len(inputs))]
        states = self._cache.get_states(keys)
        missing = {keys[row]: row for row, state in enumerate(states) if state is None}
        computed = {}
        if missing:
            inputs = inputs[[*missing.values()]]
            matrix = self._evolution.evolve_states(
                self._angles.compute_values(inputs, weights),
                self.compute_initial_states(inputs),
                self.indices,
            )
            computed = dict(zip(missing, self._cache.add_states([*missing], matrix), strict=True))
        stored = [state or computed[key] for key, state in zip(keys, states, strict=True)]
        return StateBatch(np.array([state.address for state in stored]), self.indices, stored)
