"""Worker processes for a batch of runs: local ones, or those of a Ray cluster."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
from joblib import Parallel, delayed, parallel_config

from flwr_faaa.errors import InputError
from flwr_faaa.gc_tuning import tune_garbage_collector

type ParallelMap = Callable[[Callable[..., Any], Iterable[tuple]], Iterator[Any]]
"""Calls a function with each tuple of arguments, and yields the results as they finish."""


@contextmanager
def start_local_workers(job_count: int, code_digest: str) -> Iterator[ParallelMap]:
    """Up to `job_count` processes, or one per core for -1, which end when this one does.

    joblib reuses idle workers only if `code_digest`, `sys.path` and the directory are equal.
    """

    def map_unordered(function: Callable[..., Any], arguments: Iterable[tuple]) -> Iterator[Any]:
        parallel = Parallel(job_count, return_as="generator_unordered", batch_size=1)
        return parallel(delayed(function)(*each) for each in arguments)

    environment = (os.getpid(), code_digest, tuple(sys.path), str(Path.cwd()))
    with parallel_config(
        "loky", inner_max_num_threads=1, initializer=_init_worker, initargs=environment
    ):
        yield map_unordered


@contextmanager
def connect_ray_workers(address: str, plugin_paths: Sequence[Path]) -> Iterator[ParallelMap]:
    """The workers of the Ray cluster at `address`, which get the modules in `plugin_paths`."""
    if find_spec("ray") is None:
        raise InputError(
            f"ray-address needs Ray, which is not installed for Python {sys.version.split()[0]}. "
            "Ray has no build past Python 3.14: install flwr-faaa there."
        )
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray

    modules = [str(entry) for path in plugin_paths for entry in _list_modules(path)]
    try:
        ray.init(
            address=address,
            runtime_env={"py_modules": modules} if modules else None,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except (ConnectionError, ValueError) as error:
        raise InputError(f"There is no Ray cluster at {address}: {error}") from None

    # Ray's joblib back end returns nothing until all is done, so a kill would lose every run.
    def map_unordered(function: Callable[..., Any], arguments: Iterable[tuple]) -> Iterator[Any]:
        remote = ray.remote(function)
        return ray.util.as_completed([remote.remote(*each) for each in arguments])

    try:
        yield map_unordered
    finally:
        ray.shutdown()


def _list_modules(directory: Path) -> list[Path]:
    return [*directory.glob("*.py"), *(init.parent for init in directory.glob("*/__init__.py"))]


def _init_worker(parent_pid: int, *_: object) -> None:
    def exit_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_pid)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                threading.Event().wait(0.5)
        os._exit(1)

    tune_garbage_collector()
    threading.Thread(target=exit_with_parent, daemon=True).start()
