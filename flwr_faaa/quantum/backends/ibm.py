"""IBM devices through Qiskit Runtime, within the budgets and without paying twice."""

import hashlib
import logging
import math
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from qiskit import QuantumCircuit, qasm3, transpile
from qiskit_ibm_runtime import RuntimeJobV2, Sampler
from qiskit_ibm_runtime.exceptions import RuntimeInvalidStateError

from flwr_faaa.errors import FaaaError, JobFailedError, RunTimeoutError
from flwr_faaa.quantum.backends.cost import Cost
from flwr_faaa.quantum.backends.ledger import Ledger, LedgerEntry
from flwr_faaa.quantum.backends.noise import remove_dead_gates
from flwr_faaa.quantum.backends.options import BackendOptions
from flwr_faaa.quantum.backends.runtime_client import RuntimeClient, iterate_with_backoff
from flwr_faaa.quantum.backends.sampler import DeviceSampler, Registers, Runner

_MAX_ATTEMPTS = 3
_MAX_JOBS_PER_TAG = 100
_EXECUTION_MARGIN_SECONDS = 10.0
_FAILED_STATUSES = ("ERROR", "CANCELLED")
_TRANSIENT_REASON_PATTERN = re.compile(r"temporar|internal error|try again", re.IGNORECASE)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _JobRequest:
    digest: str
    circuit: QuantumCircuit
    parameter_values: np.ndarray
    shots: int

    @property
    def cost(self) -> Cost:
        return Cost(1, len(self.parameter_values) * self.shots)


