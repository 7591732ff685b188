"""The repository root as a Flower app, on Ray."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from flower_cli import simulator

from flwr_faaa.app.settings import Settings
from flwr_faaa.experiment import load_run, simulate

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("flwr-run")


@pytest.fixture(scope="module")
def flower(tmp_path_factory):
    with simulator(tmp_path_factory.mktemp("flower")) as running:
        yield running


def test_run_config_declares_every_setting_with_its_default():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["tool"]["flwr"]["app"]["config"] == Settings.get_flat_defaults()


def test_ray_trains_the_same_models_as_this_process(flower, tmp_path):
    status, log = flower.run(ROOT, f"seed=3 personalize='euclidean' out='{tmp_path / 'run'}'")
    assert status == "finished:completed", log

    on_ray, here = load_run(tmp_path / "run"), simulate({"seed": 3, "personalize": "euclidean"})
    np.testing.assert_array_equal(on_ray.model.parameters, here.model.parameters)
    assert len(here.model.personalized_models) == 5
    for name, model in here.model.personalized_models.items():
        np.testing.assert_array_equal(on_ray.model.for_client(name).parameters, model.parameters)
    assert on_ray.accuracy == here.accuracy
    assert (tmp_path / "run" / "report.html").is_file()


def test_plugins_in_a_users_app_train_the_same_model_on_ray(flower, tmp_path, monkeypatch):
    directory = shutil.copytree(ROOT / "examples" / "plugins", tmp_path / "plugins")
    status, log = flower.run(directory, f"out='{tmp_path / 'run'}'", nodes=3)
    assert status == "finished:completed", log

    monkeypatch.syspath_prepend(directory)
    on_ray = load_run(tmp_path / "run")
    assert on_ray.settings["model"] == "python:ring_model:RingFactory"
    np.testing.assert_array_equal(
        on_ray.model.parameters, simulate(on_ray.settings).model.parameters
    )


@pytest.mark.slow
def test_invalid_value_fails_the_run_with_its_cause(flower):
    status, log = flower.run(ROOT, "rule='median'")
    assert status == "finished:failed"
    assert "rule = 'median'" in log
