"""A run uses the `device` and `precision` of its settings, and records them."""

import numpy as np
import pytest

from flwr_faaa.engine.cuda import runtime as runtime_module
from flwr_faaa.experiment import load_run, simulate

SETTINGS = {"num-server-rounds": 1, "local-steps": 1, "num-clients": 2, "baselines": "none"}


def test_run_on_the_cpu_records_float64():
    summary = simulate(SETTINGS | {"precision": "float32"}).summary
    assert (summary["device"], summary["precision"]) == ("cpu", "float64")


def test_run_on_an_emulated_gpu_matches_the_cpu_and_records_it(tmp_path, monkeypatch):
    from engine.cuda_emulator import EmulatedRuntime

    runtime = EmulatedRuntime()
    monkeypatch.setattr(runtime_module, "get_runtime", lambda: runtime)
    inputs = np.random.default_rng(0).normal(size=(40, 2))
    np.savetxt(
        tmp_path / "rows.csv",
        np.c_[inputs, inputs[:, 0] > 0],
        "%g",
        ",",
        header="a,b,label",
        comments="",
    )
    settings = SETTINGS | {"data": str(tmp_path / "rows.csv"), "links": "ideal"}
    simulate(settings | {"device": "cuda"}, out=tmp_path / "run")
    run = load_run(tmp_path / "run")
    assert "invert_segment" in runtime.launched
    assert (run.summary["device"], run.summary["precision"]) == (runtime.name, "float64")
    assert [row["gpu"] for row in run.clients] == [runtime.name] * 2
    np.testing.assert_allclose(run.model.parameters, simulate(settings).model.parameters, atol=1e-6)


@pytest.mark.gpu
def test_run_on_a_gpu_repeats_exactly():
    settings = SETTINGS | {"num-server-rounds": 3, "device": "cuda", "precision": "float32"}
    first, second = simulate(settings), simulate(settings)
    assert first.summary["device"] == runtime_module.get_runtime().name
    assert first.summary["precision"] == "float32"
    assert first.model.parameters.tobytes() == second.model.parameters.tobytes()
