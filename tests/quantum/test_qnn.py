"""`FastSamplerQNN` against `SamplerQNN` and `Statevector`."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from qiskit import ClassicalRegister, QuantumCircuit
from qiskit.circuit import Gate, Parameter
from qiskit.circuit.library import real_amplitudes, z_feature_map, zz_feature_map
from qiskit_machine_learning import QiskitMachineLearningError
from qiskit_machine_learning.algorithms import NeuralNetworkClassifier, NeuralNetworkRegressor
from qiskit_machine_learning.circuit.library import raw_feature_vector
from qiskit_machine_learning.connectors import TorchConnector
from qiskit_machine_learning.neural_networks import SamplerQNN
from qiskit_machine_learning.optimizers import SLSQP
from quantum.reference import PARITY, Model, assert_close, assert_gradients, parity

from flwr_faaa.errors import InputError
from flwr_faaa.quantum import FastSamplerQNN, statevectors

MODEL = Model.of(zz_feature_map(2, reps=1), real_amplitudes(2, reps=1))
AMPLITUDES = Model.of(raw_feature_vector(4), real_amplitudes(2, reps=1))
ROUTES = pytest.mark.parametrize("route", [{}, {"shots": 10}], ids=["exact", "shots"])


def assert_same_as_stock(model, rows, weights, **options):
    fast, stock = model.qnn(**options), model.qnn(SamplerQNN, **options)
    assert fast.output_shape == stock.output_shape
    results = [fast.forward(rows, weights), *fast.backward(rows, weights)]
    references = [stock.forward(rows, weights), *stock.backward(rows, weights)]
    for a, b in zip(results, references, strict=True):
        assert type(a) is type(b)
        if a is not None:
            assert_close(*(c.todense() if hasattr(c, "todense") else c for c in (a, b)))


@pytest.mark.parametrize("shape", [(2,), (3, 2), (2, 1, 2)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        PARITY | {"input_gradients": True},
        {"interpret": lambda k: (k % 2, k // 2), "output_shape": (2, 3)},
    ],
)
def test_same_values_and_shapes_as_stock(shape, options):
    rows = np.random.default_rng(0).normal(size=shape)
    assert_same_as_stock(MODEL, rows.tolist(), MODEL.point()[1], **options)


def test_same_as_stock_without_inputs_or_weights():
    circuit, values = real_amplitudes(2, reps=1), [0.1, 0.2, 0.3, 0.4]
    reversed_parameters = [*circuit.parameters][::-1]
    assert_same_as_stock(Model(circuit, [], reversed_parameters), None, values)
    assert_same_as_stock(
        Model(circuit, reversed_parameters, []), values, None, input_gradients=True
    )
    assert_same_as_stock(Model(circuit, reversed_parameters, []), values, None)


def test_sparse_results_are_the_same_as_stock():
    pytest.importorskip("sparse")
    rows, weights = MODEL.point()
    assert_same_as_stock(MODEL, rows, weights, sparse=True, input_gradients=True)
    probabilities, pullback = MODEL.qnn(sparse=True).vjp(rows, weights)
    assert_close(pullback(probabilities), pullback(probabilities.todense()))


def test_some_qubits_measured_into_registers_of_any_name():
    model = Model.of(zz_feature_map(3), real_amplitudes(3))
    circuit = model.circuit.copy()
    circuit.add_register(ClassicalRegister(1, "b"), ClassicalRegister(1, "a"))
    circuit.measure([2, 0], [0, 1])
    rows, weights = model.point()
    qnn = model.qnn(circuit=circuit, interpret=int, output_shape=4)
    assert_close(qnn.forward(rows, weights), model.probabilities(rows, weights, [2, 0]))
    assert_gradients(qnn, qnn.forward, rows, weights)


def test_set_interpret_takes_effect():
    qnn, (rows, weights) = MODEL.qnn(), MODEL.point()
    before = qnn.forward(rows, weights)
    qnn.set_interpret(parity, 2)
    assert_close(qnn.forward(rows, weights), before[:, [0, 1]] + before[:, [3, 2]])


def make_one_hot_model():
    """Only the outcomes 0b01 and 0b10 are reachable, unless `x` flips qubit 0 back."""
    circuit, x, angle = QuantumCircuit(2), Parameter("x"), Parameter("angle")
    circuit.rx(np.pi * x, 0)
    circuit.cry(angle, 0, 1)
    circuit.cx(1, 0)
    return Model(circuit, [x], [angle])


@pytest.mark.parametrize("route", [{}, {"shots": 10**16}], ids=["exact", "shots"])
def test_interpret_may_be_undefined_on_unreachable_outcomes(route):
    interpret = {0b01: 0, 0b10: 1}.__getitem__
    qnn = make_one_hot_model().qnn(interpret=interpret, output_shape=2, **route)
    probabilities, pullback = qnn.vjp([[1.0]], [1.0])
    assert_close(probabilities, [[np.cos(0.5) ** 2, np.sin(0.5) ** 2]], 1e-7)
    assert_close(pullback([[0.0, 2.0]]), [np.sin(1.0)], 1e-7)
    assert_close(qnn.backward([[1.0]], [1.0])[1], np.sin([[[-1.0], [1.0]]]) / 2, 1e-7)
    for method in (qnn.forward, qnn.backward, qnn.vjp):
        with pytest.raises(InputError, match=r"Row 1 reaches .* `interpret\(0\)` raised KeyError"):
            method([[1.0], [0.5]], [1.0])


@pytest.mark.parametrize("interpret", [{1: 0, 2: 1}.get, lambda outcome: outcome - 1])
def test_interpret_may_return_an_invalid_index_for_unreachable_outcomes(interpret):
    model = make_one_hot_model()
    bound = Model(model.circuit.assign_parameters({"x": 1}), [], model.weights)
    actual = bound.qnn(interpret=interpret, output_shape=2).forward(None, [1.0])
    assert_close(actual, [[np.cos(0.5) ** 2, np.sin(0.5) ** 2]])


@pytest.mark.parametrize("kind", [NeuralNetworkClassifier, NeuralNetworkRegressor])
def test_fit_reaches_the_same_weights_as_stock(kind):
    rows, initial_point = MODEL.point(4)
    targets = np.array([0, 1, 1, 0])
    fitted = [
        kind(MODEL.qnn(network, **PARITY), optimizer=SLSQP(maxiter=2), initial_point=initial_point)
        .fit(rows, targets)
        .weights
        for network in (FastSamplerQNN, SamplerQNN)
    ]
    assert np.abs(fitted[0] - initial_point).max() > 0.01
    assert_close(*fitted, 1e-7)


def test_torch_connector_gives_the_same_gradients_as_stock():
    rows, weights = MODEL.point()
    gradients = []
    for network in (FastSamplerQNN, SamplerQNN):
        layer = TorchConnector(MODEL.qnn(network, input_gradients=True, **PARITY), weights)
        inputs = torch.tensor(rows, dtype=torch.float32, requires_grad=True)
        layer(inputs)[:, 0].square().sum().backward()
        gradients.append(np.append(inputs.grad, layer.weight.grad))
    assert_close(*gradients, 1e-6)


@pytest.mark.parametrize("options", [{}, PARITY, {"shots": 100, "seed": 1}])
def test_pickle_gives_the_same_results_and_holds_no_rows(options):
    qnn, (rows, weights) = MODEL.qnn(**options), MODEL.point()
    qnn.forward(rows, weights)
    stored = pickle.dumps(qnn)
    assert rows[0].tobytes() not in stored
    assert_close(pickle.loads(stored).forward(rows, weights), qnn.forward(rows, weights), 0)


def test_any_memory_layout_and_empty_batches_are_accepted():
    qnn, (rows, weights) = AMPLITUDES.qnn(), AMPLITUDES.point(9)
    rows = rows.astype(np.float32).astype(float)
    expected, pullback = qnn.vjp(rows, weights)
    read_only = np.frombuffer(rows.tobytes()).reshape(rows.shape)
    for other in (np.asfortranarray(rows), rows.astype(np.float32), rows.astype(">f8"), read_only):
        assert_close(qnn.forward(other, np.repeat(weights, 2)[::2]), expected, 0)
    assert_close(pullback(np.asfortranarray(expected)), pullback(expected), 0)
    empty, pullback = qnn.vjp(rows[:0], weights)
    assert empty.shape == (0, 4)
    assert_close(pullback(empty), np.zeros(4))


@ROUTES
@pytest.mark.parametrize("model", [MODEL, AMPLITUDES])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_values_are_rejected(model, non_finite, route):
    qnn, (rows, weights) = model.qnn(**route), model.point(9)
    probabilities, pullback = qnn.vjp(rows, weights)
    with pytest.raises(InputError, match="gradients must be finite"):
        pullback(np.full_like(probabilities, non_finite))
    with pytest.raises(InputError, match=r"weights must be finite, but entry \[3\]"):
        qnn.forward(rows, [*weights[:3], non_finite])
    rows[8, 1] = non_finite
    for method in (qnn.forward, qnn.backward, qnn.vjp):
        with pytest.raises(InputError, match=r"inputs must be finite, but entry \[8, 1\]"):
            method(rows, weights)


@ROUTES
def test_rows_outside_the_circuits_domain_are_rejected(route):
    with pytest.raises(InputError, match="Row 1 cannot be normalised"):
        AMPLITUDES.qnn(**route).forward([[1, 0, 0, 0], [0, 0, 0, 0]], np.ones(4))
    circuit = QuantumCircuit(1)
    circuit.ry((x := Parameter("x")).arcsin(), 0)
    with pytest.raises(InputError, match="angle of the circuit"):
        Model(circuit, [x], []).qnn(**route).forward([2.0], None)


def test_wrong_shapes_are_rejected():
    qnn, (rows, weights) = MODEL.qnn(), MODEL.point()
    with pytest.raises(QiskitMachineLearningError, match="last dimension must be 2"):
        qnn.forward(rows.T, weights)
    with pytest.raises(InputError, match="last dimension must be 2"):
        qnn.forward(None, weights)
    with pytest.raises(InputError, match="4 weights, not 3"):
        qnn.vjp(rows, weights[1:])
    with pytest.raises(InputError, match=r"shape \(3, 4\), not \(4,\)"):
        qnn.vjp(rows, weights)[1](np.ones(4))
    for invalid in (rows * 1j, [["ACGT", "TTGA"]], [[1, 2], [3]]):
        with pytest.raises(InputError, match="rectangular arrays of real numbers"):
            qnn.forward(invalid, weights)
    with pytest.raises(InputError, match=r"shape \(rows, 2\)"):
        statevectors(zz_feature_map(2), rows.T)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 0}, "positive integer"),
        ({"interpret": int, "output_shape": 2}, "outside the output shape"),
        ({"interpret": float, "output_shape": 4}, "must return integers"),
        ({"circuit": zz_feature_map(2)}, "each of the circuit's 2 parameters once"),
        ({"circuit": MODEL.circuit.compose(Gate("mystery", 1, []), [0])}, "'mystery' has no"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        MODEL.qnn(**options)


def test_network_pickled_by_version_0_1_0_loads():
    qnn = pickle.loads(Path(__file__).with_name("sampler_qnn_0.1.0.pickle").read_bytes())
    model = Model.of(z_feature_map(2, reps=1), real_amplitudes(2, reps=1))
    rows, weights = model.point()
    assert_close(qnn.forward(rows, weights), model.probabilities(rows, weights))
    assert_gradients(qnn, model.probabilities, rows, weights)
