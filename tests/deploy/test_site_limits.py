"""A real node's limits on privacy loss and on paid work, across runs and restarts."""

import shutil

import pytest
from backends.ibm_service import COMPLETED, DEVICE, QUEUED, IBMService
from deploy.harness import Federation
from processes import wait_until

from flwr_faaa.results.record import RunRecord

pytestmark = pytest.mark.xdist_group("deploy-limits")

ONE_SITE = {"num-clients": 1, "num-server-rounds": 1}


def test_node_enforces_its_epsilon_caps_for_each_run_and_across_restarts(tmp_path):
    caps = {"max-epsilon": 4, "max-total-epsilon": 5}
    private = ONE_SITE | {"classes": "human,worm"}

    def assert_refused(settings, reason):
        submit = federation.submit_run(tmp_path / "refused", settings)
        assert submit.wait() == 1
        assert reason in submit.log

    with Federation(tmp_path) as federation:
        node = federation.start_node("lab-a", caps)
        federation.start_server()
        node.wait_for_output("SuperNode ID")
        assert_refused(ONE_SITE, "admits only private runs")
        assert_refused(private | {"dp-epsilon": 8}, "above its max-epsilon = 4")
        assert all(
            "content" not in e for e in federation.read_audit_log("lab-a") if e["event"] == "sent"
        )

        federation.submit_run(tmp_path / "run", private | {"dp-epsilon": 4}).wait_for_success()
        assert 0 < RunRecord.load(tmp_path / "run").summary["dp-epsilon-spent"] <= 4
        node.terminate()
        federation.start_node("lab-a", caps)
        assert_refused(private | {"dp-epsilon": 4}, "above its max-total-epsilon = 5")


@pytest.mark.slow
def test_paid_node_collects_its_queued_job_and_keeps_a_ledger_for_each_run(tmp_path, monkeypatch):
    settings = ONE_SITE | {"optimizer": "spsa", "local-steps": 1, "batch-size": 4, "shots": 10}
    paid, output_directory = {"backend": DEVICE, "shot-budget": 80}, tmp_path / "run"
    with IBMService() as service, Federation(tmp_path) as federation:
        for name, value in service.get_environment().items():
            monkeypatch.setenv(name, value)
        service.job_states = {1: QUEUED}
        node = federation.start_node("lab-a", paid)
        federation.start_server()
        submit = federation.submit_run(output_directory, settings)
        wait_until(lambda: len(service.jobs) == 2 or submit.popen.poll(), "the second job")
        poll_count = service.request_counts["GET jobs/ID"]
        wait_until(lambda: service.request_counts["GET jobs/ID"] > poll_count + 2, "its polling")
        node.terminate()
        assert "remain queued" in node.log
        assert "job-1" in node.log
        assert submit.wait() == 1
        assert "Round 1 is unfinished" in submit.log

        service.jobs[1].state = COMPLETED
        federation.start_node("lab-a", paid)
        federation.submit_run(output_directory, {"num-clients": 1}, "--resume").wait_for_success()
        assert len(service.jobs) == 2

        shutil.rmtree(output_directory)
        federation.submit_run(output_directory, settings).wait_for_success()
        assert len(service.jobs) == 4
