"""The tables, figures and configuration file of a sweep or a comparison of runs."""

import csv
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pylatexenc.latex2text import LatexNodes2Text
from scipy import stats
from toy import FAST_SETTINGS
from typer.testing import CliRunner

from flwr_faaa import cli
from flwr_faaa.errors import InputError
from flwr_faaa.experiment import batch, simulate, sweep
from flwr_faaa.experiment.comparison import Comparison
from flwr_faaa.experiment.run_groups import RunGroup, group_runs, resolve_reference
from flwr_faaa.results.latex import escape_latex, format_latex_table

STORED = Path(__file__).parents[1] / "stored" / "format-1"
GRID = {"rule": ["fedmedian", "faaa"], "links": ["metro", "slow-clean"]}
SPECIAL_TEXT = r"[a_b] & 5% #1 $x^2$ {\input} <~|--> αε"


def read_rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def invoke_command(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False).output


def select_values(rows, key, **label):
    return np.array([float(row[key]) for row in rows if label.items() <= row.items()])


def make_runs(labels):
    return [(label | {"seed": 0}, {"accuracy": 0.1 * i}) for i, label in enumerate(labels)]


@pytest.fixture(scope="module")
def finished_sweep(tmp_path_factory):
    settings = FAST_SETTINGS | {"baselines": "linear", "seed": 5}
    return sweep(GRID, settings, seeds=3, out=tmp_path_factory.mktemp("sweep"), jobs=1)


@pytest.fixture
def directory(finished_sweep, tmp_path):
    return shutil.copytree(finished_sweep.directory, tmp_path / "sweep")


def test_table_has_the_intervals_of_scipy(finished_sweep, directory):
    rows, table = finished_sweep.rows, read_rows(directory / "table.csv")
    values = select_values(rows, "accuracy", rule="faaa", links="slow-clean")
    reference = select_values(rows, "accuracy", rule="fedmedian", links="slow-clean")
    expected = [*stats.ttest_1samp(values, 0).confidence_interval(), values.std(ddof=1)]
    expected += stats.ttest_rel(values, reference).confidence_interval()
    keys = ("accuracy-low", "accuracy-high", "accuracy-sd", "difference-low", "difference-high")
    np.testing.assert_allclose([float(table[3][key]) for key in keys], expected)
    assert table[3]["reference"] == "rule=fedmedian, links=slow-clean"
    latex = (directory / "table.tex").read_text()
    assert f"[${100 * expected[3]:+.2f}$, ${100 * expected[4]:+.2f}$]" in latex
    assert latex.count("logistic regression") == 1  # it does not depend on the rule or the links
    for key in ("loss", "auc", "logistic-regression-accuracy", "bell-pairs", "link-seconds"):
        mean = select_values(rows, key, rule="faaa", links="slow-clean").mean()
        assert float(table[3][key]) == pytest.approx(mean)
    assert {row["num-server-rounds"] for row in rows} == {FAST_SETTINGS["num-server-rounds"]}
    assert all(row["cpu-seconds"] > 0 and "seconds" not in row for row in rows)


def test_each_figure_is_saved_as_pdf_and_svg(directory):
    for name in ("final", "by-round", "by-link-time"):
        assert (directory / f"{name}.pdf").read_bytes().startswith(b"%PDF")
        assert "faaa, slow-clean" in (directory / f"{name}.svg").read_text()


def test_report_changes_metric_and_reference_without_running(directory, monkeypatch):
    monkeypatch.delattr(batch, "run_in_process")
    stored = (directory / "sweep.json").read_bytes()
    output = invoke_command("report", directory, "--metric=loss", "--reference=links=slow-clean")
    rows, table = read_rows(directory / "results.csv"), read_rows(directory / "table.csv")
    losses = [select_values(rows, "loss", rule="faaa", links=name) for name in GRID["links"]]
    assert float(table[2]["difference"]) == pytest.approx(np.mean(losses[0] - losses[1]))
    assert [row["difference"] == "" for row in table] == [False, True, False, True]
    assert "loss" in output.splitlines()[0]
    assert (directory / "sweep.json").read_bytes() == stored


def test_report_with_out_leaves_the_sweep_unchanged(directory, tmp_path):
    table = (directory / "table.tex").read_text()
    invoke_command("report", directory, "--metric=auc", "--out", tmp_path / "paper" / "auc.html")
    assert "AUC" in (tmp_path / "paper" / "auc-table.tex").read_text()
    assert (directory / "table.tex").read_text() == table
    (tmp_path / "paper" / "auc.html").unlink()
    with pytest.raises(InputError, match=r"auc-table\.csv exists"):
        invoke_command("report", directory, "--out", tmp_path / "paper" / "auc.html")


def test_sweep_stores_its_metric_and_reference(directory):
    options = ("--config", directory / "config.toml", "--out", directory)
    output = invoke_command("sweep", *options, "--metric=auc", "--reference=faaa")
    assert "AUC (%)" in output
    assert invoke_command("report", directory).splitlines()[:5] == output.splitlines()[:5]
    assert read_rows(directory / "table.csv")[0]["reference"] == "rule=faaa, links=metro"


def test_invalid_metric_or_reference_lists_the_choices(directory, tmp_path):
    with pytest.raises(InputError, match=r"'f1' is not among.*balanced-accuracy"):
        invoke_command("report", directory, "--metric=f1")
    assert (directory / "table.tex").exists()
    with pytest.raises(InputError, match="rule=fedmedian,faaa; links=metro,slow-clean"):
        sweep(GRID, out=tmp_path / "new", reference={"rule": "krum"})
    assert not list((tmp_path / "new").iterdir())


