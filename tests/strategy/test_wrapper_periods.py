"""Without `periods`, a wrapper wraps only what looks like angles."""

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg, FedMedian
from pytest import approx
from strategy.apis import Reply, create_message_app, to_array_record

from flwr_faaa import EuclideanAdapter, ServerAdam, ServerMomentum
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.grid import InProcessGrid


def run_round(strategy, start, values):
    app = create_message_app([Reply(value, metrics={}) for value in values])
    result = strategy.start(InProcessGrid(app, len(values)), to_array_record(start), num_rounds=1)
    return result.arrays["0"].numpy()


def test_adapter_keeps_a_large_classical_delta_and_unwraps_angles():
    strategy = EuclideanAdapter(FedMedian(fraction_evaluate=0))
    assert run_round(strategy, 0.0, [9.0, 10.0, 11.0]) == approx(10)
    assert run_round(strategy, 3.0, [3.1, -3.1]) == approx(np.pi)


def test_server_optimizers_follow_a_large_classical_delta():
    inner = FedAvg(fraction_evaluate=0)
    assert run_round(ServerMomentum(inner, 0.5), 0.0, [9.0, 11.0]) == approx(10)
    assert run_round(ServerAdam(inner, 0.1), 0.0, [9.0, 11.0]) == approx(0.1)


def test_server_optimizer_wraps_a_small_step_and_rejects_an_ambiguous_one():
    inner = FedAvg(fraction_evaluate=0)
    assert run_round(ServerMomentum(inner, 0.5), 3.1, [-3.1, -3.1]) == approx(2 * np.pi - 3.1)
    with pytest.raises(InputError, match="periods"):
        run_round(ServerMomentum(inner, 0.5), 2.0, [-2.0, -2.0])
