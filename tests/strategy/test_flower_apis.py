"""The strategies inside Flower's own loops, and what reaches the user from them."""

import subprocess
import sys

import numpy as np
import pytest
from flwr.app import Context, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg
from pytest import approx
from strategy import apis
from strategy.apis import GOOD_TELEMETRY, Reply

from flwr_faaa import FAAA, LegacyFAAA
from flwr_faaa.aggregation.weights import Weights
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.grid import InProcessGrid
from flwr_faaa.flower.records import decode

REPLIES = [
    Reply(0.1, 100, {"fidelity": 0.9, "latency": 1.0, "instability": 1e-3, "loss": 1.0}),
    Reply(0.3, 300, {"fidelity": 0.8, "latency": 2.0, "instability": 3e-3, "loss": 2.0, "own": 7}),
]


def test_strategies_subclass_fedavg_and_accept_its_keywords():
    message_api, legacy = FAAA(0.5, min_train_nodes=3), LegacyFAAA(fraction_fit=0.5)
    assert isinstance(message_api, FedAvg) and (
        message_api.fraction_train,
        message_api.min_train_nodes,
    ) == (
        0.5,
        3,
    )
    assert isinstance(legacy, LegacyFedAvg) and legacy.fraction_fit == 0.5
    with pytest.raises(TypeError, match="betta"):
        FAAA(betta=0.5)


def test_importing_the_strategies_loads_no_heavy_library():
    code = "import sys; from flwr_faaa import FAAA, LegacyFAAA; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "flwr" in loaded
    assert not loaded & {"qiskit", "numba", "ray", "matplotlib", "scipy", "sklearn", "torch"}


def test_round_reports_telemetry_and_the_clients_own_metrics(run_round):
    expected = {"clients": 2, "left-out": 0, "fidelity": 0.85, "instability": 2e-3}
    expected |= {"latency": 1.5, "latency-p90": 1.9, "loss": 1.75, "own": 7}
    metrics = run_round(0.0, REPLIES).metrics
    assert {key: metrics[key] for key in expected} == approx(expected)


def test_list_metrics_are_averaged_as_flower_does():
    replies = [Reply(0.1, 100, {"recall": [0.0, 1.0]}), Reply(0.1, 300, {"recall": [1.0, 0.0]})]
    assert apis.run_message_round(0.0, replies).metrics["recall"] == approx([0.75, 0.25])


@pytest.mark.parametrize("api", [apis.run_message_round, apis.run_numpy_round])
def test_custom_metric_function_receives_accepted_replies_and_takes_precedence(api):
    def aggregate_minimum(contents, count_key):
        metrics = [content["metrics"] for content in contents]
        fidelity = min(m["fidelity"] for m in metrics)
        return MetricRecord({"rows": sum(m[count_key] for m in metrics), "fidelity": fidelity})

    metrics = api(0.0, [*REPLIES, Reply(np.nan)], train_metrics_aggr_fn=aggregate_minimum).metrics
    assert (metrics["rows"], metrics["fidelity"], metrics["clients"]) == (400, 0.8, 2)


def test_legacy_metric_function_receives_strings():
    def join_sites(results):
        return {"join_sites": "".join(sorted(metrics["site"] for _, metrics in results))}

    replies = [Reply(x, metrics={"site": s}) for x, s in [(0.1, "a"), (np.nan, "b"), (0.2, "c")]]
    assert (
        apis.run_legacy_round(0.0, replies, fit_metrics_aggregation_fn=join_sites).metrics[
            "join_sites"
        ]
        == "ac"
    )


def test_custom_weigher_sets_the_weights(run_round):
    def by_loss(cohort):
        return Weights(cohort.metric("loss"), cohort.sizes)

    assert run_round(0.0, REPLIES, weigher=by_loss).weights == approx({0: 1 / 3, 1: 2 / 3})
    with pytest.raises(InputError, match="either weigher or alpha"):
        run_round(0.0, REPLIES, weigher=by_loss, alpha=1)


def test_clients_can_be_weighted_by_another_key():
    replies = [
        Reply(0.1, 100, GOOD_TELEMETRY | {"batches": 3}),
        Reply(0.1, 100, GOOD_TELEMETRY | {"batches": 1}),
    ]
    assert apis.run_message_round(0.0, replies, weighted_by_key="batches").weights[0] == approx(
        0.75
    )


