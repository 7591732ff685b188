"""The rule's arithmetic, against SciPy and its own symmetries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import circmean, directional_stats

from flwr_faaa.aggregation import weights
from flwr_faaa.aggregation.aggregator import CircularAggregator
from flwr_faaa.aggregation.angles import TWO_PI, compute_wrapped_delta, wrap_angle
from flwr_faaa.aggregation.periods import resolve_periods
from flwr_faaa.aggregation.updates import TELEMETRY, ClientUpdate
from flwr_faaa.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
seeds = st.integers(0, 2**32)


def estimate_mean(start, values, sizes=None, **rule):
    sizes = np.ones(len(values)) if sizes is None else sizes
    updates = [ClientUpdate(str(i), {"a": value}, sizes[i]) for i, value in enumerate(values)]
    return CircularAggregator(weights.compute_size_weights, **rule).aggregate(
        {"a": start}, updates
    )[0]["a"]


def compute_max_phase_error(first, second, period=TWO_PI):
    return np.abs(np.angle(np.exp(1j * (first - second) * TWO_PI / period))).max()


def test_wrap_keeps_pi_and_the_values_inside_exactly():
    inside = np.array([np.pi, -3.14159, 1e-300, 0.1])
    assert np.array_equal(wrap_angle(inside), inside)
    assert wrap_angle(np.array([-np.pi, 7.0, -100.0])) == approx(
        [np.pi, 7 - TWO_PI, 16 * TWO_PI - 100]
    )


def test_wrapped_delta_respects_each_period():
    periods = np.array([TWO_PI, 2 * TWO_PI, np.inf])
    assert compute_wrapped_delta(np.zeros(3), np.full(3, 7.0), periods) == approx(
        [7 - TWO_PI, 7 - 2 * TWO_PI, 7]
    )


@given(seeds, st.sampled_from([1.0, TWO_PI, 2 * TWO_PI]), st.booleans())
def test_weighted_mean_is_scipys_over_repeated_clients(seed, period, anchored):
    rng = np.random.default_rng(seed)
    start, values, sizes = rng.normal(0, 9, 7), rng.normal(0, 9, (5, 7)), rng.integers(1, 9, 5)
    actual = estimate_mean(start, values, sizes, periods=period, anchored=anchored)
    assert (
        compute_max_phase_error(
            actual, circmean(values.repeat(sizes, axis=0), period, axis=0), period
        )
        < 1e-10
    )
    assert np.abs(actual - start * anchored).max() <= period / 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_round_is_accurate_to_a_microradian(dtype):
    rng = np.random.default_rng(0)
    start = rng.uniform(-np.pi, np.pi, 3000).astype(dtype)
    deltas = rng.normal(0.5, 0.8, (200, 3000)) + TWO_PI * rng.integers(-2, 3, (200, 3000))
    values = (start + deltas).astype(dtype)
    exact = values.astype(float)
    x, y = directional_stats(np.stack([np.cos(exact), np.sin(exact)], axis=-1)).mean_direction.T
    assert compute_max_phase_error(estimate_mean(start, values), np.arctan2(y, x)) < 1e-6


def test_huge_outlier_shifts_a_large_round_by_at_most_its_weight():
    values = np.full((100, 3000), 0.2)
    values[0] = np.geomspace(1, 1e99, 3000)
    assert estimate_mean(np.zeros(3000), values, beta=0.5) == approx(0.2, abs=np.pi / 100)


@given(seeds, st.floats(0, 1))
def test_mean_is_rotation_equivariant_and_periodic(seed, beta):
    rng = np.random.default_rng(seed)
    start, values, shift = rng.normal(0, 3, 6), rng.normal(0, 3, (4, 6)), rng.normal(0, 9, 6)
    rotated = values + shift + TWO_PI * rng.integers(-3, 4, values.shape)
    expected = estimate_mean(start, values, beta=beta) + shift
    assert estimate_mean(start + shift, rotated, beta=beta) == approx(expected, abs=1e-9)


@given(seeds)
def test_linear_parameters_take_the_weighted_mean(seed):
    rng = np.random.default_rng(seed)
    values, sizes = rng.normal(0, 50, (4, 6)), rng.integers(1, 99, 4)
    expected = np.average(values, axis=0, weights=sizes)
    assert estimate_mean(rng.normal(0, 50, 6), values, sizes, periods=None) == approx(expected)


@given(seeds, st.integers(1, 6), st.integers(1, 5))
def test_extreme_but_valid_replies_give_a_finite_model(seed, clients, angles):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        updates = []
        for client in range(clients):
            metrics = {k: rng.choice([0, 1e-300, 0.5, 1, 1e99]) for k in TELEMETRY}
            metrics["fidelity"] = min(metrics["fidelity"], 1)
            sent = {key: value for key, value in metrics.items() if rng.random() < 0.8}
            values = rng.choice([0, 1e-200, 1e-3, np.pi, 1e99]) * rng.choice([-1, 0, 1], angles)
            updates.append(
                ClientUpdate(str(client), {"a": values}, rng.choice([1, 50, 1e18]), sent)
            )
        for rule in (
            CircularAggregator(),
            CircularAggregator(weights.PowerLawWeights(40, 40, 40), beta=0.5),
        ):
            model, report = rule.aggregate({"a": np.zeros(angles)}, updates)
            assert np.abs(model["a"]).max() <= np.pi + 1e-12
            assert min(report.weights.values()) >= 0
            assert sum(report.weights.values()) == approx(1)


@pytest.mark.parametrize(
    ("weigher", "expected"),
    [
        (weights.compute_uniform_weights, [1, 1, 1, 1]),
        (weights.compute_size_weights, [1, 2, 3, 4]),
        (weights.compute_accuracy_weights, [0.1, 0.55, 1, 0.1]),
        (weights.compute_best_pick_weights, [0, 0.55, 1, 0]),
    ],
)
def test_poster_weight_functions_give_the_expected_weights(weigher, expected):
    metrics = [{"accuracy": 0.5}, {"accuracy": 0.7}, {"accuracy": 0.9}, {}]
    updates = [ClientUpdate(str(i), {"a": np.zeros(1)}, i + 1, m) for i, m in enumerate(metrics)]
    report = CircularAggregator(weigher).aggregate({"a": np.zeros(1)}, updates)[1]
    assert [report.weights[client] for client in "0123"] == approx(
        np.divide(expected, sum(expected))
    )


MODEL = {"qnn.w[0]": np.zeros((2, 2)), "head.bias": np.zeros(1), "steps": np.array(0)}


@pytest.mark.parametrize(
    "periods",
    [
        {"qnn.*": [1.0, None], "*": None},
        {"qnn.w[0]": [1.0, None, 1.0, None], "head.*": None},
        [np.array([[1, np.inf], [1, np.inf]]), None, None],
    ],
)
def test_periods_by_pattern_name_or_position(periods):
    resolved = np.concatenate(list(resolve_periods(periods, MODEL).values()))
    assert resolved.tolist() == [1, np.inf, 1, np.inf, np.inf, np.inf]


@pytest.mark.parametrize(
    ("periods", "message"),
    [
        ("2pi", "give a number"),
        ([TWO_PI], "1 entries, but the model has 3 arrays"),
        ({"qnm.*": TWO_PI, "*": None}, "'qnm.*' matches none"),
        ({"qnn.*": TWO_PI}, "no pattern matches the array 'head.bias'"),
        ([[1, 2, 3], None, None], r"shape \(2, 2\)"),
        (0, "must be positive"),
    ],
)
def test_invalid_periods_raise(periods, message):
    with pytest.raises(InputError, match=message):
        resolve_periods(periods, MODEL)
