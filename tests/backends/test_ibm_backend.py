"""The sampler of `ibm_` back ends, with the real Runtime client and a mock of the REST API."""

import sqlite3
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from backends.circuits import (
    add_measurements,
    compute_probabilities,
    compute_shot_tolerance,
    create_asymmetric_circuit,
    create_network,
    draw_rows,
    sample_frequencies,
)
from backends.ibm_service import (
    ACCOUNT_ID,
    CANCELLED,
    COMPLETED,
    DEVICE,
    QUEUED,
    TOKEN,
    make_failure,
    read_ledger_totals,
    start_service,  # noqa: F401 (a fixture)
)

from flwr_faaa.errors import InputError, JobFailedError, RunTimeoutError
from flwr_faaa.quantum.backends import (
    BackendOptions,
    Cost,
    check_backend,
    check_budget,
    cost,
    estimate_cost,
    open_sampler,
    runtime_client,
)
from flwr_faaa.quantum.backends.ledger import Ledger

ROWS = draw_rows(create_asymmetric_circuit(), 3)


@pytest.fixture
def run_calls(tmp_path):
    """Opens a sampler and calls it with a newly built circuit, as a new process would."""

    def run(call_count=1, seed=0, **overrides):
        options = BackendOptions(**{"shots": 100, "shot_budget": 10**6} | overrides)
        sampler = open_sampler(DEVICE, options, np.random.SeedSequence(seed), tmp_path)
        return np.array(
            [
                sample_frequencies(sampler, add_measurements(create_asymmetric_circuit()), ROWS)
                for _ in range(call_count)
            ]
        )

    return run


def test_jobs_split_at_the_limit_match_exact_probabilities_and_the_estimate(
    run_calls, service, monkeypatch, tmp_path
):
    monkeypatch.setattr(cost, "MAX_EXECUTIONS", 4000)
    frequencies = run_calls(shots=2000)[0]
    np.testing.assert_allclose(
        frequencies,
        compute_probabilities(create_asymmetric_circuit(), ROWS),
        atol=compute_shot_tolerance(2000),
    )
    estimate = estimate_cost(DEVICE, BackendOptions(shots=2000), 1, len(ROWS))
    assert read_ledger_totals(tmp_path) == (estimate.jobs, estimate.shots) == (2, 6000)
    assert len(service.jobs) == 2


def test_budget_error_states_qpu_time_and_every_exceeded_budget():
    default_run = Cost(jobs=4050, shots=414_720_000)
    with pytest.raises(InputError, match=r"42\.6 hours .* shot-budget=414720000 and qpu-budget="):
        check_budget(DEVICE, BackendOptions(), default_run)
    with pytest.raises(InputError, match=r"qpu-budget is 600\. Set qpu-budget=153252 to"):
        check_budget(DEVICE, BackendOptions(shot_budget=414_720_000), default_run)


def test_shot_budget_spans_clients_and_rounds(run_calls, service):
    with pytest.raises(JobFailedError, match="needs 300 shots"):
        run_calls(shot_budget=0)
    run_calls(call_count=2, seed=0, shot_budget=899)
    with pytest.raises(JobFailedError, match="600 of the shot-budget of 899"):
        run_calls(seed=1, shot_budget=899)
    assert len(service.jobs) == 2


def test_qpu_budget_counts_reported_usage_and_bounds_max_execution_time(run_calls, service):
    service.qpu_seconds_per_job = 9  # the estimate is 2.1 s
    with pytest.raises(JobFailedError, match="27 of the qpu-budget of 25"):
        run_calls(call_count=4, qpu_budget=25)
    assert [job.payload["cost"] for job in service.jobs] == [15, 15, 7]


def test_repeated_requests_reuse_their_jobs(run_calls, service):
    first = run_calls(call_count=2)
    second = run_calls(call_count=3, shot_budget=900)
    np.testing.assert_array_equal(second[:2], first)
    assert len(service.jobs) == 3


def test_rebuilt_network_collects_its_gradient_without_a_new_job(service, tmp_path):
    def compute_gradient():
        options = BackendOptions(shots=50, shot_budget=10_000)
        sampler = open_sampler(DEVICE, options, np.random.SeedSequence(0), tmp_path)
        return create_network(sampler).backward([[0.7, 2.1]], [0.4, -1.1, 2.0])[1]

    gradient, job_count = compute_gradient(), len(service.jobs)
    np.testing.assert_array_equal(compute_gradient(), gradient)
    assert len(service.jobs) == job_count > 0


def test_ledger_without_usage_table_keeps_its_jobs_and_spending(run_calls, service, tmp_path):
    run_calls()
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite")) as database:
        database.executescript("DROP TABLE usage; DROP INDEX jobs_by_request")  # as in 0.1.0
    with pytest.raises(JobFailedError, match="2 of the qpu-budget of 4"):
        run_calls(call_count=2, qpu_budget=4)
    assert len(service.jobs) == 1


