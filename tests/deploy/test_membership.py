"""Adding and revoking nodes of a running server, and users' own apps."""

import re
import shutil
from pathlib import Path

import pytest
from deploy.harness import NAMES, Federation, run_deploy
from processes import wait_until

from flwr_faaa.results.record import RunRecord

pytestmark = pytest.mark.xdist_group("deploy-membership")

DROP_IN_APP = Path(__file__).parents[2] / "examples" / "drop-in"


@pytest.fixture
def federation(tmp_path):
    with Federation(tmp_path) as federation:
        yield federation


def list_aggregated_clients(output_directory, server_round):
    rows = RunRecord.load(output_directory).clients
    return [row["client"] for row in rows if row["round"] == server_round and row.get("weight")]


def test_run_completes_after_one_site_is_revoked_and_another_is_added(federation, tmp_path):
    server, output_directory = federation.server.path, tmp_path / "run"
    federation.server.partition_ids_file.unlink()  # the directories are then those of 0.1.0
    federation.start_all()
    federation.get_marker("lab-b", 2, "hang").touch()
    federation.get_marker("lab-a", 2, "hang").touch()
    submit = federation.submit_with_faults(output_directory, {"num-server-rounds": 3})
    federation.wait_until_training("lab-b", 2)

    assert run_deploy("revoke", server, "lab-b").stdout == "lab-b is revoked.\n"
    node_status = run_deploy("status", federation.root / "lab-b")
    assert node_status.returncode == 1
    assert "revoked" in node_status.stdout
    assert "lab-d is admitted" in run_deploy("add", server, "lab-d").stdout
    federation.start_node("lab-d", {"data": federation.data / "lab-b.csv"})
    federation.wait_for_nodes(["lab-a", "lab-c", "lab-d"])
    status = run_deploy("status", server).stdout
    assert f"Run {output_directory}: running" in status
    assert re.search(r"Round 1 of 3, held-out-accuracy 0\.\d+", status)
    assert re.search(r"lab-a: last reply in round 1, at \d{4}-", status)
    federation.clear_markers()
    log = submit.wait_for_success()

    assert list_aggregated_clients(output_directory, 1) == NAMES
    assert list_aggregated_clients(output_directory, 2) == ["lab-a", "lab-c"]
    assert list_aggregated_clients(output_directory, 3) == ["lab-a", "lab-c", "lab-d"]
    assert not re.search(r"\d{15}", log), "the log has a node id"
    assert RunRecord.load(output_directory).summary["membership"] == [
        {"round": 3, "client": "lab-b", "event": "left"},
        {"round": 3, "client": "lab-d", "event": "joined"},
    ]
    assert "Membership changes" in (output_directory / "report.html").read_text()
    assert federation.processes["lab-b"].wait() == 1
    assert "revoked" in federation.processes["lab-b"].log


@pytest.mark.slow
def test_stopped_run_resumes_without_a_revoked_site(federation, tmp_path):
    federation.start_all()
    federation.get_marker("lab-b", 2, "hang").touch()
    submit = federation.submit_with_faults(tmp_path / "run", {"num-server-rounds": 2})
    federation.wait_until_training("lab-b", 2)
    run_deploy("stop", federation.server.path)
    assert submit.wait() == 1
    run_deploy("revoke", federation.server.path, "lab-b")
    log = federation.submit_run(tmp_path / "run", {}, "--resume").wait_for_success()
    assert "Starting with" not in log  # it did not wait for the grace period
    assert list_aggregated_clients(tmp_path / "run", 2) == ["lab-a", "lab-c"]


@pytest.mark.slow
def test_revoked_key_can_be_admitted_again_and_replaced(federation, tmp_path):
    server, node = federation.server.path, federation.root / "lab-a"
    old_key = shutil.copy(federation.server.get_public_key_file("lab-a"), tmp_path)
    federation.start_server()
    (server / "nodes" / "damaged.pub").write_text("not a key")
    run_deploy("revoke", server, "lab-a")
    federation.processes["server"].wait_for_output("damaged.pub is not an ECDSA key")
    (server / "nodes" / "damaged.pub").unlink()
    assert run_deploy("add", server, "lab-a", "--public-key", old_key).returncode == 0
    federation.start_node("lab-a")
    federation.wait_for_nodes(["lab-a"])

    run_deploy("key", node)
    assert run_deploy("status", node).returncode == 1
    run_deploy("add", server, "lab-a", "--public-key", node / "node.key.pub")
    wait_until(lambda: run_deploy("status", node).returncode == 0, "the node to reconnect")


@pytest.mark.slow
def test_users_own_app_runs_on_nodes_that_list_its_digest(federation, tmp_path):
    app = shutil.copytree(DROP_IN_APP, tmp_path / "drop-in")
    server_app = app / "drop_in" / "server_app.py"
    server_app.write_text(server_app.read_text().replace("_nodes=5", "_nodes=3"))
    for name in NAMES:
        federation.start_node(name, {"data": "", "allowed-apps": run_deploy("digest", app).stdout})
    federation.start_server()
    log = federation.submit_run(None, {"num-server-rounds": 1}, "--app", app).wait_for_success()
    assert "Test accuracy 0." in log
    assert [e["type"] for e in federation.read_audit_log("lab-a") if e["event"] == "sent"] == [
        "train",
        "evaluate",
    ]
