"""The engine against `Statevector` and finite differences."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.circuit import Gate, Parameter, ParameterVector, library
from qiskit.quantum_info import SparsePauliOp, Statevector, random_hermitian, random_unitary
from qiskit_machine_learning.circuit.library import raw_feature_vector
from quantum.reference import (
    GATES,
    PARITY,
    Model,
    assert_close,
    assert_gradients,
    differences,
    random_model,
)

from flwr_faaa.quantum import statevectors

SEEDS = st.integers(0, 2**32)
ROWS = st.sampled_from([1, 2, 5, 8, 11])


def assert_states(circuit, rows):
    expected = np.array([Statevector(circuit.assign_parameters(row)).data for row in rows])
    assert_close(statevectors(circuit, rows).astype(complex), expected)


def embed_in_circuit(operation):
    """The operation between layers that make every one of its entries matter."""
    count = operation.num_qubits
    circuit = library.efficient_su2(count + 1, reps=1, parameter_prefix="x")
    inputs = [*circuit.parameters]
    circuit.append(operation, np.roll(range(count + 1), 2)[:count].tolist())
    for qubit in range(count + 1):
        circuit.rx(Parameter(f"w{qubit}"), qubit)
    return Model(circuit, inputs, [p for p in circuit.parameters if p not in inputs])


def assert_matches(model):
    rows, weights = model.point(2)
    assert_states(
        model.circuit, np.random.default_rng(0).normal(size=(2, model.circuit.num_parameters))
    )
    qnn = model.qnn()
    assert_close(qnn.forward(rows, weights), model.probabilities(rows, weights))
    assert_gradients(qnn, qnn.forward, rows, weights)
    assert_gradients(model.qnn(shots=10**16, seed=0), qnn.forward, rows, weights)


@given(SEEDS, st.integers(1, 11), ROWS, st.booleans(), st.booleans())
def test_random_circuits_match_statevector(seed, num_qubits, count, real, amplitudes):
    model = random_model(seed, num_qubits, real=real, amplitudes=amplitudes and num_qubits < 6)
    rows, weights = model.point(count, seed)
    expected = model.probabilities(rows, weights)
    assert_close(model.qnn().forward(rows, weights), expected)
    even = expected[:, np.bitwise_count(np.arange(2**num_qubits)) % 2 == 0].sum(axis=1)
    assert_close(model.qnn(**PARITY).forward(rows, weights)[:, 0], even)


@given(SEEDS, st.integers(1, 9), ROWS, st.booleans(), st.booleans(), st.booleans())
def test_random_gradients_match_differences(seed, num_qubits, count, real, amplitudes, parity):
    model = random_model(seed, num_qubits, real=real, amplitudes=amplitudes and num_qubits < 6)
    qnn = model.qnn(**(PARITY if parity else {}))
    assert_gradients(qnn, qnn.forward, *model.point(count, seed))


@given(SEEDS, st.integers(1, 6), st.booleans())
def test_random_states_keep_their_phase_and_stay_real(seed, num_qubits, real):
    circuit = random_model(seed, num_qubits, real=real).circuit
    rows = np.random.default_rng(seed).normal(size=(5, circuit.num_parameters))
    assert_states(circuit, rows)
    assert not real or statevectors(circuit, rows).dtype == float


@pytest.mark.parametrize("name", GATES)
def test_every_standard_gate(name):
    assert_matches(embed_in_circuit(GATES[name]))


class MatrixOnly(Gate):
    def __init__(self):
        super().__init__("matrix_only", 2, [])

    def __array__(self, dtype=None, copy=None):
        return random_unitary(4, seed=5).data


def make_nested_instruction():
    inner = library.real_amplitudes(2, reps=1)
    inner.global_phase = inner.parameters[0] / 3
    outer = QuantumCircuit(3)
    outer.append(inner.to_gate().control(1, ctrl_state=0, annotated=False), [2, 0, 1])
    outer.append(inner.to_instruction(), [1, 2])
    return outer.to_instruction()


def make_gate_with_standard_name():
    circuit = QuantumCircuit(1, name="h")
    circuit.rx(0.4, 0)
    return circuit.to_gate()


TIME = Parameter("t")
OPERATIONS = {
    "nested": make_nested_instruction,
    "named like a standard gate": make_gate_with_standard_name,
    "matrix only": MatrixOnly,
    "unitary": lambda: library.UnitaryGate(random_unitary(8, seed=1)),
    "nearly a swap": lambda: library.UnitaryGate(
        library.SwapGate().to_matrix() @ library.RXXGate(1e-5).to_matrix()
    ),
    "controlled unitary": lambda: library.UnitaryGate(random_unitary(4, seed=2)).control(1),
    "open control": lambda: library.CXGate(ctrl_state=0),
    "open controlled rotation": lambda: library.CRYGate(TIME, ctrl_state=0),
    "many controls": lambda: library.MCXGate(5),
    "many-controlled phase": lambda: library.MCPhaseGate(TIME, 3),
    "annotated": lambda: library.RYGate(TIME).control(2, annotated=True),
    "annotated power": lambda: library.SwapGate().power(0.3, annotated=True),
    "fourier": lambda: library.QFTGate(3),
    "permutation": lambda: library.PermutationGate([1, 2, 0]),
    "diagonal": lambda: library.DiagonalGate(np.exp(1j * np.arange(4) ** 2).tolist()),
    "pauli": lambda: library.PauliGate("XYZ"),
    "pauli product": lambda: library.PauliProductRotationGate(SparsePauliOp("XY").paulis[0], TIME),
    "state preparation": lambda: library.StatePreparation([0.5, -0.5j, 0.5, 0.5]),
    "commuting": lambda: library.PauliEvolutionGate(
        SparsePauliOp(["XY", "ZZ", "II"], [1, 2, 3]), TIME
    ),
    "not commuting": lambda: library.PauliEvolutionGate(SparsePauliOp(["XI", "ZY"], [1, 2]), TIME),
    "hamiltonian": lambda: library.HamiltonianGate(random_hermitian(4, seed=3), TIME),
}


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")  # from the oracle
@pytest.mark.parametrize("name", OPERATIONS)
def test_custom_and_library_operations(name):
    assert_matches(embed_in_circuit(OPERATIONS[name]()))


@pytest.mark.parametrize(
    "form",
    [
        lambda x, w: (x * w).sin() - w.cos() * x.tan(),
        lambda x, w: (w / 2).arcsin() / (2 + x.arccos()) + (x - w).arctan(),
        lambda x, w: (1 - w).exp() * (x + w).log() - 3 / w,
        lambda x, w: w**x + 2**w + (x - 2) ** 2 + (w + x) ** (w * x),
        lambda x, w: (x - w).abs() * (w - 2).sign() + w.conjugate(),
        lambda x, w: x - (w - (2 - x / (w / (x + 1)))),
        lambda x, w: -(x * x * w) + w / (1 + x) - x / w.sin() + w ** (1 + x),
    ],
)
def test_expressions(form):
    x, w = Parameter("x"), Parameter("w")
    circuit = QuantumCircuit(1)
    circuit.ry(form(x, w), 0)
    model = Model(circuit, [x], [w])
    rows, weights = np.array([[0.2], [0.9], [0.55]]), np.array([0.7])
    assert_close(model.qnn().forward(rows, weights), model.probabilities(rows, weights))
    assert_gradients(model.qnn(), model.probabilities, rows, weights)


def test_angles_of_any_size_are_exact():
    circuit = QuantumCircuit(1)
    circuit.ry(Parameter("x"), 0)
    sizes = np.geomspace(1e-9, 1e200, 2000) * np.resize([1, -1], 2000)
    angles = np.concatenate([sizes, np.linspace(-50, 50, 2001)])
    expected = np.column_stack([np.cos(angles / 2), np.sin(angles / 2)])
    assert_close(statevectors(circuit, angles[:, None]), expected, 1e-15)


def list_loader_variants():
    x, w = ParameterVector("x", 4), ParameterVector("w", 4)
    loader = raw_feature_vector(4)
    yield "some qubits", [(loader.assign_parameters(x), [2, 0])]
    yield "wrapped", [(loader.assign_parameters(x).to_instruction(), [0, 1])]
    yield "repeated and reordered", [(loader.assign_parameters([x[2], x[0], x[2], x[1]]), [0, 1])]
    yield "trained", [(loader.assign_parameters([x[0] * w[0], 0.5, w[1], x[1]]), [1, 2])]
    pairs = [raw_feature_vector(2).assign_parameters(part) for part in (x[:2], x[2:])]
    yield "two registers", [(pairs[0], [0]), (pairs[1], [2])]


@pytest.mark.parametrize(
    "parts", dict(list_loader_variants()).values(), ids=dict(list_loader_variants())
)
def test_amplitudes_loaded_in_other_ways(parts):
    circuit = QuantumCircuit(3)
    for part, qubits in parts:
        circuit.compose(part, qubits, inplace=True)
    circuit.compose(library.efficient_su2(3, reps=1), inplace=True)
    inputs = [p for p in circuit.parameters if p.name.startswith("x")]
    model = Model(circuit, inputs, [p for p in circuit.parameters if p not in inputs])
    rows, weights = model.point()
    qnn = model.qnn()
    assert_close(qnn.forward(rows, weights), model.probabilities(rows, weights))
    assert_gradients(qnn, qnn.forward, rows, weights)


def test_wide_amplitudes_load_in_order():
    model = Model.of(raw_feature_vector(1024), library.real_amplitudes(10, reps=2))
    rows, weights = model.point()
    ansatz = library.real_amplitudes(10, reps=2).assign_parameters(weights)
    states = [Statevector(row / np.linalg.norm(row)).evolve(ansatz) for row in rows]
    assert_close(model.qnn().forward(rows, weights), np.array([s.probabilities() for s in states]))


@given(st.integers(2, 6), st.integers(250, 270), st.booleans(), st.booleans(), st.booleans())
def test_many_rows_through_one_matrix(num_qubits, count, real, amplitudes, parity):
    feature_map = (
        raw_feature_vector(2**num_qubits) if amplitudes else library.zz_feature_map(num_qubits)
    )
    ansatz = (library.real_amplitudes if real else library.efficient_su2)(num_qubits)
    model = Model.of(feature_map, ansatz)
    qnn, (rows, weights) = model.qnn(**(PARITY if parity else {})), model.point(count)
    if not parity:
        assert_close(qnn.forward(rows, weights)[-2:], model.probabilities(rows[-2:], weights))
    assert_gradients(qnn, qnn.forward, rows, weights)


@pytest.mark.parametrize(("num_qubits", "reps"), [(6, 4), (8, 10)])
def test_deep_circuits_through_one_large_matrix(num_qubits, reps):
    ansatz = library.efficient_su2(num_qubits, reps=reps)
    model = Model.of(library.z_feature_map(num_qubits), ansatz)
    qnn, (rows, weights) = model.qnn(**PARITY), model.point(33 << num_qubits)
    probabilities, pullback = qnn.vjp(rows, weights)
    selected, output_gradients = [0, len(rows) // 2, -1], np.zeros_like(probabilities)
    odd = np.bitwise_count(np.arange(2**num_qubits)) % 2
    assert_close(probabilities[selected, 1], model.probabilities(rows[selected], weights) @ odd)
    output_gradients[selected] = [[1, -2], [0.5, 3], [-1, 0]]
    expected = differences(lambda w: qnn.forward(rows[selected], w), weights)
    assert_close(
        pullback(output_gradients), np.tensordot(output_gradients[selected], expected, 2), 1e-6
    )


@pytest.mark.parametrize(("num_qubits", "row_count"), [(6, 1), (6, 300), (9, 9), (13, 2)])
def test_fused_diagonal_runs_match_statevector(num_qubits, row_count):
    feature_map = library.zz_feature_map(num_qubits)
    model = Model.of(feature_map, library.real_amplitudes(num_qubits, reps=1))
    rows, weights = model.point(row_count)
    assert_close(model.qnn().forward(rows, weights)[-2:], model.probabilities(rows[-2:], weights))
    assert_states(feature_map, rows[:9])
    qnn = model.qnn(**PARITY)
    assert_gradients(qnn, qnn.forward, rows[:9], weights, 1e-5)
