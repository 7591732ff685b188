"""What every model and every task must do."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from sklearn import metrics
from toy import make_gc_dataset

from flwr_faaa.config.plugins import check_interface
from flwr_faaa.data import EncodingOptions, as_samples, summarise
from flwr_faaa.models import Model, ModelFactory, ModelSpec, TrainingContext
from flwr_faaa.models.factories import BUILTIN_MODELS, create_model_factory
from flwr_faaa.models.options import ModelOptions, TrainingOptions
from flwr_faaa.quantum.backends.builtin import EngineBackend
from flwr_faaa.tasks import Task
from flwr_faaa.tasks.factories import BUILTIN_TASKS, create_task, create_task_spec


def create_factory(name):
    if name in BUILTIN_MODELS:
        return create_model_factory(ModelOptions(model=name))
    path = Path(__file__).parents[2] / "examples" / "plugins" / "ring_model.py"
    module = importlib.util.module_from_spec(
        spec := importlib.util.spec_from_file_location(name, path)
    )
    spec.loader.exec_module(module)
    return module.RingFactory()


@pytest.mark.parametrize("name", [*BUILTIN_MODELS, "example"])
def test_model_contract(name):
    rows, encoding = as_samples(*make_gc_dataset(90, labels="abc")), EncodingOptions()
    summaries, factory = [summarise(rows, encoding)], create_factory(name)
    task = create_task(create_task_spec(summaries))
    check_interface(factory, ModelFactory, name)
    spec = factory.create_spec(summaries, task, encoding).model_copy(update={"model": name})
    model = factory.build_model(
        ModelSpec.model_validate_json(spec.model_dump_json()), task, EngineBackend()
    )
    check_interface(model, Model, name)

    periods, start = model.get_periods(), model.init_parameters(np.random.default_rng(0))
    assert {k: v.shape for k, v in periods.items()} == {k: v.shape for k, v in start.items()}
    inputs, targets = spec.encoder.encode(rows), task.encode_targets(rows)
    outputs = model.compute_outputs(start, inputs)
    assert outputs.shape == (90, 3)
    shifted = {k: v + np.nan_to_num(periods[k], posinf=0) for k, v in start.items()}
    np.testing.assert_allclose(model.compute_outputs(shifted, inputs), outputs, atol=1e-6)

    for array in start.values():
        array.setflags(write=False)
    options = TrainingOptions(optimizer="adam", local_steps=30, learning_rate=0.1, pegasos_mask=0)
    first, second = (
        model.fit_parameters(
            start, TrainingContext(inputs, targets, task, options, np.random.default_rng(1))
        )
        for _ in range(2)
    )
    np.testing.assert_equal(first, second)
    assert np.mean(model.compute_outputs(first, inputs).argmax(axis=1) == targets) > 0.6


@pytest.mark.parametrize("name", BUILTIN_TASKS)
def test_task_contract(name):
    rng = np.random.default_rng(0)
    y = rng.choice(["a", "b", "c"], 80) if name == "classification" else rng.normal(50, 9, 80)
    rows = as_samples(rng.normal(size=(80, 2)), y)
    task = create_task(create_task_spec([summarise(rows, EncodingOptions())]))
    check_interface(task, Task, name)
    assert task.spec.name == name
    outputs, targets = rng.normal(size=(80, task.output_count)), task.encode_targets(rows)

    def compute_loss(vector):
        return task.compute_loss(vector.reshape(outputs.shape), targets)[0]

    gradient = task.compute_loss(outputs, targets)[1]
    np.testing.assert_allclose(
        gradient.ravel(), approx_fprime(outputs.ravel(), compute_loss), atol=1e-6
    )

    whole = task.compute_statistics(outputs, targets)
    parts = [task.compute_statistics(outputs[s], targets[s]) for s in (slice(30), slice(30, None))]
    for key, total in whole.items():
        np.testing.assert_allclose(parts[0][key] + parts[1][key], total, atol=1e-9)

    scores, predicted = task.compute_metrics(whole), task.decode_outputs(outputs)["prediction"]
    oracles = {
        "accuracy": metrics.accuracy_score,
        "r2": metrics.r2_score,
        "rmse": metrics.root_mean_squared_error,
    }
    assert task.primary_metric.name in oracles.keys() & scores.keys()
    for key in oracles.keys() & scores.keys():
        assert scores[key] == pytest.approx(oracles[key](y, predicted))
    assert scores["loss"] == pytest.approx(compute_loss(outputs))
