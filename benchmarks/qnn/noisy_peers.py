"""Other density-matrix simulators. Each yields every form in which it may be fastest.

A form is named `states` if it evolves each row's density matrix, as the simulator's manual does.
It is named `observable` if it applies this project's method by hand: the observable evolves once
through the adjoint circuit. Encoded states are computed outside the timed function.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from tasks import Gate, Task

GATE_ERROR = 0.01
"""The depolarizing error of a CX; a rotation has a tenth of it."""

_PAULIS = [np.eye(2), np.array([[0, 1], [1, 0]]), np.array([[0, -1j], [1j, 0]]), np.diag([1, -1])]
_JAX_BATCH_VALUES = 1 << 12  # reverse mode keeps every state, so small batches stay in the cache


class NoisyForm(NamedTuple):
    """`compute_gradient(weights)` is the first `row_count` rows' part of the loss gradient."""

    name: str
    row_count: int
    compute_gradient: Callable[[np.ndarray], np.ndarray]


def get_error_rate(qubit_count: int) -> float:
    return GATE_ERROR if qubit_count == 2 else GATE_ERROR / 10


def create_kraus_operators(qubit_count: int) -> list[np.ndarray]:
    paulis = [reduce(np.kron, factors) for factors in product(_PAULIS, repeat=qubit_count)]
    probabilities = np.full(len(paulis), get_error_rate(qubit_count) / len(paulis))
    probabilities[0] += 1 - get_error_rate(qubit_count)
    return [np.sqrt(p) * pauli + 0j for p, pauli in zip(probabilities, paulis, strict=True)]


def _list_gates(
    task: Task, weights: Any, features: Any, is_adjoint: bool
) -> list[tuple[Gate, Any]]:
    """Gates and their angles. A depolarizing error is self-adjoint and commutes with its gate."""
    sign, gates = (-1, task.gates[::-1]) if is_adjoint else (1, task.gates)
    return [
        (
            g,
            None
            if g.name == "cx"
            else sign * (features[g.feature] if g.weight is None else weights[g.weight]),
        )
        for g in gates
    ]


def _create_parity_state(task: Task) -> np.ndarray:
    """(I + Z…Z) / 2ⁿ: the observable, shifted and scaled to be a density matrix."""
    return np.diag(1 + task.parities + 0j) / 2**task.qubits