def test_config_reproduces_the_sweep(directory, tmp_path):
    invoke_command(
        "sweep", "--config", directory / "config.toml", "--jobs=1", "--out", tmp_path / "b"
    )
    first, second = (read_rows(path / "results.csv") for path in (directory, tmp_path / "b"))
    assert [r | {"cpu-seconds": 0} for r in first] == [r | {"cpu-seconds": 0} for r in second]
    assert f"numpy=={np.__version__}" in (directory / "config.toml").read_text()
    assert (tmp_path / "b/config.toml").read_text() == (directory / "config.toml").read_text()
    assert "dirichlet-alpha" not in (tmp_path / "b/report.html").read_text()


def test_regression_sweep_compares_r2_with_ridge(tmp_path):
    rng = np.random.default_rng(0)
    rows = [f"{a},{b},{3 * a - b}" for a, b in rng.normal(size=(200, 2))]
    (tmp_path / "data.csv").write_text("\n".join(["a,b,target", *rows]))
    settings = FAST_SETTINGS | {"data": tmp_path / "data.csv", "baselines": "linear"}
    result = sweep({"rule": ["fedavg", "faaa"]}, settings, seeds=2, out=tmp_path / "out", jobs=1)
    scores = [select_values(result.rows, "r2", rule=rule) for rule in ("fedavg", "faaa")]
    assert result.groups[1].against(result.groups[0]).value == pytest.approx(
        np.diff(scores, axis=0).mean()
    )
    assert (result.table[0][2], result.table[-1][0]) == ("R²", "ridge regression, rows pooled")
    assert "Columns used" in (tmp_path / "out" / "report.html").read_text()


def test_sweep_of_format_1_gets_tables_with_link_time(tmp_path):
    directory = shutil.copytree(STORED / "sweep", tmp_path / "sweep")
    invoke_command("report", directory, "--reference=faaa")
    expected = [
        result["seconds"]
        for _, result in json.loads((STORED / "sweep/sweep.json").read_text())["runs"]
    ]
    assert select_values(read_rows(directory / "results.csv"), "link-seconds").tolist() == expected
    assert (directory / "by-round.pdf").exists()


def test_runs_of_both_formats_compare_and_simulated_scores_are_marked(tmp_path):
    run = simulate(FAST_SETTINGS | {"baselines": "none"}, out=tmp_path / "run")
    run.summary["scores-simulated"] = True
    run.save(run.directory)
    output = invoke_command(
        "report", STORED / "run-qnn", run.directory, "--out", tmp_path / "c.html"
    )
    _, old, new, *_ = output.splitlines()
    assert "reference" in old
    assert "simulated" not in old
    assert f"{100 * run.accuracy:.2f} (simulated)" in new
    assert "None" not in output
    for name in ("c-table.tex", "c-table.csv", "c-final.svg"):
        assert "simulated" in (tmp_path / name).read_text()


@pytest.mark.parametrize(
    ("reference", "expected_index"),
    [
        ("rule-options.eta=0.2", 1),
        ({"learning_rate": 1}, 1),
        (["anchored=true"], 0),
        ("1", 1),
    ],
)
def test_reference_matches_typed_values(reference, expected_index):
    key = next(iter(resolve_reference(reference, LABELS)))
    assert resolve_reference(reference, LABELS) == {key: LABELS[expected_index][key]}


LABELS = [
    {"rule-options": '{"eta": 0.1, "tau": 1}', "learning-rate": 0.5, "anchored": True},
    {"rule-options": '{"eta": 0.2, "tau": 1}', "learning-rate": 1.0, "anchored": False},
]


def test_groups_without_a_reference_or_a_score_keep_their_rows():
    runs = make_runs([{"rule": r, "k": k} for r in ("a", "b") for k in (1, 2, 3)])
    runs[1], runs[5] = (runs[1][0], {"error": "failed"}), (runs[5][0], {})
    rows = Comparison(group_runs(runs), None, {}).format_rows()
    assert [row[3:] for row in rows[-3:]] == [
        ["30.00", "–", "+30.00"],
        ["40.00", "–", "no reference"],
        ["–", "–", "–"],
    ]


def test_curves_of_different_lengths_are_padded():
    group = RunGroup({}, {0: {"rounds": {"loss": [3, None]}}, 1: {"rounds": {"loss": [4, 2, 1]}}})
    np.testing.assert_array_equal(group.get_curves("loss"), [[3, np.nan, np.nan], [4, 2, 1]])
    assert group.get_curves("k-eff").shape == (2, 0)


@given(st.text("ab1 &%$#_{}\\[]*αé", min_size=1).map(str.strip))
def test_escaped_text_is_parsed_back_unchanged(text):
    parsed = LatexNodes2Text().latex_to_text(escape_latex(text))
    assert parsed.split() == text.split()


@pytest.mark.skipif(
    not shutil.which("pdftotext") or not shutil.which("pdflatex"), reason="needs TeX"
)
def test_table_compiles_without_packages_and_shows_text_literally(tmp_path):
    table = format_latex_table([[["key", "R²"]], [[SPECIAL_TEXT, "-1.5 [-2.0, +1.0]"]] * 2], 1)
    source = rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "paper.tex").write_text(source, encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True)
    text = subprocess.check_output(["pdftotext", tmp_path / "paper.pdf", "-"], text=True)
    assert (
        text.count("& 5% #1 $x") == text.count(r"{\input}") == text.count("−1.5 [−2.0, +1.0]") == 2
    )
