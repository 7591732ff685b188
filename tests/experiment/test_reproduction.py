"""The reproduction's outputs, on runs far shorter than the published ones."""

import csv

import pytest

from flwr_faaa.experiment import simulate
from flwr_faaa.experiment.reproduction import paper, poster, reproduce_studies
from flwr_faaa.experiment.reproduction.study import evaluate_claim
from flwr_faaa.experiment.statistics import Estimate

SHORT = {"num-server-rounds": 3, "local-steps": 1, "rows-per-client": 20}


@pytest.mark.parametrize(
    ("estimate", "options", "verdict"),
    [
        (Estimate(5, 4.3, 5.7), {"threshold": 4.2}, "held"),
        (Estimate(5, 4, 6), {"threshold": 4.2}, "undecided"),
        (Estimate(3, 2, 4), {"threshold": 4.2}, "did not hold"),
        (Estimate(-50, -60, -40), {"threshold": 37, "sign": -1}, "held"),
        (Estimate(50, 40, 60), {"threshold": 37, "sign": -1}, "did not hold"),
    ],
)
def test_verdict_requires_the_whole_interval(estimate, options, verdict):
    assert evaluate_claim("", estimate, "", **options).verdict == verdict


def test_every_figure_and_claim_is_written(tmp_path, monkeypatch):
    for study in (paper, poster):
        # Ten-qubit one-hot runs would take most of the time, and add no code to what is run.
        arms = {
            arm: values | SHORT | ({"encoding": "kmer"} if "one-hot" in arm else {})
            for arm, values in study.ARMS.items()
        }
        monkeypatch.setattr(study, "ARMS", arms)
    claims = reproduce_studies("all", tmp_path, seed_count=2, jobs=1)

    page = (tmp_path / "report.html").read_text()
    assert all(claim.measured in page for claim in claims)
    for suffix in ("pdf", "svg"):
        names = {path.stem for path in tmp_path.glob(f"*/*.{suffix}")}
        assert names >= {f"figure-{n}" for n in range(2, 7)} | {"encodings", "personalisation"}
    with (tmp_path / "paper" / "results.csv").open() as file:
        rows = {(r["method"], r["condition"], r["seed"]): r for r in csv.DictReader(file)}
    literal = {"rule": "faaa-fi", "anchored": False, "epsilon": 1e-12, "links": "high", "seed": 1}
    literal |= {"uplink": "phase", "encoding": "kmer", "depth": 3}
    assert float(rows["FAAA-FI", "high", "1"]["accuracy"]) == simulate(literal | SHORT).accuracy
