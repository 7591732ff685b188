"""The circuit models: their gradients, their optimisers, and what they learn."""

from dataclasses import replace

import numpy as np
import pytest
from models.builders import build_model
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import efficient_su2, zz_feature_map
from qiskit.quantum_info import Pauli, Statevector
from scipy.optimize import approx_fprime
from scipy.special import softmax
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from toy import FAST_SETTINGS, draw_sequences, make_gc_dataset

from flwr_faaa.data import as_samples
from flwr_faaa.errors import InputError
from flwr_faaa.experiment import simulate
from flwr_faaa.quantum.backends.builtin import EngineBackend

IDEAL = {"links": "ideal"}


@pytest.mark.parametrize("loss", ["cross-entropy", "squared-error"])
@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ({}, "ab"),
        ({"model": "vqc", "logit-scale": 2}, "ab"),
        ({"model": "vqc", "encoding": "zz", "entangler": "crx"}, "abc"),
        ({"readout": "linear", "ansatz": "efficient-su2"}, "abc"),
    ],
)
def test_gradient_descent_step_equals_finite_differences(values, labels, loss):
    step = {"optimizer": "gradient-descent", "local-steps": 1, "learning-rate": 1, "loss": loss}
    model, context = build_model(values | step, as_samples(*make_gc_dataset(60, labels=labels)))
    start, offset = context.rng.normal(size=len(model.get_periods()["0"])), np.arange(len(labels))

    def compute_loss(vector):
        predicted = softmax(model.compute_outputs({"0": vector}, context.inputs) + offset, axis=1)
        if loss == "cross-entropy":
            return log_loss(context.targets, predicted)
        return ((predicted - np.eye(len(labels))[context.targets]) ** 2).sum(axis=1).mean()

    trained = model.fit_parameters({"0": start}, replace(context, output_offset=offset))["0"]
    np.testing.assert_allclose(start - trained, approx_fprime(start, compute_loss, 1e-7), atol=2e-5)


def test_classical_parameters_get_their_exact_gradient_with_shots():
    """A step of Adam has the sign of the gradient, which perturbing these weights would lose."""
    rows = as_samples(*make_gc_dataset(90, labels="abc"))
    values = {"readout": "linear", "local-steps": 1, "depth": 3}
    start = {"0": np.concatenate([np.ones(16), np.zeros(51)])}
    steps = []
    for backend in (EngineBackend(), EngineBackend(shots=100_000, seed=0)):
        model, context = build_model(values, rows, backend)
        steps.append(model.fit_parameters(start, context)["0"][16:])
    assert np.mean(np.sign(steps[0]) == np.sign(steps[1])) > 0.85


def test_shots_cost_at_most_three_points_on_eight_digit_classes():
    pixels, labels = load_digits(n_class=8, return_X_y=True)
    exact, sampled = (simulate({"shots": s}, data=(pixels, labels)).accuracy for s in (0, 1024))
    assert sampled > exact - 0.03 > 0.9


def test_frozen_circuit_keeps_its_angles_and_trains_its_output_layer():
    values = {"readout": "linear", "freeze-circuit": True}
    first, last = (simulate(values | {"num-server-rounds": count}) for count in (1, 10))
    angle_count = last.summary["quantum-parameters"]
    np.testing.assert_allclose(
        *(r.model.parameters[:angle_count] for r in (first, last)), atol=1e-9
    )
    assert last.accuracy > 0.8
    assert last.summary["bell-pairs"] == 0


@pytest.mark.parametrize("model", ["qnn", "vqc", "pegasos"])
def test_each_model_learns_the_bundled_set(model):
    runs = [simulate(IDEAL | {"model": model, "seed": seed}) for seed in range(3)]
    assert np.mean([run.accuracy for run in runs]) > 0.88


@pytest.mark.parametrize("optimizer", ["gradient-descent", "cobyla", "spsa", "l-bfgs"])
def test_each_optimiser_learns(optimizer):
    values = {"model": "vqc", "optimizer": optimizer, "num-server-rounds": 4, "partition": "iid"}
    assert simulate(IDEAL | values | {"num-clients": 2}, data=make_gc_dataset(300)).accuracy > 0.8


def test_gradient_descent_stops_at_its_tolerance():
    values = IDEAL | FAST_SETTINGS | {"optimizer": "gradient-descent", "loss": "squared-error"}
    # Squared error between two distributions cannot exceed 2.
    rounds = simulate(values | {"tolerance": 2}).rounds
    assert [row["dispersion"] for row in rounds] == [0, 0, 0]
    assert simulate(values).rounds[0]["dispersion"] > 0


