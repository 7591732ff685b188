"""The third pass: blocks as the arrays that the kernel reads.

The kernel works on tiles of 16 × 16 values. A tile's rows run over the digits of a block's two
qubits, and its columns over the two lowest digits of the index, which are contiguous and fill
vector registers. A block on a qubit in one of those digits first exchanges it with another qubit.
Qubits get their digits in order of first use, so early blocks work on a short prefix of the state.
"""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flwr_faaa.engine.density.fusion import Block, fuse_operations, split_encoding
from flwr_faaa.engine.density.lowering import TransferCircuit

MIN_QUBITS = 4
"""The digits of one tile. A smaller circuit is padded with idle qubits."""

STEP_DTYPE = np.dtype(
    [
        ("first_factor", "i8"),
        ("product", "i8"),  # the matrix index of the block; its factors precede it
        ("depends_on_input", "i8"),
        ("tile_mask", "i8"),  # the index bits that vary within a tile
        ("source_table", "i8"),
        ("target_table", "i8"),
        ("source_length", "i8"),
        ("target_length", "i8"),
    ]
)

_TILE_DIGITS = np.arange(256)[:, None] >> 2 * np.arange(4) & 3


class KernelProgram(NamedTuple):
    """Steps, and their sparse 16 × 16 matrices in both row-major and column-major order."""

    steps: np.ndarray
    offset_tables: np.ndarray
    """Shape (tables, 256): the offset in the state of each value of a tile. Table 0 is 0 to 255."""
    angle_columns: np.ndarray
    """For each matrix, the column of its angle, or −1."""
    row_starts: np.ndarray
    """Row r of matrix m has the entries from `row_starts[16·m + r]` to the next start."""
    column_starts: np.ndarray
    """Like `row_starts`, into `column_order`."""
    column_order: np.ndarray
    entry_rows: np.ndarray
    entry_columns: np.ndarray
    entry_terms: np.ndarray
    """Shape (entries, 3): the constant, and the coefficients of cos θ and sin θ."""


@dataclass(frozen=True)
class DensityProgram:
    """A compiled `TransferCircuit`."""

    circuit: TransferCircuit
    kernel_program: KernelProgram
    angle_nodes: Sequence[int]
    """The tape node of each angle column."""
    encoding_length: int
    """The number of leading steps that depend on no weight."""
    qubit_count: int
    initial_digits: Mapping[int, int]
    """Each qubit's digit in the index before the first step."""
    final_digits: Mapping[int, int]

    def compute_digest(self) -> bytes:
        """Equal for two programs only if they map each row to the same encoded state."""
        circuit = self.circuit
        loaded_digits = [self.initial_digits[qubit] for qubit in circuit.loaded_qubits]
        description = (
            (circuit.tape.nodes, self.angle_nodes, circuit.amplitude_columns, loaded_digits),
            (self.encoding_length, self.qubit_count, [a.shape for a in self.kernel_program]),
        )
        arrays = b"".join(array.tobytes() for array in self.kernel_program)
        return hashlib.sha256(repr(description).encode() + arrays).digest()


def list_qubits(circuit: TransferCircuit) -> list[int]:
    """The simulated qubits, padded to `MIN_QUBITS` with negative numbers."""
    qubits = {q for operation in circuit.operations for q in operation.qubits}
    qubits.update(circuit.loaded_qubits)
    return [*sorted(qubits), *range(len(qubits) - MIN_QUBITS, 0)]


def build_density_program(circuit: TransferCircuit) -> DensityProgram:
    """Fuse the operations of `circuit`, and plan the layout of the state at each step."""
    qubits = list_qubits(circuit)
    encoding, trained = (fuse_operations(part, qubits) for part in split_encoding(circuit))
    blocks = encoding + trained
    used = [q for block in blocks for q in block.qubits]
    order = [*dict.fromkeys([*circuit.loaded_qubits, *used, *qubits])]
    order[:MIN_QUBITS] = order[MIN_QUBITS - 1 :: -1]  # the first block needs no exchange
    digits = {qubit: digit for digit, qubit in enumerate(order)}
    initial_digits = dict(digits)
    layouts = _plan_layouts(blocks, digits, max(MIN_QUBITS, len(circuit.loaded_qubits)))

    steps, angle_columns = [], []
    terms: list[np.ndarray] = []
    tables: dict[tuple[int, ...], int] = {(0, 1, 2, 3): 0}
    columns: dict[int, int] = {}
    for block, (source, target, *lengths) in zip(blocks, layouts, strict=True):
        first_factor, pattern, depends_on_input = len(terms), np.eye(16, dtype=bool), False
        for factor_terms, node in block.compute_factors():
            terms.append(factor_terms)
            pattern = factor_terms.any(axis=0) @ pattern
            angle_columns.append(-1 if node is None else columns.setdefault(node, len(columns)))
            depends_on_input |= node is not None and circuit.tape.nodes[node].depends_on_input
        mask = sum(3 << 2 * digit for digit in source)
        table_indices = [tables.setdefault(tile, len(tables)) for tile in (source, target)]
        steps.append((first_factor, len(terms), depends_on_input, mask, *table_indices, *lengths))
        terms.append(np.broadcast_to(pattern, (3, 16, 16)))
        angle_columns.append(-1)

    kernel_program = KernelProgram(
        np.array(steps, STEP_DTYPE),
        np.ascontiguousarray(4 ** np.array([*tables], np.int64).reshape(-1, 4) @ _TILE_DIGITS.T),
        np.array(angle_columns, np.int64),
        *_compress_matrices(np.array(terms, float).reshape(-1, 3, 16, 16)),
    )
    return DensityProgram(
        circuit, kernel_program, [*columns], len(encoding), len(qubits), initial_digits, digits
    )


def _plan_layouts(
    blocks: Sequence[Block], digits: dict[int, int], active_count: int
) -> Iterator[tuple[tuple[int, ...], tuple[int, ...], int, int]]:
    """For each block, its tile's four digits and the state's length, before and after.

    Updates `digits`. The lowest digits go to the qubits whose next use is furthest away.
    """
    uses: defaultdict[int, deque[int]] = defaultdict(deque)
    for position, block in enumerate(blocks):
        for qubit in block.qubits:
            uses[qubit].append(position)
    for block in blocks:
        source_length, before = 4**active_count, dict(digits)
        active_count = max(active_count, *(digits[qubit] + 1 for qubit in block.qubits))
        for qubit in block.qubits:
            uses[qubit].popleft()
            if digits[qubit] < 2:
                candidates = [
                    q for q in digits if 2 <= digits[q] < active_count and q not in block.qubits
                ]
                other = max(candidates, key=lambda q: uses[q][0] if uses[q] else math.inf)
                digits[qubit], digits[other] = digits[other], digits[qubit]
        tile = [*sorted(digits, key=digits.__getitem__)[:2], *block.qubits]
        source, target = (tuple(layout[q] for q in tile) for layout in (before, digits))
        yield source, target, source_length, 4**active_count


def _compress_matrices(terms: np.ndarray) -> tuple[np.ndarray, ...]:
    """The last six fields of `KernelProgram`, from terms of shape (matrices, 3, 16, 16)."""
    pattern = terms.any(axis=1)
    matrices, rows, columns = np.nonzero(pattern)
    row_starts, column_starts = (np.append(0, pattern.sum(axis).cumsum()) for axis in (2, 1))
    column_order = np.lexsort((rows, columns, matrices))
    arrays = (
        row_starts,
        column_starts,
        column_order,
        rows,
        columns,
        terms[matrices, :, rows, columns],
    )
    return tuple(map(np.ascontiguousarray, arrays))
