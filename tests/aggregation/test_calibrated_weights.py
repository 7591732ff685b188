"""Calibrated weights on drawn rounds, where the true mean delta is known."""

from dataclasses import replace

import numpy as np
import pytest
from pytest import approx

from flwr_faaa.aggregation.aggregator import CircularAggregator
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.aggregation.weights import PowerLawWeights, Weights, compute_size_weights
from flwr_faaa.channel import Transmission
from flwr_faaa.channel.links import DepolarizingLink
from flwr_faaa.channel.topology import PRESETS
from flwr_faaa.channel.transmission import CLASSICAL_TELEMETRY

ANGLES, HETEROGENEITY = 16, 0.1  # radians, for a client of 100 rows
START = np.linspace(-3, 3, ANGLES)
METRO, TWO_BAD = list(PRESETS["metro"]), list(PRESETS["two-bad"])
CLEAN, BAD = TWO_BAD[0], TWO_BAD[-1]
THREE_METRICS = ("fidelity", "latency", "instability")
BOTH_TELEMETRY_SETS = pytest.mark.parametrize(
    "keys", [CLASSICAL_TELEMETRY, THREE_METRICS], ids=["actual", "three metrics"]
)


def sample_rounds(links, keys, sizes=None, rounds=30):
    """Yield the true delta and the clients' updates of each round."""
    rng = np.random.default_rng(0)
    for _ in range(rounds):
        delta, updates = rng.normal(0, 0.2, ANGLES), []
        for i, (link, size) in enumerate(zip(links, sizes or [100] * len(links), strict=True)):
            trained = START + delta + rng.normal(0, HETEROGENEITY * (100 / size) ** 0.5, ANGLES)
            result = link.transmit_phases(trained, rng) if link else Transmission(trained)
            angles, metrics = result.phases, CLASSICAL_TELEMETRY | result.telemetry
            arrays = {"angles": angles, "bias": np.array([float(i)])}
            updates.append(ClientUpdate(str(i), arrays, size, {key: metrics[key] for key in keys}))
        yield delta, updates


def aggregate(updates, *weigher):
    rule = CircularAggregator(*weigher, periods={"angles": 2 * np.pi, "bias": None})
    model, report = rule.aggregate({"angles": START, "bias": np.zeros(1)}, updates)
    return model, np.array([report.weights.get(update.client, 0) for update in updates])


def compute_error(rounds, *weigher):
    return np.mean(
        [(aggregate(u, *weigher)[0]["angles"] - START - delta) ** 2 for delta, u in rounds]
    )


def compute_mean_weights(rounds):
    return np.mean([aggregate(updates)[1] for _, updates in rounds], axis=0)


def make_oracle_weight_fn(links, sizes):
    """Inverse-variance weights from the closed form of each link's noise."""
    noise = [(2 / link.contrast**2 - 0.5) / link.copies + link.drift**2 for link in links]
    best = 1 / (HETEROGENEITY**2 * 100 / np.array(sizes) + noise)
    return lambda cohort: Weights(best[[int(u.client) for u in cohort.updates]], cohort.sizes)


def inject_byzantine_client(rounds, sample_delta, keys):
    """Client 0 sends what `sample_delta` draws, and claims a perfect link."""
    rng, perfect = np.random.default_rng(1), {key: CLASSICAL_TELEMETRY[key] for key in keys}
    for delta, (first, *others) in rounds:
        arrays = {"angles": START + sample_delta(rng), "bias": np.array([100.0])}
        yield delta, [replace(first, arrays=arrays, metrics=perfect), *others]


