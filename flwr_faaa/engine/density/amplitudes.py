"""The Pauli components of a real pure state, for amplitudes that are loaded without noise."""

from collections.abc import Sequence

import numpy as np

from flwr_faaa.engine.ir.gates import walsh_transform


class AmplitudeStates:
    """⟨ψ|P|ψ⟩ = ± Σᵢ (−1)^parity(i & z) ψ[i] ψ[i ^ x], for the Pauli with the bit masks x and z.

    Args:
        digits: The digit of each loaded qubit in the index of the full state.
    """

    def __init__(self, digits: Sequence[int]) -> None:
        z = np.arange(1 << len(digits))
        x = z[:, None]
        self._partners = x ^ z
        y_counts = np.bitwise_count(x & z)
        self._signs = np.array([1.0, 0.0, -1.0, 0.0])[y_counts % 4]
        self._is_nonzero = self._signs != 0
        low_bits = len(digits) // 2
        self._hadamards = [
            walsh_transform(np.eye(1 << n)) for n in (len(digits) - low_bits, low_bits)
        ]
        indices = np.zeros(self._signs.shape, np.int64)
        for bit, digit in enumerate(digits):
            indices |= ((x >> bit & 1) ^ 3 * (z >> bit & 1)) << 2 * digit
        self.indices = indices[self._is_nonzero]
        """The components that can be nonzero: those with an even number of Y."""

    def compute_states(self, amplitudes: np.ndarray) -> np.ndarray:
        """The components `indices` of each normalized row of `amplitudes`."""
        states = np.empty((len(amplitudes), len(self.indices)))
        for state, row in zip(states, amplitudes, strict=True):
            products = row[self._partners] * (row / (row @ row))
            state[:] = (self._signs * self._transform_rows(products))[self._is_nonzero]
        return states

    def backpropagate(self, amplitudes: np.ndarray, state_gradients: np.ndarray) -> np.ndarray:
        """Map the gradient by the result of `compute_states` to the gradient by `amplitudes`."""
        gradients, dense = np.empty(amplitudes.shape), np.zeros(self._signs.shape)
        for gradient, row, state_gradient in zip(
            gradients, amplitudes, state_gradients, strict=True
        ):
            dense[self._is_nonzero] = state_gradient
            product_gradients = self._transform_rows(self._signs * dense)
            unnormalized = 2 * (product_gradients * row[self._partners]).sum(axis=0) / (row @ row)
            gradient[:] = unnormalized - row * (row @ unnormalized) / (row @ row)
        return gradients

    def _transform_rows(self, matrix: np.ndarray) -> np.ndarray:
        """`walsh_transform`, as two small matrix products."""
        high, low = self._hadamards
        return (high @ matrix.reshape(-1, len(high), len(low)) @ low).reshape(matrix.shape)
