"""Where the paper's rule, taken literally, goes wrong, and what the strategies do instead."""

import numpy as np
import pytest
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg
from pytest import approx
from qiskit import QuantumCircuit
from qiskit.quantum_info import Operator
from scipy.optimize import minimize_scalar
from strategy import apis
from strategy.apis import GOOD_TELEMETRY, ZERO_EXPONENTS, Reply

from flwr_faaa.flower.records import decode

TWO_PI = 2 * np.pi


def create_replies(*angles):
    return [Reply(angle) for angle in angles]


def create_telemetry(fidelity, latency, instability):
    return {"fidelity": fidelity, "latency": latency, "instability": instability}


def compute_weights(run_round, rows, **keywords):
    replies = [Reply(0.1, metrics=create_telemetry(*row)) for row in rows]
    return np.array(list(run_round(0.0, replies, **keywords).weights.values()))


def test_anchored_blend_is_correct_across_the_branch_cut(run_round):
    replies = create_replies(3.1, 3.1, -2.9)
    assert run_round(3.1, replies, beta=0.5, anchored=False, **ZERO_EXPONENTS).model == approx(
        -0.995, abs=1e-3
    )
    assert run_round(3.1, replies, beta=0.5, **ZERO_EXPONENTS).model == approx(
        TWO_PI - 3.089, abs=1e-3
    )


def test_zero_exponents_are_fedavg_only_when_anchored(run_round):
    replies = create_replies(3.0, 3.3)
    assert run_round(3.1, replies, beta=0, anchored=False, **ZERO_EXPONENTS).model == approx(
        0.008, abs=1e-3
    )
    assert run_round(3.1, replies, beta=0, **ZERO_EXPONENTS).model == approx(3.15)


@pytest.mark.parametrize("seed", range(3))
def test_zero_exponents_equal_both_of_flowers_fedavgs(run_round, seed):
    rng = np.random.default_rng(seed)
    start = rng.uniform(-20, 20, (3, 4))
    replies = [
        Reply(
            start + rng.uniform(-3.1, 3.1, start.shape),
            size,
            create_telemetry(*rng.random(3).tolist()),
        )
        for size in rng.integers(1, 1000, 6).tolist()
    ]
    stock = FedAvg()
    message_api, _ = stock.aggregate_train(
        1, apis.collect_replies(stock, apis.create_message_app(replies), 6, start)
    )
    legacy, _ = LegacyFedAvg().aggregate_fit(1, apis.create_fit_results(replies), [])

    actual = run_round(start, replies, beta=0, **ZERO_EXPONENTS).model
    assert actual == approx(message_api["0"].numpy(), abs=1e-12)
    assert actual == approx(decode(legacy.tensors[0]), abs=1e-12)


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize("offset", [1e-9, -1e-9])
def test_opposite_angles_leave_the_model_unchanged(run_round, offset, anchored):
    replies = create_replies([0.0, 1.0], [np.pi + offset, 1.0])
    result = run_round([0.3, 0.3], replies, anchored=anchored, **ZERO_EXPONENTS)
    assert result.model == approx([0.3, 1.0])
    assert result.metrics["undefined-angles"] == 1


def test_stable_low_fidelity_link_does_not_dominate(run_round):
    rows = [(0.5, 0.01, 0.0)] + [(0.99, 0.01, 1e-3)] * 4
    assert compute_weights(run_round, rows, epsilon=1e-8)[0] > 0.9999
    assert compute_weights(run_round, rows, alpha=1)[0] == approx(1 / (1 + 4 * 0.99))


def test_weights_do_not_depend_on_the_unit_of_latency(run_round):
    seconds = [(0.9, latency, 1e-4) for latency in (0.001, 0.004, 0.02)]
    milliseconds = [(f, 1000 * latency, s) for f, latency, s in seconds]
    assert compute_weights(run_round, seconds, alpha=1) == approx(
        compute_weights(run_round, milliseconds, alpha=1)
    )
    assert compute_weights(run_round, seconds, epsilon=0.1) != approx(
        compute_weights(run_round, milliseconds, epsilon=0.1), abs=0.1
    )