def test_flowers_loop_trains_and_evaluates_numpy_clients():
    grid = InProcessGrid(apis.create_numpy_app(REPLIES), 2)
    result = FAAA(numpy_clients=True, beta=0, **apis.ZERO_EXPONENTS).start(
        grid, apis.to_array_record(0.0), 2
    )
    assert result.arrays["0"].numpy() == approx(0.25)
    assert result.evaluate_metrics_clientapp[2]["loss"] == approx(1.75)
    assert result.evaluate_metrics_clientapp[2]["own"] == 7


def test_failed_round_keeps_the_model():
    def fail_round_two(message, context: Context, call_next):
        if message.content["config"]["server-round"] == 2:
            return Message(Error(2, "out of memory"), reply_to=message)
        return call_next(message, context)

    seen, strategy = [], FAAA(fraction_evaluate=0)
    grid = InProcessGrid(apis.create_message_app([Reply(0.4)] * 2, [fail_round_two]), 2)
    strategy.start(
        grid, apis.to_array_record(0.0), 2, evaluate_fn=lambda _, a: seen.append(a["0"].numpy())
    )
    assert np.ravel(seen) == approx([0.0, 0.4, 0.4])
    assert set(strategy.reports[2].left_out.values()) == {"error 2: out of memory"}


def test_lost_and_unresponsive_nodes_are_reported():
    strategy = FAAA()
    good, lost, unresponsive = apis.collect_replies(
        strategy, apis.create_message_app([Reply(0.1)] * 3), 3, 0.0
    )
    expected = {
        str(lost.metadata.src_node_id): "error 5: node unavailable",
        str(unresponsive.metadata.src_node_id): "no reply in time",
    }
    lost.metadata.__dict__["_src_node_id"] = 1  # the SuperLink reply_messages for a lost node
    strategy.aggregate_train(
        1, [good, Message(error=Error(5, "node unavailable"), metadata=lost.metadata)]
    )
    assert strategy.reports[1].left_out == expected


def test_reply_with_two_models_is_left_out():
    strategy = FAAA()
    good, invalid = apis.collect_replies(
        strategy, apis.create_message_app([Reply(0.1)] * 2), 2, 0.0
    )
    invalid.content = RecordDict({**invalid.content, "optimizer": apis.to_array_record(0.0)})
    strategy.aggregate_train(1, [good, invalid])
    assert list(strategy.reports[1].left_out.values()) == ["2 array records instead of one"]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-3], lambda b: b[:20], lambda b: b.replace(b"}", b"(")],
    ids=["empty", "short data", "short header", "garbled header"],
)
def test_damaged_bytes_leave_out_one_reply(damage):
    results, strategy = apis.create_fit_results(REPLIES), LegacyFAAA()
    tensors = results[1][1].parameters.tensors
    tensors[0] = damage(tensors[0])
    result, _ = strategy.aggregate_fit(1, results, [])
    assert decode(result.tensors[0]) == approx(0.1)
    assert "unreadable array" in strategy.reports[1].left_out["1"]


@pytest.mark.parametrize("accept", [True, False])
def test_legacy_failures_follow_accept_failures(accept):
    good, (client, _) = apis.create_fit_results(REPLIES)
    failure = FitRes(Status(Code.FIT_NOT_IMPLEMENTED, "no fit"), apis.to_parameters({}), 0, {})
    strategy = LegacyFAAA(accept_failures=accept)
    result, metrics = strategy.aggregate_fit(1, [good], [TimeoutError(), (client, failure)])
    assert (result is not None, metrics["left-out"]) == (accept, 2)
    assert "no fit" in strategy.reports[1].left_out["1"]


def test_without_a_starting_model_the_clients_median_is_the_anchor():
    replies = [Reply(3.1), Reply(3.1), Reply(-2.9), Reply([1.0, 2.0])]
    strategy = LegacyFAAA(beta=0.5, **apis.ZERO_EXPONENTS)
    result, _ = strategy.aggregate_fit(1, apis.create_fit_results(replies), [])
    assert decode(result.tensors[0]) == approx(2 * np.pi - 3.089, abs=1e-3)
    assert list(strategy.reports[1].left_out) == ["3"]
