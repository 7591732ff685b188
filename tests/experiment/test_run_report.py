"""The report and the configuration file of one run."""

import base64
import html
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from flwr.serverapp.strategy import FedMedian
from hypothesis import given
from hypothesis import strategies as st
from toy import FAST_SETTINGS, make_gc_dataset, write_csv

from flwr_faaa.errors import InputError
from flwr_faaa.experiment import load_run, simulate
from flwr_faaa.experiment.run_report import regenerate_run_report
from flwr_faaa.results.charts import Axis, Series, compute_ticks, draw_chart
from flwr_faaa.results.console import list_summary_lines
from flwr_faaa.results.report import write_report

ROOT = Path(__file__).parents[2]
SETTINGS = FAST_SETTINGS | {"baselines": "none"}
CHANGED = "Settings that differ from the defaults"


def read_sections(path):
    """Each section's HTML, by title."""
    sections = re.findall(r"<section>(.*?)</section>", path.read_text(), re.DOTALL)
    return {html.unescape(re.search("<h2>(.*?)</h2>", text)[1]): text for text in sections}


def parse_table(section):
    rows = re.findall("<tr>(.*?)</tr>", section, re.DOTALL)
    return [list(map(html.unescape, re.findall("<t[hd]>(.*?)</t[hd]>", row))) for row in rows]


def parse_charts(section):
    encoded = re.findall(r'base64,([^"]*)', section)
    return [ElementTree.fromstring(base64.b64decode(text)) for text in encoded]


def read_config(directory):
    return tomllib.loads((directory / "config.toml").read_text())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = FAST_SETTINGS | {"links": "two-bad", "seed": 4, "personalize": "weighted"}
    return simulate(settings, out=tmp_path_factory.mktemp("run"))


def test_report_starts_with_the_changed_settings_and_collapses_the_rest(run):
    sections = read_sections(run.directory / "report.html")
    assert next(iter(sections)) == CHANGED
    expected = FAST_SETTINGS | {"links": "two-bad", "seed": 4, "personalize": "weighted"}
    assert dict(parse_table(sections[CHANGED])[1:]) == {k: str(v) for k, v in expected.items()}
    assert "<details>" in sections["All settings"]
    assert len(parse_table(sections["All settings"])) == len(run.settings) + 1
    assert dict(parse_table(sections["Versions"]))["qiskit"] == version("qiskit")
    for key in ("logistic-regression", "pooled", "frozen-circuit"):
        assert f"{100 * run.summary[f'{key}-accuracy']:.1f} %" in sections["Baselines"]
    assert f"{run.summary['quantum-parameters']} over the quantum link" in sections["Resources"]


def test_resumed_run_has_the_same_report_and_config(run, tmp_path):
    directory = shutil.copytree(run.directory, tmp_path / "run")
    simulate({"resume": True}, out=directory)
    for name in ("report.html", "config.toml"):
        assert (directory / name).read_text() == (run.directory / name).read_text()


def test_config_reproduces_the_run(tmp_path):
    path = write_csv(tmp_path / 'say "é"\\.csv', *make_gc_dataset())
    settings = SETTINGS | {"data": path, "rule": "fedadam", "rule-options": {"eta": 0.05}}
    first = simulate(settings, out=tmp_path / "a")
    second = simulate(read_config(first.directory), out=tmp_path / "b")
    assert (tmp_path / "a/model.json").read_bytes() == (tmp_path / "b/model.json").read_bytes()
    assert first.settings == second.settings
    assert f"#   numpy=={np.__version__}\n" in (tmp_path / "a/config.toml").read_text()


def test_config_pins_resolved_defaults_and_the_report_omits_them(tmp_path):
    first = simulate({"baselines": "none", "rows-per-client": 10}, out=tmp_path)
    config = read_config(tmp_path)
    assert config["num-server-rounds"] == len(first.rounds)
    np.testing.assert_array_equal(simulate(config).model.parameters, first.model.parameters)
    changed = parse_table(read_sections(tmp_path / "report.html")[CHANGED])
    assert changed[1:] == [["rows-per-client", "10"]]


def test_strategy_object_has_no_weights_and_its_config_is_rejected(tmp_path):
    simulate(SETTINGS, strategy=FedMedian(), out=tmp_path)
    sections = read_sections(tmp_path / "report.html")
    assert "reports no weights" in sections["Links and weights"]
    assert "mean weight" not in sections["Clients (5)"]
    with pytest.raises(InputError, match=r"<object: python:.*FedMedian>"):
        simulate(read_config(tmp_path))


