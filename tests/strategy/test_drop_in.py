"""Apps that work under Flower's FedAvg, with only the class name changed."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Code, EvaluateRes, Status, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from strategy import apis
from strategy.apis import GOOD_TELEMETRY, Reply

from flwr_faaa import FAAA, LegacyFAAA
from flwr_faaa.aggregation.angles import TWO_PI, wrap_angle
from flwr_faaa.channel import Uplink
from flwr_faaa.errors import InputError, JobFailedError
from flwr_faaa.experiment.grid import InProcessGrid
from flwr_faaa.flower.records import to_arrays, to_record

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
WITH_AND_WITHOUT_TELEMETRY = pytest.mark.parametrize(
    "telemetry", [GOOD_TELEMETRY, {}], ids=["telemetry", "no telemetry"]
)


def train_model(strategy, initial, train_locally, telemetry=None, mods=None):
    """Three rounds with three clients. `train_locally` takes the arrays and the client's index."""
    app = ClientApp(mods=mods)

    @app.train()
    def train(message, context):
        index = context.node_config["partition-id"]
        arrays = train_locally(to_arrays(message.content["arrays"]), index)
        if arrays is None:
            return Message(Error(2, "out of memory"), reply_to=message)
        metrics = MetricRecord({"num-examples": 10 + 10 * index, **(telemetry or {})})
        content = RecordDict({"arrays": to_record(arrays), "metrics": metrics})
        return Message(content, reply_to=message)

    strategy.fraction_evaluate = 0
    return to_arrays(strategy.start(InProcessGrid(app, 3), to_record(initial), 3).arrays)


def assert_matches_fedavg(strategy, initial, train_locally, telemetry=None):
    expected = train_model(FedAvg(), initial, train_locally)
    actual = train_model(strategy, initial, train_locally, telemetry)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=1e-6, atol=1e-12, strict=True)


def test_regression_without_telemetry_gets_the_linear_mean(run_round):
    replies = [Reply([10, -25, 100], 100, {}), Reply([14, -21, 60], 300, {})]
    assert run_round(np.zeros(3), replies).model == approx([13, -22, 70])


def test_regression_with_telemetry_raises_an_error_that_names_periods(run_round):
    with pytest.raises(InputError, match="periods=None"):
        run_round(np.zeros(3), [Reply([10, -25, 100])] * 3)


@WITH_AND_WITHOUT_TELEMETRY
@given(st.integers(0, 2**32), st.sampled_from([0.1, 1, 3, 10, 1000]), st.integers(1, 8))
def test_regression_gets_fedavgs_result_or_an_error(telemetry, seed, scale, size):
    rng = np.random.default_rng(seed)
    start = rng.choice([0, 1]) * rng.normal(0, scale, size)
    values = rng.normal(0, scale, size) + rng.uniform(-0.15, 0.15, (3, size))
    replies = [Reply(row, 10 + i, telemetry) for i, row in enumerate(values)]
    try:
        model = apis.run_legacy_round(start, replies).model
    except InputError as error:
        assert telemetry and "periods" in str(error)
    else:
        assert model == approx(np.average(values, 0, [10, 11, 12]), abs=1e-9)


@WITH_AND_WITHOUT_TELEMETRY
@pytest.mark.parametrize(("start", "values"), [(3.0, [3.1, -3.1]), (0.1, [0.2, TWO_PI - 0.2])])
def test_wrapped_angles_average_on_the_circle(run_round, telemetry, start, values):
    model = run_round(start, [Reply(value, metrics=telemetry) for value in values]).model
    assert np.exp(1j * model) == approx(np.exp(1j * np.angle(np.exp(1j * np.array(values)).sum())))


def test_wrapped_array_among_classical_ones_is_recognized_without_telemetry(run_round):
    replies = [
        Reply({"0": np.array([a]), "1": np.array([b])}, metrics={})
        for a, b in [(3.1, 5.0), (-3.1, 1.0)]
    ]
    arrays = run_round({"0": np.array([3.0]), "1": np.array([1.0])}, replies).arrays
    assert (arrays["0"], arrays["1"]) == (approx(np.pi), approx(3))


