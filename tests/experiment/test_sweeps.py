"""Sweeps: paired runs that survive a kill, on this machine's cores or on Ray."""

import csv
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pytest
from processes import find_free_port, is_alive, wait_until
from qiskit import QuantumCircuit
from scipy import stats
from toy import FAST_SETTINGS, make_gc_dataset, write_csv

from flwr_faaa.errors import InputError
from flwr_faaa.experiment import batch, simulate, sweep, workers
from flwr_faaa.experiment.statistics import estimate_variance_change

RULES = {"rule": ["fedavg", "faaa"]}


def get_accuracies(result, rule):
    return np.array([row["accuracy"] for row in result.rows if row["rule"] == rule])


def drop_cpu_time(rows):
    return [{key: value for key, value in row.items() if key != "cpu-seconds"} for row in rows]


def test_circuits_of_finished_runs_are_freed_without_automatic_collection(tmp_path):
    def count_circuits():
        return sum(type(each) is QuantumCircuit for each in gc.get_objects())

    simulate(FAST_SETTINGS)  # fills Qiskit's caches
    gc.collect()
    initial_count = count_circuits()
    gc.disable()
    try:
        sweep({}, FAST_SETTINGS, seeds=3, out=tmp_path, jobs=1)
        assert count_circuits() == initial_count
    finally:
        gc.enable()


def test_rows_equal_single_runs_and_intervals_equal_scipys(tmp_path):
    result = sweep(RULES, FAST_SETTINGS, seeds=4, out=tmp_path, jobs=1)
    values, reference = get_accuracies(result, "faaa"), get_accuracies(result, "fedavg")
    assert values[2] == simulate(FAST_SETTINGS | {"seed": 2}).accuracy
    interval = stats.ttest_rel(100 * values, 100 * reference).confidence_interval()
    gain = result.groups[1].against(result.groups[0])
    np.testing.assert_allclose(gain[1:], interval)
    assert f"{gain:+.2f}" in (tmp_path / "report.html").read_text()
    with (tmp_path / "results.csv").open() as file:
        assert [float(row["accuracy"]) for row in csv.DictReader(file)][1::2] == values.tolist()


def test_halved_deviation_reduces_variance_by_75_percent():
    reference = np.random.default_rng(0).normal(size=30)
    np.testing.assert_allclose(estimate_variance_change(reference / 2, reference), -75)


def test_failed_run_does_not_end_the_sweep(tmp_path):
    result = sweep({"rows-per-client": [20, 9000]}, FAST_SETTINGS, seeds=2, out=tmp_path, jobs=1)
    assert [row["rows-per-client"] for row in result.failures] == [9000, 9000]
    assert len(result.groups[0].results) == 2
    assert "Lower num-clients or rows-per-client" in (tmp_path / "report.html").read_text()


def test_killed_sweep_repeats_no_finished_run(tmp_path, monkeypatch):
    arguments = [
        "--grid",
        "rule=fedavg,faaa",
        "--seeds",
        "20",
        "--jobs",
        "2",
        "--out",
        str(tmp_path),
    ]
    arguments += [f"--set={key}={value}" for key, value in FAST_SETTINGS.items()]
    process = subprocess.Popen(
        [sys.executable, "-m", "flwr_faaa", "sweep", *arguments], start_new_session=True
    )
    while process.poll() is None and len(list(tmp_path.glob("outcomes/*.json"))) < 3:
        time.sleep(0.005)
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(map(is_alive, children)), "the workers to exit", timeout=20)
    assert children
    finished = len(list(tmp_path.glob("outcomes/*.json")))
    assert 3 <= finished < 40

    runs, execute_run = [], batch._execute_run
    monkeypatch.setattr(batch, "_execute_run", lambda *a: runs.append(a) or execute_run(*a))
    result = sweep(RULES, FAST_SETTINGS, seeds=20, out=tmp_path, jobs=1)
    assert (len(runs), len(result.rows), result.failures) == (40 - finished, 40, [])


