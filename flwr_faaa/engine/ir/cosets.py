"""Splits rotations into parts that can each be applied to one small piece of a state at a time.

Rotations whose X masks span k dimensions over GF(2) act independently on each coset of that span,
which has 2ᵏ values. Commuting rotations are reordered to make the parts large.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

_SCHEDULING_WINDOW = 2048  # rotations; scheduling takes quadratic time in this
_MAX_SKIPPED = 256


class HasMasks(Protocol):
    @property
    def x(self) -> int: ...
    @property
    def z(self) -> int: ...


class Span:
    """A subspace of GF(2)ⁿ, with a basis in reduced row echelon form."""

    def __init__(self, vectors: Iterable[int] = ()) -> None:
        self.basis: list[int] = []
        for vector in vectors:
            self.add_vector(vector)

    def reduce_vector(self, vector: int) -> int:
        """0 if and only if `vector` is in the subspace."""
        for member in self.basis:
            vector = min(vector, vector ^ member)
        return vector

    def add_vector(self, vector: int) -> bool:
        """Extend the subspace. False if it already holds `vector`."""
        if vector := self.reduce_vector(vector):
            self.basis = sorted([vector, *(min(member, member ^ vector) for member in self.basis)])
        return bool(vector)

    def compute_coordinates(self, vector: int) -> int:
        """The bit mask of the basis vectors whose sum is `vector`."""
        pivots = (member.bit_length() - 1 for member in self.basis)
        return sum((vector >> pivot & 1) << bit for bit, pivot in enumerate(pivots))


def partition_rotations[Rotation: HasMasks](
    rotations: Sequence[Rotation], initial: Sequence[int], max_rank: int
) -> Iterator[tuple[list[int], list[Rotation]]]:
    """Greedily split `rotations` into parts whose X masks, with `initial`, span at most `max_rank`.

    Yields a basis of each part's span, and the part. No rotation passes one that it anticommutes
    with, so applying the parts in order equals applying `rotations`.
    """
    for start in range(0, len(rotations), _SCHEDULING_WINDOW):
        window = rotations[start : start + _SCHEDULING_WINDOW]
        predecessors = _find_predecessors(window)
        pending, pending_mask = list(range(len(window))), (1 << len(window)) - 1
        while pending:
            span, basis, part = Span(initial), list(initial), []
            skipped: list[int] = []
            for index in pending:
                rotation = window[index]
                is_ready = not predecessors[index] & pending_mask
                if is_ready and len(basis) < max_rank and span.add_vector(rotation.x):
                    basis.append(rotation.x)
                if is_ready and not span.reduce_vector(rotation.x):
                    part.append(rotation)
                    pending_mask ^= 1 << index
                else:
                    skipped.append(index)
                    if len(skipped) == _MAX_SKIPPED:
                        break
            pending = skipped + pending[len(skipped) + len(part) :]
            yield basis, part


def _find_predecessors(rotations: Sequence[HasMasks]) -> list[int]:
    """For each rotation, the bit mask of the earlier ones that anticommute with it."""
    x, z = np.array([(rotation.x, rotation.z) for rotation in rotations]).T
    anticommutes = np.bitwise_count(x[:, None] & z ^ z[:, None] & x) & 1
    rows = np.packbits(np.tril(anticommutes), axis=1, bitorder="little")
    return [int.from_bytes(row, "little") for row in rows]


def extend_basis(basis: Sequence[int], candidates: Sequence[int], rank: int) -> list[int]:
    """`basis`, followed by the first `candidates` that are independent, up to `rank` vectors."""
    span = Span(basis)
    return [*basis, *filter(span.add_vector, candidates)][:rank]


def list_sums(basis: Sequence[int]) -> list[int]:
    """Entry i is the sum of the basis vectors that the bits of i select."""
    sums = [0]
    for vector in basis:
        sums += [partial ^ vector for partial in sums]
    return sums


def pack_parities(vectors: Sequence[int], z: int) -> int:
    """A Z mask in the coordinates of the basis `vectors`."""
    return sum(((vector & z).bit_count() & 1) << bit for bit, vector in enumerate(vectors))
