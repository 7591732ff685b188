"""Other simulators, in double precision. Each yields every form in which it may be fastest."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tasks import Form, Task

# Reverse mode keeps every intermediate state, so it is fastest on parts that fit the cache.
_JAX_PART, _JAX_WHOLE = 1 << 12, 1 << 15  # in amplitudes
_STACKED_QUBITS = 12


def _angle(gate: Any, weights: Any, features: Any) -> Any:
    return features[..., gate.feature] if gate.weight is None else weights[gate.weight]


def _jax_forms(task: Task, evolve: Callable[[Any, Any, Any], Any]) -> Iterator[Form]:
    """`evolve(weights, states, inputs)` gives the final states of a batch."""
    import jax
    import jax.numpy as jnp

    def through_matrix(weights: Any, states: Any, _: Any) -> Any:
        return states @ evolve(weights, jnp.eye(2**task.qubits, dtype=complex), None)

    def forms(final: Callable[[Any, Any, Any], Any], count: int) -> Iterator[Form]:
        def expectations(weights: Any, states: Any, inputs: Any, _: Any) -> Any:
            result = final(weights, states, inputs)
            return (result.real**2 + result.imag**2) @ task.parities

        def loss(weights: Any, *part: Any) -> Any:
            return jnp.sum((expectations(weights, *part) - part[-1]) ** 2) / task.rows

        arrays = (task.states, task.inputs[:, : task.qubits], task.labels)
        parts = [*zip(*(map(jnp.asarray, np.split(array, count)) for array in arrays), strict=True)]
        forward, gradient = jax.jit(expectations), jax.jit(jax.grad(loss))
        if count == 1:
            [part] = parts
            yield Form(
                lambda w: np.asarray(forward(w, *part)), lambda w: np.asarray(gradient(w, *part))
            )
            return

        def each(function: Any, weights: np.ndarray) -> list[np.ndarray]:
            return [*pool.map(lambda part: np.asarray(function(weights, *part)), parts)]

        for function in (gradient, forward):  # or else each thread would compile it
            function(task.weights, *parts[0])
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            yield Form(lambda w: np.concatenate(each(forward, w)), lambda w: sum(each(gradient, w)))

    most = max(1, _JAX_PART >> task.qubits)
    part_rows = max(rows for rows in range(1, most + 1) if task.rows % rows == 0)
    if task.states.size <= _JAX_WHOLE or task.rows == part_rows:
        yield from forms(evolve, 1)
    if task.rows > part_rows:
        yield from forms(evolve, task.rows // part_rows)
    if task.kind != "reupload" and task.rows > 2**task.qubits:
        yield from forms(through_matrix, 1)


def tensorcircuit(task: Task) -> Iterator[Form]:
    import jax
    import tensorcircuit as tc

    tc.set_backend("jax")
    tc.set_dtype("complex128")

    def evolve(weights: Any, state: Any, features: Any) -> Any:
        circuit = tc.Circuit(task.qubits, inputs=None if task.kind == "reupload" else state)
        for gate in task.gates:
            options = {} if gate.name == "cx" else {"theta": _angle(gate, weights, features)}
            getattr(circuit, gate.name)(*(task.qubits - 1 - q for q in gate.qubits), **options)
        return circuit.state()

    return _jax_forms(task, jax.vmap(evolve, (None, 0, 0)))


def _pennylane_gates(task: Task, weights: Any, state: Any, features: Any) -> list[Any]:
    import pennylane as qml

    names = {"rx": qml.RX, "ry": qml.RY, "rz": qml.RZ, "cx": qml.CNOT}
    gates = [] if task.kind == "reupload" else [qml.StatePrep(state, range(task.qubits))]
    for gate in task.gates:
        angle = [] if gate.name == "cx" else [_angle(gate, weights, features)]
        gates.append(names[gate.name](*angle, [task.qubits - 1 - q for q in gate.qubits]))
    return gates


def pennylane_jax(task: Task) -> Iterator[Form]:
    import jax
    import pennylane as qml

    jax.config.update("jax_enable_x64", True)

    @qml.qnode(qml.device("default.qubit", task.qubits), interface="jax", diff_method="backprop")
    def evolve(weights: Any, states: Any, inputs: Any) -> Any:
        _pennylane_gates(task, weights, states, inputs)
        return qml.state()

    return _jax_forms(task, evolve)


def lightning(task: Task) -> Iterator[Form]:
    """Through the device's own methods, which spares it the cost of a QNode."""
    import pennylane as qml

    device = qml.device("lightning.qubit", task.qubits)
    config = device.setup_execution_config(qml.devices.ExecutionConfig(gradient_method="adjoint"))
    parity = qml.expval(qml.prod(*map(qml.Z, range(task.qubits))))
    angles = [gate for gate in task.gates if gate.name != "cx"]
    first = int(task.kind != "reupload")
    trained = [first + index for index, gate in enumerate(angles) if gate.weight is not None]

    def scripts(weights: np.ndarray) -> list[Any]:
        shared = _pennylane_gates(task, weights, task.states[0], task.inputs[0])[first:]
        return [
            qml.tape.QuantumScript(
                [qml.StatePrep(state, range(task.qubits)), *shared]
                if first
                else _pennylane_gates(task, weights, state, features),
                [parity],
                trainable_params=trained,
            )
            for state, features in zip(task.states, task.inputs, strict=True)
        ]

    def gradient(weights: np.ndarray) -> np.ndarray:
        values, jacobian = device.execute_and_compute_derivatives(scripts(weights), config)
        return task.compute_output_gradients(np.array(values)) @ np.array(jacobian)

    yield Form(lambda weights: np.array(device.execute(scripts(weights), config)), gradient)


