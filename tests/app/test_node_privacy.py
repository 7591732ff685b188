"""A real node's private statistics, ledger and limits."""

import json

import numpy as np
import pytest
from flwr.app import ConfigRecord, RecordDict
from toy import FAST_SETTINGS, make_gc_dataset, write_csv

from flwr_faaa.app import client, messages
from flwr_faaa.app.server import run_federation
from flwr_faaa.app.server.checkpoint import CheckpointStore
from flwr_faaa.app.server.dispatcher import MessageDispatcher
from flwr_faaa.app.server.run_directory import load_settings
from flwr_faaa.data import DataOptions
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.grid import InProcessGrid
from flwr_faaa.flower import records
from flwr_faaa.privacy.ledger import PrivacyLedger, PrivacyLimits
from flwr_faaa.privacy.splitting import load_private_site

DEPLOYED = FAST_SETTINGS | {"dp-epsilon": 4, "links": "ideal", "num-clients": 2}
pytestmark = pytest.mark.usefixtures("fixed_secrets")


class DeployedGrid(InProcessGrid):
    """Two nodes with their own file and state directory, which keep nothing in memory."""

    def __init__(self, directory, row_count=400, **node_config):
        super().__init__(client.app, 2)
        self.requests = []
        for index, context in enumerate(self.contexts.values()):
            data = write_csv(directory / f"lab-{index}.csv", *make_gc_dataset(row_count, index))
            paths = {"data": str(data), "state-directory": str(directory / f"state-{index}")}
            context.node_config = {"partition-id": index} | paths | node_config

    def push_messages(self, messages):
        self.requests += messages
        return super().push_messages(messages)

    def pull_messages(self, message_ids):
        for context in self.contexts.values():
            context.run_id += 1
        return super().pull_messages(message_ids)

    def resend_training_request(self, shift=0.0, settings=None, **job):
        """The reply to the first training request, with these changes."""
        request = next(m for m in self.requests if m.metadata.message_type == "train")
        node, record = request.metadata.dst_node_id, dict(request.content[messages.JOB]) | job
        changed = json.loads(record[messages.SETTINGS]) | (settings or {})
        arrays = {k: a + shift for k, a in records.to_arrays(request.content["arrays"]).items()}
        content = RecordDict({**request.content, "arrays": records.to_record(arrays)})
        content[messages.JOB] = ConfigRecord(record | {messages.SETTINGS: json.dumps(changed)})
        return MessageDispatcher(self, {}).send_and_collect({node: content}, "train", 60)[node]


def deploy(grid, values, **keywords):
    return run_federation(grid, load_settings(values), **keywords)


def read_total_epsilon(directory):
    return PrivacyLedger(directory / "state-0", PrivacyLimits()).compute_total_epsilon()


def test_nodes_discover_classes_score_privately_and_record_the_run(tmp_path):
    run = deploy(DeployedGrid(tmp_path), {"dp-epsilon": 4, "num-clients": 2})
    assert run.summary["classes"] == ["poor", "rich"]
    assert run.accuracy > 0.9 and run.summary["test-rows"] == 160
    assert run.summary["clients"][0]["class-counts"]["poor"] == pytest.approx(160, abs=30)
    assert read_total_epsilon(tmp_path) == pytest.approx(4, abs=1e-6)


def test_small_nodes_need_their_classes_listed(tmp_path):
    values = DEPLOYED | {"dp-epsilon": 0.5}
    with pytest.raises(InputError, match="List them with the setting classes"):
        deploy(DeployedGrid(tmp_path, 40), values)
    run = deploy(DeployedGrid(tmp_path, 40), values | {"classes": "poor,rich"})
    assert run.summary["classes"] == ["poor", "rich"]