def test_ambiguous_replies_without_telemetry_raise(run_round):
    with pytest.raises(InputError, match=r"as if wrapped.*periods=None"):
        run_round(2.0, [Reply(2.5, metrics={}), Reply(-2.5, metrics={})])


def test_one_client_with_huge_values_does_not_stop_a_run_of_angles(run_round):
    garbage = Reply(np.random.default_rng(0).normal(0, 100, 30))
    result = run_round(np.zeros(30), [Reply(np.full(30, 0.2))] * 3 + [garbage])
    assert result.model == approx(0.2, abs=0.01)


def test_network_without_telemetry_trains_as_under_fedavg():
    rng = np.random.default_rng(0)
    initial = {
        "conv1.weight": rng.normal(0, 1, (4, 3, 2, 2)).astype(np.float32),
        "bn.running_var": np.ones(4, np.float32),
        "temperature": np.array(1.0),
    }

    def train_locally(arrays, index):
        return {name: np.asarray(0.5 * array + 2 * index) for name, array in arrays.items()}

    assert_matches_fedavg(FAAA(), initial, train_locally)


@WITH_AND_WITHOUT_TELEMETRY
@pytest.mark.parametrize(
    "periods", ["auto", None, [None, None], {"bn.*": None, "w": None}], ids=str
)
def test_clients_can_return_a_subset_of_the_arrays(periods, telemetry):
    initial = {"bn.running_var": np.ones(2), "w": np.zeros(2)}
    assert_matches_fedavg(
        FAAA(periods=periods),
        initial,
        lambda arrays, index: {"w": arrays["w"] + 0.1 * index},
        telemetry,
    )


@WITH_AND_WITHOUT_TELEMETRY
@pytest.mark.parametrize("periods", ["auto", None])
@pytest.mark.parametrize("constant", [-np.inf, np.inf, np.nan, -1e300])
def test_non_finite_constant_is_kept(constant, periods, telemetry):
    initial = {"w": np.zeros(2), "mask": np.array([0.0, constant])}
    assert_matches_fedavg(
        FAAA(periods=periods),
        initial,
        lambda arrays, index: arrays | {"w": arrays["w"] + 0.1 * index},
        telemetry,
    )


def test_diverged_client_is_still_rejected_beside_a_constant(run_round):
    replies = [Reply([1.0, -np.inf]), Reply([3.0, -np.inf]), Reply([-np.inf, -np.inf])]
    result = run_round([0.0, -np.inf], replies, periods=None)
    assert (result.model.tolist(), list(result.left_out)) == ([2, -np.inf], [2])


@pytest.mark.parametrize(
    ("initial", "dtype"),
    [
        (np.zeros(2, int), np.float64),
        (np.zeros(2, np.float16), np.float32),
        (np.zeros(2), np.float32),
        (np.zeros(2, np.float32), np.float64),
        (np.full(2, np.inf), np.float64),
        (np.zeros((1, 5)), np.float64),
    ],
    ids=["int", "float16", "float64", "float32", "infinite placeholder", "other shape"],
)
def test_replies_can_differ_from_the_initial_model(initial, dtype):
    assert_matches_fedavg(
        FAAA(), {"w": initial}, lambda arrays, index: {"w": np.array([0.1 * index, 1e5], dtype)}
    )


def test_positional_clients_can_return_fewer_arrays(run_round):
    initial = {"0": np.ones(3), "1": np.zeros(2)}
    replies = [Reply({"0": np.full(2, value)}, metrics={}) for value in (4.0, 8.0)]
    assert run_round(initial, replies).model.tolist() == [6, 6]


