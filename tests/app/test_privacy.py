"""What leaves a client."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from privacy.canary_audit import audit_membership
from toy import FAST_SETTINGS, make_gc_dataset, write_csv

from flwr_faaa.app.client.secrets import get_secret_path
from flwr_faaa.app.server import run_in_process
from flwr_faaa.app.server.run_directory import load_settings
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import DataOptions, as_samples, create_dataset, fit_encoder, load_federation
from flwr_faaa.errors import InputError
from flwr_faaa.experiment import simulate, sweep
from flwr_faaa.models import ModelSpec
from flwr_faaa.privacy.accounting import compute_budget
from flwr_faaa.privacy.mechanism import GaussianMechanism
from flwr_faaa.tasks import ClassificationTask

PRIVATE = FAST_SETTINGS | {"dp-epsilon": 4, "links": "ideal"}
pytestmark = pytest.mark.usefixtures("fixed_secrets")


def concatenate_payloads(replies):
    records = [record for reply in replies for record in reply.content.values()]
    values = [getattr(value, "data", value) for record in records for value in record.values()]
    return b"".join(v if isinstance(v, bytes) else str(v).encode() for v in values)


def contains_sample(sent, sequences, encoded):
    as_text = any(row[:20].encode() in sent for row in sequences)
    values = encoded[:, 0]
    return as_text or any(
        v.tobytes() in sent or repr(v.item()).encode() in sent for v in values[values != 0]
    )


@pytest.mark.parametrize(
    "values",
    [{}, {"model": "vqc", "encoding": "zz"}, {"model": "pegasos"}, {"personalize": "weighted"}],
)
def test_no_reply_holds_a_sample_or_its_features(values, replies):
    encoder = simulate(FAST_SETTINGS | values).model.spec.encoder
    shards = load_federation(Settings.from_flat({}).data).shards
    sequences = [row for s in shards for rows in (s.train, s.held_out) for row in rows.values]
    encoded, sent = encoder.encode(as_samples(sequences)), concatenate_payloads(replies)
    assert len(replies) >= 25
    assert not contains_sample(sent, sequences, encoded)
    assert contains_sample(sent + encoded[7].tobytes(), sequences, encoded)


@pytest.fixture
def deviations(monkeypatch):
    recorded, add_noise = [], GaussianMechanism.add_noise

    def record_call(mechanism, values, deviation):
        recorded.append(deviation)
        return add_noise(mechanism, values, deviation)

    monkeypatch.setattr(GaussianMechanism, "add_noise", record_call)
    return recorded


@pytest.mark.parametrize(("epsilon", "minimum"), [(4, 0.88), (1, 0.83)])
def test_default_job_learns_within_its_budget(epsilon, minimum):
    runs = [simulate({"dp-epsilon": epsilon, "seed": seed}) for seed in range(4)]
    assert np.mean([run.accuracy for run in runs]) > minimum
    stated = [runs[0].summary[key] for key in ("dp-epsilon-spent", "dp-delta", "dp-unit")]
    assert stated == [epsilon, 1e-5, "record"]


def test_canary_audit_finds_the_accounted_separation_and_no_more():
    result = audit_membership(4, 600, 3)
    assert 0.5 < result.epsilon_lower_bound < result.stated_epsilon == 4
    assert result.separation == pytest.approx(compute_budget(4, 1e-5).mu, abs=0.2)


def test_canary_audit_detects_too_little_noise(monkeypatch):
    add_noise = GaussianMechanism.add_noise
    monkeypatch.setattr(GaussianMechanism, "add_noise", lambda m, v, d: add_noise(m, v, d / 10))
    result = audit_membership(1, 200, 2)
    assert result.epsilon_lower_bound > result.stated_epsilon


@pytest.mark.parametrize("round_count", [1, 4])
def test_client_unit_spreads_the_budget_over_the_rounds(round_count, replies):
    values = {"num-clients": 20, "num-server-rounds": round_count, "depth": 12, "dp-clip": 0.05}
    run = simulate(PRIVATE | values | {"dp-unit": "client"})
    fits = [r.content["arrays"] for r in replies if "arrays" in r.content][:20]
    models = np.array([fit.to_numpy_ndarrays()[0] for fit in fits])
    deviation = 2 * 0.05 * np.sqrt(round_count) * 1.0812  # that of ε = 4 in dp-accounting
    assert np.sqrt(models.var(axis=0, ddof=1).mean()) == pytest.approx(deviation, rel=0.08)
    assert (run.summary["dp-epsilon-spent"], run.summary["dp-unit"]) == (4, "client")
    assert "held-out-accuracy" not in run.summary


def test_sampled_clients_spend_the_budget_on_their_own_rounds(deviations):
    values = {"dp-unit": "client", "num-clients": 10, "clients-per-round": 2}
    run = simulate(PRIVATE | values | {"num-server-rounds": 10})
    max_count = np.unique([row["client"] for row in run.clients], return_counts=True)[1].max()
    assert max_count < 10 and not run.summary["left-out"]
    assert deviations == pytest.approx([np.sqrt(max_count) * 1.0812] * 20, rel=1e-3)
    assert run.summary["dp-epsilon-spent"] == 4


def test_training_replies_have_no_scores_and_the_first_no_statistics(replies):
    simulate(PRIVATE | {"encoding": "zz"}, data=make_gc_dataset())
    sent = concatenate_payloads(replies[:5])
    assert b'"class_counts":{}' in sent and b'"classes":[]' in sent and b'"mean"' not in sent
    trained = [reply for reply in replies if "arrays" in reply.content]
    keys = {key for reply in trained for key in reply.content["metrics"]}
    assert keys and not any("accuracy" in key or "held-out" in key for key in keys)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"personalize": "weighted"}, "voids dp-epsilon"),
        ({"baselines": "linear"}, "voids dp-epsilon"),
        ({"rule": "best-pick"}, "private clients withhold"),
        ({"optimizer": "cobyla"}, "needs exact losses"),
        ({"batch-size": 8}, "gradients of all rows"),
        ({"model": "pegasos"}, "Set dp-unit=client"),
    ],
)
def test_setting_that_voids_the_guarantee_is_refused(values, cause):
    with pytest.raises(InputError, match=cause):
        simulate(PRIVATE | values)


def test_update_of_zero_is_noised_like_any_other():
    no_training = {"optimizer": "gradient-descent", "tolerance": 1e6, "links": "ideal", "depth": 3}
    private = simulate(no_training | {"dp-epsilon": 8, "dp-unit": "client"}).model.parameters
    assert np.abs(private - simulate(no_training).model.parameters).mean() > 0.1


def test_shots_are_drawn_from_the_secret(monkeypatch):
    monkeypatch.setattr(GaussianMechanism, "add_noise", lambda _, values, __: np.asarray(values))
    first, second = (simulate(PRIVATE | {"shots": 64, "local-steps": 1}) for _ in range(2))
    assert not np.allclose(first.model.parameters, second.model.parameters)


class LinearModel:
    """A user's model with two arrays, which is also its own factory."""

    def create_spec(self, summaries, task, encoding):
        return ModelSpec(encoder=fit_encoder(summaries, encoding))

    def build_model(self, spec, task, backend):
        return self

    def get_periods(self):
        return {"weights": np.full((16, 2), np.inf), "biases": np.full(2, np.inf)}

    def init_parameters(self, rng):
        return {name: np.zeros(array.shape) for name, array in self.get_periods().items()}

    def compute_outputs(self, parameters, inputs):
        return inputs @ parameters["weights"] + parameters["biases"]

    def fit_parameters(self, parameters, context):
        raise AssertionError("it would see the rows without noise")

    def compute_row_gradients(self, parameters, inputs, loss_gradient):
        gradients = loss_gradient(self.compute_outputs(parameters, inputs))
        return {"biases": gradients, "weights": inputs[:, :, None] * gradients[:, None]}


