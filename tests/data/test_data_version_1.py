"""A run that release 0.1 stored on a table keeps its columns, classes and scaling.

The table has everything that is now read differently: a row number, a measurement named `index`,
an outlier, a gap, a sparse column, categories, and the label `?`. Never regenerate these files.
"""

import shutil
from pathlib import Path

import numpy as np

from flwr_faaa.experiment import simulate
from flwr_faaa.models.trained import TrainedModel
from flwr_faaa.results.prediction import predict_file

STORED = Path(__file__).parent / "release_0_1"


def test_stored_model_predicts_as_before(write_file):
    path = write_file("".join((STORED / "table.csv").read_text().splitlines(keepends=True)[:9]))
    predictions = "".join(predict_file(TrainedModel.load(STORED / "model.json"), path, {}))
    assert predictions == (STORED / "predictions.csv").read_text()


def test_stored_checkpoint_resumes_to_same_model(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    model = simulate({"resume": True}, out="unfinished").model
    expected = TrainedModel.load(STORED / "model.json")
    assert model.classes_.tolist() == ["?", "case", "control"]
    assert model.spec.encoder.columns == ("MRN", "dose", "mass", "rare")
    np.testing.assert_allclose(model.spec.encoder.scale, expected.spec.encoder.scale, rtol=1e-12)
    np.testing.assert_allclose(model.parameters, expected.parameters, atol=1e-9)
