"""Shots, samplers, transpiled circuits and circuits that are not unitary."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit import ClassicalRegister, QuantumCircuit, generate_preset_pass_manager
from qiskit.circuit import Parameter
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit.primitives import StatevectorSampler
from qiskit.quantum_info import DensityMatrix, Statevector
from qiskit.transpiler import CouplingMap
from qiskit_aer.noise import NoiseModel, ReadoutError
from qiskit_aer.primitives import SamplerV2
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.gradients import LinCombSamplerGradient, ParamShiftSamplerGradient
from qiskit_machine_learning.primitives import QMLSampler
from quantum.reference import PARITY, Model, assert_close, assert_gradients, random_model

from flwr_faaa.errors import InputError
from flwr_faaa.quantum.amplitude import amplitude_tree, tree_angles

MODEL = Model.of(zz_feature_map(3, reps=1), real_amplitudes(3, reps=1))
AMPLITUDES = Model.of(raw_feature_vector(4), real_amplitudes(2, reps=1))
ENOUGH = 10**15
"""Shots that leave an error of about 1e-8."""


class Recording(QMLSampler):
    def __init__(self):
        super().__init__()
        self.jobs = []

    def run(self, pubs, **options):
        self.jobs.append(pubs)
        return super().run(pubs, **options)


def assert_matches_reference(qnn, model, tolerance=1e-6, function=None):
    function, (rows, weights) = function or model.probabilities, model.point(2)
    assert_close(qnn.forward(rows, weights), function(rows, weights), tolerance)
    assert_gradients(qnn, function, rows, weights, tolerance)


@pytest.mark.parametrize("num_qubits", [1, 2, 3, 5])
def test_tree_prepares_signed_and_sparse_rows(num_qubits):
    size, tree = 2**num_qubits, amplitude_tree(num_qubits)
    rows = np.vstack([np.random.default_rng(0).normal(size=(3, size)), -np.eye(size)[[0, -1]]])
    states = [Statevector(tree.assign_parameters(angles)).data for angles in tree_angles(rows)]
    assert_close(np.array(states), rows / np.linalg.norm(rows, axis=1, keepdims=True) + 0j)
    assert (tree.count_ops()["ry"], tree.count_ops().get("cx", 0)) == (size - 1, size - 2)


@pytest.mark.parametrize("rows", [[[1, 2, 3]], [[0, 0]], [[1, np.nan]]])
def test_tree_refuses_rows_that_are_not_states(rows):
    with pytest.raises(InputError, match="row of amplitudes"):
        tree_angles(rows)


@given(st.integers(0, 2**32), st.integers(1, 4), st.booleans())
def test_shift_rule_is_unbiased_on_random_circuits(seed, num_qubits, amplitudes):
    model = random_model(seed, num_qubits, amplitudes=amplitudes)
    assert_matches_reference(model.qnn(shots=ENOUGH, seed=seed), model, 2e-6, model.qnn().forward)


@settings(max_examples=6)
@given(st.integers(0, 2**32), st.booleans())
def test_sampler_matches_the_reference_on_random_circuits(seed, amplitudes):
    model = random_model(seed, 2, amplitudes=amplitudes, gates=4)
    assert_matches_reference(model.qnn(sampler=QMLSampler()), model)


def test_shots_repeat_with_the_seed_and_differ_between_calls():
    rows, weights = MODEL.point()
    first, second = (MODEL.qnn(shots=64, seed=np.random.SeedSequence(5)) for _ in range(2))
    frequencies = first.forward(rows, weights)
    assert_close(second.forward(rows, weights), frequencies, 0)
    assert_close(second.backward(rows, weights)[1], first.backward(rows, weights)[1], 0)
    assert_close(frequencies * 64, np.round(frequencies * 64))
    assert not np.array_equal(first.forward(rows, weights), frequencies)


def test_shot_noise_has_the_variance_of_hardware():
    circuit = QuantumCircuit(1)
    circuit.ry(x := Parameter("x"), 0)
    circuit.ry(w := Parameter("w"), 0)
    qnn, rows = Model(circuit, [x], [w]).qnn(shots=100, seed=0), np.zeros((20_000, 1))
    assert qnn.forward(rows, [1]).var(axis=0) == pytest.approx(np.sin(1) ** 2 / 400, rel=0.05)
    assert qnn.backward(rows, [1])[1].var(axis=0) == pytest.approx(np.cos(1) ** 2 / 800, rel=0.05)


def test_sampler_gets_one_pub_a_call_on_one_circuit():
    qnn, (rows, weights) = AMPLITUDES.qnn(sampler=(sampler := Recording())), AMPLITUDES.point()
    probabilities, pullback = qnn.vjp(rows, weights)
    pullback(probabilities)
    qnn.backward(rows, weights)
    assert [len(values) for [(_, values)] in sampler.jobs] == [3, 3 * 2 * 4, 3 * 2 * 4]
    assert len({id(circuit) for [(circuit, _)] in sampler.jobs}) == 1


def test_sampler_set_later_is_used():
    qnn = MODEL.qnn()
    qnn.sampler = Recording()
    qnn.forward(*MODEL.point())
    assert len(qnn.sampler.jobs) == 1


def test_shots_set_later_are_used_by_that_network_alone():
    exact, point = MODEL.qnn(), MODEL.point()
    drawn = copy.copy(exact)
    drawn.shots = 1
    assert set(drawn.forward(*point).flat) == {0, 1}
    assert_close(copy.copy(exact).forward(*point), MODEL.probabilities(*point))


def test_shots_reach_the_sampler_and_a_seed_that_cannot_is_reported():
    for sampler in (StatevectorSampler(), QMLSampler()):
        with pytest.warns(UserWarning, match="seed the sampler"):
            qnn = MODEL.qnn(sampler=sampler, shots=1, seed=0)
        assert set(qnn.forward(*MODEL.point()).flat) == {0, 1}


def test_noise_model_is_honoured():
    noise = NoiseModel()
    noise.add_all_qubit_readout_error(ReadoutError([[0.8, 0.2], [0.2, 0.8]]))
    sampler = SamplerV2(seed=1, options={"backend_options": {"noise_model": noise}})
    qnn, exact = AMPLITUDES.qnn(sampler=sampler, shots=2000, **PARITY), AMPLITUDES.qnn(**PARITY)
    assert_matches_reference(
        qnn, AMPLITUDES, 0.05, lambda *point: 0.5 + 0.36 * (exact.forward(*point) - 0.5)
    )


@pytest.mark.parametrize("num_bits", [3, 11, 70])
def test_registers_of_any_name_and_width_keep_rows_apart(num_bits):
    circuit = MODEL.circuit.copy()
    circuit.add_register(ClassicalRegister(1, "low"), ClassicalRegister(num_bits - 1, "high"))
    circuit.measure([0, 1, 2], [0, 1, num_bits - 1])
    qnn = MODEL.qnn(
        circuit=circuit,
        sampler=StatevectorSampler(default_shots=4000, seed=np.random.default_rng(0)),
        interpret=lambda outcome: outcome & 3 | outcome >> (num_bits - 1) << 2,
        output_shape=8,
    )
    assert_close(qnn.forward(*MODEL.point()), MODEL.probabilities(*MODEL.point()), 0.03)


@pytest.mark.parametrize("sampler", [None, QMLSampler()], ids=["engine", "sampler"])
@pytest.mark.parametrize("way", ["pass manager", "unmeasured", "measured before", "measured after"])
def test_layout_is_applied_once(way, sampler):
    manager = generate_preset_pass_manager(
        1,
        basis_gates=["rz", "sx", "cx"],
        coupling_map=CouplingMap.from_line(4),
        initial_layout=[3, 0, 2],
        seed_transpiler=0,
    )
    options = {
        "pass manager": {"pass_manager": manager},
        "unmeasured": {"circuit": manager.run(MODEL.circuit)},
        "measured before": {"circuit": manager.run(MODEL.circuit.measure_all(inplace=False))},
        "measured after": {"circuit": manager.run(MODEL.circuit).measure_all(inplace=False)},
    }[way]
    assert_matches_reference(MODEL.qnn(sampler=sampler, **options), MODEL)


def test_idle_qubits_of_a_wide_device_cost_nothing():
    manager = generate_preset_pass_manager(
        3,
        basis_gates=["rz", "sx", "cz"],
        coupling_map=CouplingMap.from_line(127),
        seed_transpiler=0,
    )
    assert_matches_reference(AMPLITUDES.qnn(pass_manager=manager), AMPLITUDES)


@pytest.mark.parametrize("kind", [ParamShiftSamplerGradient, LinCombSamplerGradient])
def test_gradient_object_is_honoured(kind):
    sampler = Recording()
    assert_matches_reference(AMPLITUDES.qnn(gradient=kind(sampler)), AMPLITUDES)
    assert sampler.jobs


def create_mid_circuit_model(interrupt):
    circuit = z_feature_map(2, reps=1)
    inputs = [*circuit.parameters]
    circuit.add_register(ClassicalRegister(1, "midway"))
    circuit.compose(real_amplitudes(2, reps=1, parameter_prefix="a"), inplace=True)
    interrupt(circuit)
    circuit.compose(real_amplitudes(2, reps=1, parameter_prefix="b"), inplace=True)
    model = Model(circuit, inputs, [p for p in circuit.parameters if p not in inputs])
    return model, circuit.measure_all(inplace=False)


def compute_dephased_probabilities(model, rows, weights):
    """Probabilities, with each midway measurement as the dephasing that it is."""
    result = []
    for row in rows:
        state, circuit = DensityMatrix.from_label("00"), model.bound(row, weights)
        for item in circuit.data:
            qubits = [circuit.find_bit(qubit).index for qubit in item.qubits]
            if item.name == "measure":
                state = (state + state.evolve(np.diag([1, -1]), qubits)) / 2
            else:
                state = state.evolve(item.operation, qubits)
        result.append(state.probabilities())
    return np.array(result)


@pytest.mark.parametrize(
    "interrupt",
    [lambda c: c.reset(0), lambda c: c.measure(1, 0), lambda c: c.initialize([0.6, 0.8j], 1)],
    ids=["reset", "measure", "initialize"],
)
def test_resets_and_midway_measurements_are_exact(interrupt):
    model, measured = create_mid_circuit_model(interrupt)
    assert_matches_reference(
        model.qnn(circuit=measured),
        model,
        1e-6,
        lambda *p: compute_dephased_probabilities(model, *p),
    )


def test_circuit_that_branches_runs_on_aer():
    def reset_with_conditional(circuit):
        circuit.measure(0, 0)
        with circuit.if_test((0, 1)):
            circuit.x(0)
            circuit.rz(circuit.parameters[0], 0)

    model, measured = create_mid_circuit_model(reset_with_conditional)
    qnn = model.qnn(circuit=measured, shots=2000, seed=0)
    exact, point = create_mid_circuit_model(lambda c: c.reset(0))[0].qnn(), model.point(1)
    assert_close(qnn.forward(*point), exact.forward(*point), 0.04)
    assert_close(qnn.backward(*point)[1], exact.backward(*point)[1], 0.04)
    assert not np.array_equal(qnn.forward(*point), qnn.forward(*point))


def test_statevector_sampler_is_not_used_for_a_reset():
    with pytest.raises(InputError, match="one random branch"):
        create_mid_circuit_model(lambda c: c.reset(0))[0].qnn(sampler=StatevectorSampler())