def _create_jax_forms(
    task: Task, states: np.ndarray, evolve: Callable[[list, Any], Any]
) -> Iterator[NoisyForm]:
    """`evolve(gates, density_matrix)` returns the final density matrix."""
    import jax
    import jax.numpy as jnp

    def compute_state_loss(weights: Any, states: Any, inputs: Any, labels: Any) -> Any:
        def compute_expectation(state: Any, features: Any) -> Any:
            final = evolve(_list_gates(task, weights, features, False), state)
            return jnp.diagonal(final).real @ task.parities

        return jnp.sum((jax.vmap(compute_expectation)(states, inputs) - labels) ** 2) / task.rows

    def compute_observable_loss(weights: Any, real_states: Any, labels: Any) -> Any:
        evolved = evolve(_list_gates(task, weights, None, True), _create_parity_state(task))
        expectations = 2**task.qubits * (real_states @ evolved.real.ravel()) - 1
        return jnp.mean((expectations - labels) ** 2)

    def compile_gradient(loss: Any, *arrays: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        gradient, arguments = jax.jit(jax.grad(loss)), [*map(jnp.asarray, arrays)]
        return lambda weights: np.asarray(gradient(weights, *arguments))

    row_count = min(task.rows, max(1, _JAX_BATCH_VALUES >> 2 * task.qubits))
    for count in {row_count, task.rows if task.qubits <= 4 else row_count}:
        arrays = states[:count], task.inputs[:count], task.labels[:count]
        yield NoisyForm("states", count, compile_gradient(compute_state_loss, *arrays))
    if task.kind == "real":
        arrays = states.real.reshape(task.rows, -1), task.labels
        yield NoisyForm("observable", task.rows, compile_gradient(compute_observable_loss, *arrays))


def create_tensorcircuit_forms(task: Task, states: np.ndarray) -> Iterator[NoisyForm]:
    """Each gate is fused with its error into one superoperator."""
    import jax.numpy as jnp
    import tensorcircuit as tc

    tc.set_backend("jax")
    tc.set_dtype("complex128")
    channels = {n: sum(np.kron(k, k.conj()) for k in create_kraus_operators(n)) for n in (1, 2)}
    cx = np.eye(4)[[0, 1, 3, 2]]

    def evolve(contractor: str, gates: list[tuple[Gate, Any]], state: Any) -> Any:
        circuit = tc.DMCircuit(task.qubits, dminputs=state)
        for gate, angle in gates:
            if angle is None:
                superoperator = channels[2] @ np.kron(cx, cx)
            else:
                pauli = _PAULIS["ixyz".index(gate.name[1])]
                unitary = jnp.cos(angle / 2) * np.eye(2) - 1j * jnp.sin(angle / 2) * pauli
                superoperator = channels[1] @ jnp.kron(unitary, unitary.conj())
            circuit.apply_superoperator(superoperator, *(task.qubits - 1 - q for q in gate.qubits))
        with tc.runtime_contractor(contractor):
            return circuit.densitymatrix()

    for contractor in ("greedy", "plain-experimental"):
        yield from _create_jax_forms(task, states, partial(evolve, contractor))


def create_pennylane_forms(task: Task, states: np.ndarray) -> Iterator[NoisyForm]:
    import jax
    import pennylane as qml

    jax.config.update("jax_enable_x64", True)
    if not hasattr(jax.core, "is_concrete"):  # PennyLane 0.45 calls it, and JAX 0.12 lacks it
        jax.core.is_concrete = lambda value: not isinstance(value, jax.core.Tracer)
    operations = {"rx": qml.RX, "ry": qml.RY, "rz": qml.RZ}

    def evolve(gates: list[tuple[Gate, Any]], state: Any) -> Any:
        @qml.qnode(
            qml.device("default.mixed", task.qubits), interface="jax", diff_method="backprop"
        )
        def run_circuit() -> Any:
            qml.QubitDensityMatrix(state, range(task.qubits))
            for gate, angle in gates:
                wires = [task.qubits - 1 - qubit for qubit in gate.qubits]
                qml.CNOT(wires) if angle is None else operations[gate.name](angle, wires)
                qml.QubitChannel(create_kraus_operators(len(wires)), wires)
            return qml.state()

        return run_circuit()

    return _create_jax_forms(task, states, evolve)


def create_aer_noise_model() -> Any:
    from qiskit_aer.noise import NoiseModel, depolarizing_error

    model = NoiseModel()
    model.add_all_qubit_quantum_error(depolarizing_error(get_error_rate(1), 1), ["rx", "ry", "rz"])
    model.add_all_qubit_quantum_error(depolarizing_error(get_error_rate(2), 2), "cx")
    return model


def compute_encoded_states(task: Task) -> np.ndarray:
    """Each row's density matrix before `task.gates`, with the noise of its preparation."""
    from qiskit_aer import AerSimulator

    from flwr_faaa.quantum.amplitude import amplitude_tree, tree_angles

    if task.kind == "reupload":
        return np.einsum("ri,rj->rij", task.states, task.states)
    simulator = AerSimulator(method="density_matrix", noise_model=create_aer_noise_model())
    circuit = amplitude_tree(task.qubits)
    circuit.save_density_matrix()
    binds = dict(zip(circuit.parameters, tree_angles(task.inputs).T, strict=True))
    result = simulator.run(circuit, parameter_binds=[binds], shots=1).result()
    return np.array([result.data(row)["density_matrix"].data for row in range(task.rows)])


def create_aer_forms(task: Task, states: np.ndarray) -> Iterator[NoisyForm]:
    """The parameter-shift rule, as one job with all shifted values."""
    from qiskit import QuantumCircuit
    from qiskit.circuit import ParameterVector
    from qiskit_aer import AerSimulator

    simulator = AerSimulator(method="density_matrix", noise_model=create_aer_noise_model())
    parameters = ParameterVector("w", len(task.weights))
    shifts = (
        np.pi
        / 2
        * np.vstack([np.zeros(len(parameters)), *np.eye(len(parameters)) * [[[1]], [[-1]]]])
    )

    def create_form(name: str, state: np.ndarray, row_count: int) -> NoisyForm:
        circuit, is_adjoint = QuantumCircuit(task.qubits), name == "observable"
        circuit.set_density_matrix(state)
        for gate, angle in _list_gates(task, parameters, task.inputs[0], is_adjoint):
            getattr(circuit, gate.name)(*([] if angle is None else [angle]), *gate.qubits)
        circuit.save_density_matrix()
        real_states = np.ascontiguousarray(states.real).reshape(task.rows, -1)

        def compute_gradient(weights: np.ndarray) -> np.ndarray:
            binds = dict(zip(parameters, (weights + shifts).T, strict=True))
            result = simulator.run(circuit, parameter_binds=[binds], shots=1).result()
            finals = np.array(
                [result.data(i)["density_matrix"].data.real for i in range(len(shifts))]
            )
            if is_adjoint:
                values = 2**task.qubits * (finals.reshape(len(shifts), -1) @ real_states.T) - 1
            else:
                values = np.einsum("sii,i->s", finals, task.parities)[:, None]
            plus, minus = np.split(values[1:], 2)
            return (plus - minus) @ (values[0] - task.labels[:row_count]) / task.rows

        return NoisyForm(name, row_count, compute_gradient)

    yield create_form("states", states[0], 1)
    if task.kind == "real":
        yield create_form("observable", _create_parity_state(task), task.rows)


NOISY_PEERS = {
    "TensorCircuit-NG": create_tensorcircuit_forms,
    "PennyLane": create_pennylane_forms,
    "Aer": create_aer_forms,
}
