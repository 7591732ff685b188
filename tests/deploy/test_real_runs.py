"""Runs on a SuperLink and three SuperNodes, with TLS, keys and a data file each."""

import re
import shutil
from datetime import datetime

import numpy as np
import pytest
from deploy.harness import FAULT_APP, NAMES, Federation, assert_same_as_simulation, run_deploy
from processes import is_alive, wait_until

from flwr_faaa.deploy.last_run import load_last_run
from flwr_faaa.results.record import RunRecord

pytestmark = pytest.mark.xdist_group("deploy-runs")


@pytest.fixture(scope="module")
def shared_federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("runs")) as federation:
        federation.start_all()
        yield federation


@pytest.fixture
def federation(shared_federation):
    shared_federation.wait_for_nodes()
    yield shared_federation
    shared_federation.clear_markers()


def read_client_rows(output_directory):
    return {(row["client"], row["round"]): row for row in RunRecord.load(output_directory).clients}


def read_client_counts(output_directory):
    return [row["clients"] for row in RunRecord.load(output_directory).rounds]


def test_deployed_run_matches_the_simulation_and_is_logged_on_both_sides(federation, tmp_path):
    settings = {"num-server-rounds": 2, "links": "high", "seed": 3}
    log = federation.submit_run(tmp_path, settings).wait_for_success()
    assert f"The results are in {tmp_path}" in log
    assert (tmp_path / "report.html").exists()
    assert_same_as_simulation(tmp_path, settings | {"data": federation.data})

    node_log, server_log = map(federation.read_audit_log, ("lab-b", "server"))
    assert all(datetime.fromisoformat(entry["time"]).tzinfo for entry in node_log + server_log)
    run = next(e for e in node_log if e.get("run-config", {}).get("out") == str(tmp_path))

    def list_contents(entries, event):
        key = (run["run-id"], event, "lab-b")
        matches = [e for e in entries if (e.get("run-id"), e["event"], e.get("site")) == key]
        return [entry["content"] for entry in matches if entry["type"] == "train"]

    assert len(list_contents(node_log, "sent")) == 2
    assert list_contents(node_log, "sent") == list_contents(server_log, "received")
    assert list_contents(node_log, "received") == list_contents(server_log, "sent")


def test_failed_run_exits_with_1_and_no_traceback(federation, tmp_path):
    submit = federation.submit_run(tmp_path, {"quorum": 4})
    assert submit.wait() == 1
    assert re.search("Error: The run failed. quorum .* 3 ", submit.log)
    assert "Traceback" not in submit.log


def test_app_that_is_not_allowed_is_refused_without_being_imported(federation, tmp_path):
    app, marker = shutil.copytree(FAULT_APP, tmp_path / "app"), tmp_path / "imported"
    with (app / "fault_injection.py").open("a") as file:
        file.write(f"Path({str(marker)!r}).touch()\n")
    submit = federation.submit_run(tmp_path / "run", {}, "--app", app)
    assert submit.wait() == 1
    assert f"allowed-apps={run_deploy('digest', app).stdout.strip()}" in submit.log
    assert not marker.exists()


@pytest.mark.slow
def test_nodes_that_raise_or_send_nan_are_excluded_from_that_round(federation, tmp_path):
    federation.get_marker("lab-a", 1, "raise").touch()
    federation.get_marker("lab-b", 1, "nan").touch()
    log = federation.submit_with_faults(tmp_path, {"num-server-rounds": 2}).wait_for_success()

    assert re.search("Round 1: .*lab-a: .*RuntimeError", log)
    assert "quotes a sample" not in log
    assert "quotes a sample" in federation.processes["lab-a"].log
    assert re.search("Round 1: .*lab-b: .*finite", log)
    rows = read_client_rows(tmp_path)
    assert rows["lab-c", 1]["weight"] == 1
    assert all(rows[name, 2]["weight"] > 0 for name in NAMES)
    assert np.isfinite(RunRecord.load(tmp_path).model.parameters).all()
    # If forked workers drew the same privacy noise, the server could subtract it.
    markers = [federation.get_marker(name, index, "started") for name in NAMES for index in (1, 2)]
    assert len({marker.read_text() for marker in markers}) == 6


@pytest.mark.slow
def test_late_update_joins_the_next_round_and_a_hung_node_is_skipped(federation, tmp_path):
    federation.get_marker("lab-c", 1, "hang").touch()
    federation.get_marker("lab-b", 2, "hang").touch()
    submit = federation.submit_with_faults(
        tmp_path, {"num-server-rounds": 2, "round-deadline": 0.1, "quorum": 2}
    )
    federation.wait_until_training("lab-b", 2)
    federation.get_marker("lab-c", 1, "hang").unlink()
    log = submit.wait_for_success()

    assert re.search("Round 1: .*lab-c: no reply yet to round 1", log)
    assert re.search("Round 2: .*lab-b: no reply yet to round 2", log)
    rows = read_client_rows(tmp_path)
    assert rows["lab-c", 2]["staleness"] == 1
    assert rows["lab-a", 2]["weight"] + rows["lab-c", 2]["weight"] == pytest.approx(1)