class IBMSampler(DeviceSampler):
    """Submits jobs in job mode, which every plan has, after entering each in the ledger.

    Args:
        name: The name of the device.
        options: Gives the shots, the budgets and `job-timeout`.
        seed: Distinguishes this sampler's requests from equal ones of other clients and rounds.
        ledger: The directory of the ledger.
    """

    def __init__(
        self, name: str, options: BackendOptions, seed: np.random.SeedSequence, ledger: Path
    ) -> None:
        self._client = RuntimeClient(name)
        super().__init__(name, options, remove_dead_gates(self._client.device.target))
        self._ledger = Ledger(ledger, options)
        self._job_timeout = options.job_timeout
        self._seed_state = seed.generate_state(4).tolist()
        self._request_indices = count()
        self._pending_jobs: dict[str, str] = {}  # by request digest, the job's id or else its tag

    def _runner(self, source: QuantumCircuit, transpiled: QuantumCircuit) -> Runner:
        # Not the transpiled circuit: a new calibration can change its layout before a resume.
        qasm = qasm3.dumps(transpile(source, basis_gates=["u", "cx"], optimization_level=0))

        def run_batches(batches: list[np.ndarray], shots: int) -> Iterator[Registers]:
            requests = [
                _JobRequest(self._compute_digest(qasm, values, shots), transpiled, values, shots)
                for values in batches
            ]
            try:
                # Every job enters the queue before the first is awaited.
                jobs = [self._get_or_submit_job(request) for request in requests]
                return iter(list(map(self._collect_result, requests, jobs)))
            finally:
                self._log_pending_jobs()

        return run_batches

    def _compute_digest(self, qasm: str, parameter_values: np.ndarray, shots: int) -> str:
        """Covers the request's index, so that a repeated call gets new shots. Ledgers store it."""
        identity = repr((self.name, self._seed_state, next(self._request_indices), qasm, shots))
        return hashlib.sha256(identity.encode() + parameter_values.tobytes()).hexdigest()

    def _get_or_submit_job(self, request: _JobRequest) -> RuntimeJobV2:
        call, service = self._client.call, self._client.service
        entry, job = self._ledger.get_latest_entry(request.digest), None
        if entry and (job_id := entry.job_id):
            job = call(f"Loading job {job_id}", lambda: service.job(job_id))
        elif entry:  # the process ended between the reservation and the storing of the id
            job = self._deduplicate_jobs(entry)
        if job and self._get_status(job) in _FAILED_STATUSES:
            entry, job = None, None
        if job is None:
            self._check_usage_limit()
            entry = entry or self._ledger.reserve_job(request.digest, self.name, request.cost.shots)
            job = self._submit_job(request, entry)
        self._pending_jobs[request.digest] = job.job_id()
        return job

    def _check_usage_limit(self) -> None:
        usage = self._client.call("Reading the account's usage", self._client.service.usage)
        if usage.get("usage_limit_reached"):
            raise JobFailedError(
                f"The IBM account has reached its usage limit, so a job on {self.name} would stay "
                "queued. None was submitted. Resume when the account has QPU time."
            )

    def _submit_job(self, request: _JobRequest, entry: LedgerEntry) -> RuntimeJobV2:
        estimate = request.cost.qpu_seconds
        margin = min(estimate + _EXECUTION_MARGIN_SECONDS, self._ledger.get_remaining_qpu_seconds())
        options = {
            "environment": {"job_tags": [entry.tag]},
            "max_execution_time": math.ceil(estimate + margin),
        }
        attempts = count()

        def submit() -> RuntimeJobV2:
            # A request that failed can still have created its job.
            if next(attempts) and (jobs := self._list_jobs(entry)):
                return jobs[0]
            pub = (request.circuit, request.parameter_values)
            return Sampler(self._client.device, options).run([pub], shots=request.shots)

        self._pending_jobs[request.digest] = f"tagged {entry.tag}, if IBM received it"
        try:
            job = self._client.call(f"Submitting a job to {self.name}", submit)
        except JobFailedError:
            del self._pending_jobs[request.digest]
            raise
        return self._deduplicate_jobs(entry, job) or job

    def _list_jobs(self, entry: LedgerEntry) -> list[RuntimeJobV2]:
        """The jobs with the tag of `entry`, oldest first."""
        return self._client.service.jobs(_MAX_JOBS_PER_TAG, job_tags=[entry.tag], descending=False)

    def _deduplicate_jobs(
        self, entry: LedgerEntry, submitted: RuntimeJobV2 | None = None
    ) -> RuntimeJobV2 | None:
        """Keep one job of `entry` and cancel the rest: Runtime repeats a POST after HTTP 5xx."""
        listed = self._client.call(f"Listing jobs on {self.name}", lambda: self._list_jobs(entry))
        jobs = {job.job_id(): job for job in [*listed, submitted] if job}
        if not jobs:
            return None
        # The oldest job is the furthest ahead in the queue.
        usable = [j for j in jobs.values() if self._get_status(j) not in _FAILED_STATUSES]
        kept, *duplicates = usable or [next(iter(jobs.values()))]
        for duplicate in duplicates:
            self._cancel_duplicate(entry, duplicate)
        self._ledger.record_job_id(entry, kept.job_id())
        return kept

    def _cancel_duplicate(self, entry: LedgerEntry, job: RuntimeJobV2) -> None:
        def cancel() -> str:
            try:
                job.cancel()
            except RuntimeInvalidStateError:
                self._ledger.record_duplicate(entry, job.job_id())
                return "had already run, and counts against the budgets"
            return "was cancelled"

        outcome = self._client.call(f"Cancelling the duplicate job {job.job_id()}", cancel)
        logger.warning("The duplicate job %s on %s %s.", job.job_id(), self.name, outcome)

    def _collect_result(
        self, request: _JobRequest, job: RuntimeJobV2, attempt: int = 1
    ) -> Registers:
        status = self._wait_for_final_status(job)
        del self._pending_jobs[request.digest]
        with suppress(FaaaError):  # the ledger then keeps the estimate
            if seconds := self._client.call("Reading a job's usage", job.usage, timeout=0):
                self._ledger.record_usage(job.job_id(), seconds)
        try:
            action = f"Job {job.job_id()} on {self.name}"
            return self._client.call(action, lambda: dict(job.result()[0].data))
        except JobFailedError as error:
            is_transient = status == "ERROR" and _TRANSIENT_REASON_PATTERN.search(str(error))
            if attempt == _MAX_ATTEMPTS or not is_transient:
                raise
            logger.warning("%s Submitting it again.", error)
        return self._collect_result(request, self._get_or_submit_job(request), attempt + 1)

    def _wait_for_final_status(self, job: RuntimeJobV2) -> str:
        deadline = time.monotonic() + self._job_timeout
        for _ in iterate_with_backoff(self._job_timeout):
            # The job is already paid for, so an outage is tolerated for as long as the queue is.
            status = self._get_status(job, timeout=max(0.0, deadline - time.monotonic()))
            if status in job.JOB_FINAL_STATES:
                return status
        raise RunTimeoutError(
            f"Job {job.job_id()} on {self.name} is still {status.lower()} after job-timeout = "
            f"{self._job_timeout:g} s. Resume the run to keep waiting for it."
        )

    def _get_status(self, job: RuntimeJobV2, timeout: float | None = None) -> str:
        return self._client.call(f"Reading the status of job {job.job_id()}", job.status, timeout)

    def _log_pending_jobs(self) -> None:
        if self._pending_jobs:
            logger.warning(
                "These jobs remain queued on %s, and IBM bills them when they run: %s. Resume the "
                "run to collect their results, or cancel them in IBM's console.",
                self.name,
                ", ".join(self._pending_jobs.values()),
            )
            self._pending_jobs.clear()
