"""The second pass: a lowered circuit as rotations of a stored state, in arrays that kernels read.

The stored state is a real vector. A complex circuit has one more index bit, the highest, which
selects the real or the imaginary part. Every rotation is then the same operation:

    v'[i] = cos(θ/2) v[i] + sign · (−1)^parity(i & z) · sin(θ/2) v[i ^ x]
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from flwr_faaa.engine.ir.frame import CliffordFrame, Pauli
from flwr_faaa.engine.ir.lowering import LoweredCircuit
from flwr_faaa.engine.resources import format_size
from flwr_faaa.errors import InputError

ROTATION_DTYPE = np.dtype(
    [("x", "i8"), ("z", "i8"), ("sign", "f8"), ("node", "i4"), ("depends_on_input", "?")],
    align=True,
)

_MAX_QUBITS = 48
_MINUS_I = Pauli(3)


@dataclass(frozen=True)
class Program:
    """Rotations of the stored state, and the frame that maps it to the true state."""

    circuit: LoweredCircuit
    is_complex: bool
    rotations: np.ndarray
    """An array of `ROTATION_DTYPE`; `node` indexes `nodes`."""
    frame: CliffordFrame

    @property
    def num_qubits(self) -> int:
        return len(self.circuit.qubit_indices)

    @property
    def index_bits(self) -> int:
        """log₂ of the length of the stored state."""
        return self.num_qubits + self.is_complex

    @cached_property
    def nodes(self) -> np.ndarray:
        """The tape, as an array of `NODE_DTYPE`."""
        return self.circuit.tape.to_array()

    @cached_property
    def encoding_length(self) -> int:
        """The number of rotations before the first one that depends on a weight."""
        is_trained = self.nodes["depends_on_weight"][self.rotations["node"]]
        return int(is_trained.argmax()) if is_trained.any() else len(self.rotations)


def build_program(circuit: LoweredCircuit, *, is_readout_diagonal: bool) -> Program:
    """Move the Clifford gates of `circuit` into a frame.

    Args:
        circuit: The result of the first pass.
        is_readout_diagonal: Whether the outputs depend only on probabilities in the computational
            basis, so that trailing diagonal rotations can be dropped.
    """
    num_qubits = len(circuit.qubit_indices)
    if num_qubits > _MAX_QUBITS:
        size = format_size(16 << num_qubits)
        raise InputError(f"A circuit of {num_qubits} qubits would need {size} for one state.")
    frame = CliffordFrame(num_qubits)
    axes: list[tuple[Pauli, int]] = []
    for instruction in circuit.instructions:
        for name, qubits, node in instruction.operations:
            if node is None:
                frame.absorb_gate(name, qubits)
            else:
                axes.append((frame.conjugate_pauli(name, qubits), node))
    while axes and is_readout_diagonal and not axes[-1][0].x:
        axes.pop()
    nodes = circuit.tape.nodes
    rotations = [
        (*to_real_form(_MINUS_I @ axis, num_qubits), node, nodes[node].depends_on_input)
        for axis, node in axes
    ]
    is_complex = any(axis.power % 2 == 0 for axis, _ in axes)
    return Program(circuit, is_complex, np.array(rotations, ROTATION_DTYPE), frame)


def to_real_form(pauli: Pauli, num_qubits: int) -> tuple[int, int, float]:
    """(x, z, sign) such that (pauli · v)[i] = sign · (−1)^parity(i & z) · v[i ^ x].

    Bit `num_qubits` of both masks is set if the matrix of `pauli` is imaginary.
    """
    power = (pauli.power + 2 * (pauli.x & pauli.z).bit_count()) % 4
    imaginary_bit = power % 2 << num_qubits
    return pauli.x | imaginary_bit, pauli.z | imaginary_bit, 1.0 if power in (0, 3) else -1.0
