"""What a run may set on a node, and what only the node config sets. No process is started."""

import json
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from deploy.harness import NAMES, write_site_files
from flwr.app import MessageType, RecordDict
from flwr.proto.node_pb2 import NodeInfo

from flwr_faaa.app import client, messages
from flwr_faaa.app.client.job import Job
from flwr_faaa.app.client.node import NodeContext
from flwr_faaa.app.client.options import NodeOptions
from flwr_faaa.app.components import Components
from flwr_faaa.app.server import dispatcher, registry, run_federation
from flwr_faaa.app.settings import Settings
from flwr_faaa.deploy.directories import ServerDirectory
from flwr_faaa.deploy.node import check_node_config
from flwr_faaa.deploy.planning import resolve_settings
from flwr_faaa.deploy.provision import create_federation
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.grid import InProcessGrid

SETTINGS = {"num-clients": 3, "num-server-rounds": 2, "local-steps": 2}


@pytest.fixture
def data(tmp_path):
    return write_site_files(tmp_path / "data")


@pytest.fixture
def server(tmp_path):
    create_federation(tmp_path / "federation", NAMES, "127.0.0.1", 8000)
    return ServerDirectory(tmp_path / "federation" / "server")


class DeployedNodeGrid(InProcessGrid):
    """Nodes with a data file each that, like real ones, cache nothing between messages."""

    def __init__(self, data, **node_config):
        super().__init__(client.app, len(NAMES))
        for index, context in enumerate(self.contexts.values()):
            context.node_config = {"partition-id": index, "data": str(data / f"{NAMES[index]}.csv")}
            context.node_config |= node_config

    def pull_messages(self, message_ids):
        for context in self.contexts.values():
            context.run_id += 1
        return super().pull_messages(message_ids)


def create_node(data, run_settings, versions=None, **node_config):
    """The node of lab-a, as it handles a message with these settings and versions."""
    record = {
        messages.SETTINGS: json.dumps(run_settings),
        messages.VERSIONS: json.dumps(messages.get_protocol_versions() | (versions or {})),
        messages.RUN_ID: "0" * 32,
        messages.RUN_FORMAT: 2,
    }
    options = NodeOptions.parse({"partition-id": 0, "data": str(data / "lab-a.csv")} | node_config)
    return NodeContext(Job(record, options, Components()), options)


def test_run_cannot_select_a_nodes_file_or_columns(data):
    node = create_node(data, {"data": str(data / "lab-b.csv"), "label-column": "sequence"})
    assert node.shard.name == "lab-a"
    assert node.fingerprint == create_node(data, {}).fingerprint


def test_node_opens_no_test_file_or_circuit_that_a_run_names(data):
    node = create_node(data, {"test-data": "absent.csv", "circuit": "absent.qpy"})
    assert len(node.shard.train) == len((data / "lab-a.csv").read_text().splitlines()) - 1


@pytest.mark.parametrize(
    ("run_settings", "versions", "message"),
    [
        ({"links": "links.toml"}, {}, "opens no link file"),
        ({"links": "python:os:system"}, {}, "opens no link file or plugin"),
        ({"backend": "ibm_fez"}, {}, "paid back end"),
        ({"backend": "python:os:system"}, {}, "paid back end or a plugin"),
        ({}, {"model=python:absent:Model": "0"}, "not in this node's allowed-plugins"),
        ({}, {"qiskit": "1.0"}, "Version mismatch: qiskit"),
        ({}, {"flwr-faaa": "0.0.1"}, "Version mismatch: flwr-faaa"),
    ],
)
def test_node_rejects_files_devices_plugins_and_versions(data, run_settings, versions, message):
    with pytest.raises(InputError, match=message):
        create_node(data, run_settings, versions)


def test_node_config_overrides_link_backend_and_budgets(data):
    run_settings = {"links": "high", "backend": "ibm_fez", "shot-budget": 10**9, "qpu-budget": 1e9}
    settings = create_node(data, run_settings, links="low", backend="ibm_torino").settings
    assert [settings.to_flat()[key] for key in run_settings] == ["low", "ibm_torino", 0, 600]


def test_node_with_fewer_distinct_rows_than_min_rows_does_not_take_part(data):
    file = data / "lab-a.csv"
    header, *rows = file.read_text().splitlines()
    file.write_text("\n".join([header, *rows[::8] * 10]))  # 150 rows, of which 15 are distinct
    with pytest.raises(InputError, match="min-rows = 20"):
        run_federation(DeployedNodeGrid(data), Settings.from_flat(SETTINGS))
    record = run_federation(DeployedNodeGrid(data, min_rows=10), Settings.from_flat(SETTINGS))
    assert record.rounds[-1]["clients"] == 3


