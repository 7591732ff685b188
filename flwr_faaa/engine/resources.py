"""The host's memory and cores."""

import hashlib
import os
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import cache
from pathlib import Path

import numpy as np

from flwr_faaa.errors import InputError

MAX_SNAPSHOT_BYTES = 128 << 20

_MEMORY_CHECK_THRESHOLD_BYTES = 64 << 20


@cache
def get_memory_limit() -> int:
    """The bytes of memory that this machine, or this container, has."""
    import psutil

    physical = psutil.virtual_memory().total
    cgroup_file = Path("/sys/fs/cgroup/memory.max")
    cgroup_limit = cgroup_file.read_text().strip() if cgroup_file.exists() else ""
    return min(physical, int(cgroup_limit)) if cgroup_limit.isdigit() else physical


def format_size(byte_count: int) -> str:
    """`byte_count` in GiB, even where it exceeds the range of a float."""
    return f"{Decimal(byte_count) / (1 << 30):.4g} GiB"


def require_memory(byte_count: int, purpose: str) -> None:
    """Raise `InputError`, in a sentence whose subject is `purpose`, if the host has less memory."""
    if byte_count > _MEMORY_CHECK_THRESHOLD_BYTES and byte_count > get_memory_limit():
        raise InputError(
            f"{purpose} would need {format_size(byte_count)} of memory; "
            f"this machine has {format_size(get_memory_limit())}."
        )


def take_snapshot(inputs: np.ndarray) -> tuple[np.ndarray, int | None]:
    """A copy for a pullback to read; or, where that is too large, the array and its checksum."""
    if inputs.nbytes <= MAX_SNAPSHOT_BYTES:
        return inputs.copy(), None
    return inputs, zlib.crc32(inputs.data)


def require_unchanged(inputs: np.ndarray, checksum: int | None) -> None:
    """Raise `InputError` if the result of `take_snapshot` was modified."""
    if checksum is not None and zlib.crc32(inputs.data) != checksum:
        raise InputError("The inputs were changed in place between `vjp` and its pullback.")


@cache
def hash_sources(directory: Path) -> str:
    """A key for compiled kernels: their modules in `directory`, and the formats that they read."""
    formats = [Path(__file__).with_name("ir") / f"{name}.py" for name in ("tape", "program")]
    paths = [*sorted(directory.glob("*.py")), *formats]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]


def get_thread_count() -> int:
    """The usable cores, or OMP_NUM_THREADS if lower: Ray and joblib set it in their workers."""
    core_count = _count_cores(os.getpid())
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return max(1, min(core_count, int(limit))) if limit.isdigit() else core_count


@cache
def _count_cores(_process_id: int) -> int:
    import joblib

    return joblib.cpu_count()


@cache
def _get_thread_pool(_process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="flwr-faaa-engine")


def run_in_threads[Job](
    run_job: Callable[[Job], bool], jobs: Sequence[Job], thread_count: int
) -> bool:
    """Run the jobs on this thread and up to `thread_count` − 1 others. True if all succeed."""
    queue, pool = iter(jobs), _get_thread_pool(os.getpid())

    def drain_queue() -> bool:
        return all(map(run_job, queue))

    futures = [pool.submit(drain_queue) for _ in range(min(thread_count, len(jobs)) - 1)]
    try:
        succeeded = drain_queue()
    finally:
        for _ in queue:  # after an interrupt, leave the other threads nothing to start
            pass
        results = [future.cancel() or future.result() for future in futures]
    return succeeded and all(results)