def test_nodes_split_and_row_count_do_not_depend_on_its_rows(tmp_path):
    sequences, labels = make_gc_dataset(90, labels="abc")
    shards = []
    for index, first_row in enumerate([(sequences[0], "a"), ("ACGT" * 15, "c")]):
        sequences[0], labels[0] = first_row
        path = write_csv(tmp_path / f"{index}.csv", sequences, labels)
        shards.append(load_private_site(DataOptions(data=str(path), classes="a,b")))
    first, second = (np.append(shard.train.values, shard.held_out.values) for shard in shards)
    assert [len(shard.train) for shard in shards] == [72, 72]
    assert np.sum(first != second) == 1


def test_node_repeats_a_reply_but_spends_nothing_beyond_the_budget(tmp_path, replies):
    grid = DeployedGrid(tmp_path)
    deploy(grid, DEPLOYED)
    first = next(r for r in replies if "arrays" in r.content).content["arrays"]
    repeated = grid.resend_training_request().content["arrays"]
    assert np.array_equal(first.to_numpy_ndarrays(), repeated.to_numpy_ndarrays())
    for changes in (
        {"shift": 1e-9},
        {messages.ROUND: 4},
        {messages.BUDGET_SHARE: 1e-3},
        {"settings": {"seed": 1}},
        {"settings": {"dp-clip": 2}},
    ):
        assert grid.resend_training_request(**changes).has_error()
    assert "exceed the run's dp-epsilon" in grid.resend_training_request(1e-9).error.reason
    assert "(0, 1]" in grid.resend_training_request(**{messages.BUDGET_SHARE: -1.0}).error.reason
    assert read_total_epsilon(tmp_path) == pytest.approx(4, abs=1e-6)


def test_round_that_is_lost_in_a_crash_is_not_charged_twice(tmp_path, monkeypatch, no_report):
    grid, save = DeployedGrid(tmp_path, **{"max-total-epsilon": 4}), CheckpointStore.save

    def crash_in_round_2(store, state, *arguments):
        if len(state.rounds) == 2:
            raise KeyboardInterrupt
        save(store, state, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointStore, "save", crash_in_round_2)
        deploy(grid, DEPLOYED | {"out": tmp_path / "run"}, store=True)
    run = deploy(grid, {"out": tmp_path / "run", "resume": True}, store=True)
    assert [row["clients"] for row in run.rounds] == [2, 2, 2]
    assert run.summary["clients"][0]["class-counts"].keys() == {"poor", "rich"}
    assert read_total_epsilon(tmp_path) == pytest.approx(4, abs=1e-6)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"dp-epsilon": 0}, "admits only private runs"),
        ({"dp-unit": "client", "data-version": 1}, "admits only private runs"),
        ({"data-version": 1}, "admits only private runs"),
        ({"dp-epsilon": 4.01}, "above its max-epsilon = 4"),
        ({"dp-delta": 1e-4}, "above its max-epsilon = 4"),
        ({"dp-epsilon": 0.1, "dp-delta": 0.5}, "above its max-epsilon = 4"),
    ],
)
def test_node_refuses_a_run_above_its_cap(values, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        deploy(DeployedGrid(tmp_path, **{"max-epsilon": 4}), DEPLOYED | values)
    assert read_total_epsilon(tmp_path) == 0


def test_cap_holds_when_the_settings_change_after_the_first_query(tmp_path):
    grid = DeployedGrid(tmp_path, **{"max-epsilon": 4})
    deploy(grid, DEPLOYED)
    for settings in ({"dp-epsilon": 0}, {"dp-epsilon": 8}, {"max-epsilon": 8}):
        assert "max-epsilon" in grid.resend_training_request(settings=settings).error.reason


def test_total_cap_counts_earlier_runs(tmp_path):
    for _ in range(2):
        deploy(DeployedGrid(tmp_path, **{"max-total-epsilon": 7}), DEPLOYED)
    with pytest.raises(InputError, match="max-total-epsilon = 7"):
        deploy(DeployedGrid(tmp_path, **{"max-total-epsilon": 7}), DEPLOYED)
    assert read_total_epsilon(tmp_path) == pytest.approx(6, abs=0.1)
