import secrets

import numpy as np
import pytest

from flwr_faaa.experiment.grid import InProcessGrid
from flwr_faaa.results import report


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda record, directory: None)


@pytest.fixture
def fixed_secrets(monkeypatch, tmp_path):
    """Run ids and secrets are distinct, but the same each time, and so is the noise."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(secrets, "token_bytes", lambda count: rng.bytes(count))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "user"))


@pytest.fixture
def replies(monkeypatch):
    recorded, pull = [], InProcessGrid.pull_messages

    def record_call(grid, message_ids):
        pulled = pull(grid, message_ids)
        recorded.extend(pulled)
        return pulled

    monkeypatch.setattr(InProcessGrid, "pull_messages", record_call)
    return recorded
