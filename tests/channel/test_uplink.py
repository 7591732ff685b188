"""The link around a user's client."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from pytest import approx
from strategy import apis
from strategy.apis import Reply

from flwr_faaa import FAAA
from flwr_faaa.aggregation.angles import TWO_PI, wrap_angle
from flwr_faaa.channel import Uplink
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.grid import InProcessGrid

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

START = np.random.default_rng(0).uniform(-9, 9, 4000)
TRAINED = START + np.random.default_rng(1).uniform(-0.1, 0.1, 4000)


def send(uplink, trained=TRAINED, client=3, server_round=1):
    received, telemetry = uplink.send({"a": trained}, {"a": START}, client, server_round)
    return received["a"], telemetry


@pytest.mark.parametrize("api", [apis.run_message_round, apis.run_numpy_round])
def test_link_adds_noise_and_sets_the_clients_weight(api):
    replies = [Reply(TRAINED, metrics={"loss": 0.5})] * 5
    result = api(START, replies, [Uplink("two-bad", seed=0, uplink="phase")])
    assert result.weights[3] + result.weights[4] < 0.01
    assert 0.01 < np.std(result.model - TRAINED) < 0.03
    assert result.metrics["fidelity"] == approx(0.88, abs=0.02)
    assert result.metrics["loss"] == approx(0.5)


def test_ideal_link_changes_nothing_and_costs_nothing():
    received, telemetry = send(Uplink("ideal"))
    assert np.array_equal(received, TRAINED)
    assert (telemetry["fidelity"], telemetry["noise-variance"], telemetry["bell-pairs"]) == (
        1,
        0,
        0,
    )


def test_evaluation_does_not_use_the_link():
    grid = InProcessGrid(
        apis.create_numpy_app([Reply(0.1, metrics={})] * 2, [Uplink("two-bad")]), 2
    )
    result = FAAA(numpy_clients=True).start(grid, apis.to_array_record(0.0), 1)
    assert list(result.evaluate_metrics_clientapp[1]) == ["loss"]


def test_only_angles_are_teleported_each_on_its_own_period():
    trained = {
        "mixed": np.tile(np.float32([5.0, 10.0, 5.0]), (500, 1)),
        "head": np.array([7.0]),
        "steps": np.array(3),
    }
    uplink = Uplink(
        "low", periods={"mixed": [TWO_PI, 2 * TWO_PI, None], "*": None}, seed=0, uplink="phase"
    )
    received, telemetry = uplink.send(trained, trained, 0, 1)
    single, double, linear = received["mixed"].T

    assert received["mixed"].dtype == np.float32
    assert (single.mean(), double.mean()) == approx((5 - TWO_PI, 10 - 2 * TWO_PI), abs=0.02)
    assert double.std() == approx(2 * single.std(), rel=0.15)
    assert (set(linear), received["head"], received["steps"]) == ({5}, 7, 3)
    assert telemetry["bell-pairs"] == (1000 + 48) * 1024


def test_scaled_uplink_divides_the_noise_by_the_gain_squared():
    phase, _ = send(Uplink("metro", seed=0, uplink="phase"))
    scaled, telemetry = send(Uplink("metro", seed=0, uplink="scaled"))
    gain = (np.pi / 2) / 0.1
    assert np.var(scaled - TRAINED) == approx(
        np.var(wrap_angle(phase - TRAINED)) / gain**2, rel=0.1
    )
    assert telemetry["noise-variance"] == approx(np.var(scaled - TRAINED), rel=0.6)


def test_scaled_uplink_has_less_noise_with_a_sixteenth_of_the_pairs():
    phase, full = send(Uplink("medium", seed=0, uplink="phase"))
    scaled, reduced = send(Uplink("medium", seed=0, uplink="scaled", copies_scale=1 / 16))
    assert full["bell-pairs"] == 16 * reduced["bell-pairs"]
    assert full["link-seconds"] == approx(16 * reduced["link-seconds"], rel=0.01)
    assert np.var(scaled - TRAINED) < np.var(wrap_angle(phase - TRAINED))


@pytest.mark.parametrize("delta", [0.0, 3.0, TWO_PI + 0.1])
def test_scaled_uplink_transmits_zero_and_large_deltas(delta):
    received, _ = send(Uplink("low", seed=0, uplink="scaled"), START + delta)
    assert np.abs(wrap_angle(received - START - delta)).max() < 0.25


def test_scaled_uplink_needs_the_starting_model():
    with pytest.raises(InputError, match="same names and shapes"):
        Uplink("low", uplink="scaled").send({"a": TRAINED}, {}, 0, 1)


@pytest.mark.parametrize("uplink", ["phase", "scaled"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_angle_stays_non_finite(uplink, value):
    replies = [Reply([0.1, 0.2]), Reply([0.1, value])]
    result = apis.run_message_round([0.0, 0.0], replies, [Uplink("low", uplink=uplink, seed=0)])
    assert "non-finite" in result.left_out[1]


def test_noise_repeats_only_for_the_same_seed_client_and_round():
    def get_noisy_bytes(seed, **where):
        return send(Uplink("two-bad", seed=seed), **where)[0].tobytes()

    assert get_noisy_bytes(0) == get_noisy_bytes(0)
    others = [
        get_noisy_bytes(1),
        get_noisy_bytes(0, client=4),
        get_noisy_bytes(0, server_round=2),
        get_noisy_bytes(None),
        get_noisy_bytes(None),
    ]
    assert len({get_noisy_bytes(0), *others}) == 6


def test_noise_changes_without_a_server_round_in_the_config():
    grid = InProcessGrid(apis.create_numpy_app([Reply(TRAINED)], [Uplink("low", seed=0)]), 1)

    def receive_reply():
        content = {
            "fitins.parameters": apis.to_array_record(START),
            "fitins.config": ConfigRecord(),
        }
        message = Message(RecordDict(content), grid.get_node_ids()[0], MessageType.TRAIN)
        return grid.send_and_receive([message])[0].content["fitres.parameters"]["0"].data

    assert receive_reply() != receive_reply()


def test_circuit_on_aer_is_an_option():
    trained = {"a": np.array([0.5, -2.0])}
    exact, on_aer = (
        Uplink("low", seed=0, teleportation=kind).send(trained, trained, 0, 1)[0]["a"]
        for kind in ("exact", "aer")
    )
    assert on_aer == approx(trained["a"], abs=0.15)
    assert not np.array_equal(on_aer, exact)


def test_outage_probability_sets_the_rejection_rate(tmp_path):
    path = tmp_path / "links.toml"
    link = "[[link]]\ndepolarizing = 0.02\ncopies = 64\n"
    path.write_text(link + link + "outage = 0.3\n")
    strategy = FAAA(fraction_evaluate=0)
    grid = InProcessGrid(apis.create_message_app([Reply(0.1)] * 2, [Uplink(path, seed=0)]), 2)
    strategy.start(grid, apis.to_array_record(0.0), 100)
    rejections = [item for report in strategy.reports.values() for item in report.left_out.items()]
    assert set(rejections) == {(str(grid.get_node_ids()[1]), "error 0: the link was down")}
    assert len(rejections) == approx(30, abs=12)


def test_weights_follow_links_that_change_and_fail_between_rounds(tmp_path):
    path = tmp_path / "telemetry.csv"
    rounds = ["1,a,0.99,4096", "1,b,0.99,4096", "1,c,0.7,16"]
    rounds += ["2,a,0.7,16", "2,b,0.99,4096", "2,c,0.99,4096", "3,a,0.99,4096", "3,c,0.99,4096"]
    path.write_text("\n".join(["round,client,fidelity,copies", *rounds]))
    strategy = FAAA(fraction_evaluate=0)
    grid = InProcessGrid(apis.create_message_app([Reply(TRAINED)] * 3, [Uplink(path, seed=0)]), 3)
    strategy.start(grid, apis.to_array_record(START), 3)
    weights = [
        [report.weights.get(str(node), 0) for node in grid.get_node_ids()]
        for report in strategy.reports.values()
    ]
    expected = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]])
    assert np.array(weights) == approx(expected, abs=0.2)
    assert np.array(weights)[expected == 0].max() < 0.01


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"links": "metor"}, "neither a file nor a preset .*metro"),
        ({"uplink": "fast"}, "'phase' or 'scaled'"),
        ({"copies_scale": 0}, "copies-scale = 0"),
    ],
)
def test_invalid_keyword_raises(keywords, message):
    with pytest.raises(InputError, match=message):
        Uplink(**keywords)
