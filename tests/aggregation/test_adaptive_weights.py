"""The default weights over many rounds, on a least-squares problem whose optimum is known."""

import tracemalloc

import numpy as np
import pytest
from pytest import approx

from flwr_faaa.aggregation.adaptive import AdaptiveWeights
from flwr_faaa.aggregation.aggregator import CircularAggregator
from flwr_faaa.aggregation.calibration import compute_calibrated_weights
from flwr_faaa.aggregation.history import ClientHistory
from flwr_faaa.aggregation.updates import ClientUpdate
from flwr_faaa.aggregation.weights import Cohort, compute_size_weights

ANGLE_COUNT, SIZE, STEP = 60, 64, 0.3
PERIODS = [np.where(np.arange(SIZE) < ANGLE_COUNT, 2 * np.pi, np.inf)]


def draw_optima(spread, client_count=5):
    rng = np.random.default_rng(0)
    return rng.normal(0, 0.5, SIZE) + rng.normal(0, spread, (client_count, SIZE))


def train(optima, weigher=None, noise=0.0, fault=None, round_count=40):
    """Return the mean model of the last 10 rounds, and the reports. Client 0 has the `fault`."""
    rule = CircularAggregator(weigher or AdaptiveWeights(ClientHistory()), periods=PERIODS)
    rng, models, reports = np.random.default_rng(1), [np.zeros(SIZE)], []
    for _ in range(round_count):
        updates = []
        for index, deviation in enumerate(np.broadcast_to(noise, len(optima))):
            delta = STEP * (optima[index] - models[-1])
            delta[:ANGLE_COUNT] += rng.normal(0, deviation, ANGLE_COUNT)
            delta, count = fault(delta) if fault and index == 0 else (delta, 100)
            metrics = {"noise-variance": float(deviation**2)}
            updates.append(ClientUpdate(str(index), {"w": models[-1] + delta}, count, metrics))
        model, report = rule.aggregate({"w": models[-1]}, updates)
        models.append(model["w"])
        reports.append(report)
    return np.mean(models[-10:], axis=0), reports


def compute_error(model, optima):
    return np.sqrt(np.mean((model - optima.mean(axis=0)) ** 2))


def test_a_noisy_client_with_different_data_regains_its_share():
    optima, noise = draw_optima(0.02), [0.15, 0, 0, 0, 0]
    optima[0] += np.random.default_rng(2).normal(0, 0.7, SIZE)
    model, reports = train(optima, noise=noise)
    per_round, _ = train(optima, compute_calibrated_weights, noise=noise)
    assert reports[0].weights["0"] < 0.02
    assert reports[-1].weights["0"] == approx(0.2, abs=0.03)
    assert compute_error(model, optima) < compute_error(per_round, optima) / 3
    assert not any(report.limited for report in reports)


def test_a_noisy_client_with_the_same_data_stays_discounted():
    optima, noise = draw_optima(0.02), [0.5, 0, 0, 0, 0]
    model, reports = train(optima, noise=noise)
    unweighted, _ = train(optima, compute_size_weights, noise=noise)
    assert np.mean([report.weights["0"] for report in reports]) < 0.02
    assert compute_error(model, optima) < compute_error(unweighted, optima) / 4
    assert not any(report.limited for report in reports)


@pytest.mark.parametrize("client_count", [3, 5, 20])
def test_a_client_that_balances_all_others_keeps_its_share(client_count):
    optima = draw_optima(0.01, client_count)
    optima[0] += np.random.default_rng(2).normal(0, 0.3, SIZE)
    model, reports = train(optima)
    assert compute_error(model, optima) < 1e-3
    assert not any(report.limited for report in reports)


def add_offset(delta, index, offset):
    delta[index] += offset
    return delta, 100


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda delta: (-delta, 100), "opposite sign"),
        (lambda delta: (10 * delta, 100), "far"),
        (lambda delta: (1000 * delta, 100), "far"),
        (lambda delta: add_offset(delta, -1, 100), "far larger"),
        (lambda delta: add_offset(delta, -1, 1e90), "far larger"),
        (lambda delta: (0 * delta, 10**9), "example count"),
    ],
    ids=["negate", "scale-10", "scale-1000", "offset-100", "offset-1e90", "count-1e9"],
)
def test_a_faulty_client_is_limited_and_named(fault, reason):
    optima = draw_optima(0.1)
    model, reports = train(optima, fault=fault, round_count=25)
    unweighted, _ = train(optima, compute_size_weights, fault=fault, round_count=25)
    assert compute_error(model, optima) < min(0.04, 0.7 * compute_error(unweighted, optima))
    assert {client for report in reports for client in report.limited} == {"0"}
    assert reason in reports[-1].limited["0"]


@pytest.mark.parametrize("offset", [0.01, 0.1, 1, 3, 10, 1e3, 1e30])
@pytest.mark.parametrize("index", [7, -1], ids=["angle", "linear"])
def test_one_client_moves_no_parameter_by_more_than_twice_the_median_delta(index, offset):
    optima = draw_optima(0.01) / 10
    honest, _ = train(optima, round_count=1)
    model, _ = train(optima, fault=lambda delta: add_offset(delta, index, offset), round_count=1)
    assert np.abs(model - honest).max() < 2 * np.abs(honest).max()