def test_wrong_shapes_cannot_replace_a_trained_model():
    def train_locally(arrays, index):
        return {"w": np.ones(2) if arrays["w"][0] == 0 else np.zeros(5)}

    assert train_model(FAAA(), {"w": np.zeros(2)}, train_locally)["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("arrays", "error", "reason"),
    [
        ({"w": np.array([np.nan])}, InputError, "non-finite"),
        (None, JobFailedError, "out of memory"),
    ],
)
def test_run_without_any_usable_reply_raises(arrays, error, reason):
    strategy = FAAA()
    train_model(strategy, {"w": np.zeros(1)}, lambda arrays, index: arrays)
    with pytest.raises(error, match=f"No round had a usable reply.*{reason}.*3 of 3"):
        train_model(strategy, {"w": np.zeros(1)}, lambda *_: arrays)


@pytest.mark.parametrize("last_value", [np.nan, 0.5])
def test_legacy_run_raises_only_if_its_last_round_is_also_unusable(last_value):
    def fit(instruction, timeout, group_id):
        return apis.create_fit_results([Reply(last_value if group_id == 3 else np.nan)])[0][1]

    manager = SimpleClientManager()
    for cid in "ab":
        manager.register(SimpleNamespace(cid=cid, fit=fit))
    strategy = LegacyFAAA(initial_parameters=apis.to_parameters(0.0), fraction_evaluate=0)
    server = Server(client_manager=manager, strategy=strategy)
    if np.isnan(last_value):
        with pytest.raises(InputError, match="No round had a usable reply"):
            server.fit(3, None)
    else:
        server.fit(3, None)
        assert parameters_to_ndarrays(server.parameters) == [approx(0.5)]


@pytest.mark.parametrize(
    ("results", "expected"), [([(0.4, 0), (0.6, 0)], None), ([(0.4, 10), (np.nan, 0)], 0.4)]
)
def test_legacy_evaluation_ignores_empty_clients(results, expected):
    def count_clients(metrics):
        return {"clients": len(metrics)}

    replies = [(None, EvaluateRes(Status(Code.OK, ""), *result, {})) for result in results]
    strategy = LegacyFAAA(evaluate_metrics_aggregation_fn=count_clients)
    assert strategy.aggregate_evaluate(1, replies, []) == (
        expected,
        {"clients": 1} if expected else {},
    )


@pytest.mark.parametrize("mods", [None, [Uplink("low")]], ids=["strategy", "uplink"])
@pytest.mark.parametrize(
    ("names", "proposal"),
    [
        (["conv1.weight", "qnn.weight", "fc.bias"], "{'qnn.weight': 2 * np.pi, '*': None}"),
        (["quantum_net.fc.weight", "theta", "q_params"], "{'theta': 2 * np.pi, 'q_params': 2"),
        (["conv1.weight", "attention.q_proj.weight", "theta.weight"], "{'<name of an array>': 2"),
        (["0", "1"], "{'<name of an array>': 2"),
    ],
)
def test_error_proposes_only_probable_angles(names, proposal, mods):
    replies = [Reply({name: np.full(2, 0.1) for name in names})] * 2
    with pytest.raises(InputError, match="periods=None") as error:
        apis.run_message_round({name: np.zeros(2) for name in names}, replies, mods)
    assert proposal in str(error.value)


@pytest.mark.parametrize("uplink", ["phase", "scaled"])
def test_uplink_does_not_wrap_a_regression(uplink):
    trained = {"w": np.array([10.0, -25.0, 100.0, 4.0])}
    received, _ = Uplink("low", uplink=uplink, seed=0).send(trained, {"w": np.zeros(4)}, 0, 1)
    assert received["w"] == approx(trained["w"], abs=0.2)


def test_uplink_carries_a_subset_and_leaves_constants_intact():
    initial = {"w": np.full(50, 3.0), "mask": np.array([0.0, -np.inf]), "local": np.ones(2)}

    def train_locally(arrays, index):
        return {"w": arrays["w"] + 0.1, "mask": arrays["mask"]}

    model = train_model(
        FAAA(), initial, train_locally, mods=[Uplink("low", seed=0, copies_scale=100)]
    )
    assert (list(model), model["mask"].tolist()) == (["w", "mask"], [0, -np.inf])
    assert wrap_angle(model["w"] - 3.3) == approx(0, abs=0.03)
