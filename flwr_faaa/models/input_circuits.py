"""How rows enter a built-in model: the encoder, and the feature map that goes with it."""

from collections.abc import Sequence

from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector, library

from flwr_faaa.data import DataSummary, Encoder, EncodingOptions, fit_encoder
from flwr_faaa.data.options import ANGLE_MAPS
from flwr_faaa.errors import InputError
from flwr_faaa.models import circuits
from flwr_faaa.models.options import ModelOptions


def create_input_circuit(
    user_circuit: QuantumCircuit | None,
    options: ModelOptions,
    encoding: EncodingOptions,
    summaries: Sequence[DataSummary],
) -> tuple[Encoder, QuantumCircuit]:
    """The encoder, and `user_circuit` (or an empty circuit) after any feature map that it lacks.

    A circuit without input parameters acts on the encoder's rows as amplitudes.
    """
    if user_circuit is None:
        encoder = fit_encoder(summaries, encoding)
        circuit = QuantumCircuit(encoder.num_qubits)
    else:
        encoder, circuit = _fit_encoder_to_circuit(user_circuit, encoding, summaries), user_circuit
    if circuits.split_parameters(circuit)[0]:
        return encoder, circuit
    if not encoder.amplitude:
        feature_map = _create_feature_map(encoder, options.map_depth)
        return encoder, circuit.compose(feature_map, front=True)
    if encoder.num_inputs != 2**circuit.num_qubits:
        raise InputError(
            f"{circuit.num_qubits} qubits hold {2**circuit.num_qubits} amplitudes, but a row has "
            f"{encoder.num_inputs} features. Use encoding=amplitude to pad them."
        )
    return encoder, circuit


def add_trained_layers(
    circuit: QuantumCircuit, options: ModelOptions, depth: int
) -> QuantumCircuit:
    """`circuit` if it has weights; otherwise it and the ansatz, `data-uploads` times over."""
    inputs, weights = circuits.split_parameters(circuit)
    if options.data_uploads > 1 and (weights or not inputs):
        raise InputError(
            f"data-uploads={options.data_uploads} repeats a feature map without weights, and "
            "amplitudes can be loaded only once. Use encoding=angle, z, zz or pauli."
        )
    if weights:
        return circuit
    feature_map = circuit.remove_final_measurements(inplace=False)
    ansatz = circuits.create_ansatz(options, circuit.num_qubits, depth)
    result, size = feature_map.copy_empty_like(), ansatz.num_parameters
    angles = ParameterVector("θ", options.data_uploads * size)
    for first in range(0, len(angles), size):
        result.compose(feature_map, inplace=True)
        result.compose(ansatz.assign_parameters(angles[first : first + size]), inplace=True)
    return result


def _create_feature_map(encoder: Encoder, repetitions: int) -> QuantumCircuit:
    qubit_count = encoder.num_qubits
    if encoder.encoding == "angle":
        return _create_angle_map(qubit_count, encoder.num_inputs)
    if encoder.encoding == "z":
        return library.z_feature_map(qubit_count, reps=repetitions)
    if qubit_count == 1:
        raise InputError(f"encoding={encoder.encoding} entangles qubits, so it needs at least two.")
    paulis = ["Z", "ZZ"] if encoder.encoding == "zz" else ["Z", "Y", "ZZ"]
    return library.pauli_feature_map(qubit_count, repetitions, paulis=paulis)


def _create_angle_map(qubit_count: int, feature_count: int) -> QuantumCircuit:
    """One rotation per feature. Layers alternate RY and RZ, since equal axes would add up."""
    circuit = QuantumCircuit(qubit_count)
    for index, feature in enumerate(ParameterVector("x", feature_count)):
        layer, qubit = divmod(index, qubit_count)
        (circuit.rz if layer % 2 else circuit.ry)(feature, qubit)
    return circuit


def _fit_encoder_to_circuit(
    circuit: QuantumCircuit, encoding: EncodingOptions, summaries: Sequence[DataSummary]
) -> Encoder:
    input_count = len(circuits.split_parameters(circuit)[0])
    if encoding.encoding in ANGLE_MAPS or not input_count:
        width = input_count or circuit.num_qubits
        if encoding.qubits and encoding.qubits != width:
            raise InputError(f"qubits={encoding.qubits}, but the circuit needs {width}.")
        return fit_encoder(summaries, encoding.parse(encoding.to_flat() | {"qubits": width}))
    if encoding.encoding == "one-hot":
        raise InputError("encoding=one-hot gives amplitudes; use a circuit without inputs (x).")
    if encoding.encoding != "angle":
        encoding = encoding.model_copy(update={"encoding": "raw"})
    encoder = fit_encoder(summaries, encoding)
    if encoder.num_inputs != input_count:
        raise InputError(
            f"The circuit has {input_count} inputs (x), but a row has {encoder.num_inputs} "
            f"features. Choose feature-columns, or set encoding=z to reduce rows to {input_count} "
            "angles."
        )
    return encoder
