"""What earlier releases stored still opens. Add to tests/stored, and never regenerate it."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from flwr_faaa.data import DataOptions, load_federation
from flwr_faaa.experiment import load_run, simulate, sweep, sweeps
from flwr_faaa.results.report import write_report

STORED = Path(__file__).parent / "stored"


def parametrize_stored(pattern):
    directories = sorted(STORED.glob(f"format-*/{pattern}"))
    assert directories
    return pytest.mark.parametrize(
        "directory", directories, ids=lambda f: f"{f.parent.name}/{f.name}"
    )


@parametrize_stored("run-*")
def test_run_opens_and_its_models_reproduce_the_stored_scores(directory, tmp_path):
    run = load_run(directory)
    federation = load_federation(DataOptions())
    assert run.model.score(federation.test) == pytest.approx(run.accuracy, abs=1e-3)
    for shard, client in zip(federation.shards, run.summary["clients"], strict=True):
        score = run.model.for_client(shard.name).score(shard.held_out)
        assert score == pytest.approx(client["personal-accuracy"])
    assert f"{100 * run.accuracy:.1f} %" in write_report(run, tmp_path).read_text()


@parametrize_stored("unfinished")
def test_checkpoint_resumes(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "run")
    run = simulate({"resume": True}, out=copy)
    assert (
        (copy / "history.jsonl").read_text().startswith((directory / "history.jsonl").read_text())
    )
    assert [row["clients"] for row in run.rounds] == [3, 3, 5, 3]  # with the stored late replies


@pytest.fixture
def format_2_directory(tmp_path, monkeypatch):
    """Its table has two rising columns, which data-version=2 left out as identifiers."""
    directory = shutil.copytree(STORED / "format-2", tmp_path / "format-2")
    monkeypatch.chdir(directory)
    return directory


def test_run_of_data_version_2_resumes_to_the_same_loss(format_2_directory):
    run = simulate({"resume": True}, out=format_2_directory / "interrupted")
    assert run.summary["loss"] == pytest.approx(0.05629557184075938, rel=1e-6)


def test_sweep_of_data_version_2_resumes_to_the_same_losses(format_2_directory):
    directory = format_2_directory / "sweep"
    stored = json.loads((directory / "sweep.json").read_text())
    rows = sweep(
        {"rule": ["fedavg", "faaa"]}, stored["settings"], seeds=2, out=directory, jobs=1
    ).rows
    expected = [result["loss"] for _, result in stored["runs"]]
    assert [row["loss"] for row in rows] == pytest.approx(expected, rel=1e-6)
    assert tomllib.loads((directory / "config.toml").read_text())["data-version"] == 2


@parametrize_stored("sweep")
def test_sweep_report_regenerates(directory, tmp_path):
    result = sweeps.regenerate_report(shutil.copytree(directory, tmp_path / "sweep"))
    assert [len(group.results) for group in result.groups] == [2, 2]
