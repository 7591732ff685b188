"""The command line, as a user types it."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from toy import make_gc_dataset, write_csv

from flwr_faaa import cli

FAST_SETTINGS = "--set num-server-rounds=2 --set local-steps=5"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["flwr-faaa", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed
        return printed.err if status else printed.out

    return run


def test_each_run_gets_its_own_directory(command):
    printed = command(f"run {FAST_SETTINGS}")
    command(f"run {FAST_SETTINGS}")
    first, _ = sorted(Path("runs").iterdir())
    summary = json.loads((first / "summary.json").read_text())
    assert summary["format"] == 2
    assert f"{100 * summary['accuracy']:.1f} %" in printed
    assert {"rounds.csv", "clients.csv", "model.json", "report.html"} <= {
        path.name for path in first.iterdir()
    }


def test_set_overrides_the_config_file(command):
    Path("run.toml").write_text('\ufeffrule = "mean"\r\nseed = 5\r\n')
    command(f"run --config run.toml --set seed=6 {FAST_SETTINGS} --out a")
    settings = json.loads(Path("a/summary.json").read_text())["settings"]
    assert (settings["rule"], settings["seed"]) == ("mean", 6)


def test_predict_gives_the_runs_accuracy_and_keeps_labels_as_text(command):
    labels = ("=1+1", "<b>bold</b>")
    write_csv(Path("train.csv"), *make_gc_dataset(labels=labels))
    write_csv(Path("test.csv"), *make_gc_dataset(seed=1, labels=labels))
    command(f"run --set data=train.csv --set test-data=test.csv {FAST_SETTINGS} --out a")
    rows = list(csv.DictReader(io.StringIO(command("predict a test.csv"))))
    accuracy = sum(row["label"] == row["prediction"] for row in rows) / len(rows)
    assert accuracy == json.loads(Path("a/summary.json").read_text())["accuracy"]
    assert {row["label"] for row in rows} == {"'=1+1", "<b>bold</b>"}
    assert "<b>bold" not in Path("a/report.html").read_text()

    Path("new.fasta").write_text(">one\nGGCCGCGCGGCC\n>two\nATATTTAAATAT\n")
    assert command("predict a new.fasta").splitlines()[0].startswith("row,prediction,p(")


def test_report_redraws_one_run_and_compares_two(command):
    for rule in ("faaa", "fedavg"):
        command(f"run {FAST_SETTINGS} --set rule={rule} --out {rule}")
    page = Path("faaa/report.html")
    first = page.read_text()
    page.unlink()
    command("report faaa")
    assert page.read_text() == first
    assert "reference" in command("report fedavg faaa")
    assert "exists" in command("report fedavg faaa", status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --set rul=faaa", "Did you mean 'rule'?"),
        ("run --set rule=median", "faaa-blend"),
        ("run --set links=metor", "metro"),
        ("run --set seed", "KEY=VALUE"),
        ("run --set num-clients=-1", "num-clients = '-1'"),
        ("run --set data=missing.csv", "missing.csv"),
        ("run --config missing.toml", "Cannot read missing.toml"),
        ("run --resume", "resume needs out"),
        ("run --set rule=mean --set alpha=2", "does not weight by Eq. (1)"),
        ("sweep --grid rule=faaa,median --out s", "rule = 'median'"),
        ("predict nowhere x.csv", "Cannot read nowhere"),
        ("report nowhere", "holds no finished run"),
    ],
)
def test_invalid_input_exits_with_its_cause_and_writes_nothing(command, line, message):
    assert message in command(line, status=1)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("import flwr_faaa.cli", "flwr numpy pydantic"),
        ("from flwr_faaa import FAAA, LegacyFAAA", "qiskit numba ray matplotlib"),
    ],
)
def test_imports_stay_light(statement, absent):
    code = f"{statement}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not set(absent.split()) & set(loaded)
