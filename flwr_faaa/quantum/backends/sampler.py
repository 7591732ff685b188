"""The samplers' base class: transpile once, then run rows of parameter values in batches."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from qiskit import QuantumCircuit, transpile
from qiskit.primitives import (
    BaseSamplerV2,
    BitArray,
    DataBin,
    PrimitiveJob,
    PrimitiveResult,
    SamplerPub,
    SamplerPubLike,
    SamplerPubResult,
)
from qiskit.transpiler import Target

from flwr_faaa.quantum.backends.cost import count_circuits_per_job
from flwr_faaa.quantum.backends.options import DEFAULT_SHOTS, BackendOptions

Registers = dict[str, BitArray]
"""One job's outcomes by classical register, each with an entry per row of parameters."""

Runner = Callable[[list[np.ndarray], int], Iterator[Registers]]
"""Runs one circuit: takes each job's rows of parameters and the shots, yields the outcomes."""


@dataclass(frozen=True)
class _PreparedCircuit:
    source: QuantumCircuit
    columns: list[int]
    run: Runner


class DeviceSampler(BaseSamplerV2):
    """Accepts untranspiled circuits, and returns outcomes by classical bit for any layout.

    Callers never see the layout, so they cannot apply it twice, as a pass manager given to the
    stock networks does.

    Args:
        name: The name of the back end.
        options: Gives the default number of shots.
        target: The gates and connectivity to transpile for.
    """

    def __init__(self, name: str, options: BackendOptions, target: Target) -> None:
        self.name = name
        self.default_shots = options.shots or DEFAULT_SHOTS
        self._target = target
        self._prepared_circuits: list[_PreparedCircuit] = []

    @property
    def num_qubits(self) -> int:
        """The number of qubits of the device."""
        return self._target.num_qubits

    def run(self, pubs: Iterable[SamplerPubLike], *, shots: int | None = None) -> PrimitiveJob:
        """Sample each pub. The job is finished on return, which keeps calls in order."""
        coerced = [SamplerPub.coerce(pub, shots or self.default_shots) for pub in pubs]
        results = [self._sample_pub(pub) for pub in coerced]
        job = PrimitiveJob(PrimitiveResult, results, {"version": 2})
        job._submit()
        return job

    def transpile(self, circuit: QuantumCircuit) -> QuantumCircuit:
        """The circuit in the device's gates, on the same qubits in every round."""
        return transpile(circuit, target=self._target, optimization_level=2, seed_transpiler=0)

    @abstractmethod
    def _runner(self, source: QuantumCircuit, transpiled: QuantumCircuit) -> Runner:
        """Prepare `transpiled` once, and return the function that executes it."""

    def _prepare_circuit(self, circuit: QuantumCircuit) -> _PreparedCircuit:
        for prepared in self._prepared_circuits:
            if prepared.source == circuit:
                return prepared
        transpiled = self.transpile(circuit)
        # The transpiler drops parameters that cannot change a measurement.
        indices = {parameter: index for index, parameter in enumerate(circuit.parameters)}
        columns = [indices[parameter] for parameter in transpiled.parameters]
        self._prepared_circuits.append(
            _PreparedCircuit(circuit.copy(), columns, self._runner(circuit, transpiled))
        )
        return self._prepared_circuits[-1]

    def _sample_pub(self, pub: SamplerPub) -> SamplerPubResult:
        prepared = self._prepare_circuit(pub.circuit)
        values = pub.parameter_values.as_array(pub.circuit.parameters)
        rows = values.reshape(pub.size, pub.circuit.num_parameters)[:, prepared.columns]
        batch_size = count_circuits_per_job(pub.shots)
        batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        jobs = list(prepared.run(batches, pub.shots))
        registers = {}
        for register in pub.circuit.cregs:
            packed = np.concatenate([job[register.name].array for job in jobs])
            shape = (*pub.shape, *packed.shape[-2:])
            registers[register.name] = BitArray(packed.reshape(shape), register.size)
        return SamplerPubResult(DataBin(**registers, shape=pub.shape), {"shots": pub.shots})