def test_explicit_epsilon_gives_equation_one_as_written(run_round):
    rng = np.random.default_rng(0)
    rows, sizes = rng.random((5, 3)), rng.integers(10, 500, 5)
    replies = [
        Reply(0.1, n, create_telemetry(*row))
        for n, row in zip(sizes.tolist(), rows.tolist(), strict=True)
    ]
    fidelity, latency, instability = rows.T
    expected = sizes * fidelity**2 / (latency + 0.01) ** 0.5 / (instability + 0.01)

    weights = run_round(0.0, replies, alpha=2, gamma=0.5, epsilon=0.01).weights
    assert list(weights.values()) == approx(expected / expected.sum())


@pytest.mark.parametrize("epsilon", [None, 0, 1e-12])
def test_huge_exponents_stay_finite(run_round, epsilon):
    rows = [(0.9, 0.01, 0.0), (0.9, 0.01, 0.0), (0.9, 0.01, 1e-3)]
    assert compute_weights(run_round, rows, delta=40, epsilon=epsilon) == approx(
        [0.5, 0.5, 0], abs=1e-12
    )


def test_zero_exponent_skips_its_term(run_round):
    rows = [(0.0, 0.0, 0.0), (1.0, 5.0, 0.2)]
    assert compute_weights(run_round, rows, epsilon=0, **ZERO_EXPONENTS) == approx([0.5, 0.5])


def test_controlled_rotation_needs_its_own_period(run_round):
    def gate(angle):
        circuit = QuantumCircuit(2)
        circuit.crx(float(angle[0]), 0, 1)
        return Operator(circuit)

    replies = create_replies(3.9, 4.1 - 2 * TWO_PI)
    assert gate(run_round(0.0, replies, periods=2 * TWO_PI, **ZERO_EXPONENTS).model).equiv(
        gate([4.0])
    )
    assert not gate(run_round(0.0, replies, periods=TWO_PI, **ZERO_EXPONENTS).model).equiv(
        gate([4.0])
    )


def test_each_parameter_has_its_own_period(run_round):
    replies = create_replies([5.0] * 3, [5.2] * 3)
    result = run_round(
        [0.0] * 3, replies, periods=[np.array([TWO_PI, 2 * TWO_PI, np.inf])], **ZERO_EXPONENTS
    )
    assert result.model == approx([5.1 - TWO_PI, 5.1, 5.1])


def test_circular_mean_minimises_chords_and_not_arcs(run_round):
    angles = np.array([-1.5, -1.5, 1.5])
    chords = minimize_scalar(lambda x: np.sum(1 - np.cos(x - angles)), bounds=(-2, 2)).x
    assert chords == approx(-1.361, abs=1e-3)
    assert run_round(0.0, create_replies(*angles), **ZERO_EXPONENTS).model == approx(
        chords, abs=1e-4
    )
    assert run_round(0.0, create_replies(*angles), beta=0, **ZERO_EXPONENTS).model == approx(-0.5)


def test_weighting_lowers_the_effective_number_of_clients(run_round):
    replies = [Reply(0.1, metrics=GOOD_TELEMETRY | {"fidelity": f}) for f in (0.9, 0.9, 0.6)]
    assert run_round(0.0, replies, **ZERO_EXPONENTS).metrics["k-eff"] == approx(3)
    assert run_round(0.0, replies, alpha=1).metrics["k-eff"] == approx(2.4**2 / (2 * 0.81 + 0.36))


def test_dispersion_and_staleness_are_reported(run_round):
    replies = [
        Reply([0.2, TWO_PI - 0.7]),
        Reply([0.1, 0.3], metrics=GOOD_TELEMETRY | {"staleness": 2}),
    ]
    result = run_round([0.0, 0.0], replies, **ZERO_EXPONENTS)
    assert result.weights == approx({0: 0.75, 1: 0.25})
    assert result.metrics["dispersion"] == approx(0.7)
    assert result.metrics["staleness"] == approx(0.5)
