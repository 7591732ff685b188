"""A checkpoint whose client records have the layout of version 1."""

import shutil
from pathlib import Path

from flwr_faaa.experiment import simulate

STORED = Path(__file__).parents[1] / "stored" / "format-2-history" / "interrupted"


def test_a_resumed_run_remembers_a_faulty_client(tmp_path):
    """client-0 negated its delta in the 4 stored rounds, and is honest from then on."""
    copy = shutil.copytree(STORED, tmp_path / "run")
    run = simulate({"resume": True, "baselines": "none"}, out=copy)
    limited = {(row["client"], row["round"]) for row in run.clients if "limited" in row}
    assert ("client-0", 5) in limited  # an empty record would need 4 rounds
    assert {name for name, _ in limited} == {"client-0"}
    assert len(run.rounds) == 15
    assert run.accuracy > 0.88