@pytest.mark.parametrize(
    ("low_count", "class_share", "accuracies", "row_count", "limited"),
    [
        (2, 0.2, (0.1, 0.9), 100, {"0", "1"}),
        (1, 1.0, (0.1, 0.9), 100, set()),
        (4, 0.25, (0.1, 0.9), 100, set()),
        (1, 0.3, (0.3, 0.82), 100, set()),
        (1, 0.1, (0.3, 0.82), 100, {"0"}),
        (1, 0.1, (0.3, 0.7), 10, set()),
        (3, 0.333, (0.0, 1.0), 100, set()),
    ],
    ids=[
        "swapped labels",
        "unique class",
        "class of four clients",
        "errors in proportion to the class share",
        "errors beyond the class share",
        "few rows",
        "nearly all of a class",
    ],
)
def test_low_accuracy_is_a_fault_only_where_no_recall_explains_it(
    low_count, class_share, accuracies, row_count, limited
):
    rule = CircularAggregator(AdaptiveWeights(ClientHistory()), periods=PERIODS)
    metrics = {"fidelity": 1.0, "class-share": class_share}
    updates = [
        ClientUpdate(
            str(index),
            {"w": delta},
            row_count,
            metrics | {"global-accuracy": accuracies[index >= low_count]},
        )
        for index, delta in enumerate(draw_optima(0.01, 10))
    ]
    reports = [rule.aggregate({"w": np.zeros(SIZE)}, updates)[1] for _ in range(6)]
    assert [set(report.limited) for report in reports] == [set()] * 2 + [limited] * 4


def test_a_model_without_angles_or_telemetry_gets_fedavgs_weights():
    rule = CircularAggregator(AdaptiveWeights(ClientHistory()), periods=None)
    updates = [ClientUpdate(str(i), {"w": np.full(SIZE, v)}, 1) for i, v in enumerate([1, 2, 3e6])]
    assert rule.aggregate({"w": np.zeros(SIZE)}, updates)[0]["w"] == approx(1e6 + 1)


def test_memory_stays_below_that_of_the_updates():
    history, rng = ClientHistory(), np.random.default_rng(0)
    rule = CircularAggregator(AdaptiveWeights(history))
    updates = [
        ClientUpdate(str(index), {"w": delta}, 1, {"noise-variance": 1e-3})
        for index, delta in enumerate(rng.normal(0, 0.1, (50, 50_000)))
    ]
    tracemalloc.start()
    for _ in range(3):
        rule.aggregate({"w": np.zeros(50_000)}, updates)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < sum(update.arrays["w"].nbytes for update in updates) / 2
    assert max(vector.size for vector in history.vectors.values()) < 1200


@pytest.mark.parametrize(
    ("slope", "accuracy_slope", "limited"),
    [(0.2, 0, {"0"}), (-0.2, 0.08, set()), (np.nan, 0.08, set()), (np.inf, 0, set())],
    ids=["loss rises", "only accuracy falls", "loss is NaN", "loss is infinite"],
)
def test_a_loss_that_rises_along_a_clients_deltas_marks_it(slope, accuracy_slope, limited):
    rule = CircularAggregator(AdaptiveWeights(ClientHistory()), periods=PERIODS)
    deltas, model, names = draw_optima(0.01) / 50, {"w": np.zeros(SIZE)}, set()
    rng = np.random.default_rng(3)
    for server_round in range(1, 7):
        metrics = [{"global-loss": 2 - 0.2 * server_round, "global-accuracy": 0.9}] * 5
        accuracy = 0.9 - accuracy_slope * server_round
        metrics[0] = {"global-loss": 2 + slope * server_round, "global-accuracy": accuracy}
        values = model["w"] + deltas + rng.normal(0, 1e-4, deltas.shape)
        updates = [ClientUpdate(str(i), {"w": values[i]}, 100, metrics[i]) for i in range(5)]
        model, report = rule.aggregate(model, updates)
        names |= report.limited.keys()
    assert names == limited


@pytest.mark.parametrize(("factor", "limited"), [(15, set()), (40, {"0"})])
def test_a_claimed_loss_widens_the_size_bound_at_most_threefold(factor, limited):
    rule = CircularAggregator(AdaptiveWeights(ClientHistory()), periods=PERIODS)
    deltas, losses = draw_optima(0.01) / 100, [1e9, *[0.1] * 4]
    deltas[0] *= factor
    updates = [
        ClientUpdate(str(i), {"w": deltas[i]}, 100, {"global-loss": losses[i]}) for i in range(5)
    ]
    assert rule.aggregate({"w": np.zeros(SIZE)}, updates)[1].limited.keys() == limited


def test_a_record_of_version_1_keeps_its_fields():
    history = ClientHistory()
    history.vectors["0"] = np.arange(1.0, 4 * 3 + 2 + 13 + 1)
    (record,) = history.read_records(Cohort([ClientUpdate("0")], {}, {}), 3, 2)
    assert record["model_change"].tolist() == [10, 11, 12]
    assert record["residual_sum"].tolist() == [13, 14]
    expected = {"round_count": 15, "response_norm": 21, "residual_energy": 23, "loss": 0}
    expected |= {"mean_accuracy": 25, "conflict_count": 27}
    assert {name: record[name] for name in expected} == expected


def test_an_occasional_underestimate_of_link_noise_is_no_fault():
    rule = CircularAggregator(AdaptiveWeights(ClientHistory()), periods=PERIODS)
    rng, deviations = np.random.default_rng(0), [0.5, *[0.005] * 4]
    for server_round in range(20):
        factor = 0.3 if server_round in (12, 13) else 1
        updates = [
            ClientUpdate(
                str(index),
                {"w": 0.2 + rng.normal(0, deviation, SIZE) * np.isfinite(PERIODS[0])},
                100,
                {"noise-variance": factor * deviation**2},
            )
            for index, deviation in enumerate(deviations)
        ]
        assert not rule.aggregate({"w": np.zeros(SIZE)}, updates)[1].limited