class CustomTask(ClassificationTask):
    """Its statistics have no known bounds."""


def test_users_model_trains_on_its_row_gradients_and_users_task_sends_no_scores():
    values = PRIVATE | {"partition": "iid", "local-steps": 3}
    arguments = {"data": make_gc_dataset(400), "model": LinearModel(), "task": CustomTask}
    assert simulate(values, **arguments).summary["accuracy"] is None
    run = simulate(values, test_data=make_gc_dataset(seed=1), **arguments)
    assert run.accuracy > 0.9 and "held-out-accuracy" not in run.summary


def write_table(path, row_count, is_regression, canary=()):
    """Columns of very different scales and a category, which all matter to the label."""
    rng = np.random.default_rng(0)
    normal, is_red = rng.normal(size=(2, row_count)), rng.random(row_count) < 0.5
    signal = normal[0] - normal[1] + 2 * is_red - 1
    labels = 5000 + 300 * signal if is_regression else np.where(signal > 0, "ill", "well")
    colors = np.where(is_red, "red", "blue")
    rows = zip(4e4 + 8e3 * normal[0], 1e-3 * normal[1], colors, labels, strict=True)
    lines = [",".join(map(str, row)) for row in (*rows, *canary)]
    path.write_text("\n".join(["income,dose,color,label", *lines]))
    return str(path)


