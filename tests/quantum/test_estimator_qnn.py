"""`FastEstimatorQNN` against `EstimatorQNN` and `Statevector`."""

import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from qiskit.circuit.library import efficient_su2, real_amplitudes, z_feature_map, zz_feature_map
from qiskit.primitives import StatevectorEstimator
from qiskit.quantum_info import Pauli, SparseObservable, SparsePauliOp, random_hermitian
from qiskit.transpiler import CouplingMap, generate_preset_pass_manager
from qiskit_machine_learning.algorithms import NeuralNetworkClassifier, NeuralNetworkRegressor
from qiskit_machine_learning.gradients import ParamShiftEstimatorGradient
from qiskit_machine_learning.neural_networks import EstimatorQNN
from qiskit_machine_learning.optimizers import SLSQP
from quantum.reference import (
    Model,
    assert_close,
    compute_reference_jacobians,
    make_observables,
    random_model,
)

from flwr_faaa.errors import InputError
from flwr_faaa.quantum import FastEstimatorQNN

MODEL = Model.of(zz_feature_map(2, reps=1), efficient_su2(2, reps=1))
OBSERVABLES = [SparsePauliOp(["ZI", "XY", "II"], [0.5, -1, 2]), SparsePauliOp("IX")]
EXACT_ESTIMATOR = {"estimator": StatevectorEstimator(), "default_precision": 0}


def create_qnn(model=MODEL, **options):
    return model.qnn(FastEstimatorQNN, input_gradients=True, **options)


def compute_results(qnn, rows, weights):
    return [qnn.forward(rows, weights), *qnn.backward(rows, weights)]


def assert_same_results(qnn, reference, rows, weights, tolerance=1e-9):
    results = [compute_results(network, rows, weights) for network in (qnn, reference)]
    for actual, expected in zip(*results, strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert_close(actual, expected, tolerance)


def create_pass_manager(physical_count):
    return generate_preset_pass_manager(
        1,
        basis_gates=["rz", "sx", "cx"],
        coupling_map=CouplingMap.from_line(physical_count),
        initial_layout=[physical_count - 1, 0],
        seed_transpiler=0,
    )


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.integers(1, 6), st.booleans())
def test_random_circuits_match_statevector(seed, num_qubits, real):
    model, observables = (
        random_model(seed, num_qubits, real=real),
        make_observables(seed, num_qubits),
    )
    qnn, (rows, weights) = create_qnn(model, observables=observables), model.point(2, seed)
    reference = partial(model.compute_expectations, observables=observables)
    expected = [reference(rows, weights), *compute_reference_jacobians(reference, rows, weights)]
    for actual, value in zip(compute_results(qnn, rows, weights), expected, strict=True):
        assert_close(actual, value)
    outputs, pullback = qnn.vjp(rows, weights)
    assert_close(pullback(outputs), np.tensordot(outputs, expected[2], 2))


@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 1, 2)])
@pytest.mark.parametrize("observables", [None, OBSERVABLES[0], OBSERVABLES])
def test_values_and_shapes_match_stock(shape, observables):
    rows = np.random.default_rng(0).normal(size=shape)
    options = {"observables": observables, "input_gradients": len(shape) == 2}
    fast, stock = (MODEL.qnn(kind, **options) for kind in (FastEstimatorQNN, EstimatorQNN))
    assert isinstance(fast, EstimatorQNN)
    assert [*fast.observables] == [*stock.observables]
    assert_same_results(fast, stock, rows, MODEL.point()[1])


def test_observables_of_every_type_are_accepted():
    matrix, (rows, weights) = random_hermitian(4, seed=0), MODEL.point()
    pauli = SparsePauliOp("XZ")
    for observable, equivalent in [
        ("XZ", pauli),
        (Pauli("-XZ"), -pauli),
        ({"XZ": 2.0}, 2 * pauli),
        (SparseObservable("0Z"), SparsePauliOp(["IZ", "ZZ"], [0.5, 0.5])),
        (matrix, matrix),
    ]:
        expected = MODEL.compute_expectations(rows, weights, [equivalent])
        assert_close(create_qnn(observables=observable).forward(rows, weights), expected)


