"""Each example, run from a copy outside the checkout."""

import csv
import importlib
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
from flower_cli import create_environment, simulator
from flwr.app import Context, RecordDict
from qiskit import qasm3

from flwr_faaa.experiment import load_run
from flwr_faaa.experiment.grid import InProcessGrid

EXAMPLES = Path(__file__).parents[2] / "examples"


def require_library(example, library):
    missing = find_spec(library) is None
    return pytest.param(example, marks=pytest.mark.skipif(missing, reason=f"needs {library}"))


WITH_OTHER_LIBRARIES = pytest.mark.parametrize(
    "example", [require_library("hybrid-torch", "torch"), require_library("pennylane", "pennylane")]
)


@pytest.fixture
def copy(tmp_path):
    return lambda example: Path(shutil.copytree(EXAMPLES / example, tmp_path / example))


@pytest.fixture(scope="module")
def flower(tmp_path_factory):
    with simulator(tmp_path_factory.mktemp("flower")) as running:
        yield running


def read_commands(directory):
    return [
        shlex.split(line)
        for line in re.findall(r"^\$ (.*)", read_text(directory / "README.md"), re.M)
    ]


def read_text(path):
    return path.read_text(encoding="utf-8")


def replace_in_file(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, read_text(path))
    assert count
    path.write_text(text, encoding="utf-8")


def run_readme_commands(directory):
    """The output of each of its commands."""
    return [
        subprocess.check_output(command, cwd=directory, env=create_environment(), text=True)
        for command in read_commands(directory)
    ]


def parse_last_accuracy(output):
    return float(re.findall(r"Test accuracy ([\d.]+)", output)[-1])


def run_on_flower(flower, directory):
    (command,) = read_commands(directory)
    log = flower.flwr(*command[1:], cwd=directory)
    assert "left out" not in log
    return log


def run_in_process(directory, monkeypatch, capsys):
    app = tomllib.loads(read_text(directory / "pyproject.toml"))["tool"]["flwr"]["app"]
    server, client = (app["components"][k].removesuffix(":app") for k in ("serverapp", "clientapp"))
    monkeypatch.syspath_prepend(directory)
    try:
        grid = InProcessGrid(importlib.import_module(client).app, 5)
        importlib.import_module(server).app(grid, Context(1, 1, {}, RecordDict(), app["config"]))
    finally:
        for name in [name for name in sys.modules if name.split(".")[0] == server.split(".")[0]]:
            del sys.modules[name]
    return parse_last_accuracy(capsys.readouterr().out)


@pytest.mark.parametrize("prefix", ["", "legacy_"], ids=["Message API", "legacy API"])
def test_drop_in_runs_on_flower_and_outperforms_the_original_app(
    prefix, copy, flower, monkeypatch, capsys
):
    directory = copy("drop-in")
    project = read_text(directory / "pyproject.toml")
    replace_in_file(directory / "pyproject.toml", r'"drop_in\.', f'"drop_in.{prefix}')
    log = run_on_flower(flower, directory)
    assert "Round 5: weights" in log

    (directory / "pyproject.toml").write_text(project)
    replace_in_file(directory / "drop_in/server_app.py", r"from flwr_faaa.*# was: ", "")
    replace_in_file(directory / "drop_in/server_app.py", "FAAA", "FedAvg")
    replace_in_file(directory / "drop_in/client_app.py", r".*# added\n", "")
    assert parse_last_accuracy(log) > run_in_process(directory, monkeypatch, capsys) + 0.02 > 0.8


def test_drop_in_imports_only_the_strategies():
    source = "".join(map(read_text, (EXAMPLES / "drop-in").rglob("*.py")))
    assert sorted(re.findall(r"flwr_faaa\S* \w+ \w+", source)) == [
        "flwr_faaa import FAAA",
        "flwr_faaa import LegacyFAAA",
    ]


@WITH_OTHER_LIBRARIES
def test_apps_of_other_libraries_learn(example, copy, monkeypatch, capsys):
    assert run_in_process(copy(example), monkeypatch, capsys) > 0.85


@pytest.mark.slow
@WITH_OTHER_LIBRARIES
def test_apps_of_other_libraries_run_on_flower(example, copy, flower):
    assert parse_last_accuracy(run_on_flower(flower, copy(example))) > 0.85


def test_own_data(copy):
    directory = copy("own-data")
    *_, predictions, from_arrays = run_readme_commands(directory)
    predicted = [row["prediction"] for row in csv.DictReader(predictions.splitlines())]
    truth = [
        row["cultivar"] for row in csv.DictReader(read_text(directory / "wine.csv").splitlines())
    ]
    assert sum(a == b for a, b in zip(predicted, truth, strict=True)) > 0.85 * len(truth)
    clients = {row["client"] for row in load_run(directory / "wine-run").clients}
    assert clients == {"north", "east", "south"}
    assert parse_last_accuracy(from_arrays) > 0.85


def test_own_circuit(copy):
    directory = copy("own-circuit")
    assert parse_last_accuracy(run_readme_commands(directory)[0]) > 0.8
    assert load_run(directory / "my-run").accuracy > 0.7
    assert qasm3.loads(read_text(directory / "trained.qasm")).count_ops()["cry"] == 4


def test_local_dp(copy):
    directory = copy("local-dp")
    run_readme_commands(directory)
    run = load_run(directory / "private")
    assert run.accuracy > 0.7
    assert run.summary["dp-epsilon-spent"] == 4
    assert not any("accuracy" in row for row in run.clients)