@pytest.mark.parametrize(("metric", "minimum"), [("accuracy", 0.9), ("r2", 0.8)])
def test_table_learns_from_private_statistics(metric, minimum, tmp_path):
    files = {"data": ("a.csv", 8000), "test-data": ("b.csv", 2000)}
    paths = {k: write_table(tmp_path / name, n, metric == "r2") for k, (name, n) in files.items()}
    run = simulate({"dp-epsilon": 4} | paths)
    assert run.summary[metric] > minimum
    assert run.summary[f"held-out-{metric}"] == pytest.approx(run.summary[metric], abs=0.25)
    encoder = run.model.spec.encoder
    assert encoder.categories == ((2, ("blue", "red")),)
    assert encoder.scale[:2] == pytest.approx((1e-3, 8e3), rel=0.5)
    assert 0 < run.settings["dp-statistics-share"] <= 0.4


def test_no_reply_or_stored_file_holds_one_rows_names_or_values(tmp_path, replies):
    data = write_table(tmp_path / "a.csv", 1000, False, [(987654321.5, 0, "mauve", "rare-case")])
    run = simulate({"dp-epsilon": 4, "data": data, "num-server-rounds": 15}, out=tmp_path / "run")
    stored = b"".join(path.read_bytes() for path in run.directory.iterdir())
    for content in stored, concatenate_payloads(replies):
        assert b"blue" in content and b"well" in content
        assert not any(text in content for text in (b"mauve", b"rare-case", b"98765432"))
    assert run.model.spec.encoder.mean[1] < 5e4


def test_test_rows_from_the_users_data_are_scored_once_with_noise(deviations, replies, tmp_path):
    data = make_gc_dataset(400)
    run = simulate(PRIVATE, data=data, out=tmp_path)
    # The counts of outcomes and the confusion matrix together cost the whole budget.
    assert sum(d**-2 for d in deviations[-2:]) == pytest.approx(compute_budget(4, 1e-5).mu ** 2)
    exact = run.model.score(create_dataset(DataOptions(), data).load_test_samples())
    assert run.accuracy == pytest.approx(exact, abs=0.05)
    assert run.summary["scores-noisy"] and run.summary["test-rows"] == 80
    assert not {"loss", "auc", "balanced-accuracy", "held-out-accuracy"} & run.summary.keys()
    assert not any("accuracy" in row or "loss" in row for row in run.rounds)
    assert not any(reply.metadata.message_type == "evaluate" for reply in replies)
    assert "with privacy noise" in (tmp_path / "report.html").read_text()
    assert simulate({"resume": True}, data=data, out=tmp_path).accuracy == run.accuracy


def test_noise_of_test_scores_has_the_accounted_deviation():
    sequences, _ = make_gc_dataset(200)
    data = sequences, np.random.default_rng(0).choice(["a", "b"], 200)
    test = create_dataset(DataOptions(), data).load_test_samples()
    runs = [simulate(PRIVATE | {"num-server-rounds": 1}, data=data) for _ in range(30)]
    errors = [len(test) * (run.accuracy - run.model.score(test)) for run in runs]
    # Near an accuracy of 1/2, the error is half the difference of the two counts' noise.
    expected = 1 / (compute_budget(4, 1e-5).mu * np.sqrt(0.75)) / np.sqrt(2)
    assert np.std(errors) == pytest.approx(expected, rel=0.35)


def test_regression_stores_no_test_targets(tmp_path):
    path = write_table(tmp_path / "a.csv", 5000, True)
    run = simulate({"dp-epsilon": 4, "data": path, "num-server-rounds": 15})
    assert run.summary["r2"] > 0.5 and "predictions" not in run.summary


@pytest.mark.parametrize("values", [{"data": "digits"}, {}])
def test_published_test_rows_are_scored_exactly(values):
    run = simulate(PRIVATE | values)
    assert run.accuracy == run.model.score(load_federation(DataOptions(**values)).test)
    assert "scores-noisy" not in run.summary


