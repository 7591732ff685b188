"""Users' strategies, models, tasks and back ends in a whole run, as objects and by name."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flower_cli import create_environment
from flwr.serverapp.strategy import FedAvg, FedMedian
from toy import FAST_SETTINGS, make_gc_dataset

from flwr_faaa.app.server import run_in_process
from flwr_faaa.app.server.run_directory import load_settings
from flwr_faaa.errors import InputError
from flwr_faaa.experiment import load_model, load_run, simulate
from flwr_faaa.quantum.backends.builtin import EngineBackend
from flwr_faaa.tasks import ClassificationTask, MetricSpec

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugins"
PLUGINS = {
    "rule": "python:fidelity_strategy:FidelityWeighted",
    "model": "python:ring_model:RingFactory",
    "links": "python:damping_link:DampingLink",
}
MODULES = [name.split(":")[1] for name in PLUGINS.values()]


@pytest.fixture
def plugin_directory(tmp_path, monkeypatch):
    directory = shutil.copytree(EXAMPLE, tmp_path / "plugins")
    monkeypatch.syspath_prepend(directory)
    forget_plugins()  # other tests import these modules from the example itself
    yield directory
    forget_plugins()


def forget_plugins():
    for module in MODULES:
        sys.modules.pop(module, None)


def interrupt(server_round, _):
    if server_round == 2:
        raise KeyboardInterrupt


class BalancedTask(ClassificationTask):
    primary_metric = MetricSpec("balanced-accuracy", "balanced accuracy", is_fraction=True)


class FrozenStrategy(FedAvg):
    """Asks for steps too small to matter, and records what it is given."""

    def configure_train(self, server_round, arrays, config, grid):
        self.initial = getattr(self, "initial", arrays.to_numpy_ndarrays()[0])
        config["learning-rate"] = 1e-12
        return super().configure_train(server_round, arrays, config, grid)


class IncompleteFactory:
    def create_spec(self, summaries, task, encoding):
        raise AssertionError


def test_objects_and_names_train_the_same_model(plugin_directory):
    from damping_link import DampingLink
    from fidelity_strategy import FidelityWeighted
    from ring_model import RingFactory

    by_name = simulate(PLUGINS | {"model-options.depth": "3", "rule-options": {"exponent": 2}})
    by_object = simulate(strategy=FidelityWeighted(2), model=RingFactory(3), links=DampingLink())
    assert by_name.model.parameters.tobytes() == by_object.model.parameters.tobytes()
    assert by_name.accuracy > 0.8
    assert by_object.settings["rule"] == PLUGINS["rule"]


def test_flowers_strategy_as_an_object_equals_its_builtin_name():
    strategy, expected = FedMedian(), simulate(FAST_SETTINGS | {"rule": "fedmedian"})
    for _ in range(2):
        actual = simulate(FAST_SETTINGS, strategy=strategy)
        assert actual.model.parameters.tobytes() == expected.model.parameters.tobytes()


def test_clients_honour_the_strategys_config():
    strategy = FrozenStrategy()
    run = simulate(FAST_SETTINGS | {"links": "ideal"}, strategy=strategy)
    np.testing.assert_allclose(run.model.parameters, strategy.initial, atol=1e-9)


def test_task_and_back_end_as_objects_and_by_name():
    values = FAST_SETTINGS | {"task": f"python:{__name__}:BalancedTask"}
    values["backend"] = "python:flwr_faaa.quantum.backends.builtin:EngineBackend"
    by_name = simulate(values)
    by_object = simulate(FAST_SETTINGS, task=BalancedTask, backend=EngineBackend())
    assert by_name.rounds == by_object.rounds
    assert by_name.rounds[-1]["balanced-accuracy"] == by_name.summary["balanced-accuracy"]


def test_stored_run_imports_no_plugin_unless_allowed(plugin_directory, tmp_path):
    run, rows = simulate(FAST_SETTINGS | PLUGINS, out=tmp_path / "run"), make_gc_dataset(6)[0]
    forget_plugins()
    assert load_run(run.directory).accuracy == run.accuracy
    for use_run in (
        lambda: load_model(run.directory),
        lambda: load_run(run.directory).model.predict(rows),
        lambda: simulate({"resume": True}, out=run.directory),
    ):
        with pytest.raises(InputError, match="allow-plugin"):
            use_run()
    assert not sys.modules.keys() & MODULES
    loaded = load_model(run.directory, allow_plugin=True)
    np.testing.assert_array_equal(loaded.predict_proba(rows), run.model.predict_proba(rows))


def test_plugins_resume_exactly_unless_their_code_changed(plugin_directory, tmp_path, no_report):
    values = FAST_SETTINGS | PLUGINS | {"baselines": "none"}
    with pytest.raises(KeyboardInterrupt):
        run_in_process(
            load_settings(values | {"out": tmp_path / "a"}), store=True, on_round=interrupt
        )
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    resumed = simulate({"resume": True, "allow-plugin": True}, out=tmp_path / "a")
    assert resumed.model.parameters.tobytes() == simulate(values).model.parameters.tobytes()

    with (plugin_directory / "ring_model.py").open("a") as file:
        file.write("# edited\n")
    with pytest.raises(InputError, match=r"plugin model=\S+ changed"):
        simulate({"resume": True, "allow-plugin": True}, out=tmp_path / "b")


def test_resuming_needs_the_same_objects_and_a_strategy_with_state(tmp_path, no_report):
    simulate(FAST_SETTINGS | {"baselines": "none"}, strategy=FrozenStrategy(), out=tmp_path)
    with pytest.raises(InputError, match="rule was passed to simulate"):
        simulate({"resume": True}, out=tmp_path)
    with pytest.raises(InputError, match="no get_state"):
        simulate({"resume": True}, strategy=FrozenStrategy(), out=tmp_path)


@pytest.mark.parametrize("key", ["rule", "model", "task", "links", "data", "backend"])
def test_invalid_plugin_is_named_before_round_one(key):
    with pytest.raises(InputError, match=f"{key} = .*cannot be imported.*no_such_module"):
        simulate({key: "python:no_such_module:Name"})
    with pytest.raises(InputError, match=r"lacks|cannot be created"):
        simulate({key: f"python:{__name__}:IncompleteFactory"})


def test_example_runs_a_paired_sweep_in_worker_processes(plugin_directory):
    readme = (plugin_directory / "README.md").read_text()
    for command in (line[2:] for line in readme.splitlines() if line.startswith("$ ")):
        subprocess.run(command.split(), cwd=plugin_directory, env=create_environment(), check=True)
    rows = (plugin_directory / "study" / "results.csv").read_text().splitlines()
    assert len(rows) == 1 + 2 * 2 * 2 * 3
    assert load_run(plugin_directory / "own").accuracy > 0.8