@pytest.mark.parametrize("physical_count", [2, 4])
@pytest.mark.parametrize("options", [{}, {"shots": 10**16}, EXACT_ESTIMATOR])
def test_layout_is_applied_once(physical_count, options):
    pass_manager = create_pass_manager(physical_count)
    transpiled = pass_manager.run(MODEL.circuit)
    physical = [observable.apply_layout(transpiled.layout) for observable in OBSERVABLES]
    cases = [
        {"pass_manager": pass_manager, "observables": OBSERVABLES},
        {"pass_manager": pass_manager, "observables": physical, "circuit": transpiled},
        {"circuit": transpiled},
    ]
    if physical_count > 2:
        cases.append({"circuit": transpiled, "observables": OBSERVABLES})
        cases.append({"pass_manager": pass_manager, "observables": physical})
    for case in cases:
        reference = create_qnn(observables=OBSERVABLES if "observables" in case else None)
        assert_same_results(create_qnn(**case, **options), reference, *MODEL.point(1), 1e-6)


@pytest.mark.parametrize(
    "options",
    [EXACT_ESTIMATOR, {"gradient": ParamShiftEstimatorGradient(StatevectorEstimator())}],
    ids=["estimator", "gradient"],
)
@pytest.mark.parametrize("amplitudes", [False, True])
def test_primitives_match_the_engine(options, amplitudes):
    model = random_model(1, 2, amplitudes=amplitudes, gates=4)
    qnn, reference = (create_qnn(model, observables=OBSERVABLES, **o) for o in (options, {}))
    assert_same_results(qnn, reference, *model.point(2))


def test_assigned_estimator_receives_the_precision():
    qnn, (rows, weights) = create_qnn(default_precision=0.1), MODEL.point(200)
    exact = qnn.forward(rows, weights)
    qnn.estimator = StatevectorEstimator(seed=np.random.default_rng(0))
    assert np.std(qnn.forward(rows, weights) - exact) == pytest.approx(0.1, rel=0.2)
    qnn.shots = 10_000
    assert np.std(qnn.forward(rows, weights) - exact) == pytest.approx(0.01, rel=0.2)


def test_shots_have_binomial_variance_and_follow_the_seed():
    rows, weights = MODEL.point(2000)
    exact = create_qnn().forward(rows, weights)
    first, second = (create_qnn(shots=100, seed=1).forward(rows, weights) for _ in range(2))
    assert_close(first, second, 0)
    assert np.mean((first - exact) ** 2) == pytest.approx(np.mean(1 - exact**2) / 100, rel=0.1)


@pytest.mark.parametrize("kind", [NeuralNetworkClassifier, NeuralNetworkRegressor])
def test_fit_and_score_match_stock(kind):
    model = Model.of(z_feature_map(2, reps=1), real_amplitudes(2, reps=1))
    (rows, initial_point), targets = model.point(4), np.array([-1, 1, 1, -1])
    fast, stock = (
        kind(model.qnn(network), optimizer=SLSQP(maxiter=2), initial_point=initial_point)
        for network in (FastEstimatorQNN, EstimatorQNN)
    )
    assert_close(fast.fit(rows, targets).weights, stock.fit(rows, targets).weights, 1e-7)
    assert np.abs(fast.weights - initial_point).max() > 0.01
    assert fast.score(rows, targets) == pytest.approx(stock.score(rows, targets))


def test_pickle_gives_the_same_results_and_holds_no_rows():
    qnn, (rows, weights) = create_qnn(observables=OBSERVABLES), MODEL.point()
    qnn.forward(rows, weights)
    stored = pickle.dumps(qnn)
    assert rows[0].tobytes() not in stored
    assert_same_results(pickle.loads(stored), qnn, rows, weights, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observables": []}, "is empty"),
        ({"observables": "ZZZ"}, "3 qubits and the circuit 2"),
        ({"observables": SparsePauliOp("ZZ", 1j)}, "real and finite"),
        ({"observables": ["QZ"]}, "not a Pauli sum"),
        ({"shots": 1.5}, "positive integer"),
        ({"device": "tpu"}, "`device` must be one of"),
        ({"precision": 0.01}, "`precision` must be one of"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        create_qnn(**options)


@pytest.mark.parametrize("options", [{}, {"shots": 10}, EXACT_ESTIMATOR])
def test_invalid_inputs_are_rejected(options):
    qnn, (rows, weights) = create_qnn(**options), MODEL.point()
    with pytest.raises(InputError, match="last dimension must be 2"):
        qnn.forward(rows.T, weights)
    rows[2, 1] = np.nan
    for method in (qnn.forward, qnn.backward, qnn.vjp):
        with pytest.raises(InputError, match=r"inputs must be finite, but entry \[2, 1\]"):
            method(rows, weights)