def test_proximal_term_keeps_clients_near_the_global_model():
    values = IDEAL | {"optimizer": "adam"}
    free, held = (simulate(values | {"proximal": mu}).rounds[0]["dispersion"] for mu in (0, 20))
    assert held < free / 3


@pytest.mark.parametrize("encoding", ["kmer", "one-hot", "amplitude", "z", "zz", "pauli"])
def test_no_encoding_leaks_the_label_of_random_dna(encoding):
    rng = np.random.default_rng(0)
    # Ordered by class, which an encoding by first appearance would give away.
    train, test = ((draw_sequences(rng, n, 16), np.repeat([0, 1], n // 2)) for n in (300, 2000))
    accuracy = simulate(IDEAL | {"encoding": encoding}, data=train, test_data=test).accuracy
    assert abs(accuracy - 0.5) < 0.04


def test_one_hot_finds_a_motif_at_a_fixed_position(tmp_path):
    rng = np.random.default_rng(0)
    motifs, labels = ["TATAAT", "GGCCAA", "CACGTG"], rng.integers(3, size=600)
    rows = [
        s[:10] + motifs[y] + s[16:]
        for s, y in zip(draw_sequences(rng, 600, 30), labels, strict=True)
    ]
    run = simulate({"encoding": "one-hot"}, data=(rows, labels), out=tmp_path)
    assert run.accuracy > run.summary["logistic-regression-accuracy"] - 0.1 > 0.8


@pytest.mark.parametrize("model", ["qnn", "vqc", "pegasos"])
def test_clients_with_one_class_or_six_rows_train(model):
    rows, labels = make_gc_dataset(120)
    clients = [(rows[:57], labels[:57]), (rows[63:], labels[63:]), (rows[57:63], labels[57:63])]
    values = IDEAL | {"model": model, "batch-size": 32}
    run = simulate(values, data=clients, test_data=make_gc_dataset(200, seed=1))
    assert run.summary["left-out"] == 0
    assert run.accuracy > 0.8


def test_table_of_numbers_trains_through_own_circuits():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (400, 2))
    circuits = {"feature_map": zz_feature_map(2, reps=1), "ansatz": efficient_su2(2, reps=2)}
    assert simulate(IDEAL, data=(x, x[:, 0] > 0.5), **circuits).accuracy > 0.85


def test_periods_come_from_the_circuit():
    ansatz = QuantumCircuit(4)
    ansatz.ry(Parameter("a"), 0)
    ansatz.crx(Parameter("b"), 0, 1)
    periods = build_model({}, as_samples(*make_gc_dataset()), circuit=ansatz)[0].get_periods()["0"]
    np.testing.assert_allclose(periods, [2 * np.pi, 4 * np.pi, np.inf, np.inf])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"model": "pegasos", "optimizer": "cobyla"}, "pegasos takes its own steps"),
        ({"model": "pegasos", "k": 6}, "limited to 10 qubits"),
        ({"model": "vqc", "readout": "linear"}, "needs model=qnn"),
        ({"encoding": "zz", "qubits": 1}, "at least two"),
        ({"backend": "fake_manila", "k": 3}, "5"),
        ({"circuit": "missing.qasm"}, "Cannot read the circuit"),
    ],
)
def test_invalid_combination_is_rejected(values, cause):
    with pytest.raises(InputError, match=cause):
        simulate(values)


def test_qfedinf_layers_and_pauli_z_logits_match_qiskit():
    rows = as_samples(*make_gc_dataset(30, labels="abc"))
    values = {"model": "vqc", "ansatz": "qfedinf", "depth": 2, "readout": "pauli-z"}
    model, context = build_model(values, rows)
    parameters = model.init_parameters(np.random.default_rng(0))
    circuit = QuantumCircuit(4)
    for layer in parameters["0"].reshape(2, 4, 3):
        circuit.cx([3, 2, 1], [2, 1, 0])
        for qubit, (first, second, third) in enumerate(layer):
            circuit.rx(first, qubit)
            circuit.rz(second, qubit)
            circuit.rx(third, qubit)
    states = [Statevector(row).evolve(circuit) for row in context.inputs]
    expected = [[10 * s.expectation_value(Pauli("Z"), [q]).real for q in range(3)] for s in states]
    np.testing.assert_allclose(
        model.compute_outputs(parameters, context.inputs), expected, atol=1e-10
    )


@pytest.mark.parametrize("model", ["qnn", "vqc"])
def test_pauli_z_readout_learns(model):
    assert simulate({"model": model, "readout": "pauli-z"}).accuracy > 0.85


def test_pauli_z_readout_needs_a_qubit_per_class():
    with pytest.raises(InputError, match="a qubit for each of the 3 classes"):
        simulate({"readout": "pauli-z", "k": 1}, data=make_gc_dataset(90, labels="abc"))
