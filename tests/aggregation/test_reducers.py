"""The `Reducer` contract, and each implementation against NumPy or SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import circmean, trim_mean

from flwr_faaa.aggregation.aggregator import CircularAggregator
from flwr_faaa.aggregation.angles import TWO_PI, wrap_angle
from flwr_faaa.aggregation.reducers import REDUCERS, Mean, Median, TrimmedMean
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.aggregation.weights import compute_size_weights
from flwr_faaa.errors import InputError

SEEDS = st.integers(0, 2**32)
PERIODS = np.array([TWO_PI, 2 * TWO_PI, np.inf])


def draw_round(seed, client_count):
    rng = np.random.default_rng(seed)
    return rng.uniform(-1, 1, (client_count, 3)), rng.integers(1, 6, client_count)


@pytest.mark.parametrize("reducer", REDUCERS.values(), ids=REDUCERS)
@given(SEEDS, st.integers(1, 9))
def test_reducer_contract(reducer, seed, client_count):
    deltas, counts = draw_round(seed, client_count)
    weights, original = counts / counts.sum(), deltas.copy()
    step = reducer.reduce_deltas(deltas, weights, PERIODS)
    assert np.array_equal(deltas, original)
    assert step.shape == (3,)
    assert (deltas.min(0) - 1e-12 <= step).all() and (step <= deltas.max(0) + 1e-12).all()
    assert reducer.reduce_deltas(deltas[::-1], weights[::-1], PERIODS) == approx(step)
    assert reducer.reduce_deltas(-deltas, weights, PERIODS) == approx(-step)
    with_ignored = np.vstack([deltas, [3, 3, 1e90]]), np.append(weights, 0.0)
    assert reducer.reduce_deltas(*with_ignored, PERIODS) == approx(step)


@given(SEEDS, st.integers(1, 9))
def test_integer_weights_equal_repeated_clients(seed, client_count):
    deltas, counts = draw_round(seed, client_count)
    weights, repeated = counts / counts.sum(), deltas.repeat(5 * counts, axis=0)
    assert Median().reduce_deltas(deltas, weights, PERIODS) == approx(np.median(repeated, axis=0))
    trimmed = TrimmedMean(0.2).reduce_deltas(deltas, weights, PERIODS)
    assert trimmed == approx(trim_mean(repeated, 0.2 + 1e-9, axis=0))
    circular = [circmean(repeated[:, i], PERIODS[i] / 2, -PERIODS[i] / 2) for i in (0, 1)]
    assert Mean().reduce_deltas(deltas, weights, PERIODS) == approx(
        [*circular, repeated[:, 2].mean()]
    )


@pytest.mark.parametrize("reducer", [Median(), TrimmedMean(0.2)])
@pytest.mark.parametrize("client_count", [5, 10, 15, 35])
def test_trimmed_outliers_have_no_effect(reducer, client_count):
    deltas = np.ones((client_count, 3))
    deltas[: client_count // 5] = [1e90, -1e90, 1e90]
    weights = np.full(client_count, 1 / client_count)
    assert reducer.reduce_deltas(deltas, weights, np.full(3, np.inf)) == approx(1)


def aggregate(reducer, **keywords):
    model = {"angles": np.array([3.0], np.float32), "bias": np.array([[0.0]])}
    updates = [
        ClientUpdate(
            str(d), {"bias": np.array([[50 * d]]), "angles": wrap_angle(3 + np.array([d]))}, 9
        )
        for d in (0.1, 0.3, 2.0)
    ]
    periods = [TWO_PI, None]
    return CircularAggregator(
        compute_size_weights, periods=periods, reducer=reducer, **keywords
    ).aggregate(model, updates)


def test_aggregator_passes_wrapped_deltas_to_the_reducer():
    model, report = aggregate(Median())
    assert (model["angles"], model["bias"]) == (approx(3.3), approx(np.array([[15]])))
    assert report.metrics["dispersion"] == approx(2)


def test_blockwise_mean_equals_the_mean_reducer():
    class GenericMean:
        reduce_deltas = Mean().reduce_deltas

    for name, expected in aggregate(Mean())[0].items():
        assert aggregate(GenericMean())[0][name] == approx(expected)


def test_invalid_reducer_use_is_named():
    class WrongAxis:
        def reduce_deltas(self, deltas, weights, periods):
            return deltas.mean(axis=1)

    with pytest.raises(InputError, match=r"WrongAxis.reduce_deltas must return .* shape \(1,\)"):
        aggregate(WrongAxis())
    with pytest.raises(InputError, match="apply only to the mean"):
        aggregate(Median(), beta=0.5)
    with pytest.raises(InputError, match="fraction must be"):
        TrimmedMean(0.5)
