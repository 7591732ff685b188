"""The record of paid jobs: what was spent, and which job answers which request."""

import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flwr_faaa.errors import JobFailedError
from flwr_faaa.quantum.backends.cost import Cost
from flwr_faaa.quantum.backends.options import BackendOptions

# A job without a row in `usage` counts with its estimate.
_SCHEMA = (
    """CREATE TABLE IF NOT EXISTS jobs
    (tag TEXT PRIMARY KEY, request TEXT, backend TEXT, shots INTEGER, job_id TEXT)""",
    "CREATE TABLE IF NOT EXISTS usage (job_id TEXT PRIMARY KEY, qpu_seconds REAL)",
    "CREATE INDEX IF NOT EXISTS jobs_by_request ON jobs (request)",
)
_TOTALS_QUERY = """SELECT TOTAL(shots), TOTAL(qpu_seconds),
    TOTAL(qpu_seconds IS NULL), TOTAL(shots * (qpu_seconds IS NULL))
    FROM jobs LEFT JOIN usage USING (job_id)"""
_ROUNDING_TOLERANCE_SECONDS = 1e-6


@dataclass(frozen=True)
class LedgerEntry:
    """The reservation for one job, which carries `tag`. `job_id` is None until it is submitted."""

    tag: str
    job_id: str | None = None


class Ledger:
    """A SQLite file that any number of processes may share. It holds no data and no credential.

    Args:
        directory: The directory of `jobs.sqlite`, created on first use.
        options: Gives `shot-budget` and `qpu-budget`.
    """

    def __init__(self, directory: Path, options: BackendOptions) -> None:
        self._path = directory / "jobs.sqlite"
        self._options = options

    def get_latest_entry(self, request: str) -> LedgerEntry | None:
        """The last entry for the request with this digest."""
        with self._open_transaction() as database:
            query = "SELECT tag, job_id FROM jobs WHERE request = ? ORDER BY rowid DESC"
            row = database.execute(query, (request,)).fetchone()
        return LedgerEntry(*row) if row else None

    def reserve_job(self, request: str, backend: str, shots: int) -> LedgerEntry:
        """Count a job against both budgets before it is submitted, or raise `JobFailedError`."""
        entry, cost = LedgerEntry(f"flwr-faaa-{uuid.uuid4().hex}"), Cost(1, shots)
        with self._open_transaction() as database:
            spent_shots, spent_seconds = _sum_spending(database)
            for key, spent, required, limit in (
                ("shot-budget", spent_shots, shots, self._options.shot_budget),
                ("qpu-budget", spent_seconds, cost.qpu_seconds, self._options.qpu_budget),
            ):
                if spent + required > limit + _ROUNDING_TOLERANCE_SECONDS:
                    raise JobFailedError(
                        f"The next job on {backend} needs {shots:,} shots and about "
                        f"{cost.qpu_seconds:,.0f} s of QPU time, and {spent:,.0f} of the {key} of "
                        f"{limit:,.0f} are spent. Raise {key} and resume."
                    )
            row = (entry.tag, request, backend, shots)
            database.execute("INSERT INTO jobs VALUES (?, ?, ?, ?, NULL)", row)
        return entry

    def get_remaining_qpu_seconds(self) -> float:
        """The part of `qpu-budget` that is neither used nor reserved."""
        with self._open_transaction() as database:
            return max(0.0, self._options.qpu_budget - _sum_spending(database)[1])

    def record_job_id(self, entry: LedgerEntry, job_id: str) -> None:
        """Store the id that the service gave to the job of `entry`."""
        with self._open_transaction() as database:
            database.execute("UPDATE jobs SET job_id = ? WHERE tag = ?", (job_id, entry.tag))

    def record_duplicate(self, entry: LedgerEntry, job_id: str) -> None:
        """Count a copy of the job of `entry` that finished before it could be cancelled."""
        with self._open_transaction() as database:
            database.execute(
                "INSERT OR IGNORE INTO jobs SELECT ?, NULL, backend, shots, ? FROM jobs "
                "WHERE tag = ?",
                (f"{entry.tag}/{job_id}", job_id, entry.tag),
            )

    def record_usage(self, job_id: str, qpu_seconds: float) -> None:
        """Replace a job's estimate with the QPU time that IBM reports."""
        with self._open_transaction() as database:
            database.execute("INSERT OR REPLACE INTO usage VALUES (?, ?)", (job_id, qpu_seconds))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
            # Locking before the first read keeps two processes from reserving the same remainder.
            database.execute("BEGIN IMMEDIATE")
            for statement in _SCHEMA:
                database.execute(statement)
            yield database


def _sum_spending(database: sqlite3.Connection) -> tuple[float, float]:
    """The shots and the QPU seconds of all entries."""
    shots, reported_seconds, *unreported = database.execute(_TOTALS_QUERY).fetchone()
    return shots, reported_seconds + Cost(*unreported).qpu_seconds
