"""Which code in a bundle a node runs, and what it logs. No process is started."""

import json
import sys

import pytest
from deploy.harness import NAMES
from flwr.app import Context, Message, RecordDict

from flwr_faaa.app import client
from flwr_faaa.deploy.bundles import CLIENT_APP, SERVER_APP, build_bundle
from flwr_faaa.deploy.client_worker import MessageHandler, parse_allowed_apps
from flwr_faaa.deploy.directories import NodeDirectory, ServerDirectory
from flwr_faaa.deploy.planning import plan_run
from flwr_faaa.deploy.provision import create_federation
from flwr_faaa.errors import InputError
from flwr_faaa.flower.internals import create_run, set_message_identity

PYPROJECT = """
[project]
name = "users-app"
version = "1.0.0"
[tool.flwr.app]
publisher = "user"
components = {{serverapp = "{server_app}", clientapp = "{client_app}"}}
config = {{num-server-rounds = 5, learning_rate = 0.5}}
"""
CLIENT_MODULE = """
from flwr.app import Message, MetricRecord, RecordDict

def app(message, context):
    metrics = MetricRecord({"loss": float("nan"), "history": [0.5] * 10_000})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
"""


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("users_client", None)


@pytest.fixture
def root(tmp_path):
    create_federation(tmp_path / "federation", NAMES, "127.0.0.1", 8000)
    return tmp_path / "federation"


def write_app(directory, server_app="users_server:app", client_app="users_client:app"):
    directory.mkdir()
    pyproject = PYPROJECT.format(server_app=server_app, client_app=client_app)
    (directory / "pyproject.toml").write_text(pyproject)
    (directory / "users_client.py").write_text(CLIENT_MODULE)
    return directory


def handle_message(root, bundle, allowed_apps=""):
    run, message = create_run(), Message(RecordDict(), 7, "train", group_id="3")
    set_message_identity(message, run.run_id, "id")
    handler = MessageHandler(NodeDirectory(root / "lab-a"), parse_allowed_apps(allowed_apps), True)
    return handler(
        message, Context(run.run_id, 7, {"name": "lab-a"}, RecordDict(), {}), bundle.content
    )


def test_digest_covers_the_code_and_the_entry_point_but_not_the_run_config(tmp_path):
    app = write_app(tmp_path / "app")
    digest = build_bundle(app).digest
    assert build_bundle(app, {"num-server-rounds": 9}).digest == digest
    other_entry_point = write_app(tmp_path / "other", client_app="os:system")
    (app / "added.py").touch()
    assert len({digest, build_bundle(app).digest, build_bundle(other_entry_point).digest}) == 3


@pytest.mark.parametrize("allowed_apps", ["", "0" * 64])
def test_unlisted_app_is_neither_extracted_nor_imported(root, tmp_path, allowed_apps):
    bundle = build_bundle(write_app(tmp_path / "app"))
    assert (
        f"allowed-apps={bundle.digest}" in handle_message(root, bundle, allowed_apps).error.reason
    )
    assert "users_client" not in sys.modules
    assert not list(root.rglob("*.py"))


def test_bundle_that_names_our_app_gets_the_installed_one(root, tmp_path, monkeypatch):
    app = write_app(tmp_path / "app", client_app=CLIENT_APP)
    (app / "flwr_faaa" / "app").mkdir(parents=True)
    (app / "flwr_faaa" / "app" / "client.py").write_text(CLIENT_MODULE)
    monkeypatch.setattr(client, "app", lambda message, _: Message(RecordDict(), reply_to=message))
    assert handle_message(root, build_bundle(app)).content == RecordDict()
    assert not list(root.rglob("*.py"))


@pytest.mark.parametrize("template", ["any", "{other}, {digest}"])
def test_allowed_app_runs_and_its_reply_is_logged_as_strict_json(root, tmp_path, template):
    bundle = build_bundle(write_app(tmp_path / "app"))
    reply = handle_message(root, bundle, template.format(other="0" * 64, digest=bundle.digest))
    assert "loss" in reply.content["metrics"]
    lines = NodeDirectory(root / "lab-a").audit_file.read_text().splitlines()
    run, received, sent = (json.loads(line, parse_constant=pytest.fail) for line in lines)
    assert (run["digest"], received["round"], sent["event"]) == (bundle.digest, "3", "sent")
    assert sent["content"]["metrics"]["loss"] == "nan"
    assert sent["content"]["metrics"]["history"].keys() == {"bytes", "sha256"}


def test_node_that_cannot_write_its_log_sends_no_content(root, tmp_path):
    NodeDirectory(root / "lab-a").audit_file.mkdir(parents=True)
    assert handle_message(root, build_bundle(write_app(tmp_path / "app")), "any").has_error()


def test_assignments_take_the_types_of_the_apps_run_config(root, tmp_path):
    server, app = ServerDirectory(root / "server"), write_app(tmp_path / "app")
    bundle = plan_run(server, {"learning-rate": "1"}, None, app_directory=app)
    assert repr(bundle.run_config) == "{'num-server-rounds': 5, 'learning_rate': 1.0}"
    for values, message in [({"rounds": "1"}, "Unknown key"), ({"num-server-rounds": "x"}, "'x'")]:
        with pytest.raises(InputError, match=message):
            plan_run(server, values, None, app_directory=app)


def test_app_with_our_server_app_gets_validated_settings_and_needs_out(root, tmp_path):
    server, app = ServerDirectory(root / "server"), write_app(tmp_path / "app", SERVER_APP)
    run_config = plan_run(server, {"seed": "4"}, tmp_path / "run", app_directory=app).run_config
    assert [run_config[key] for key in ("num-server-rounds", "seed", "num-clients")] == [5, 4, 3]
    with pytest.raises(InputError, match="--out is missing"):
        plan_run(server, {}, None, app_directory=app)


@pytest.mark.parametrize(
    ("pyproject", "message"), [(None, "Cannot read"), ("[project]\nname = 'x'", "Cannot bundle")]
)
def test_directory_without_a_flower_app_is_rejected(tmp_path, pyproject, message):
    if pyproject:
        (tmp_path / "pyproject.toml").write_text(pyproject)
    with pytest.raises(InputError, match=message):
        build_bundle(tmp_path)
