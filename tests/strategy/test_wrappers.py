"""Flower's privacy tools: local DP works, and those that need a plain mean are refused."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, RecordDict
from flwr.client.mod import LocalDpMod as LegacyLocalDpMod
from flwr.clientapp.mod import LocalDpMod
from flwr.server import LegacyContext, SimpleClientManager
from flwr.server import strategy as legacy
from flwr.server.workflow import SecAggPlusWorkflow, SecAggWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import strategy as message_api
from pytest import approx
from strategy import apis
from strategy.apis import Reply

from flwr_faaa import FAAA, LegacyFAAA
from flwr_faaa.channel import Uplink
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.grid import InProcessGrid

FAILING_APP = apis.create_message_app([None, None])
CENTRAL_DP = pytest.mark.parametrize(
    ("name", "clipping"),
    [
        ("DifferentialPrivacyServerSideFixedClipping", {"clipping_norm": 1.0}),
        ("DifferentialPrivacyClientSideFixedClipping", {"clipping_norm": 1.0}),
        ("DifferentialPrivacyServerSideAdaptiveClipping", {"clipped_count_stddev": 1.0}),
        ("DifferentialPrivacyClientSideAdaptiveClipping", {"clipped_count_stddev": 1.0}),
    ],
)
LOCAL_DP = pytest.mark.parametrize(
    ("api", "mod"),
    [
        (apis.run_message_round, LocalDpMod),
        (apis.run_numpy_round, LocalDpMod),
        (apis.run_numpy_round, LegacyLocalDpMod),
    ],
)


@CENTRAL_DP
def test_central_dp_is_rejected_before_a_client_trains(name, clipping):
    wrapped = getattr(message_api, name)(
        FAAA(), noise_multiplier=0.1, num_sampled_clients=2, **clipping
    )
    with pytest.raises(InputError, match=f"{name} .* LocalDpMod"):
        wrapped.start(InProcessGrid(FAILING_APP, 2), apis.to_array_record(0.0))


@CENTRAL_DP
def test_legacy_central_dp_is_rejected(name, clipping):
    strategy = LegacyFAAA(min_fit_clients=0, min_available_clients=0)
    wrapped = getattr(legacy, name)(
        strategy, noise_multiplier=0.1, num_sampled_clients=2, **clipping
    )
    with pytest.raises(InputError, match=f"{name} .* LocalDpMod"):
        wrapped.configure_fit(1, apis.to_parameters(0.0), SimpleClientManager())


@pytest.mark.parametrize("workflow", [SecAggPlusWorkflow(3, 2), SecAggWorkflow(2)])
def test_secure_aggregation_is_rejected(workflow):
    state = RecordDict(
        {
            MAIN_CONFIGS_RECORD: ConfigRecord({Key.CURRENT_ROUND: 1}),
            MAIN_PARAMS_RECORD: apis.to_array_record(0.0),
        }
    )
    strategy = LegacyFAAA(min_fit_clients=0, min_available_clients=0)
    context = LegacyContext(Context(1, 1, {}, state, {}), strategy=strategy)
    with pytest.raises(InputError, match="secure aggregation"):
        workflow(InProcessGrid(FAILING_APP, 2), context)


@LOCAL_DP
def test_local_dp_clips_a_delta_across_the_branch_cut(api, mod):
    mods = [Uplink("low", seed=0, copies_scale=1e5), mod(0.2, 0.0, 1.0, 1e-5)]
    result = api([3.1, -3.1], [Reply([3.7, -3.9])] * 3, mods)
    assert result.model == approx([3.1 + 0.12, -3.1 - 0.16], abs=1e-3)


@LOCAL_DP
def test_local_dp_noise_keeps_its_scale_and_the_weights(api, mod, monkeypatch):
    monkeypatch.setattr(np.random, "normal", np.random.default_rng(0).normal)
    start = np.full(2000, np.pi)
    deviation = 0.04 * np.sqrt(2 * np.log(1.25 / 1e-5))
    result = api(start, [Reply(start + 1e-4)] * 4, [mod(0.02, 0.04, 1.0, 1e-5)])
    assert np.std(result.model - start) == approx(deviation / 2, rel=0.05)
    assert list(result.weights.values()) == approx([0.25] * 4)


@LOCAL_DP
def test_local_dp_after_the_link_is_rejected(api, mod):
    with pytest.raises(InputError, match="LocalDpMod must act before the link"):
        api(0.0, [Reply(0.1)] * 2, [mod(0.2, 0.4, 1.0, 1e-5), Uplink("low")])
