"""Tables that were once misread give the right model, from the file to the predictions."""

import csv
import io

import numpy as np
import pytest
from typer.testing import CliRunner

from flwr_faaa.cli import app
from flwr_faaa.experiment import simulate

NOISE = np.random.default_rng(0).normal(size=(400, 2)).round(2)


def compute_accuracy(path):
    return simulate({"data": str(path), "links": "ideal"}).accuracy


def test_noise_sorted_by_class_scores_at_chance(write_table):
    labels = np.repeat(["case", "control"], 200)
    path = write_table({"MRN": range(400), "a": NOISE[:, 0], "b": NOISE[:, 1], "label": labels})
    assert compute_accuracy(path) < 0.65


def test_sentinel_values_leave_accuracy_high(write_table):
    values = NOISE[:, 0].copy()
    values[[5, 9, 100]] = -999, 9999, 9999
    assert (
        compute_accuracy(write_table({"a": values, "b": NOISE[:, 1], "label": NOISE[:, 0] > 0}))
        > 0.93
    )


def test_category_alone_predicts_label(write_table):
    is_positive = NOISE[:, 0] > 0
    columns = {"sex": np.where(is_positive, "f", "m"), "b": NOISE[:, 1], "label": is_positive}
    assert compute_accuracy(write_table(columns)) == 1


@pytest.mark.parametrize("has_identifier", [False, True])
def test_headerless_table_is_predicted_with_or_without_label(write_table, tmp_path, has_identifier):
    features = {"id": range(400)} if has_identifier else {}
    features |= {"a": NOISE[:, 0], "b": ["?", *NOISE[1:, 1]]}
    labelled = write_table(features | {"y": (NOISE[:, 0] > 0) * 2 + 2}, has_header=False)
    settings = {"data": str(labelled), "label-column": str(len(features) + 1)}
    simulate(settings | {"num-server-rounds": 1}, out=tmp_path / "run")

    def predict_rows(path):
        result = CliRunner().invoke(
            app, ["predict", str(tmp_path / "run"), str(path)], catch_exceptions=False
        )
        return list(csv.DictReader(io.StringIO(result.stdout)))

    rows = predict_rows(labelled)
    assert [row.pop("label") for row in rows] == ["4" if a > 0 else "2" for a in NOISE[:, 0]]
    assert predict_rows(write_table(features, "new.csv", has_header=False)) == rows
