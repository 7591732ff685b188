"""Every value of `rule`, and users' strategies, called as the ServerApp calls them."""

import random
import threading

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp import strategy as flower
from pytest import approx
from scipy.stats import trim_mean

from flwr_faaa import FAAA
from flwr_faaa.aggregation.angles import wrap_angle
from flwr_faaa.aggregation.report import RoundReport
from flwr_faaa.errors import InputError, JobFailedError
from flwr_faaa.flower.grid import InProcessGrid
from flwr_faaa.flower.records import to_arrays, to_record
from flwr_faaa.strategy.euclidean import EuclideanAdapter
from flwr_faaa.strategy.factories import create_strategy
from flwr_faaa.strategy.momentum import ServerMomentum
from flwr_faaa.strategy.options import StrategyOptions
from flwr_faaa.strategy.rules import RULES

INITIAL = {"angles": np.array([[3.0, -3.1], [0.0, 1.0]]), "bias": np.array([10.0])}
PERIODS = {"angles": np.full((2, 2), 2 * np.pi), "bias": np.array([np.inf])}
EXAMPLE_COUNTS = [50, 100, 150, 200, 250]
STALENESS = [0, 0, 1, 0, 2]


def train_locally(model, index, server_round):
    rng = np.random.default_rng([index, server_round])
    return {name: array + rng.normal(0.1, 0.2, array.shape) for name, array in model.items()}


def create_grid(node_count=5, wrap=True):
    app = ClientApp()

    def create_reply(message, context, arrays=None):
        index = context.node_config["partition-id"]
        metrics = {"num-examples": EXAMPLE_COUNTS[index], "staleness": STALENESS[index]}
        metrics |= {"fidelity": 0.99, "latency": 0.1, "instability": 1e-5, "accuracy": index / 5}
        metrics |= {"only-one-client": 1.0} if index == 1 else {}
        content = {"metrics": MetricRecord(metrics)}
        content |= {"arrays": to_record(arrays)} if arrays else {}
        return Message(RecordDict(content), reply_to=message)

    @app.train()
    def train(message, context):
        index, config = context.node_config["partition-id"], message.content["config"]
        arrays = train_locally(to_arrays(message.content["arrays"]), index, config["server-round"])
        if wrap:
            arrays["angles"] = wrap_angle(arrays["angles"])
        return create_reply(message, context, arrays)

    app.evaluate()(create_reply)
    return InProcessGrid(app, node_count)


def create(settings=None, **keywords):
    options = StrategyOptions.parse(settings or {})
    return create_strategy(options, periods=PERIODS, num_rounds=4, **keywords)


def run_rounds(strategy, rounds=(1, 2, 3, 4), model=INITIAL, **grid_options):
    grid = create_grid(**grid_options)
    for server_round in rounds:
        messages = strategy.configure_train(server_round, to_record(model), ConfigRecord(), grid)
        messages = sorted(messages, key=lambda message: message.metadata.dst_node_id)
        model = to_arrays(
            strategy.aggregate_train(server_round, grid.send_and_receive(messages))[0]
        )
    return model


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


class RunningMean(flower.FedAvg):
    """A stateful strategy without checkpoint methods."""

    def __init__(self, decay=0.5):
        super().__init__()
        self.decay, self.history = decay, []

    def aggregate_train(self, server_round, replies):
        record, metrics = super().aggregate_train(server_round, replies)
        mean = to_arrays(record)
        last = self.history[-1] if self.history else mean
        self.history.append({k: self.decay * last[k] + (1 - self.decay) * mean[k] for k in mean})
        return to_record(self.history[-1]), metrics


class ResumableRunningMean(RunningMean):
    required_metrics = ("accuracy",)

    def get_state(self):
        return self.history[-1] if self.history else {}

    def set_state(self, state):
        self.history = [state] if state else []

    def get_report(self, server_round):
        return RoundReport({"100": 1.0}, metrics={"history-length": len(self.history)})


class Incomplete(flower.Strategy):
    def summary(self):
        pass


def create_median(*, periods, num_rounds, options):
    return ServerMomentum(FAAA(periods=periods, reducer="median"), num_rounds=num_rounds, **options)


def reference(name):
    return f"python:{__name__}:{name}"


