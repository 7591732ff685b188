"""Whole runs on an `ibm_` back end, with the real Runtime client and a mock of the REST API."""

import signal
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from backends.ibm_service import (
    ACCOUNT_ID,
    CANCELLED,
    COMPLETED,
    DEVICE,
    QUEUED,
    TOKEN,
    IBMService,
    make_failure,
    read_ledger_totals,
    start_service,  # noqa: F401 (a fixture)
)

from flwr_faaa.config.toml_files import read_toml
from flwr_faaa.errors import InputError, JobFailedError, RunTimeoutError
from flwr_faaa.experiment import simulate

JOB_COUNT = 2 * 2 * 2  # clients, rounds, SPSA's evaluations
SHOTS_PER_JOB = 4 * 64  # rows, shots
SETTINGS = {
    "backend": DEVICE,
    "shots": 64,
    "shot-budget": JOB_COUNT * SHOTS_PER_JOB,
    "k": 1,
    "depth": 0,
    "optimizer": "spsa",
    "local-steps": 1,
    "num-clients": 2,
    "rows-per-client": 4,
    "num-server-rounds": 2,
}
RESUME = {"resume": True, "shot-budget": 10**6}


@pytest.fixture(scope="module")
def expected_parameters(tmp_path_factory):
    """The model of a run without faults."""
    with IBMService() as service, pytest.MonkeyPatch.context() as patch:
        for name, value in service.get_environment().items():
            patch.setenv(name, value)
        return simulate(SETTINGS, out=tmp_path_factory.mktemp("reference")).model.parameters


@pytest.fixture
def run(tmp_path, expected_parameters):
    """Runs to completion, and checks that no fault has changed the model."""

    def run_and_compare(overrides=None):
        record = simulate(SETTINGS | (overrides or {}), out=tmp_path)
        assert not record.summary["left-out"]
        np.testing.assert_equal(record.model.parameters, expected_parameters)

    return run_and_compare


def test_run_costs_its_estimate_and_stores_no_credential(run, service, tmp_path):
    run()
    assert read_ledger_totals(tmp_path / "ledger") == (JOB_COUNT, SETTINGS["shot-budget"])
    assert [job.payload["cost"] for job in service.jobs] == [15] * JOB_COUNT
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert TOKEN.encode() not in stored
    assert ACCOUNT_ID.encode() not in stored


@pytest.mark.parametrize(
    "overrides",
    [{"optimizer": "auto"}, {"optimizer": "server-adam"}, {"optimizer": "adam", "local-steps": 2}],
)
def test_estimate_equals_what_the_run_submits(tmp_path, overrides):
    settings = SETTINGS | {"num-server-rounds": 1} | overrides
    with pytest.raises(InputError) as caught:
        simulate(settings | {"shot-budget": 0}, out=tmp_path)
    simulate(settings | {"shot-budget": 10**6}, out=tmp_path)
    job_count, shot_count = read_ledger_totals(tmp_path / "ledger")
    assert f"needs {job_count} jobs, {shot_count:,} shots" in str(caught.value)


def test_default_run_is_refused_with_its_qpu_time(service, tmp_path):
    with pytest.raises(InputError, match=r"hours of QPU time .* qpu-budget is 600"):
        simulate({"backend": DEVICE, "shot-budget": 10**12}, out=tmp_path)
    assert not service.jobs


def test_hardware_example_fits_the_default_qpu_budget(tmp_path):
    values = read_toml(Path(__file__).parents[2] / "examples" / "ibm-hardware" / "hardware.toml")
    expected = r"100 jobs, 1,056,000 shots and about 9\.5 minutes .* Set shot-budget=1056000 to"
    with pytest.raises(InputError, match=expected):
        simulate(values | {"backend": DEVICE}, out=tmp_path)


def test_run_over_shot_budget_submits_nothing(run, service):
    with pytest.raises(InputError, match=f"shot-budget={SETTINGS['shot-budget']}"):
        run({"shot-budget": SETTINGS["shot-budget"] - 1})
    assert not service.jobs


def test_rate_limit_does_not_drop_the_round(run, service):
    service.errors = {("GET jobs/ID", 2): 429, ("POST jobs", 7): 429}
    run()
    assert len(service.jobs) == JOB_COUNT


def test_lost_checkpoint_is_rebuilt_from_existing_jobs(run, service, tmp_path):
    run()
    (tmp_path / "checkpoint.json").unlink()
    run({"resume": True})
    assert len(service.jobs) == JOB_COUNT


def test_duplicates_after_gateway_timeouts_are_cancelled(run, service):
    service.lost_responses = {("POST jobs", 0): 504, ("POST jobs", 1): 504}
    service.job_states = {1: QUEUED, 2: QUEUED}
    run()
    assert [job.state for job in service.jobs[:3]] == [COMPLETED, CANCELLED, CANCELLED]
    assert len(service.jobs) == JOB_COUNT + 2


def test_interrupt_names_the_queued_job_and_resume_collects_it(run, service, caplog, request):
    def interrupt_on_second_poll(job):
        if job.state == QUEUED and next(polls) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    polls = iter(range(10**6))
    service.job_states = {1: QUEUED}
    service.callbacks["GET jobs/ID"].append(interrupt_on_second_poll)
    # A shell starts a background job with SIGINT ignored.
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run()
    assert f"remain queued on {DEVICE}, and IBM bills them when they run: job-1." in caplog.text
    service.jobs[1].state = COMPLETED
    run({"resume": True})
    assert len(service.jobs) == JOB_COUNT


def test_failed_job_stops_the_run_and_resume_submits_only_that_job_again(run, service):
    service.job_states = {7: make_failure("Circuit too large")}
    with pytest.raises(JobFailedError, match="Error code 1520; Circuit too large"):
        run()
    run(RESUME)
    assert len(service.jobs) == JOB_COUNT + 1


def test_run_whose_jobs_all_fail_stops_in_its_first_round(run, service):
    service.default_state = make_failure("Device offline")
    with pytest.raises(JobFailedError, match="Device offline"):
        run()
    assert len(service.jobs) <= SETTINGS["num-clients"]
    service.default_state = COMPLETED
    run(RESUME)


def test_rejected_submissions_stop_the_run_and_spend_no_budget(run, service):
    service.errors = {("POST jobs", index): 403 for index in range(JOB_COUNT)}
    with pytest.raises(JobFailedError, match="has no quota left") as caught:
        run()
    assert ACCOUNT_ID not in str(caught.value)
    service.errors = {}
    run({"resume": True})


def test_usage_limit_stops_the_run_before_any_job(run, service):
    service.is_usage_limit_reached = True
    with pytest.raises(JobFailedError, match="usage limit"):
        run()
    assert not service.jobs
    service.is_usage_limit_reached = False
    run({"resume": True})


def test_spent_qpu_budget_stops_the_run_until_it_is_raised(run, service):
    service.qpu_seconds_per_job = 10
    with pytest.raises(JobFailedError, match="Raise qpu-budget and resume"):
        run({"qpu-budget": 50})
    assert len(service.jobs) == 5
    run({"resume": True, "qpu-budget": 120})
    assert len(service.jobs) == JOB_COUNT


def test_job_timeout_stops_the_run_and_resume_collects_the_job(run, service):
    service.job_states = {4: QUEUED}
    with pytest.raises(RunTimeoutError, match=r"job-4 .* after job-timeout"):
        run({"job-timeout": 0.5})
    service.jobs[4].state = COMPLETED
    run({"resume": True, "job-timeout": 60})
    assert len(service.jobs) == JOB_COUNT