@BOTH_TELEMETRY_SETS
@pytest.mark.parametrize("sizes", [[30, 400], [10, 30, 100, 300, 1000], [50, 200] * 500])
def test_ideal_links_give_fedavgs_weights(sizes, keys):
    for _, updates in sample_rounds([None] * len(sizes), keys, sizes, rounds=1 + 40 // len(sizes)):
        assert aggregate(updates)[1] == approx(np.divide(sizes, sum(sizes)))


@pytest.mark.parametrize(("keys", "max_ratio"), [(CLASSICAL_TELEMETRY, 1.25), (THREE_METRICS, 1.6)])
@pytest.mark.parametrize(
    ("links", "sizes"),
    [
        pytest.param([CLEAN, BAD], [100] * 2, id="two clients"),
        pytest.param(METRO, [100] * 5, id="metro"),
        pytest.param(TWO_BAD, [100] * 5, id="two-bad"),
        pytest.param([CLEAN] + [BAD] * 4, [100] * 5, id="one clean"),
        pytest.param(METRO, [10, 30, 100, 300, 1000], id="large clients on bad links"),
        pytest.param(METRO * 10, [40, 250] * 25, id="50 clients"),
        pytest.param(TWO_BAD * 200, [100] * 1000, id="1,000 clients"),
    ],
)
def test_error_is_near_that_of_the_true_variances(links, sizes, keys, max_ratio):
    rounds = list(sample_rounds(links, keys, sizes, rounds=max(2, 200 // len(links))))
    actual = compute_error(rounds)
    assert actual < max_ratio * compute_error(rounds, make_oracle_weight_fn(links, sizes))
    assert actual < compute_error(rounds, compute_size_weights) / 1.5


@BOTH_TELEMETRY_SETS
def test_slow_clean_links_keep_their_weight(keys):
    rounds = list(sample_rounds(PRESETS["slow-clean"], keys))
    assert compute_mean_weights(rounds) == approx(0.2, abs=0.015)
    assert compute_error(rounds) < 0.7 * compute_error(rounds, PowerLawWeights())


@BOTH_TELEMETRY_SETS
def test_fast_noisy_link_gets_little_weight(keys):
    slow = DepolarizingLink(depolarizing=0.02, copies=2048, latency=1.0)
    fast = DepolarizingLink(depolarizing=0.5, copies=16, drift=0.5, latency=1e-6)
    assert compute_mean_weights(sample_rounds([slow, slow, fast], keys))[2] < 0.02


@BOTH_TELEMETRY_SETS
def test_link_noise_does_not_discount_linear_parameters(keys):
    sizes = [50, 50, 100, 300, 500]
    for _, updates in sample_rounds(TWO_BAD, keys, sizes):
        model, weights = aggregate(updates)
        assert weights[3:].sum() < 0.2
        assert model["bias"] == approx(np.average(range(5), weights=sizes))


@BOTH_TELEMETRY_SETS
@pytest.mark.parametrize("links", [[CLEAN] * 2, [CLEAN, *METRO], [CLEAN] * 30], ids=len)
@pytest.mark.parametrize("deviation", [1e-3, 0.05, 0.3, 1, 10])
def test_false_telemetry_does_not_dominate(deviation, links, keys):
    honest = sample_rounds(links, keys, rounds=15)
    rounds = inject_byzantine_client(honest, lambda rng: rng.normal(0, deviation, ANGLES), keys)
    clean_links = sum(link.copies >= 2048 for link in links)
    assert compute_mean_weights(rounds)[0] < 1.4 / clean_links


@BOTH_TELEMETRY_SETS
@pytest.mark.parametrize("claimed_rows", [100, 10**6])
def test_random_angles_get_negligible_weight(claimed_rows, keys):
    honest = list(sample_rounds([CLEAN, *METRO], keys, [claimed_rows] + [100] * 5))
    rounds = list(
        inject_byzantine_client(honest, lambda rng: rng.uniform(-np.pi, np.pi, ANGLES), keys)
    )
    assert compute_mean_weights(rounds)[0] < 0.01
    assert compute_error(rounds) < 1.5 * compute_error(
        [(delta, updates[1:]) for delta, updates in honest]
    )
    biases = [aggregate(updates)[0]["bias"] for _, updates in rounds]
    assert np.mean(biases) == approx(3, abs=0.2)


def test_heterogeneous_client_keeps_its_weight():
    rng = np.random.default_rng(0)
    for delta, (first, *others) in sample_rounds([None] * 5, CLASSICAL_TELEMETRY):
        arrays = first.arrays | {"angles": START + delta + rng.normal(0, 0.25, ANGLES)}
        assert aggregate([replace(first, arrays=arrays), *others])[1] == approx(0.2)


@pytest.mark.parametrize("delta", [0.01, 0.1, 1.0])
def test_gain_falls_with_the_signal_to_noise_ratio(delta):
    metrics = CLASSICAL_TELEMETRY | {"noise-variance": 0.01}
    arrays = {"angles": START + delta, "bias": np.ones(1)}
    model, _ = aggregate([ClientUpdate(client, arrays, 100, metrics) for client in "ab"])
    gain = delta**4 / (delta**4 + 0.01**2)
    np.testing.assert_allclose(model["angles"], START + gain * delta)
    assert model["bias"] == approx(1)