@pytest.mark.parametrize(
    "settings",
    [
        *({"rule": rule} for rule in RULES),
        {"rule": "faaa", "rule-options": {"reducer": "median"}, "server-momentum": 0.5},
        {"rule": "fedadam", "server-final-rate": 0.5},
        {"rule": "fedavgm", "server-final-rate": 0.5},
        {"rule": "python:flwr.serverapp.strategy:FedYogi"},
        {"rule": reference("ResumableRunningMean"), "server-momentum": 0.3},
        {"rule": reference("create_median"), "rule-options": {"momentum": 0.4}},
    ],
    ids=str,
)
def test_strategy_contract(settings):
    strategy = create(settings)
    expected = run_rounds(strategy)
    assert [(k, a.shape) for k, a in expected.items()] == [(k, a.shape) for k, a in INITIAL.items()]

    report = strategy.get_report(4)
    assert (report.metrics["clients"], report.metrics["fidelity"]) == (5, approx(0.99))
    assert not report.weights or sum(report.weights.values()) == approx(1)

    interrupted, resumed = create(settings), create(settings)
    resumed.set_state(interrupted.get_state())
    model = run_rounds(interrupted, (1, 2))
    assert interrupted.supports_checkpoints
    resumed.set_state(interrupted.get_state())
    assert_identical(run_rounds(resumed, (3, 4), model), expected)

    if settings["rule"] != "fedavg":
        unwrapped = run_rounds(create(settings), wrap=False)
        assert expected["angles"] == approx(unwrapped["angles"], abs=1e-9)

    grid = create_grid()
    messages = strategy.configure_evaluate(4, to_record(expected), ConfigRecord(), grid)
    metrics = strategy.aggregate_evaluate(4, grid.send_and_receive(messages))
    assert metrics["accuracy"] == approx(np.average(np.arange(5) / 5, weights=EXAMPLE_COUNTS))

    assert strategy.configure_train(5, to_record(expected), ConfigRecord(), create_grid(0)) == []
    run_rounds(create(settings), node_count=1)


@pytest.mark.parametrize(
    ("rule", "reduce"),
    [
        ("fedmedian", lambda values, _: np.median(values, axis=0)),
        ("fedtrimmedavg", lambda values, _: trim_mean(values, 0.2, axis=0)),
        ("fedprox", lambda values, weights: np.average(values, axis=0, weights=weights)),
    ],
)
def test_flower_rule_reduces_unwrapped_angles_with_discounted_counts(rule, reduce):
    values = np.array([train_locally(INITIAL, index, 1)["angles"] for index in range(5)])
    expected = reduce(values, np.divide(EXAMPLE_COUNTS, np.add(1, STALENESS)))
    assert run_rounds(create({"rule": rule}), [1])["angles"] == approx(expected)


def test_fedavg_does_not_unwrap():
    values = wrap_angle(np.array([train_locally(INITIAL, i, 1)["angles"] for i in range(5)]))
    weights = np.divide(EXAMPLE_COUNTS, np.add(1, STALENESS))
    strategy = create({"rule": "fedavg"})
    assert run_rounds(strategy, [1])["angles"] == approx(np.average(values, 0, weights))
    assert list(strategy.get_report(1).weights.values()) == approx(weights / weights.sum())


def test_fedprox_sends_its_coefficient():
    strategy = create({"rule": "fedprox", "rule-options": '{"proximal-mu": 0.3}'})
    message, *_ = strategy.configure_train(1, to_record(INITIAL), ConfigRecord(), create_grid())
    assert message.content["config"]["proximal-mu"] == 0.3


def test_server_momentum_equals_flowers_fedavgm_on_unwrapped_angles():
    expected = run_rounds(create({"rule": "fedavgm", "rule-options": {"server_momentum": 0.7}}))
    strategy = create({"rule": "fedavg-anchored", "beta": 0, "server-momentum": 0.7})
    assert run_rounds(strategy)["angles"] == approx(expected["angles"])
    assert strategy.get_state()["momentum-buffer"].shape == (5,)


@pytest.mark.parametrize(
    ("create_object", "rule"),
    [
        (flower.FedMedian, "fedmedian"),
        (flower.FedAdam, "fedadam"),
        (lambda: flower.FedAvgM(server_momentum=0.5), "fedavgm"),
        (lambda: EuclideanAdapter(flower.Krum()), "krum"),
        (FAAA, "faaa"),
        (RunningMean, reference("RunningMean")),
    ],
)
def test_object_equals_its_rule_and_can_be_reused(create_object, rule):
    expected, strategy = run_rounds(create({"rule": rule})), create_object()
    for _ in range(3):
        assert_identical(run_rounds(create(strategy=strategy)), expected)


