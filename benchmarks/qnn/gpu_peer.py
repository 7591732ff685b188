"""TensorCircuit-NG on JAX, on a GPU, in every form in which it may be fastest."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tasks import Task

_MAX_UNROLLED_REPS = 6  # deeper circuits take minutes to compile without `scan`
_MIN_REMAT_AMPLITUDES = 1 << 23


class PeerForm(NamedTuple):
    layers: str
    """`unrolled`; `scan`; or `remat`, a scan that recomputes each layer to save memory."""
    start: str
    """`states`, the encoded ones; `matrix`, basis vectors, then a product; or `zero`, |0⟩."""
    contractor: str

    def __str__(self) -> str:
        return ", ".join(self)


def list_forms(task: Task, contractors: list[str]) -> list[PeerForm]:
    layers = ["unrolled"] if task.reps <= _MAX_UNROLLED_REPS else []
    layers += ["scan", "remat"] if task.rows << task.qubits >= _MIN_REMAT_AMPLITUDES else ["scan"]
    starts = {"reupload": ["zero"], "ry": ["states", "zero"]}.get(task.kind, ["states"])
    if task.kind != "reupload" and task.rows > 2**task.qubits:
        starts.append("matrix")
    return [PeerForm(a, b, c) for a in layers for b in starts for c in contractors]


def _configure_jax(precision: str) -> Any:
    import jax

    jax.config.update("jax_enable_x64", precision == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")  # the default is 19-bit TF32
    return jax


def _get_shapes(task: Task, precision: str) -> list[tuple[tuple[int, ...], np.dtype]]:
    """Of the weights, the encoded states, the features, the labels and the parities."""
    real, length = np.dtype(precision), 2**task.qubits
    return [
        (task.weights.shape, real),
        ((task.rows, 1 if task.kind == "reupload" else length), np.result_type(real, np.complex64)),
        ((task.rows, task.qubits), real),
        ((task.rows,), real),
        ((length,), real),
    ]


def compile_gradient(text: str, precision: str, form: PeerForm) -> Any:
    """The serialized executable of the loss's gradient."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax.numpy as jnp
    import tensorcircuit as tc
    from jax.experimental.serialize_executable import serialize

    task = Task.parse(text)
    shapes, qubits = _get_shapes(task, precision), range(task.qubits - 1, -1, -1)
    tc.set_backend("jax")
    tc.set_dtype(shapes[1][1].name)
    tc.set_contractor(form.contractor, preprocessing=True)
    jax = _configure_jax(precision)

    def apply_layers(state: Any, layers: Any, features: Any, entangles_first: bool) -> Any:
        circuit = tc.Circuit(task.qubits, inputs=state)
        for position, qubit in enumerate(qubits) if state is None and task.kind == "ry" else ():
            circuit.ry(qubit, theta=features[position])
        for index, angles in enumerate(layers):
            for qubit in range(task.qubits - 1) if index or entangles_first else ():
                circuit.cx(qubit + 1, qubit)
            for position, qubit in enumerate(qubits):
                if task.kind == "reupload":
                    circuit.rx(qubit, theta=features[position])
                for name, row in zip(("ry", "rz"), angles, strict=False):
                    getattr(circuit, name)(qubit, theta=row[position])
        return circuit.state()

    def evolve(layers: Any, state: Any, features: Any) -> Any:
        state = None if form.start == "zero" else state
        if form.layers == "unrolled":
            return apply_layers(state, layers, features, False)

        def step(state: Any, angles: Any) -> tuple[Any, None]:
            return apply_layers(state, [angles], features, True), None

        state = apply_layers(state, layers[:1], features, False)
        body = jax.checkpoint(step) if form.layers == "remat" else step
        return jax.lax.scan(body, state, layers[1:])[0]

    def compute_loss(weights: Any, states: Any, features: Any, labels: Any, parities: Any) -> Any:
        layers = weights.reshape(task.reps + 1, -1, task.qubits)
        if form.start == "matrix":
            basis = jnp.eye(2**task.qubits, dtype=states.dtype)
            final = states @ jax.vmap(evolve, (None, 0, None))(layers, basis, None)
        else:
            final = jax.vmap(evolve, (None, 0, 0))(layers, states, features)
        return jnp.mean(((final.real**2 + final.imag**2) @ parities - labels) ** 2)

    arguments = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    return serialize(jax.jit(jax.grad(compute_loss)).lower(*arguments).compile())


def load_gradient(
    task: Task, precision: str, states: np.ndarray, serialized: Any
) -> Callable[[np.ndarray], np.ndarray]:
    """A function from weights to the gradient. Every other argument already is on the GPU."""
    jax = _configure_jax(precision)
    from jax.experimental.serialize_executable import deserialize_and_load

    executable = deserialize_and_load(*serialized)
    arrays = (states, task.inputs[:, : task.qubits], task.labels, task.parities)
    dtypes = [dtype for _, dtype in _get_shapes(task, precision)[1:]]
    resident = [jax.device_put(a.astype(dtype)) for a, dtype in zip(arrays, dtypes, strict=True)]
    return lambda weights: np.asarray(executable(weights.astype(precision), *resident))
