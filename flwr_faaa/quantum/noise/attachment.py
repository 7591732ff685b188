"""Inserts a noise model's errors into a circuit, where Aer would apply them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import CircuitInstruction, Qubit
from qiskit.quantum_info import PTM, Kraus, SuperOp
from qiskit_aer.noise import NoiseModel

from flwr_faaa.engine.density.lowering import MeasurementError, UnsupportedNoiseError
from flwr_faaa.engine.density.transfer import Channel, remove_rounding_errors
from flwr_faaa.engine.ir.gates import AMPLITUDE_LOADER, get_definition

_NON_GATES = frozenset({"measure", "reset", "delay", "barrier", AMPLITUDE_LOADER})
# Instructions that Aer runs whole, without the errors of the gates in their definitions.
_AER_GATES = frozenset({"unitary", "diagonal", "pauli", "multiplexer", "mcx", "mcphase"})
_AER_ADVICE = "To run it on Aer, pass Aer's SamplerV2 or EstimatorV2 instead of `noise_model`."


class NoiseTable:
    """The errors of a `NoiseModel`, as matrices. Aer has no public interface to look them up."""

    def __init__(self, noise_model: NoiseModel) -> None:
        self._model = noise_model
        self._channels: dict[int, Channel] = {}

    def attach_errors(self, circuit: QuantumCircuit) -> QuantumCircuit:
        """A copy of `circuit` with a `Channel` after each instruction that has an error."""
        if (passes := self._model._pass_manager()) is not None:  # such as relaxation in delays
            circuit = passes.run(circuit)
        result, matched = circuit.copy_empty_like(), set[str]()
        indices = {qubit: index for index, qubit in enumerate(circuit.qubits)}
        self._append_instructions(result, circuit.data, indices, matched)
        noisy_gates = set(self._model.noise_instructions) - _NON_GATES
        gates = set(result.count_ops()) - _NON_GATES
        if noisy_gates and gates and noisy_gates.isdisjoint(matched):
            warnings.warn(
                f"No gate of the circuit ({', '.join(sorted(gates))}) has an error in the noise "
                f"model ({', '.join(sorted(noisy_gates))}). Transpile the circuit to the model's "
                "gates and qubits, or pass a `pass_manager`.",
                stacklevel=2,
            )
        return result

    @property
    def has_only_readout_errors(self) -> bool:
        """Whether the model leaves every quantum state unchanged."""
        model = self._model
        return not (
            model._default_quantum_errors
            or model._local_quantum_errors
            or model._custom_noise_passes
        )

    def get_measurement_error(self, qubit: int) -> MeasurementError:
        """The errors of measuring the qubit with this index."""
        model, error = self._model, MeasurementError()
        for group in model._local_readout_errors:
            if len(group) > 1 and qubit in group:
                raise UnsupportedNoiseError(
                    f"The correlated read-out error on qubits {list(group)} is unsupported, "
                    "and Aer ignores it. Give each qubit its own read-out error."
                )
        readout = model._local_readout_errors.get((qubit,), model._default_readout_error)
        if readout is not None:
            error = error._replace(assignment=np.asarray(readout.probabilities))
        channel = self._find_channel("measure", (qubit,))
        return error if channel is None else error._replace(channel=channel.matrix)

    def _append_instructions(
        self,
        result: QuantumCircuit,
        items: Iterable[CircuitInstruction],
        indices: Mapping[Qubit, int],
        matched: set[str],
    ) -> None:
        for item in items:
            if item.is_control_flow():
                raise UnsupportedNoiseError(
                    f"The noisy simulator cannot run '{item.name}'. {_AER_ADVICE}"
                )
            if item.name in ("measure", "barrier", AMPLITUDE_LOADER):
                result._append(item)
                continue
            if item.name in ("kraus", "superop"):
                channel = Kraus(item.params) if item.name == "kraus" else SuperOp(item.params[0])
                result._append(_convert_channel(channel, item.name), item.qubits, ())
                continue
            name = item.name if item.name in _NON_GATES else item.label or item.name
            error = self._find_channel(name, tuple(indices[qubit] for qubit in item.qubits))
            is_whole = item.is_standard_gate() or item.name in _NON_GATES | _AER_GATES
            if error is None and not is_whole and (body := get_definition(item.operation)):
                inner = _remap_bits(body, item.qubits, item.clbits)
                self._append_instructions(result, inner, indices, matched)
                continue
            result._append(item)
            if error is not None:
                result._append(error, item.qubits, ())
                matched.add(name)

    def _find_channel(self, name: str, qubits: tuple[int, ...]) -> Channel | None:
        """An error on specific qubits replaces the error on all qubits."""
        default = self._model._default_quantum_errors.get(name)
        error = self._model._local_quantum_errors.get(name, {}).get(qubits, default)
        if error is None:
            return None
        if error.num_qubits != len(qubits):
            raise UnsupportedNoiseError(
                f"The error on '{name}' has {error.num_qubits} qubits and the gate {len(qubits)}."
            )
        if id(error) not in self._channels:
            self._channels[id(error)] = _convert_channel(error, name)
        return self._channels[id(error)]


def _convert_channel(channel: Any, name: str) -> Channel:
    if channel.num_qubits > 2:
        raise UnsupportedNoiseError(
            f"The error on '{name}' acts on {channel.num_qubits} qubits; the noisy simulator "
            f"supports one or two. {_AER_ADVICE}"
        )
    return Channel(remove_rounding_errors(PTM(channel).data.real))


def _remap_bits(
    definition: QuantumCircuit, qubits: Sequence[Any], clbits: Sequence[Any]
) -> list[CircuitInstruction]:
    outer = dict(zip([*definition.qubits, *definition.clbits], [*qubits, *clbits], strict=True))
    return [
        item.replace(qubits=[outer[q] for q in item.qubits], clbits=[outer[c] for c in item.clbits])
        for item in definition.data
    ]
