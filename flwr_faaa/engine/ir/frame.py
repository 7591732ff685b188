"""Gates that only permute amplitudes and change their phases, tracked symbolically.

The true state is C|stored⟩, with C the product of those gates so far. A rotation about P acts on
the stored state as a rotation about C†PC, so CX, CZ, SWAP, S and Z cost nothing at run time.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Pauli(NamedTuple):
    """i^power · X^x · Z^z, with x and z as bit masks."""

    power: int = 0
    x: int = 0
    z: int = 0

    def __matmul__(self, other: "Pauli") -> "Pauli":
        power = self.power + other.power + 2 * (self.z & other.x).bit_count()
        return Pauli(power % 4, self.x ^ other.x, self.z ^ other.z)


class CliffordFrame:
    """The images C†XC and C†ZC of each qubit's X and Z."""

    GATES = frozenset({"cx", "cz", "swap", "z", "s", "sdg"})

    def __init__(self, num_qubits: int) -> None:
        self._x = [Pauli(x=1 << qubit) for qubit in range(num_qubits)]
        self._z = [Pauli(z=1 << qubit) for qubit in range(num_qubits)]

    def absorb_gate(self, gate: str, qubits: Sequence[int]) -> None:
        x, z, a, b = self._x, self._z, qubits[0], qubits[-1]
        if gate == "cx":
            x[a], z[b] = x[a] @ x[b], z[a] @ z[b]
        elif gate == "cz":
            x[a], x[b] = x[a] @ z[b], x[b] @ z[a]
        elif gate == "swap":
            x[a], x[b], z[a], z[b] = x[b], x[a], z[b], z[a]
        elif gate == "z":
            x[a] = Pauli(2) @ x[a]
        else:
            x[a] = Pauli(3 if gate == "s" else 1) @ x[a] @ z[a]

    def conjugate_pauli(self, letters: str, qubits: Sequence[int]) -> Pauli:
        """C†PC, for the product P of `letters` on `qubits`."""
        product = Pauli()
        for letter, qubit in zip(letters, qubits, strict=True):
            if letter == "Y":
                product @= Pauli(1)
            if letter in "XY":
                product @= self._x[qubit]
            if letter in "YZ":
                product @= self._z[qubit]
        return product

    def compute_basis_map(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each true amplitude is stored, and the power of i to multiply it by."""
        indices, powers = np.zeros(1, np.int64), np.zeros(1, np.uint8)
        for image in self._x:
            flipped = powers + (4 - image.power) + 2 * np.bitwise_count(indices & image.z)
            indices, powers = np.append(indices, indices ^ image.x), np.append(powers, flipped % 4)
        return indices, powers