def test_sweep_on_a_file_resumes_in_another_process(tmp_path):
    data = write_csv(tmp_path / "data.csv", *make_gc_dataset())
    values = FAST_SETTINGS | {"data": str(data)}
    sweep({}, values, seeds=2, out=tmp_path / "sweep", jobs=1)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("sweep/outcomes/*")}
    command = [sys.executable, "-m", "flwr_faaa", "sweep", "--seeds=2", f"--out={tmp_path}/sweep"]
    command += [f"--set={key}={value}" for key, value in values.items()]
    subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": "123"}, check=True)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("sweep/outcomes/*")} == before


def test_extending_a_sweep_keeps_every_row(tmp_path):
    def run(grid, seeds):
        return sweep(grid, FAST_SETTINGS, seeds=seeds, out=tmp_path, jobs=1).rows

    first = run(RULES, 2)
    assert run({"rule": ["mean"]}, 1)[:4] == first
    rows = run({"rule": ["faaa"], "links": ["metro", "high"]}, 1)
    assert [row["links"] for row in rows] == ["metro"] * 5 + ["high"]
    assert [row["accuracy"] for row in rows[:4]] == [row["accuracy"] for row in first]
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 7


def test_sweep_of_format_1_extends_with_the_defaults_that_it_had(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "format-1" / "sweep"
    definition = json.loads((stored / "sweep.json").read_text())
    directory = shutil.copytree(stored, tmp_path / "sweep")
    label, expected = definition["runs"][-1]
    grid = {key: [value] for key, value in label.items() if key != "seed"}
    rows = sweep(grid, definition["settings"], seeds=[label["seed"], 9], out=directory, jobs=1).rows
    assert len(rows) == len(definition["runs"]) + 1
    assert rows[-2]["accuracy"] == expected["accuracy"]


def test_key_applies_to_the_cells_that_use_it(tmp_path):
    grid = {"model": ["qnn", "pegasos"], "depth": [1, 2]}
    rows = sweep(grid, FAST_SETTINGS, seeds=1, out=tmp_path / "a", jobs=1).rows
    assert [row["depth"] for row in rows] == [1, 2, 1, 2]
    assert rows[0]["loss"] != rows[1]["loss"]
    assert rows[2]["loss"] == rows[3]["loss"]
    with pytest.raises(InputError, match="depth cannot be used here"):
        sweep({"depth": [1, 2]}, {"model": "pegasos"}, out=tmp_path / "b")


def test_missing_ray_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"Ray has no build past Python 3\.14"):
        sweep({}, seeds=1, out=tmp_path, ray_address="127.0.0.1:1")


def test_changed_file_is_run_again(tmp_path):
    values = FAST_SETTINGS | {"data": str(tmp_path / "data.csv")}
    rows = []
    for size in (100, 200):
        write_csv(tmp_path / "data.csv", *make_gc_dataset(size))
        rows += sweep({}, values, seeds=1, out=tmp_path / "sweep", jobs=1).rows
    assert [row["test-rows"] for row in rows] == [20, 40]


def test_directory_with_other_contents_or_settings_is_refused(tmp_path):
    sweep({}, FAST_SETTINGS, seeds=1, out=tmp_path / "sweep", jobs=1)
    with pytest.raises(InputError, match="another links"):
        sweep({}, FAST_SETTINGS | {"links": "high"}, seeds=1, out=tmp_path / "sweep")
    with pytest.raises(InputError, match="never overwritten"):
        sweep({}, FAST_SETTINGS, seeds=1, out=tmp_path)


@pytest.fixture
def ray_directory(monkeypatch):
    """`ray start` leaves its address where every later Ray would find it. Sockets need it short."""
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        monkeypatch.setenv("RAY_TMPDIR", directory)
        yield


def test_ray_cluster_gives_the_same_rows(tmp_path, ray_directory, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    grid = {"rule": ["faaa", "python:fidelity_strategy:FidelityWeighted"]}
    plugins = Path(__file__).parents[2] / "examples" / "plugins"
    run = partial(sweep, grid, FAST_SETTINGS, seeds=2, plugin_paths=[plugins])
    port = find_free_port()
    head = ["start", "--head", "--block", "--num-cpus=1", "--include-dashboard=false"]
    head += ["--node-ip-address=127.0.0.1", f"--port={port}", "--disable-usage-stats"]
    with (tmp_path / "ray.log").open("w") as log:
        cluster = subprocess.Popen(
            [sys.executable, "-u", "-m", "ray.scripts.scripts", *head],
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        while "--block" not in (tmp_path / "ray.log").read_text():
            assert cluster.poll() is None, (tmp_path / "ray.log").read_text()
            time.sleep(0.2)
        on_ray = run(out=tmp_path / "a", ray_address=f"127.0.0.1:{port}")
    finally:
        cluster.terminate()
        with suppress(subprocess.TimeoutExpired):
            cluster.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(cluster.pid, signal.SIGKILL)
    assert drop_cpu_time(on_ray.rows) == drop_cpu_time(run(out=tmp_path / "b", jobs=1).rows)
    assert not on_ray.failures