def test_plugin_model_runs_only_where_it_is_in_allowed_plugins(data, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "plugins")
    model = "python:ring_model:RingFactory"
    settings = Settings.from_flat(SETTINGS | {"model": model})
    with pytest.raises(InputError, match="not in this node's allowed-plugins"):
        run_federation(DeployedNodeGrid(data, allowed_plugins="python:other:Model"), settings)
    record = run_federation(DeployedNodeGrid(data, allowed_plugins=f"other, {model}"), settings)
    assert record.rounds[-1]["clients"] == 3


def test_reader_error_stays_on_the_node(data):
    with (data / "lab-b.csv").open("a") as file:
        file.write("\nJane Doe,human")
    with pytest.raises(InputError, match=r"line \d+"):
        check_node_config({"partition-id": 1, "data": str(data / "lab-b.csv")})
    with pytest.raises(InputError, match=r": Its data file cannot be used; [a-z' ]+\.$"):
        run_federation(DeployedNodeGrid(data), Settings.from_flat(SETTINGS))


def test_node_whose_file_changes_during_a_run_is_excluded(data):
    def drop_last_row(*_):
        file = data / "lab-c.csv"
        file.write_text(file.read_text().rpartition("\n")[0])

    grid = DeployedNodeGrid(data)
    record = run_federation(grid, Settings.from_flat(SETTINGS), on_round=drop_last_row)
    assert [row["clients"] for row in record.rounds] == [3, 2]
    assert "fingerprint mismatch" in record.clients[-1]["left-out"]


def test_run_starts_with_the_quorum_after_the_grace_period(data, monkeypatch):
    monkeypatch.setattr(registry, "GRACE_PERIOD_SECONDS", 0.05)
    settings = Settings.from_flat(SETTINGS | {"num-clients": 4, "quorum": 3})
    record = run_federation(DeployedNodeGrid(data), settings)
    assert [row["clients"] for row in record.rounds] == [3, 3]


def test_message_to_a_restarted_node_gets_an_error_reply(monkeypatch):
    class UnresponsiveGrid(InProcessGrid):
        def pull_messages(self, message_ids):
            return []

        def get_nodes(self):
            start_times = zip(nodes, (time.time() - 3600, time.time() + 1), strict=True)
            return [
                NodeInfo(node_id=node, last_activated_at=str(datetime.fromtimestamp(start, UTC)))
                for node, start in start_times
            ]

    monkeypatch.setattr(dispatcher, "_RESTART_CHECK_SECONDS", 0)
    nodes = list((grid := UnresponsiveGrid(client.app, 2)).contexts)
    contents = {node: RecordDict() for node in nodes}
    replies = dispatcher.MessageDispatcher(grid, {}).send_and_collect(
        contents, MessageType.TRAIN, 0
    )
    reasons = {node: reply.error.reason for node, reply in replies.items()}
    assert reasons == {nodes[1]: "the node restarted before it replied"}


@pytest.mark.parametrize(
    ("node_config", "message"),
    [
        ({"lable-column": "x"}, "Did you mean 'label-column'"),
        ({"label-column": "absent"}, "absent"),
        ({"links": "metor"}, "metor"),
        ({"backend": "aerr"}, "not a back end"),
        ({"backend": "fake_nowhere"}, "fake_nowhere"),
        ({"data": "python:absent:Dataset"}, "cannot be imported"),
    ],
)
def test_node_does_not_start_with_an_invalid_config(data, node_config, message):
    with pytest.raises(InputError, match=message):
        check_node_config({"partition-id": 0, "data": str(data / "lab-a.csv")} | node_config)


def test_node_starts_with_limits_on_epsilon(data):
    config = {"partition-id": 0, "data": str(data / "lab-a.csv"), "max-total-epsilon": "0.5"}
    assert "can be read" in check_node_config(config)


def test_submission_expects_every_node_and_has_absolute_paths(server, data, monkeypatch):
    monkeypatch.chdir(data)
    flat = resolve_settings(server, {"test-data": "lab-a.csv"}, data / "run").to_flat()
    assert (flat["num-clients"], flat["circuit"]) == (3, "")
    assert (flat["out"], flat["test-data"]) == (str(data / "run"), str(data / "lab-a.csv"))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"data": "rows.csv"}, "data cannot be set for a deployed run"),
        ({"partition": "iid"}, "partition cannot be set for a deployed run"),
        ({"label-column": "kind"}, "Only a node can set label-column"),
        ({"links": "links.toml"}, "Only a node can name a link file"),
        ({"backend": "exact,ibm_fez"}, "Only a node can set backend=ibm_fez"),
        ({"backend": "python:my:Backend"}, "Only a node can set backend=python"),
        ({"num-clients": 4}, "there are 3 nodes"),
        ({"circuit": "absent.qpy"}, "does not exist"),
    ],
)
def test_submission_rejects_settings_that_nodes_would_ignore(server, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        resolve_settings(server, values, tmp_path / "run")
