"""Each release's sensitivity is within what it is charged, and its estimates are useful."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from toy import make_gc_dataset

from flwr_faaa.data import Samples
from flwr_faaa.experiment import simulate
from flwr_faaa.models.context import TrainingContext
from flwr_faaa.models.factories import get_spec_factory
from flwr_faaa.models.options import TrainingOptions
from flwr_faaa.privacy.accounting import PrivacyCost
from flwr_faaa.privacy.histograms import compute_histogram, estimate_moments
from flwr_faaa.privacy.mechanism import GaussianMechanism, sum_clipped_rows
from flwr_faaa.privacy.scores import release_scores
from flwr_faaa.privacy.statistics import release_statistics
from flwr_faaa.privacy.training import fit_with_private_gradients
from flwr_faaa.quantum.backends.builtin import EngineBackend
from flwr_faaa.tasks import TaskSpec, create_task


class RecordingMechanism(GaussianMechanism):
    """Adds no noise, and records each value in units of the noise that it should have had."""

    def __init__(self):
        super().__init__(b"")
        self.scaled_values = []

    def add_noise(self, values, deviation):
        self.scaled_values += (np.ravel(values) / deviation).tolist()
        return np.asarray(values, float)


def measure_mu(release, first, second):
    mechanisms = RecordingMechanism(), RecordingMechanism()
    release(first, mechanisms[0])
    release(second, mechanisms[1])
    return np.linalg.norm(np.subtract(*(mechanism.scaled_values for mechanism in mechanisms)))


@given(hnp.arrays(float, (1, 3)))
def test_clipping_bounds_any_row(row):
    assert np.linalg.norm(sum_clipped_rows(row, 0.5)) <= 0.5 * (1 + 1e-12)


def test_noise_is_standard_normal_and_depends_on_key_and_values():
    def draw_noise(key, value):
        return GaussianMechanism(key).add_noise(np.full(20_000, value), 3.0) - value

    noise = draw_noise(b"a", 0.0)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 3), abs=0.07)
    assert np.array_equal(noise, draw_noise(b"a", 0.0))
    for other in draw_noise(b"b", 0.0), draw_noise(b"a", 1e-9):
        assert abs(np.corrcoef(noise, other)[0, 1]) < 0.03


def test_name_of_one_row_passes_with_the_stated_probability():
    counts = {str(index): 1 for index in range(20_000)}
    released = GaussianMechanism(b"").release_counts(counts | {"common": 50}, 4.0, 0.01)
    assert released.pop("common") == pytest.approx(50, abs=16)
    assert len(released) == pytest.approx(200, abs=50)


@given(st.floats(allow_infinity=False))
def test_histogram_of_one_row_has_unit_norm(value):
    assert np.linalg.norm(compute_histogram(np.array([value]))) == pytest.approx(1)


@pytest.mark.parametrize("unit_size", [1e-4, 1, -300, 1e8])
@pytest.mark.parametrize("shape", ["centered", "positive", "binary", "ordinal", "rare", "missing"])
def test_moments_are_found_at_any_scale(shape, unit_size):
    rng = np.random.default_rng(0)
    normal, uniform = rng.normal(size=600), rng.random(600)
    columns = {
        "centered": normal,
        "positive": 5 + normal,
        "binary": uniform.round(),
        "ordinal": np.ceil(3 * uniform),
        "rare": 1.0 + (uniform < 0.25),
        "missing": np.where(uniform < 0.3, np.nan, 3 + normal),
    }
    values = unit_size * columns[shape]
    histogram = GaussianMechanism(b"").add_noise(compute_histogram(values), 10)
    mean, variance = estimate_moments(histogram, 10, len(values))
    assert abs(mean - np.nanmean(values)) < 0.8 * np.nanstd(values)
    assert 0.5 < np.sqrt(variance) / np.nanstd(values) < 2


def test_noise_alone_rarely_gives_moments():
    noise = np.random.default_rng(0).normal(0, 50, (100, len(compute_histogram(np.zeros(1)))))
    assert sum(estimate_moments(histogram, 50, 400) is not None for histogram in noise) <= 5


@pytest.mark.parametrize("is_regression", [False, True])
@pytest.mark.parametrize("column_count", [2, 12])
def test_one_row_moves_the_statistics_by_exactly_their_cost(column_count, is_regression):
    rng = np.random.default_rng(0)
    values = np.column_stack([np.arange(30) % 2, rng.normal(size=(30, column_count - 1))])
    labels = rng.normal(size=30) if is_regression else np.array(["a", "b"] * 15)
    rows = Samples(values, labels, categories={0: ("x", "y")})

    def release(samples, mechanism):
        release_statistics(samples, "record", PrivacyCost(0.49, 1e-7), mechanism)

    assert measure_mu(release, rows, rows.take(slice(1, None))) == pytest.approx(0.7)


def test_another_data_set_moves_a_clients_statistics_by_at_most_their_cost():
    def release(value, mechanism):
        samples = Samples(np.full((30, 3), value), np.full(30, value))
        release_statistics(samples, "client", PrivacyCost(0.49, 1e-7), mechanism)

    assert measure_mu(release, 1.0, -1e6) == pytest.approx(0.7)


@pytest.mark.parametrize("spec", [TaskSpec(classes=("a", "b")), TaskSpec(name="regression")])
def test_extreme_row_moves_the_scores_by_exactly_their_cost(spec):
    task = create_task(spec)
    outputs = np.full((9, task.output_count), -1e9)
    targets = np.ones(9, int) if spec.classes else np.full(9, 1e9)

    def release(row_count, mechanism):
        release_scores(task, outputs[:row_count], targets[:row_count], 0.7, mechanism)

    assert measure_mu(release, 9, 8) == pytest.approx(0.7)


def build_problem(values, backend):
    data = make_gc_dataset(60, labels="abc")
    spec = simulate({"num-server-rounds": 1, "depth": 1} | values, data=data).model.spec
    task, rng = create_task(spec.task), np.random.default_rng(0)
    model = get_spec_factory(spec).build_model(spec, task, backend)
    parameters = {k: rng.normal(size=a.shape) for k, a in model.get_periods().items()}
    rows = spec.encoder.convert_inputs(data[0][::10])
    return model, task, parameters, spec.encoder.encode(rows), np.arange(6) % 3


@pytest.mark.parametrize(
    "values",
    [
        {"readout": "linear"},
        {"readout": "parity", "encoding": "zz"},
        {"readout": "pauli-z"},
        {"model": "vqc"},
        {"model": "vqc", "readout": "pauli-z"},
    ],
)
def test_row_gradients_match_finite_differences(values):
    model, task, parameters, inputs, targets = build_problem(values, EngineBackend())
    ((name, vector),) = parameters.items()

    def compute_losses(point):
        outputs = model.compute_outputs({name: point}, inputs)
        return np.array([task.compute_loss(outputs[[i]], targets[[i]])[0] for i in range(6)])

    steps = 1e-6 * np.eye(len(vector))
    expected = [(compute_losses(vector + s) - compute_losses(vector - s)) / 2e-6 for s in steps]
    actual = model.compute_row_gradients(
        parameters, inputs, lambda outputs: 6 * task.compute_loss(outputs, targets)[1]
    )
    np.testing.assert_allclose(actual[name], np.transpose(expected), rtol=1e-4, atol=1e-5)


def test_row_gradients_with_shots_approach_the_exact_ones():
    gradients = []
    for backend in EngineBackend(), EngineBackend(shots=10**7, seed=0):
        model, _, parameters, inputs, _ = build_problem({"readout": "parity"}, backend)
        gradients += model.compute_row_gradients(parameters, inputs, np.tanh).values()
    np.testing.assert_allclose(*gradients, atol=0.05)


@pytest.mark.parametrize("is_separable", [True, False])
@pytest.mark.parametrize("step_count", [1, 4])
def test_one_row_moves_a_rounds_gradients_by_exactly_its_cost(step_count, is_separable):
    model, task, start, inputs, targets = build_problem({}, EngineBackend())
    options = TrainingOptions(local_steps=step_count, learning_rate=1e-9)

    def release(first_row, mechanism):
        rng = np.random.default_rng(0)
        context = TrainingContext(inputs[first_row:], targets[first_row:], task, options, rng)
        keywords = {"max_norm": 1e-6, "mu": 0.7, "row_count": 6, "is_separable": is_separable}
        fit_with_private_gradients(model, start, context, mechanism, **keywords)

    assert measure_mu(release, 0, 1) == pytest.approx(0.7, rel=1e-4)
