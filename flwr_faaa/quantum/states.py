"""The states that a feature map prepares."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter

from flwr_faaa.engine.base import DEFAULT_DEVICE_OPTIONS, DeviceOptions
from flwr_faaa.engine.cpu.expressions import Expressions
from flwr_faaa.engine.ir.lowering import lower_circuit
from flwr_faaa.engine.ir.program import build_program
from flwr_faaa.engine.resources import require_memory
from flwr_faaa.engine.selection import create_simulator
from flwr_faaa.errors import InputError

_NO_WEIGHTS = np.empty(0)
_POWERS_OF_I = np.array([1, 1j, -1, -1j])


def statevectors(circuit: QuantumCircuit, inputs: ArrayLike) -> np.ndarray:
    """One state for each row of values of `circuit.parameters`, as `Statevector` would give it.

    The result is real where the circuit is built from real gates, such as RY, H, CX and CZ.
    """
    rows = np.ascontiguousarray(inputs, dtype=float)
    if rows.ndim != 2 or rows.shape[1] != circuit.num_parameters:
        raise InputError(
            f"The inputs must have the shape (rows, {circuit.num_parameters}), not {rows.shape}."
        )
    return StatevectorEvaluator(circuit, [*circuit.parameters])(rows)


class StatevectorEvaluator:
    """`statevectors` for a circuit that is used many times."""

    def __init__(
        self,
        circuit: QuantumCircuit,
        inputs: Sequence[Parameter],
        weights: Sequence[Parameter] = (),
        device_options: DeviceOptions = DEFAULT_DEVICE_OPTIONS,
    ) -> None:
        lowered = lower_circuit(circuit, inputs, weights, whole_state=True)
        if lowered.measured_qubits:
            raise InputError("A circuit with measurements has no single state. Remove them.")
        self._program = build_program(lowered, is_readout_diagonal=False)
        self.simulator = create_simulator(self._program, None, device_options)
        self._phase = Expressions(lowered.tape, [lowered.phase_node])
        self._is_phase_constant = not (
            self._phase.depends_on_input | self._phase.depends_on_weight
        )[0]
        self._stored_indices, self._powers = self._program.frame.compute_basis_map()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """`compute_states` for a circuit without weights."""
        return self.compute_states(inputs, _NO_WEIGHTS)

    def compute_states(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Shape (rows, 2ⁿ), for C-contiguous float64 `inputs` (rows, inputs) and `weights`."""
        indices = self._stored_indices
        require_memory(48 * len(inputs) * len(indices), f"The states of {len(inputs):,} rows")
        parts = self.simulator.compute_stored_states(inputs, weights)
        factors = _POWERS_OF_I[self._powers]
        phases = np.exp(-0.5j * self._phase.compute_values(inputs, weights))
        if self._program.is_complex:
            return (parts[:, 0] + 1j * parts[:, 1]).take(indices, axis=1) * factors * phases
        states = parts[:, 0].take(indices, axis=1)
        is_phase_real = self._is_phase_constant and np.allclose(phases.imag, 0, atol=1e-14)
        if is_phase_real and not factors.imag.any():
            states *= factors.real * np.sign(phases.real[:1].sum())
            return states
        return states * factors * phases