def test_job_without_a_stored_id_is_found_by_its_tag(run_calls, service, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "record_job_id", interrupt)
        run_calls()
    run_calls(shot_budget=300)
    assert len(service.jobs) == 1


@pytest.mark.parametrize(
    "route",
    [
        "GET backends",
        "GET backends/ID/configuration",
        "GET backends/ID/properties",
        "GET backends/ID/status",
        "GET instances/usage",
        "POST jobs",
        "GET jobs",
        "GET jobs/ID",
        "GET jobs/ID/metrics",
        "GET jobs/ID/results",
    ],
)
def test_rate_limit_on_any_route_is_retried_without_a_second_job(run_calls, service, route):
    service.errors = {(route, index): 429 for index in range(3)}
    run_calls(shot_budget=300)
    assert service.request_counts[route] > 0
    assert len(service.jobs) == 1


def test_lost_response_to_a_submission_creates_no_second_job(run_calls, service):
    service.lost_responses = {("POST jobs", 0): 408}
    run_calls()
    assert len(service.jobs) == 1


def test_persistent_rate_limit_raises_timeout_error(run_calls, service, monkeypatch):
    monkeypatch.setattr(runtime_client, "RETRY_TIMEOUT_SECONDS", 0.05)
    service.errors = {("POST jobs", index): 429 for index in range(100)}
    with pytest.raises(RunTimeoutError, match=r"Submitting a job .* s: 429"):
        run_calls()


def test_duplicate_that_already_ran_counts_against_the_budget(run_calls, service, tmp_path):
    service.lost_responses = {("POST jobs", 0): 504}
    run_calls()
    assert read_ledger_totals(tmp_path) == (len(service.jobs), 600) == (2, 600)


def test_temporary_job_failure_is_resubmitted_at_most_twice(run_calls, service):
    service.job_states = dict.fromkeys(range(4), make_failure("Temporary Internal Error"))
    with pytest.raises(JobFailedError, match="Temporary Internal Error"):
        run_calls()
    assert len(service.jobs) == 3
    run_calls()
    assert len(service.jobs) == 5


def test_cancelled_job_is_resubmitted_only_on_the_next_attempt(run_calls, service, tmp_path):
    service.job_states = {0: CANCELLED}
    with pytest.raises(JobFailedError, match="cancelled"):
        run_calls()
    run_calls()
    assert read_ledger_totals(tmp_path) == (len(service.jobs), 600) == (2, 600)


def test_job_timeout_names_the_queued_job_which_is_collected_later(run_calls, service, caplog):
    service.job_states = {0: QUEUED}
    with pytest.raises(RunTimeoutError, match=r"job-0 .* still queued after job-timeout = 0\.1 s"):
        run_calls(job_timeout=0.1)
    assert "remain queued" in caplog.text
    service.jobs[0].state = COMPLETED
    run_calls()
    assert len(service.jobs) == 1


def test_rejection_keeps_its_reason_and_omits_the_account(run_calls, service):
    service.errors = {("POST jobs", 0): 403}
    with pytest.raises(JobFailedError, match="has no quota left") as caught:
        run_calls()
    assert caught.value.__context__ is None
    assert ACCOUNT_ID not in "".join(traceback.format_exception(caught.value))


def test_runtime_warning_omits_the_account(run_calls, service, caplog, recwarn):
    def reach_limit_after_first_check(_):
        service.is_usage_limit_reached = service.request_counts["GET instances/usage"] > 1

    service.callbacks["GET instances/usage"].append(reach_limit_after_first_check)
    run_calls()
    output = caplog.text + "".join(str(warning.message) for warning in recwarn)
    assert "no more time available" in output
    assert ACCOUNT_ID not in output
    assert TOKEN not in output


def test_check_reports_unknown_device_and_qubit_count_without_a_job(service):
    check_backend(DEVICE, BackendOptions(), 5)
    with pytest.raises(InputError, match=f"Choose from: {DEVICE}"):
        check_backend("ibm_unknown", BackendOptions(), 5)
    with pytest.raises(InputError, match=f"6 qubits and {DEVICE} has 5"):
        check_backend(DEVICE, BackendOptions(), 6)
    assert not service.jobs


def test_concurrent_reservations_never_exceed_the_budget(tmp_path):
    ledger = Ledger(tmp_path, BackendOptions(shot_budget=250))
    with ThreadPoolExecutor(4) as pool:  # each reservation opens its own connection
        futures = [pool.submit(ledger.reserve_job, str(index), DEVICE, 10) for index in range(60)]
    errors = [future.exception() for future in futures if future.exception()]
    assert [type(error) for error in errors] == [JobFailedError] * 35
    assert read_ledger_totals(tmp_path) == (25, 250)
