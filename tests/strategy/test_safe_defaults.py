import numpy as np
import pytest
from pytest import approx
from strategy import apis
from strategy.apis import GOOD_TELEMETRY, ZERO_EXPONENTS, Reply

from flwr_faaa import FAAA, LegacyFAAA
from flwr_faaa.errors import InputError

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TWO_PI = 2 * np.pi
RULES = pytest.mark.parametrize("rule", [{}, {"alpha": 1, "beta": 0.8}], ids=["default", "paper"])
VALID_REPLIES = [
    Reply([0.1, 0.2], 50, GOOD_TELEMETRY | {"loss": 1.0}),
    Reply([0.3, 0.1], 150, GOOD_TELEMETRY | {"loss": 2.0}),
]


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_one_float_array_holds_angles_and_integer_arrays_are_linear(run_round):
    def model(angle, count):
        return {"0": np.array([angle]), "1": np.array(count)}

    result = run_round(model(3.0, 0), [Reply(model(3.1, 10)), Reply(model(-3.1, 30))])
    assert result.arrays["0"] == approx(np.pi)
    assert result.arrays["1"] == 20


@pytest.mark.parametrize(
    "periods",
    [[TWO_PI, None], (TWO_PI, np.inf), {"0": TWO_PI, "*": None}, {"1": None, "*": TWO_PI}],
)
def test_classical_layer_is_not_wrapped(run_round, periods):
    def model(value):
        return {"0": np.array([value]), "1": np.array([value])}

    arrays = run_round(model(3.0), [Reply(model(3.1)), Reply(model(-3.1))], periods=periods).arrays
    assert (arrays["0"], arrays["1"]) == (approx(np.pi), approx(0.0))


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (Reply([0.1]), "shape (1,) instead of (2,)"),
        (Reply([[0.1, 0.2]]), "shape (1, 2)"),
        (Reply({}), "wrong arrays"),
        (Reply({"0": np.zeros(2), "1": np.zeros(2)}), "wrong arrays"),
        (Reply({"0": np.array([1j, 0])}), "not real numbers"),
        (Reply([0.1, np.nan]), "non-finite"),
        (Reply([-np.inf, 0.1]), "non-finite"),
        (Reply([1e200, 0.1]), "too large"),
        (Reply([0.1, 0.2], example_count=0), "no examples"),
        (Reply([0.1, 0.2], example_count=-5), "no examples"),
        (Reply([0.1, 0.2], metrics={"fidelity": 1.2, "loss": 9.0}), "fidelity is 1.2"),
        (Reply([0.1, 0.2], metrics={"fidelity": np.nan}), "fidelity is nan"),
        (Reply([0.1, 0.2], metrics={"latency": -1}), "latency is -1"),
        (Reply([0.1, 0.2], metrics={"instability": np.inf}), "instability is inf"),
        (Reply([0.1, 0.2], metrics={"noise-variance": -0.1}), "noise-variance is -0.1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_reply_is_left_out_with_a_logged_reason(run_round, caplog, reply, reason):
    expected = run_round([0.0, 0.0], VALID_REPLIES)
    result = run_round([0.0, 0.0], [*VALID_REPLIES, reply])
    assert np.array_equal(result.model, expected.model)
    assert result.metrics == expected.metrics | {"left-out": 1}
    assert reason in result.left_out[2]
    assert [reason in line for line in get_warnings(caplog)] == [True]


@pytest.mark.parametrize("value", ["0.9", b"1", True])
@pytest.mark.parametrize("api", [apis.run_numpy_round, apis.run_legacy_round])
def test_telemetry_must_be_a_number(api, value):
    result = api([0.0, 0.0], [*VALID_REPLIES, Reply([0.1, 0.2], metrics={"fidelity": value})])
    assert "not a number" in result.left_out[2]


def test_fractional_reply_for_an_integer_array_is_rejected(run_round):
    replies = [Reply([0.4, 0.3]), *[Reply({"0": np.array([2, 3])})] * 2]
    result = run_round({"0": np.array([0, 0])}, replies)
    assert "int64 cannot" in result.left_out[0]
    assert result.model.tolist() == [2, 3]


def test_without_a_usable_reply_there_is_no_new_model(run_round, caplog):
    result = run_round(0.5, [Reply(np.nan), Reply(0.1, example_count=0)])
    assert result.arrays is None
    assert result.metrics == {"clients": 0, "left-out": 2}
    assert "is unchanged" in get_warnings(caplog)[-1]


@RULES
def test_client_without_telemetry_is_weighted_as_the_worst_link(run_round, rule):
    poor = {"fidelity": 0.7, "latency": 0.1, "instability": 1e-2}
    replies = [Reply(0.1), Reply(0.1, metrics=poor), Reply(0.1, metrics={})]
    good, worst, without_telemetry = run_round(0.0, replies, **rule).weights.values()
    assert without_telemetry == approx(worst)
    assert good > 2 * worst


@RULES
def test_clients_are_weighted_by_size_without_telemetry(run_round, rule):
    replies = [Reply(0.1, 100, {}), Reply(0.5, 300, {})]
    assert run_round(0.0, replies, **rule).weights == approx({0: 0.25, 1: 0.75})


def test_missing_telemetry_warns_once(caplog):
    replies = [Reply(0.1, 100, {}), Reply(0.5, 300, {})]
    message_api, legacy = FAAA(), LegacyFAAA()
    for server_round in (1, 2, 3):
        reply_messages = apis.collect_replies(
            message_api, apis.create_message_app(replies), 2, 0.0, server_round
        )
        message_api.aggregate_train(server_round, reply_messages)
        legacy.aggregate_fit(server_round, apis.create_fit_results(replies), [])
    assert ["No client sent telemetry" in line for line in get_warnings(caplog)] == [True, True]


@RULES
def test_order_of_replies_changes_no_bit(run_round, rule):
    rng = np.random.default_rng(0)
    replies = [
        Reply(rng.normal(0, 0.5, 40), size, dict(zip([*GOOD_TELEMETRY, "loss"], row, strict=True)))
        for size, row in zip(range(10, 90, 10), rng.random((8, 4)).tolist(), strict=True)
    ]
    first = run_round(np.zeros(40), replies, **rule)
    for _ in range(3):
        shuffled = run_round(np.zeros(40), [replies[i] for i in rng.permutation(8)], **rule)
        assert shuffled.model.tobytes() == first.model.tobytes()
        assert shuffled.metrics == first.metrics


def test_names_shapes_and_dtypes_are_kept(run_round):
    def model(value):
        return {
            "weight": np.asfortranarray(value * np.arange(6, dtype=np.float32).reshape(2, 3)),
            "half": np.full(2, 300 * value, np.float16),
            "scalar": np.array(float(value)),
            "empty": np.zeros((0, 3)),
            "count": np.array(value, np.uint8),
            "mask": np.array([True, False]),
        }

    periods = [None, None, TWO_PI, TWO_PI, None, None]
    arrays = run_round(
        model(2), [Reply(model(1)), Reply(model(3))], periods=periods, **ZERO_EXPONENTS
    ).arrays
    assert list(arrays) == list(model(2))
    for name, expected in model(2).items():
        np.testing.assert_array_equal(arrays[name], expected, strict=True)


def test_result_is_not_wrapped(run_round):
    assert run_round(20.0, [Reply(20.1), Reply(20.3 - 3 * TWO_PI)]).model == approx(20.2)


@pytest.mark.parametrize("strategy", [FAAA, LegacyFAAA])
@pytest.mark.parametrize(
    "keywords",
    [{"beta": 1.5}, {"beta": "1"}, {"alpha": -1}, {"delta": np.nan}, {"epsilon": np.inf}],
    ids=str,
)
def test_invalid_keyword_is_named(strategy, keywords):
    with pytest.raises(InputError, match=f"^{next(iter(keywords))} must be"):
        strategy(**keywords)
