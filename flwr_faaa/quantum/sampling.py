"""Sources of output probabilities for a slot circuit: a Qiskit sampler, Aer, or the engine."""

from typing import Any, Protocol

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.primitives import BaseSamplerV2, BitArray

from flwr_faaa.engine.base import Simulator
from flwr_faaa.errors import FaaaError
from flwr_faaa.quantum.readout import Outputs, get_reported_registers

AER_SHOTS = 8192
"""Shots for a circuit that only Aer can run, when the user names no number."""

_MAX_TABLE_BITS = 16
_NO_WEIGHTS = np.empty(0)


class ProbabilitySource(Protocol):
    circuit: QuantumCircuit
    batch_bytes: float
    """The largest batch to request in one call."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Probabilities for each row of values of `circuit.parameters`."""


def sample_frequencies(
    probabilities: np.ndarray, shots: int | None, rng: np.random.Generator
) -> np.ndarray:
    """The frequencies that `shots` measurements of each row would give."""
    if shots is None:
        return probabilities
    return rng.multinomial(shots, probabilities / probabilities.sum(axis=1, keepdims=True)) / shots


def get_job_result(job: Any, primitive_name: str = "Sampler") -> Any:
    try:
        return job.result()
    except FaaaError:
        raise
    except Exception as error:
        from qiskit_machine_learning import QiskitMachineLearningError

        raise QiskitMachineLearningError(f"{primitive_name} job failed: {error}") from error


class EngineSource:
    batch_bytes = float(8 << 20)

    def __init__(
        self,
        circuit: QuantumCircuit,
        simulator: Simulator,
        shots: int | None,
        rng: np.random.Generator,
    ) -> None:
        self.circuit, self._simulator, self._shots, self._rng = circuit, simulator, shots, rng

    def __call__(self, values: np.ndarray) -> np.ndarray:
        exact = self._simulator.compute_outputs(np.ascontiguousarray(values), _NO_WEIGHTS)
        return sample_frequencies(exact, self._shots, self._rng)


class SamplerSource:
    """One job with one pub for each call, always on the same circuit object."""

    batch_bytes = float("inf")

    def __init__(
        self,
        circuit: QuantumCircuit,
        sampler: BaseSamplerV2 | None,
        outputs: Outputs,
        shots: int | None,
        rng: np.random.Generator,
    ) -> None:
        """Without a sampler, Aer runs the circuit."""
        if sampler is None:
            from qiskit_aer import AerSimulator

            circuit = transpile(circuit, AerSimulator(), optimization_level=0)
        self.circuit, self._sampler, self._outputs = circuit, sampler, outputs
        self._shots, self._rng = shots, rng

    def __call__(self, values: np.ndarray) -> np.ndarray:
        options = {} if self._shots is None else {"shots": self._shots}
        sampler = self._create_aer_sampler() if self._sampler is None else self._sampler
        [result] = get_job_result(sampler.run([(self.circuit, values)], **options))
        names = [register.name for register in get_reported_registers(self.circuit)]
        data = result.data[names[0]] if len(names) == 1 else result.join_data(names)
        if isinstance(data, BitArray):
            return self._count_frequencies(data)
        # Qiskit Machine Learning's own sampler returns exact probabilities, whatever the shots.
        exact = [data.get_probabilities(row) for row in range(len(values))]
        rows = [{int(bits, 2): probability for bits, probability in row.items()} for row in exact]
        return sample_frequencies(
            np.array([bin_probabilities(row, self._outputs) for row in rows]),
            self._shots,
            self._rng,
        )

    def _create_aer_sampler(self) -> BaseSamplerV2:
        from qiskit_aer.primitives import SamplerV2

        # With one seed for all calls, Aer would repeat its shot noise.
        return SamplerV2(default_shots=AER_SHOTS, seed=int(self._rng.integers(2**62)))

    def _count_frequencies(self, bits: BitArray) -> np.ndarray:
        row_count, shots, width = bits.array.shape
        packed = bits.array.reshape(row_count * shots, width)
        if bits.num_bits <= _MAX_TABLE_BITS:
            positions = np.ascontiguousarray(packed).view(f">u{width}").ravel().astype(np.intp)
            observed = np.flatnonzero(np.bincount(positions))
            bins = np.zeros(1 << bits.num_bits, np.int64)
            bins[observed] = self._outputs.map_outcomes(observed.tolist())
        else:
            distinct, positions = np.unique(packed, axis=0, return_inverse=True)
            bins = self._outputs.map_outcomes([int.from_bytes(outcome) for outcome in distinct])
        size = self._outputs.size
        flat_indices = (
            bins[positions].reshape(row_count, shots) + size * np.arange(row_count)[:, None]
        )
        return (
            np.bincount(flat_indices.ravel(), minlength=row_count * size).reshape(row_count, size)
            / shots
        )


def bin_probabilities(probabilities: dict[int, float], outputs: Outputs) -> np.ndarray:
    """A mapping from outcomes as a row of outputs."""
    if not probabilities:
        return np.zeros(outputs.size)
    return np.bincount(
        outputs.map_outcomes([*probabilities]), [*probabilities.values()], outputs.size
    )