def test_killed_server_leaves_no_process_and_finishes_its_run_unattended(federation, tmp_path):
    settings = {"num-server-rounds": 2, "optimizer": "server-adam", "seed": 1}
    federation.get_marker("lab-a", 2, "hang").touch()
    submit = federation.submit_with_faults(tmp_path, settings)
    federation.wait_until_training("lab-a", 2)
    (server := federation.processes["server"]).kill()
    assert submit.wait() == 1
    assert "The server exited during the run" in submit.log
    assert server.descendants
    wait_until(lambda: not any(map(is_alive, server.descendants)), "the workers to exit")

    federation.clear_markers()
    federation.start_server().wait_for_output(f"Run {tmp_path}: ")
    assert_same_as_simulation(tmp_path, settings | {"data": federation.data})
    assert not any(federation.get_marker(name, 1, "started").exists() for name in NAMES)


@pytest.mark.slow
def test_terminated_server_continues_its_run_and_resume_follows_it(federation, tmp_path):
    settings = {"num-server-rounds": 2}
    federation.get_marker("lab-a", 2, "hang").touch()
    federation.submit_with_faults(tmp_path, settings)
    federation.wait_until_training("lab-a", 2)
    federation.processes["server"].terminate()
    federation.start_server()

    other_settings = federation.submit_run(tmp_path, {"seed": 5}, "--resume")
    assert other_settings.wait() == 1
    follower = federation.submit_run(tmp_path, settings, "--resume")
    follower.wait_for_output("Resuming after round 1")
    federation.clear_markers()
    follower.wait_for_success()
    assert_same_as_simulation(tmp_path, settings | {"data": federation.data})


@pytest.mark.slow
def test_stopped_run_stays_stopped_after_a_restart_and_resumes_on_request(federation, tmp_path):
    settings = {"num-server-rounds": 3, "model": "pegasos", "pegasos-mask": 0}
    federation.get_marker("lab-a", 2, "hang").touch()
    submit = federation.submit_with_faults(tmp_path / "run", settings)
    federation.wait_until_training("lab-a", 2)
    second = federation.submit_run(tmp_path / "other", {})
    assert second.wait() == 1
    assert "A run is in progress" in second.log
    assert "Runs stopped: 1" in run_deploy("stop", federation.server.path).stdout
    assert submit.wait() == 1
    wait_until(lambda: load_last_run(federation.server).state == "stopped", "the run to stop")

    federation.processes["server"].terminate()
    federation.clear_markers()
    federation.start_server()
    assert "Runs in progress: 0" in run_deploy("status", federation.server.path).stdout
    federation.submit_run(tmp_path / "run", {}, "--resume").wait_for_success()
    assert_same_as_simulation(tmp_path / "run", settings | {"data": federation.data})


@pytest.mark.slow
def test_node_killed_in_a_round_is_excluded_until_it_rejoins(federation, tmp_path):
    federation.get_marker("lab-b", 1, "hang").touch()
    federation.get_marker("lab-a", 2, "hang").touch()
    submit = federation.submit_with_faults(tmp_path, {"num-server-rounds": 3})
    federation.wait_until_training("lab-b", 1)
    (node := federation.processes["lab-b"]).kill()
    wait_until(lambda: not any(map(is_alive, node.descendants)), "the workers to exit")
    federation.wait_until_training("lab-a", 2)
    federation.start_node("lab-b")
    federation.wait_for_nodes()
    federation.clear_markers()
    log = submit.wait_for_success()

    assert re.search("Round 1: .*lab-b: ", log)
    assert re.search("Round 2: .*lab-b: not connected", log)
    assert re.search("lab-b .*joined", log)
    assert read_client_counts(tmp_path) == [2, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["terminate", "kill"])
def test_restarting_a_hung_node_ends_the_round(federation, tmp_path, method):
    federation.get_marker("lab-b", 1, "hang").touch()
    submit = federation.submit_with_faults(tmp_path, {"num-server-rounds": 2, "quorum": 3})
    federation.wait_until_training("lab-b", 1)
    getattr(federation.processes["lab-b"], method)()
    federation.start_node("lab-b")
    assert re.search("Round 1: .*lab-b: ", submit.wait_for_success())
    assert read_client_counts(tmp_path) == [0, 3]


@pytest.mark.slow
def test_each_node_uses_its_own_link_backend_and_columns(tmp_path):
    links = [f"[[link]]\ndepolarizing = 0.{index + 1}\ncopies = 300\n" for index in range(3)]
    (tmp_path / "all.toml").write_text("".join(links))
    backends = ["exact", "aer", "exact"]
    settings = {"num-server-rounds": 2, "local-steps": 2}
    reader = {"label-column": "organism"}
    with Federation(tmp_path) as federation:
        for name, link, backend in zip(NAMES, links, backends, strict=True):
            (link_file := tmp_path / f"{name}.toml").write_text(link)
            data = federation.data / f"{name}.csv"
            data.write_text(data.read_text().replace("label", "organism"))
            federation.start_node(name, {"links": link_file, "backend": backend} | reader)
        federation.start_server()
        federation.submit_run(tmp_path / "run", settings).wait_for_success()
    overrides = {"links": tmp_path / "all.toml", "backend": ",".join(backends)}
    assert_same_as_simulation(
        tmp_path / "run", settings | overrides | reader | {"data": federation.data}, has_shots=True
    )