def test_object_can_be_inspected_after_a_run_and_changed_before_the_next():
    strategy = RunningMean()
    strategy.lock = threading.Lock()
    run_rounds(create(strategy=strategy))
    assert (len(strategy.history), strategy.min_available_nodes) == (4, 2)
    strategy.decay = 0.9
    expected = run_rounds(create(strategy=RunningMean(0.9)))
    assert_identical(run_rounds(create(strategy=strategy)), expected)


def test_fraction_train_is_seeded_and_restores_the_global_generator():
    state = random.getstate()
    first, repeated, other = (
        run_rounds(create(strategy=flower.FedAvg(fraction_train=0.4), seed=seed))
        for seed in (0, 0, 1)
    )
    assert_identical(repeated, first)
    assert other["bias"] != first["bias"]
    assert random.getstate() == state


def test_capabilities_come_from_the_users_class():
    plain, resumable = create(strategy=RunningMean()), create(strategy=ResumableRunningMean())
    assert (plain.supports_checkpoints, plain.required_metrics) == (False, set())
    assert resumable.required_metrics == create({"rule": "best-pick"}).required_metrics
    assert resumable.required_metrics == {"accuracy"}
    run_rounds(plain), run_rounds(resumable)
    assert plain.get_report(4).weights == {}
    assert resumable.get_report(4).weights == {"100": 1.0}
    assert resumable.get_report(4).metrics["history-length"] == 4


@pytest.mark.parametrize("rule", ["faaa", "fedavg"])
def test_builtin_rule_keeps_only_the_last_report(rule):
    run_rounds(strategy := create({"rule": rule}))
    assert [strategy.get_report(r) is None for r in (1, 2, 3, 4)] == [True, True, True, False]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule": "fedmedain"}, "expected one of faaa, .*fedmedian"),
        ({"rule": "python:no_such_module:Rule"}, "cannot be imported"),
        ({"rule": reference("Incomplete")}, "Incomplete lacks aggregate_evaluate, aggregate_train"),
        ({"rule": reference("PERIODS")}, "dict lacks"),
        ({"rule": reference("RunningMean"), "rule-options": {"dekay": 1}}, "'dekay'"),
        ({"rule": "fedadam", "rule-options": {"etta": 1}}, "options are .*eta.*not etta"),
        ({"rule": "fedadam", "rule-options": {"eta": "1"}}, "eta must be a number"),
        ({"rule": "krum", "rule-options": {"num_malicious_nodes": 0.5}}, "must be an integer"),
        ({"rule": "fedtrimmedavg", "rule-options": {"beta": 0.7}}, r"range \[0, 0.5\)"),
        ({"rule-options": {"reducer": "mode"}}, "reducer must be one of"),
        ({"rule-options": {"alpha": 1}}, "options are reducer and stateful"),
    ],
)
def test_invalid_rule_raises_before_round_one(settings, message):
    with pytest.raises(InputError, match=message):
        create(settings)


@pytest.mark.parametrize(
    ("settings", "strategy", "message"),
    [
        ({}, flower.FedMedian, r"write FedMedian\(\)"),
        ({}, LegacyFedAvg(), "lacks aggregate_train, configure_train"),
        ({"rule": "krum"}, flower.FedMedian(), "rule cannot be used together with strategy="),
    ],
)
def test_invalid_object_raises_before_round_one(settings, strategy, message):
    with pytest.raises(InputError, match=message):
        create(settings, strategy=strategy)


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ({"bias": np.zeros(1)}, InputError, "Constant.aggregate_train returned arrays"),
        (INITIAL | {"bias": np.array([np.nan])}, JobFailedError, "Constant .* non-finite"),
    ],
)
def test_invalid_result_names_the_strategy(result, error, message):
    class Constant(flower.FedAvg):
        def aggregate_train(self, server_round, replies):
            return to_record(result), None

    with pytest.raises(error, match=message):
        run_rounds(create(strategy=Constant()))


def test_server_adam_resumes_exactly_around_a_stateful_rule():
    settings, keywords = {"rule": "faaa"}, {"server_adam": (0.1, 0.5)}
    expected = run_rounds(create(settings, **keywords))
    first, second = create(settings, **keywords), create(settings, **keywords)
    model = run_rounds(first, (1, 2))
    second.set_state(first.get_state())
    assert_identical(run_rounds(second, (3, 4), model), expected)


def test_server_adam_moves_every_parameter_by_its_learning_rate_in_round_one():
    mean, model = (run_rounds(create(server_adam=a), (1,)) for a in (None, (0.01, 0.5)))
    for name, initial in INITIAL.items():
        direction = np.sign(mean[name] - initial)
        np.testing.assert_allclose(model[name] - initial, 0.01 * direction, atol=1e-6)
