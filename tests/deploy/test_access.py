"""Access control on a real server with TLS and node keys."""

import shutil
import ssl

import httpx
import pytest
from deploy.harness import COMMAND, Federation, run_deploy
from flwr.supercore.protobuf.constants import PROTOBUF_MEDIA_TYPE

from flwr_faaa.deploy.access_control import OPERATOR_HEADER
from flwr_faaa.deploy.directories import NodeDirectory
from flwr_faaa.deploy.provision import create_federation

pytestmark = pytest.mark.xdist_group("deploy-access")

LIST_RUNS = "/v1/control/list-runs"
ACQUIRE_TASK = "/v1/runtime/acquire-task"


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("access")) as federation:
        federation.start_server()
        yield federation


@pytest.fixture
def foreign_node(tmp_path):
    """The directory of a node of some other federation."""
    create_federation(tmp_path / "other", ["lab-a"], "127.0.0.1", 1)
    return tmp_path / "other" / "lab-a"


@pytest.fixture
def client(federation):
    ssl_context = ssl.create_default_context(cafile=federation.server.authority)
    headers = {"content-type": PROTOBUF_MEDIA_TYPE}
    with httpx.Client(verify=ssl_context, headers=headers, trust_env=False) as client:
        yield client


def test_public_port_serves_only_the_fleet_api(federation, client):
    endpoint = federation.server.read_endpoint()
    public, private = (f"https://127.0.0.1:{port}" for port in (federation.port, endpoint["port"]))
    client.headers[OPERATOR_HEADER] = endpoint["token"]
    paths = client.get(f"{private}/openapi.json").json()["paths"]
    restricted_paths = [path for path in paths if path.startswith(("/v1/control/", "/v1/runtime/"))]
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task"} <= set(restricted_paths)
    # Even the operator's token and the private listener's name open nothing here.
    client.headers["host"] = f"127.0.0.1:{endpoint['port']}"
    for path in [*restricted_paths, "/docs", "/v1/fleet/%2e%2e/control/list-runs", "/health/x"]:
        response = client.post(public + path)
        assert (response.status_code, response.text) == (404, "Not found"), path
    assert client.get(f"{public}/health").status_code == 200
    assert client.post(f"{public}/v1/fleet/pull-messages").status_code == 401


def test_control_api_requires_the_token_on_loopback(federation, client):
    endpoint = federation.server.read_endpoint()
    url = f"https://127.0.0.1:{endpoint['port']}{LIST_RUNS}"
    assert client.post(url).status_code == 404
    assert client.post(url, headers={OPERATOR_HEADER: "0" * 64}).status_code == 404
    assert client.post(url, headers={OPERATOR_HEADER: endpoint["token"]}).status_code == 200
    assert federation.server.endpoint_file.stat().st_mode & 0o077 == 0


def test_server_task_queue_requires_its_secret(federation, client):
    url = f"https://127.0.0.1:{federation.server.read_endpoint()['port']}{ACQUIRE_TASK}"
    assert client.post(url).status_code == 401


def test_node_task_queue_requires_its_secret(federation, client):
    node = federation.start_node("lab-a")
    node.wait_for_output("SuperNode ID")
    directory = NodeDirectory(federation.root / "lab-a")
    url = f"http://127.0.0.1:{directory.read_endpoint()['port']}{ACQUIRE_TASK}"
    status_code = client.post(url).status_code
    assert node.terminate() == 0
    assert status_code == 401
    assert (directory.state / "task-secret").stat().st_mode & 0o077 == 0


def test_only_a_registered_key_is_admitted(federation, foreign_node):
    shutil.copy(foreign_node / "node.key", federation.root / "lab-b")
    known, unknown = (federation.start_node(name) for name in ("lab-a", "lab-b"))
    known.wait_for_output("SuperNode ID")
    assert unknown.wait() == 1
    assert "does not admit" in unknown.log
    assert federation.list_online_nodes() == ["lab-a"]
    assert run_deploy("status", federation.root / "lab-a").returncode == 0
    assert known.terminate() == 0
    assert federation.list_online_nodes() == []
    assert "is not running" in run_deploy("status", federation.root / "lab-a").stdout


def test_node_rejects_a_server_with_the_wrong_certificate(federation, foreign_node):
    shutil.copy(foreign_node / "ca.crt", federation.root / "lab-c")
    node = federation.start_node("lab-c")
    assert node.wait() == 1
    assert "CERTIFICATE_VERIFY_FAILED" in node.log
    assert "lab-c" not in federation.list_online_nodes()


def test_second_server_names_the_busy_port_and_leaves_the_first_reachable(federation):
    second = federation.start_process(
        "second", [COMMAND, "deploy", "server", federation.root / "server"]
    )
    assert second.wait() == 1
    assert f"Cannot listen on 127.0.0.1:{federation.port}" in second.log
    assert run_deploy("status", federation.root / "server").returncode == 0
