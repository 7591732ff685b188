"""Frequencies drawn from the exact noisy distribution, for the parameter-shift rule."""

from collections.abc import Callable, Sequence

import numpy as np
from qiskit.circuit import Parameter

from flwr_faaa.engine.base import Simulator
from flwr_faaa.quantum.sampling import sample_frequencies
from flwr_faaa.quantum.slots import SlotCircuit


class NoisySource:
    """A `ProbabilitySource` that runs rows with equal trained angles as one batch.

    A shifted weight is then one evolution of the observables, and reuses the encoded states.

    Args:
        slots: The circuit, with its noise.
        depends_on_input: For each slot, whether it varies by row.
        compile_slots: Compiles `slots.circuit`, given its input and weight parameters.
    """

    batch_bytes = float(128 << 20)

    def __init__(
        self,
        slots: SlotCircuit,
        depends_on_input: np.ndarray,
        compile_slots: Callable[[Sequence[Parameter], Sequence[Parameter]], Simulator],
        shots: int,
        rng: np.random.Generator,
    ) -> None:
        self.circuit, self._shots, self._rng = slots.circuit, shots, rng
        self._columns = np.flatnonzero(depends_on_input), np.flatnonzero(~depends_on_input)
        self._simulator = compile_slots(
            *([slots.parameters[column] for column in columns] for columns in self._columns)
        )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        inputs, weights = (values.take(columns, axis=1) for columns in self._columns)
        groups: dict[bytes, list[int]] = {}
        for row, row_weights in enumerate(weights):
            groups.setdefault(row_weights.tobytes(), []).append(row)
        parts = [
            self._simulator.compute_outputs(inputs[rows], weights[rows[0]])
            for rows in groups.values()
        ]
        probabilities = np.concatenate(parts)[np.argsort(np.concatenate([*groups.values()]))]
        return sample_frequencies(probabilities, self._shots, self._rng)
