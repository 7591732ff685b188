"""A run that is cut off anywhere continues to the same bits."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from toy import make_gc_dataset, write_csv

from flwr_faaa.app.server import run_in_process
from flwr_faaa.app.server.run_directory import load_settings
from flwr_faaa.errors import InputError, JobFailedError
from flwr_faaa.experiment import load_run, simulate

# Everything that carries over between rounds: late replies, momentum, and personal models.
STATEFUL = {
    "num-server-rounds": 4,
    "local-steps": 3,
    "links": "slow-clean",
    "round-deadline": 3000,
    "server-momentum": 0.3,
    "personalize": "euclidean",
    "clients-per-round": 4,
}


def get_result(run):
    models = [run.model, *run.model.personalized_models.values()]
    return [model.parameters.tobytes() for model in models], run.rounds, run.clients


@pytest.mark.parametrize("model", ["qnn", "pegasos"])
def test_full_disk_at_any_write_loses_no_round(model, tmp_path, monkeypatch, no_report):
    values, real_fsync = STATEFUL | {"model": model, "baselines": "none"}, os.fsync
    unbroken = get_result(simulate(values))
    for failing_write in range(13):  # the identity, two a round, and four of results
        countdown = iter(range(failing_write, -99, -1))

        def fsync(descriptor, countdown=countdown):
            if next(countdown) == 0:
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - 7)
                raise OSError(errno.ENOSPC, "No space left on device")

        directory = tmp_path / str(failing_write)
        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(
            JobFailedError if failing_write else OSError, match="No space"
        ) as raised:
            simulate(values, out=directory)
        assert str(directory) in str(raised.value)
        assert ("--resume" in str(raised.value)) == (failing_write > 0)
        monkeypatch.setattr(os, "fsync", real_fsync)
        saved = (directory / "checkpoint.json").exists()
        assert saved == (failing_write > 2)
        assert (
            get_result(simulate(values | {"resume": failing_write > 0}, out=directory)) == unbroken
        )


def test_killed_command_resumes_from_its_directory_alone(tmp_path):
    command = [sys.executable, "-m", "flwr_faaa", "run", "--out", str(tmp_path)]
    process = subprocess.Popen([*command, "--set", "num-server-rounds=150", "--set", "seed=4"])
    while process.poll() is None and not (tmp_path / "checkpoint.json").exists():
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert not (tmp_path / "summary.json").exists()

    subprocess.run([*command, "--resume"], check=True)
    unbroken = simulate({"num-server-rounds": 150, "seed": 4})
    assert load_run(tmp_path).model.parameters.tobytes() == unbroken.model.parameters.tobytes()


def test_other_settings_or_data_are_refused_by_name(tmp_path, no_report):
    data = write_csv(tmp_path / "data.csv", *make_gc_dataset())
    values = {"data": data, "num-server-rounds": 2, "out": tmp_path / "run"}
    simulate(values)
    with pytest.raises(InputError, match="rule was 'faaa' and is now 'mean'"):
        simulate(values | {"resume": True, "rule": "mean"})
    with pytest.raises(InputError, match="link of client-0 changed"):
        simulate(values | {"resume": True, "links": "high"})
    write_csv(data, *make_gc_dataset(seed=1))
    with pytest.raises(InputError, match="data or link of client-0 changed"):
        simulate(values | {"resume": True})


def test_run_never_overwrites_another(tmp_path, no_report):
    simulate({"num-server-rounds": 1}, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="never overwritten"):
        simulate({"seed": 1}, out=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def run_until(server_round, values, action=None):
    """Start a stored run, and interrupt it after `server_round`, once `action` has returned."""

    def interrupt(current_round, _):
        if current_round == server_round:
            if action:
                action()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_in_process(load_settings(values), store=True, on_round=interrupt)


@pytest.mark.parametrize("rule", ["faaa", "fedavgm", "fedadam"])
def test_strategy_with_state_resumes_to_the_same_bits(rule, tmp_path, no_report):
    values = {"rule": rule, "num-server-rounds": 5}
    run_until(2, values | {"out": tmp_path})
    resumed = simulate({"resume": True, "baselines": "none"}, out=tmp_path)
    assert get_result(resumed) == get_result(simulate(values))


def test_live_run_cannot_be_resumed_by_another_process(tmp_path):
    def resume_in_subprocess():
        command = [sys.executable, "-m", "flwr_faaa", "run", "--out", str(tmp_path), "--resume"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 1
        assert "in use by another run" in result.stderr

    run_until(2, {"out": tmp_path}, resume_in_subprocess)
    assert (tmp_path / "history.jsonl").read_text().count("\n") == 2


@pytest.mark.parametrize("name", ["run.json", "checkpoint.json", "history.jsonl"])
def test_any_damage_is_named_or_leaves_the_result_unchanged(name, tmp_path, no_report):
    values = STATEFUL | {"baselines": "none"}
    run_until(2, values | {"out": tmp_path / "intact"})
    content, rng = (tmp_path / "intact" / name).read_bytes(), np.random.default_rng(0)
    variants = [b"", content[: len(content) // 2], content.replace(b"\n", b"\r\n")]
    digits = [index for index, byte in enumerate(content) if chr(byte).isdigit()]
    for index in [*rng.choice(digits, 8), *rng.integers(len(content), size=8)]:
        variants.append(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
    expected = get_result(simulate(values))
    for index, variant in enumerate(variants):
        directory = shutil.copytree(tmp_path / "intact", tmp_path / str(index))
        (directory / name).write_bytes(variant)
        try:
            result = get_result(simulate({"resume": True, "baselines": "none"}, out=directory))
        except InputError as error:
            assert name in str(error)
        else:
            assert result == expected


def test_directory_without_a_run_cannot_be_resumed(tmp_path):
    for directory in (tmp_path, tmp_path / "typo"):
        with pytest.raises(InputError, match="holds no run to resume"):
            simulate({"resume": True}, out=directory)
    assert not list(tmp_path.iterdir())


def test_run_that_fails_before_round_one_leaves_no_directory(tmp_path):
    with pytest.raises(InputError, match="quorum exceeds"):
        simulate({"quorum": 9}, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())
