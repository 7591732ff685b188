"""The server's loop: rules, sampling, stragglers, personalisation and back ends."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from toy import FAST_SETTINGS, make_gc_dataset

from flwr_faaa.aggregation import personalization
from flwr_faaa.app.client import client
from flwr_faaa.app.server.runner import rebase_arrays
from flwr_faaa.errors import InputError
from flwr_faaa.experiment import simulate
from flwr_faaa.strategy.rules import RULES

TWO_PI = np.array([2 * np.pi])
SLOW = {"links": "slow-clean", "local-steps": 3, "num-server-rounds": 6, "round-deadline": 4500}


def get_aggregated_rows(run, server_round):
    return [row for row in run.clients if row["round"] == server_round and "weight" in row]


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_learns_over_ideal_links(rule):
    assert simulate({"rule": rule, "links": "ideal", "partition": "iid"}).accuracy > 0.88


def test_seed_fixes_the_run():
    first, again, other = (
        simulate(FAST_SETTINGS | {"seed": s}).model.parameters for s in (1, 1, 2)
    )
    assert first.tobytes() == again.tobytes() != other.tobytes()


def test_zero_exponents_and_a_linear_mean_train_flowers_model():
    values = FAST_SETTINGS | {"links": "ideal", "size-skew": 1}
    ours = simulate(values | {"alpha": 0, "gamma": 0, "delta": 0, "beta": 0})
    flowers = simulate(values | {"rule": "fedavg"})
    np.testing.assert_allclose(ours.model.parameters, flowers.model.parameters, atol=1e-6)


def test_bad_links_get_little_weight_and_cost_little_accuracy():
    values = {"links": "two-bad", "uplink": "phase", "optimizer": "adam"}
    ours, flowers = (
        [simulate(values | {"rule": rule, "seed": seed}) for seed in range(3)]
        for rule in ("faaa", "fedavg")
    )
    assert all(row["weight"] < 0.02 for row in get_aggregated_rows(ours[0], 10)[3:])
    assert np.mean([a.accuracy - b.accuracy for a, b in zip(ours, flowers, strict=True)]) > 0.084


def test_each_round_draws_its_own_clients():
    run = simulate({"num-clients": 8, "clients-per-round": 3, "local-steps": 1})
    drawn = [
        tuple(row["client"] for row in get_aggregated_rows(run, number)) for number in range(1, 11)
    ]
    assert {len(clients) for clients in drawn} == {3}
    assert len(set(drawn)) > 5


def test_late_update_joins_a_later_round_at_a_discount():
    run = simulate(SLOW | {"rule": "mean"})
    assert [row["clients"] for row in run.rounds] == [3, 3, 5, 3, 3, 5]
    assert [row["staleness"] for row in get_aggregated_rows(run, 3)] == [0, 0, 0, 2, 2]
    np.testing.assert_allclose(
        [r["weight"] for r in get_aggregated_rows(run, 3)], np.array([3, 3, 3, 1, 1]) / 11
    )
    assert run.rounds[2]["staleness"] == pytest.approx(4 / 11)
    assert run.summary["seconds"] < simulate(SLOW | {"round-deadline": 0}).summary["seconds"] / 2


def test_update_past_the_staleness_limit_is_dropped():
    run = simulate(SLOW | {"max-staleness": 1})
    assert {row["clients"] for row in run.rounds} == {3}
    assert "2 rounds late, and max-staleness is 1" in {row.get("left-out") for row in run.clients}


def test_round_extends_past_deadline_until_quorum():
    assert min(row["clients"] for row in simulate(SLOW | {"quorum": 4}).rounds) >= 4


def test_late_delta_is_measured_from_its_own_base():
    trained, base, current = ({"angle": np.array([value])} for value in (-3.1, 3.1, 1.0))
    rebased = rebase_arrays(trained, base, current, {"angle": TWO_PI})
    np.testing.assert_allclose(rebased["angle"], 1 + 2 * np.pi - 6.2)


def test_update_with_another_row_count_than_declared_is_left_out(monkeypatch):
    train = client.QuantumClient.train

    def overstate_rows(self):
        reply = train(self)
        if self._node.index == 0:
            reply["metrics"]["num-examples"] = 10**9
        return reply

    monkeypatch.setattr(client.QuantumClient, "train", overstate_rows)
    run = simulate(FAST_SETTINGS)
    assert {row["clients"] for row in run.rounds} == {4}
    assert "num-examples is 1000000000, but the client declared 100" in run.clients[0]["left-out"]


def test_accuracy_is_measured_on_the_runs_own_back_end():
    """With one shot a prediction is one outcome, so it is much worse than the exact one."""
    test = make_gc_dataset(600, seed=1)
    values = {
        "model": "vqc",
        "shots": 1,
        "encoding": "kmer",
        "local-steps": 20,
        "links": "ideal",
        "partition": "iid",
    }
    run = simulate(values, data=make_gc_dataset(300), test_data=test)
    exact = run.model.score(*test)
    assert exact - 0.05 > max(run.accuracy, run.summary["held-out-accuracy"])
    assert run.accuracy == run.rounds[-1]["accuracy"]
    assert "scores-simulated" not in run.summary


def test_concurrent_runs_give_the_results_of_separate_ones():
    def train(seed):
        values = FAST_SETTINGS | {"seed": seed, "optimizer": "spsa", "rule": "fedmedian"}
        return simulate(values).model.parameters.tobytes()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, range(6))) == list(map(train, range(6)))


def test_links_that_are_always_down_give_an_error_and_no_model(tmp_path):
    (links := tmp_path / "links.toml").write_text("[[link]]\ndepolarizing=0\ncopies=8\noutage=1\n")
    with pytest.raises(InputError, match="nothing was trained"):
        simulate(FAST_SETTINGS | {"links": links})


def test_personal_models_mix_along_the_shorter_arc():
    shared, local = np.array([3.1]), np.array([-3.1])
    gap = 2 * np.pi - 6.2
    mixed = personalization.weighted(shared, local, TWO_PI, 10, 90)
    np.testing.assert_allclose(mixed, 3.1 + 0.9 * gap)
    assert personalization.euclidean(shared, local, np.array([-2.0]), TWO_PI) == shared
    halfway = personalization.euclidean(shared, local, np.array([-3.11]), TWO_PI)
    np.testing.assert_allclose(halfway, np.pi)


@pytest.mark.parametrize("method", ["weighted", "euclidean"])
def test_personalising_helps_skewed_clients_and_leaves_the_global_model_alone(method):
    values = {"links": "ideal", "dirichlet-alpha": 0.1}
    run = simulate(values | {"personalize": method})
    assert run.summary["personal-accuracy"] > run.summary["held-out-accuracy"]
    assert run.summary["local-only-accuracy"] > 0.85
    np.testing.assert_array_equal(run.model.parameters, simulate(values).model.parameters)


def test_clients_on_a_noisy_device_and_on_other_back_ends_learn_together():
    values = {"backend": "fake_manila,aer,exact", "shots": 256, "k": 1, "depth": 1}
    values |= {"num-server-rounds": 3, "local-steps": 12, "partition": "iid", "links": "ideal"}
    run = simulate(
        values | {"num-clients": 3},
        data=make_gc_dataset(30),
        test_data=make_gc_dataset(200, seed=1),
    )
    assert [client["backend"] for client in run.summary["clients"]] == [
        "fake_manila",
        "aer",
        "exact",
    ]
    assert run.summary["left-out"] == 0
    assert run.accuracy > 0.8
