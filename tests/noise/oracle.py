"""Random circuits and noise models, and their results by Aer's density-matrix method."""

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import ParameterVector
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import Kraus, random_quantum_channel, random_unitary
from qiskit_aer import AerSimulator
from qiskit_aer import noise as aer_noise

GATES = {
    name: get_standard_gate_name_mapping()[name]
    for name in "id h x s t sx rx ry rz p u cx cz swap ecr rzz rzx cp ccx".split()  # noqa: SIM905
}
NOISY_GATES = [name for name in GATES if name != "ccx"]


def create_random_error(qubit_count, rng):
    strength = rng.uniform(0.01, 0.15)
    match rng.integers(6):
        case 0:
            return aer_noise.depolarizing_error(strength, qubit_count)
        case 1:
            labels = ["I" * qubit_count, "XZ"[:qubit_count], "YI"[:qubit_count]]
            return aer_noise.PauliError(labels, [1 - strength, strength / 3, 2 * strength / 3])
        case 2:
            channel = random_quantum_channel(2**qubit_count, rank=2, seed=rng)
            identity = Kraus(np.eye(2**qubit_count))
            return aer_noise.kraus_error(Kraus(strength * channel + (1 - strength) * identity).data)
        case 3:
            unitaries = [random_unitary(2**qubit_count, rng).data, np.eye(2**qubit_count)]
            terms = [*zip(unitaries, [strength, 1 - strength], strict=True)]
            return aer_noise.mixed_unitary_error(terms)
    relaxation = aer_noise.thermal_relaxation_error(1, rng.uniform(0.5, 2), strength, 0.1)
    damping = aer_noise.phase_amplitude_damping_error(strength, strength / 2)
    return relaxation.tensor(damping) if qubit_count == 2 else rng.choice([relaxation, damping])


def create_random_circuit(qubit_count, rng, *, reuploads=False, gate_count=12):
    """Returns the circuit, its inputs and its weights."""
    inputs, weights = ParameterVector("x", 2), ParameterVector("w", 4)
    names = [name for name in GATES if GATES[name].num_qubits <= qubit_count]
    circuit = QuantumCircuit(qubit_count)
    for qubit in range(qubit_count):
        circuit.ry(inputs[qubit % 2] + 0.3 * qubit, qubit)
    mixed = [*weights, inputs[0], inputs[1] * weights[0]] if reuploads else weights[:]
    for angles in ([*inputs, inputs[0] * inputs[1], 0.7], [*mixed, weights[1] - 2 * weights[2]]):
        for name in rng.choice(names, gate_count):
            values = [angles[index] for index in rng.integers(len(angles), size=3)]
            gate = GATES[name].base_class(*values[: len(GATES[name].params)])
            circuit.append(gate, rng.permutation(qubit_count)[: gate.num_qubits].tolist())
    for qubit in range(qubit_count):
        circuit.rx(weights[qubit % 4], qubit)
    used = set(circuit.parameters)
    return circuit, [p for p in inputs if p in used], [p for p in weights if p in used]


def create_random_noise_model(circuit, rng):
    """Errors on all qubits, some overridden on specific qubits, and asymmetric read-out errors."""
    model = aer_noise.NoiseModel()
    locations = {(i.name, tuple(circuit.find_bit(q).index for q in i.qubits)) for i in circuit.data}
    for name, qubits in sorted(locations):
        if name in NOISY_GATES and rng.random() < 0.2:
            model.add_quantum_error(create_random_error(len(qubits), rng), name, qubits)
    for name in NOISY_GATES:
        if name in circuit.count_ops() and rng.random() < 0.7:
            error = create_random_error(GATES[name].num_qubits, rng)
            model.add_all_qubit_quantum_error(error, name, warnings=False)
    model.add_all_qubit_readout_error([[0.98, 0.02], [0.05, 0.95]])
    model.add_readout_error([[0.9, 0.1], [0.03, 0.97]], [0], warnings=False)
    return model


def bind_parameters(circuit, parameters, values):
    return circuit.assign_parameters(dict(zip(parameters, values, strict=True)), strict=False)


def run_on_aer(circuit, noise_model):
    """The data that `circuit` saves."""
    # Aer otherwise rounds small probabilities to zero, and fuses gates with a tolerance.
    simulator = AerSimulator(
        method="density_matrix", noise_model=noise_model, zero_threshold=0.0, fusion_enable=False
    )
    return simulator.run(circuit, shots=1).result().data(0)


def compute_aer_probabilities(circuit, noise_model):
    """The exact distribution of a bound circuit's final measurements, by default of all qubits."""
    measurements = {
        circuit.find_bit(item.clbits[0]).index: circuit.find_bit(item.qubits[0]).index
        for item in circuit.data
        if item.name == "measure"
    }
    qubits = [measurements[bit] for bit in sorted(measurements)] or range(circuit.num_qubits)
    body = circuit.copy_empty_like()
    for item in circuit.data:
        if item.name not in ("measure", "barrier"):
            body.append(item)
    body.save_probabilities([*qubits])
    # Aer applies read-out errors only to samples, so their exact effect is applied here.
    readout_errors = {
        tuple(error.get("gate_qubits", [()])[0]): error["probabilities"]
        for error in noise_model.to_dict()["errors"]
        if error["type"] == "roerror"
    }
    assignment = np.eye(1)
    for qubit in qubits:
        matrix = readout_errors.get((qubit,), readout_errors.get((), np.eye(2)))
        assignment = np.kron(matrix, assignment)
    return run_on_aer(body, noise_model)["probabilities"] @ assignment


def compute_finite_differences(function, point, step=1e-5):
    """Central differences by the last axis of `point`, along a new last axis."""
    offsets = step * np.eye(point.shape[-1])
    differences = [function(point + offset) - function(point - offset) for offset in offsets]
    return np.stack(differences, axis=-1) / (2 * step)


def assert_gradients_equal_finite_differences(qnn, inputs, weights, tolerance=1e-7):
    """Checks the Jacobians and both pullbacks of a network with `input_gradients`."""
    by_inputs = compute_finite_differences(lambda x: qnn.forward(x, weights), inputs)
    by_weights = compute_finite_differences(lambda w: qnn.forward(inputs, w), weights)
    assert min(np.abs(by_inputs).max(), np.abs(by_weights).max()) > 100 * tolerance
    outputs, pullback = qnn.vjp(inputs, weights)
    gradients = np.random.default_rng(0).normal(size=outputs.shape)
    weight_gradient = np.einsum("ro,row->w", gradients, by_weights)
    same_outputs, input_pullback = qnn.simulator.compute_input_vjp(inputs, weights)
    pairs = [
        *zip(qnn.backward(inputs, weights), (by_inputs, by_weights), strict=True),
        (qnn.simulator.compute_jacobian(inputs, weights, include_inputs=False), by_weights),
        (pullback(gradients), weight_gradient),
        (same_outputs, outputs),
        (input_pullback(gradients)[0], np.einsum("ro,roi->ri", gradients, by_inputs)),
        (input_pullback(gradients)[1], weight_gradient),
    ]
    if hasattr(qnn.simulator, "compute_row_vjp"):
        row_gradients = qnn.simulator.compute_row_vjp(inputs, weights, gradients)
        pairs.append((row_gradients, np.einsum("ro,row->rw", gradients, by_weights)))
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)