def test_client_unit_releases_no_score_of_a_sites_own_rows():
    values = PRIVATE | {"dp-unit": "client"}
    sites = [make_gc_dataset(seed=seed) for seed in (0, 1)]
    assert simulate(values, data=sites).summary["accuracy"] is None
    assert 0 <= simulate(values, data=make_gc_dataset()).accuracy <= 1


def test_rare_class_among_the_test_rows_is_not_named(caplog):
    sequences, labels = make_gc_dataset(400)
    data = sequences, ["rare-case"] * 5 + labels[5:]
    assert "rare-case" in create_dataset(DataOptions(), data).load_test_samples().class_counts
    assert simulate(PRIVATE, data=data).summary["classes"] == ["poor", "rich"]
    assert "'rare-case' has so few rows" in caplog.text
    run = simulate(PRIVATE | {"classes": "poor,rich,rare-case"}, data=data)
    assert "rare-case" in run.summary["classes"]


def test_private_sweep_on_the_users_data_has_a_table(tmp_path):
    values = PRIVATE | {"data": str(write_csv(tmp_path / "a.csv", *make_gc_dataset()))}
    result = sweep({"rule": ["fedavg", "faaa"]}, values, seeds=2, out=tmp_path / "sweep", jobs=1)
    assert [0 <= row["accuracy"] <= 1 for row in result.rows] == [True] * 4
    assert (tmp_path / "sweep" / "table.csv").exists()


def test_small_table_trains_without_scales_and_small_regression_says_why(tmp_path, caplog):
    values = {"dp-epsilon": 0.2, "num-server-rounds": 15}
    run = simulate(values | {"data": write_table(tmp_path / "a.csv", 100, False)})
    assert "none is standardised" in caplog.text and not run.model.spec.encoder.scale
    assert any("hidden by the privacy noise" in line for line in run.summary["preprocessing"])
    with pytest.raises(InputError, match="hides the scale of the regression target"):
        simulate(values | {"data": write_table(tmp_path / "b.csv", 100, True)})


def test_private_run_of_format_1_resumes_with_its_per_round_noise(tmp_path, deviations, no_report):
    stored = Path(__file__).parents[1] / "stored" / "format-1-private" / "interrupted"
    run = simulate({"resume": True}, out=shutil.copytree(stored, tmp_path / "run"))
    flowers_deviation = 2 * 0.25 * np.sqrt(2 * np.log(1.25 / 1e-5)) / 8
    assert deviations == pytest.approx([flowers_deviation] * 6, rel=1e-9)
    assert [row["clients"] for row in run.rounds] == [3] * 4
    assert run.summary["dp-unit"] == "client"
    assert 8 < run.summary["dp-epsilon-spent"] <= run.settings["dp-epsilon"] + 1e-6


def test_reader_of_a_private_run_cannot_confirm_a_guess_by_repeating_it(tmp_path, no_report):
    runs = [simulate(PRIVATE, data=make_gc_dataset(), out=tmp_path / name) for name in "ab"]
    first, second = (json.loads((run.directory / "run.json").read_text()) for run in runs)
    assert first["clients"][0]["fingerprint"] != second["clients"][0]["fingerprint"]
    assert first["contents"]["the test data"] != second["contents"]["the test data"]
    assert not np.allclose(runs[0].model.parameters, runs[1].model.parameters, atol=1e-3)
    secret = get_secret_path().read_bytes()
    assert get_secret_path().stat().st_mode & 0o077 == 0
    assert not any(secret in path.read_bytes() for path in (tmp_path / "a").iterdir())


def test_private_run_resumes_only_with_its_secret(tmp_path, monkeypatch, no_report):
    def interrupt(server_round, _):
        if server_round == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_process(
            load_settings(PRIVATE | {"out": tmp_path / "a"}), store=True, on_round=interrupt
        )
    for name in "bc":
        shutil.copytree(tmp_path / "a", tmp_path / name)
    first, second = (simulate({"resume": True}, out=tmp_path / name) for name in "ab")
    assert first.model.parameters.tobytes() == second.model.parameters.tobytes()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another-user"))
    with pytest.raises(InputError, match="needs the secret that it started with"):
        simulate({"resume": True}, out=tmp_path / "c")