def test_regression_report_plots_predictions_and_lists_columns(tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{a},{b},{3 * a - b + 50}" for a, b in rng.normal(size=(300, 2))]
    (tmp_path / "data.csv").write_text("\n".join(["dose,weight,target", *rows]))
    settings = FAST_SETTINGS | {"data": tmp_path / "data.csv", "baselines": "linear"}
    summary = simulate(settings, out=tmp_path / "run").summary
    sections = read_sections(tmp_path / "run" / "report.html")
    assert f"<b>{summary['r2']:.4g}</b>test R²" in sections["Scores"]
    assert f"<b>{summary['ridge-rmse']:.4g}</b>ridge" in sections["Baselines"]
    assert parse_table(sections["Columns"])[1] == ["Columns used", "'dose', 'weight'"]
    (chart,) = parse_charts(sections["Predictions"])
    assert len(chart.findall("{*}g/{*}circle")) == len(summary["predictions"]["rows"])
    assert "accuracy" not in "".join(sections.values())


def test_report_of_a_plugin_model_imports_no_plugin(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples" / "plugins")
        simulate(SETTINGS | {"model": "python:ring_model:RingFactory"}, out=tmp_path)
    monkeypatch.delitem(sys.modules, "ring_model")
    assert "ring_model:RingFactory" in read_sections(regenerate_run_report(tmp_path))["Model"]
    assert "ring_model" not in sys.modules


def test_optional_summary_entries_are_shown(run, tmp_path):
    entries = {"scores-simulated": True, "device": "cuda", "precision": "float32"}
    entries |= {"dp-epsilon-spent": 3.5, "dp-delta": 1e-6, "dp-unit": "record"}
    entries["membership"] = [{"round": 2, "client": "<lab>", "event": "left"}]
    clients = [run.clients[0] | {"limited": "its update was clipped"}, *run.clients[1:]]
    record = replace(run, summary=run.summary | entries, clients=clients)
    sections = read_sections(write_report(record, tmp_path))
    resources = dict(zip(*parse_table(sections["Resources"]), strict=True))
    assert resources["differential privacy"] == "ε = 3.5, δ = 1e-06, per record"
    assert (resources["device"], resources["precision"]) == ("cuda", "float32")
    assert parse_table(sections["Membership changes (1)"])[1] == ["2", "<lab>", "left"]
    assert parse_table(sections["Limited replies (1)"])[1][1:] == [
        "client-0",
        "its update was clipped",
    ]
    labels = re.findall("</b>(.*?)</div>", sections["Scores"])
    labels += parse_table(sections["Clients (5)"])[0][-3:]
    labels += ["".join(chart.itertext()) for chart in parse_charts(sections["Training"])]
    labels += [label for label, _ in list_summary_lines(record) if "personalised" in label]
    assert len(labels) == 11
    assert all("(simulated)" in label for label in labels)
    assert "Confusion matrix (simulated)" in sections
    assert "privacy noise" in sections["Clients (5)"]


def test_report_without_scores_has_no_training_charts(run, tmp_path):
    def drop_scores(row):
        return {k: v for k, v in row.items() if not re.search("accuracy|auc|loss|confusion", k)}

    record = replace(run, summary=drop_scores(run.summary), rounds=[*map(drop_scores, run.rounds)])
    sections = read_sections(write_report(record, tmp_path))
    assert "No test rows were scored" in sections["Scores"]
    assert "Training" not in sections


def test_report_of_format_1_compares_with_the_defaults_of_that_release(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/format-1/run-qnn", tmp_path / "run")
    sections = read_sections(regenerate_run_report(directory))
    expected = {"num-server-rounds": "3", "personalize": "weighted"}
    assert dict(parse_table(sections[CHANGED])[1:]) == expected
    assert f"{100 * load_run(directory).accuracy:.1f} %" in sections["Scores"]


def test_report_command_imports_no_heavy_module(run):
    code = "import atexit, sys; from flwr_faaa.cli import main; "
    code += "atexit.register(lambda: print(*sys.modules)); main()"
    output = subprocess.check_output([sys.executable, "-c", code, "report", run.directory])
    assert not {"matplotlib", "flwr", "numba"} & set(output.decode().split())


def test_redirected_output_is_utf_8_under_cp1252(tmp_path):
    path = write_csv(tmp_path / "data.csv", *make_gc_dataset(labels=("α-helix", "β-sheet")))
    command = [sys.executable, "-m", "flwr_faaa", "data", path]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert "α-helix" in output.decode()


FLOATS = st.floats(-1e100, 1e100)


@given(st.lists(FLOATS, min_size=1), st.booleans(), st.booleans())
def test_ticks_enclose_the_values(values, includes_zero, is_integer):
    ticks = compute_ticks(Axis("", includes_zero, is_integer), values)
    tolerance = 1e-6 * (ticks[-1] - ticks[0])
    assert 2 <= len(set(ticks)) == len(ticks) <= 9
    assert ticks[0] - tolerance <= min(values) <= max(values) <= ticks[-1] + tolerance


@given(st.text(), st.lists(st.tuples(FLOATS, FLOATS | st.just(np.nan))))
def test_chart_is_valid_xml_for_any_label(label, points):
    chart = draw_chart(Axis(label), Axis(label), [Series(label, [(0, 0), *points])])
    assert "nan" not in ElementTree.fromstring(chart).find("{*}polyline").get("points")


def test_chart_draws_points_at_their_tick_labels():
    chart = ElementTree.fromstring(draw_chart(Axis(""), Axis(""), [Series("", [(1, 20), (6, 70)])]))
    labels = {element.text: element for element in chart.findall("{*}text")}
    for point, (x, y) in zip(chart.findall("{*}g/{*}circle"), [(1, 20), (6, 70)], strict=True):
        assert point.get("cx") == labels[str(x)].get("x")
        assert float(point.get("cy")) == pytest.approx(float(labels[str(y)].get("y")), abs=5)
