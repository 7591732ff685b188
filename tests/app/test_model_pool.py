"""A run compiles its circuit once for each back end, however many rounds and clients it has."""

from unittest.mock import patch

import pytest

from flwr_faaa.app import model_pool
from flwr_faaa.experiment import simulate
from flwr_faaa.quantum.backends.builtin import EngineBackend


def count_builds(settings):
    with patch.object(
        model_pool, "build_checked_model", wraps=model_pool.build_checked_model
    ) as build:
        simulate(settings)
    return build.call_count


@pytest.mark.parametrize("settings", [{}, {"shots": 64}, {"shots": 64, "gate-error": 0.01}])
def test_model_builds_do_not_grow_with_rounds_or_clients(settings):
    small = count_builds(settings | {"num-server-rounds": 1, "num-clients": 2})
    assert count_builds(settings | {"num-server-rounds": 3, "num-clients": 4}) == small


def test_reused_backend_draws_the_same_shots_as_new_ones(monkeypatch):
    settings = {"shots": 64, "num-server-rounds": 2, "personalize": "euclidean"}
    reused = simulate(settings)
    monkeypatch.setattr(EngineBackend, "is_reusable", False)
    rebuilt = simulate(settings)
    assert reused.model.parameters.tobytes() == rebuilt.model.parameters.tobytes()
    assert reused.clients == rebuilt.clients