def qulacs(task: Task) -> Iterator[Form]:
    """Qulacs has no batches, so rows that share all their gates are stacked on extra qubits."""
    from qulacs import ParametricQuantumCircuit, QuantumState
    from qulacs.gate import DiagonalMatrix

    reupload, stacks, first = task.kind == "reupload", [], 0
    while first < task.rows:
        room = 0 if reupload else max(0, _STACKED_QUBITS - task.qubits)
        extra = min(room, (task.rows - first).bit_length() - 1)
        rows, size = slice(first, first := first + 2**extra), task.qubits + extra
        circuit = ParametricQuantumCircuit(size)
        if not reupload:
            # Its backward pass starts from |0⟩, and this is the cheapest way from there.
            for qubit in range(size):
                circuit.add_H_gate(qubit)
            circuit.add_gate(
                DiagonalMatrix(range(size), task.states[rows].ravel() * 2 ** (size / 2))
            )
        for name, qubits, weight, feature in task.gates:
            if name == "cx":
                circuit.add_CNOT_gate(*qubits)
            elif weight is None:
                circuit.add_RotX_gate(*qubits, task.inputs[rows.start, feature])
            else:
                getattr(circuit, f"add_parametric_{name.upper()}_gate")(*qubits, 0.0)
        stacks.append((rows, circuit, QuantumState(size)))

    def finals(weights: np.ndarray) -> Iterator[tuple[Any, ...]]:
        angles = (-weights).tolist()
        for rows, circuit, state in stacks:
            for index, angle in enumerate(angles):
                circuit.set_parameter(index, angle)
            state.set_zero_state()
            circuit.update_quantum_state(state)
            final = state.get_vector().reshape(-1, 2**task.qubits)
            yield (final.real**2 + final.imag**2) @ task.parities, rows, circuit, state, final

    def gradient(weights: np.ndarray) -> np.ndarray:
        total = np.zeros(len(weights))
        for values, rows, circuit, state, final in finals(weights):
            state.load(
                (
                    final * np.outer(task.compute_output_gradients(values, rows), task.parities)
                ).ravel()
            )
            total -= circuit.backprop_inner_product(state)
        return 2 * total

    yield Form(lambda weights: np.concatenate([part[0] for part in finals(weights)]), gradient)


def mindquantum(task: Task) -> Iterator[Form]:
    from mindquantum import Circuit, Hamiltonian, QubitOperator, Simulator

    simulator, circuit = Simulator("mqvector", task.qubits), Circuit()
    parity = Hamiltonian(QubitOperator(" ".join(f"Z{q}" for q in range(task.qubits))))
    for name, qubits, weight, feature in task.gates:
        if name == "cx":
            circuit.x(*qubits[::-1])
        elif weight is None:
            circuit += Circuit().rx(f"x{feature}", *qubits).no_grad().as_encoder()
        else:
            getattr(circuit, name)(f"w{weight}", *qubits)

    def form(whole: Any, run: Callable[[Any, np.ndarray], tuple[Any, Any]]) -> Form:
        adjoint = simulator.get_expectation_with_grad(parity, whole)
        plain = simulator.get_expectation_with_grad(parity, whole.copy().no_grad())

        def gradient(weights: np.ndarray) -> np.ndarray:
            values, jacobian = run(adjoint, weights)
            return task.compute_output_gradients(values.real.ravel()) @ jacobian.real.reshape(
                task.rows, -1
            )

        return Form(lambda weights: run(plain, weights)[0].real.ravel(), gradient)

    def batched(features: np.ndarray) -> Callable[[Any, np.ndarray], tuple[Any, Any]]:
        simulator.reset()
        return lambda operation, weights: operation(features, weights)[::2]

    def row_by_row(operation: Any, weights: np.ndarray) -> tuple[Any, Any]:
        results = []
        for state in task.states:
            simulator.backend.sim.set_qs(state)  # the public method would normalise it again
            results.append(operation(weights))
        values, jacobians = zip(*results, strict=True)
        return np.array(values), np.array(jacobians)

    if task.kind == "reupload":
        yield form(circuit, batched(task.inputs))
        return
    yield form(circuit, row_by_row)
    if task.kind != "real" and task.qubits <= 8:
        pairs = [(a, b) for b in range(task.qubits) for a in range(b)]
        layer = Circuit()
        for qubit in range(task.qubits):
            layer.h(qubit).rz(f"x{qubit}", qubit)
        for a, b in pairs:
            layer.rzz(f"x{a}_{b}", [a, b])
        products = [(np.pi - task.inputs[:, a]) * (np.pi - task.inputs[:, b]) for a, b in pairs]
        encoder = (layer + layer).no_grad().as_encoder()
        yield form(encoder + circuit, batched(2 * np.column_stack([task.inputs, *products])))


PEERS = {
    "TensorCircuit": tensorcircuit,
    "PennyLane JAX": pennylane_jax,
    "Qulacs": qulacs,
    "MindQuantum": mindquantum,
    "Lightning": lightning,
}
PEER_MODULES = {
    "TensorCircuit": "tensorcircuit",
    "PennyLane JAX": "pennylane",
    "Qulacs": "qulacs",
    "MindQuantum": "mindquantum",
    "Lightning": "pennylane_lightning",
}
