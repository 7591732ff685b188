"""The second pass: operations split into encoding and trained parts, and fused in qubit pairs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from flwr_faaa.engine.density.lowering import TransferCircuit, TransferOperation
from flwr_faaa.engine.density.transfer import remove_rounding_errors

_IDENTITY = np.eye(4)
_SWAPPED_DIGITS = np.arange(16).reshape(4, 4).T.ravel()


class Factor(NamedTuple):
    """The 16 × 16 matrix terms[0] + terms[1]·cos θ + terms[2]·sin θ, with θ at tape node `node`."""

    terms: np.ndarray
    node: int | None


@dataclass
class Block:
    """Consecutive operations on two qubits, which take one pass over the state."""

    qubits: tuple[int, int]
    operations: list[TransferOperation] = field(default_factory=list)

    def compute_factors(self) -> list[Factor]:
        """One factor for each angle, with the constant matrices multiplied in; at least one."""
        terms, node = np.eye(16) * np.array([1.0, 0, 0])[:, None, None], None
        factors = []
        for operation in self.operations:
            matrix = self._embed_operation(operation)
            if operation.node is None:
                terms = matrix @ terms
            elif node is None:
                terms, node = matrix @ terms[0], operation.node
            else:
                factors.append(Factor(remove_rounding_errors(terms), node))
                terms, node = matrix, operation.node
        return [*factors, Factor(remove_rounding_errors(terms), node)]

    def _embed_operation(self, operation: TransferOperation) -> np.ndarray:
        matrix = operation.matrix
        if len(operation.qubits) == 1:
            matrix = matrix[..., None, :, None, :] * _IDENTITY[:, None, :, None]
            matrix = matrix.reshape(*matrix.shape[:-4], 16, 16)
        if operation.qubits[0] == self.qubits[0]:
            return matrix
        return matrix[..., _SWAPPED_DIGITS[:, None], _SWAPPED_DIGITS]


def split_encoding(
    circuit: TransferCircuit,
) -> tuple[list[TransferOperation], list[TransferOperation]]:
    """The operations that no weight precedes on their qubits, and the others."""
    encoding, trained, trained_qubits = [], [], set[int]()
    for operation in circuit.operations:
        node = operation.node
        has_weight = node is not None and circuit.tape.nodes[node].depends_on_weight
        if has_weight or not trained_qubits.isdisjoint(operation.qubits):
            trained_qubits.update(operation.qubits)
            trained.append(operation)
        else:
            encoding.append(operation)
    return encoding, trained


def fuse_operations(operations: Sequence[TransferOperation], qubits: Sequence[int]) -> list[Block]:
    """Blocks that equal `operations`. A lone qubit is paired with another of `qubits`."""
    blocks: list[Block] = []
    last_blocks: dict[int, Block] = {}
    pending: defaultdict[int, list[TransferOperation]] = defaultdict(list)
    for operation in operations:
        if len(operation.qubits) == 1:
            pending[operation.qubits[0]].append(operation)
            continue
        first, second = operation.qubits
        block = last_blocks.get(first)
        if block is None or block is not last_blocks.get(second):
            blocks.append(block := Block((first, second)))
            last_blocks[first] = last_blocks[second] = block
        block.operations += [*pending.pop(first, ()), *pending.pop(second, ()), operation]
    while pending:
        qubit, remaining = pending.popitem()
        if qubit not in last_blocks:
            candidates = [*(q for q in pending if q not in last_blocks), *qubits]
            partner = next(candidate for candidate in candidates if candidate != qubit)
            blocks.append(block := Block((qubit, partner)))
            last_blocks[qubit] = last_blocks[partner] = block
        last_blocks[qubit].operations += remaining
    return blocks
