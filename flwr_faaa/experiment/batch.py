"""Parallel runs, each stored as it finishes, so that a killed batch loses no finished run."""

import gc
import hashlib
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from flwr_faaa.app.components import Components, compute_plugin_digests
from flwr_faaa.app.server import run_in_process
from flwr_faaa.app.settings import Settings
from flwr_faaa.channel.topology import load_topology
from flwr_faaa.data import create_dataset
from flwr_faaa.errors import FaaaError, InputError
from flwr_faaa.experiment.run_results import RunResult, migrate_result, summarize_record
from flwr_faaa.experiment.workers import connect_ray_workers, start_local_workers
from flwr_faaa.files import compute_json_digest, read_json, write_json
from flwr_faaa.results.metrics import CPU_SECONDS
from flwr_faaa.results.provenance import get_dependency_versions

FORMAT = 2

type Progress = Callable[[int, int], object]

_WARM_UP_SETTINGS = {"num-server-rounds": 1, "local-steps": 1, "num-clients": 2}


def run_batch(
    runs: Sequence[Settings],
    directory: Path,
    *,
    jobs: int = -1,
    ray_address: str = "",
    plugin_paths: Sequence[Path] = (),
    progress: Progress | None = None,
) -> list[RunResult]:
    """Each run's result, computed unless `directory` has it. Failed runs are tried again.

    Args:
        runs: The settings of each run.
        directory: Results go into its subdirectory `outcomes`.
        jobs: Local worker processes; -1 is one per core.
        ray_address: A Ray cluster to use instead.
        plugin_paths: Directories of modules that the workers need.
        progress: Called with the numbers of finished and of all runs.
    """
    sys.path.extend(str(path) for path in plugin_paths if str(path) not in sys.path)
    digests = [compute_plugin_digests(settings, Components()) for settings in runs]
    if any("python:__main__:" in name for each in digests for name in each):
        raise InputError("Workers cannot import a plugin from __main__; move it into a module.")
    (result_directory := directory / "outcomes").mkdir(parents=True, exist_ok=True)
    paths = [result_directory / f"{key}.json" for key in map(compute_run_key, runs, digests)]
    results = {path: migrate_result(read_json(path, FORMAT)) for path in paths if path.exists()}
    missing = {
        p: (p, *run) for p, *run in zip(paths, runs, digests, strict=True) if p not in results
    }
    total = len(results) + len(missing)
    if progress:
        progress(len(results), total)
    if missing:
        if ray_address:
            workers = connect_ray_workers(ray_address, plugin_paths)
        else:
            workers = start_local_workers(
                jobs, str(sorted({d for e in digests for d in e.values()}))
            )
        with workers as map_unordered:
            for path, result in map_unordered(_execute_run, missing.values()):
                if "error" not in result:
                    write_json(path, {"format": FORMAT} | result)
                results[path] = result
                if progress:
                    progress(len(results), total)
    return [results[path] for path in paths]


def compute_run_key(settings: Settings, plugin_digests: dict[str, str]) -> str:
    """A digest of the release, the settings and the content of all that they name."""
    key: dict[str, Any] = {
        "version": get_dependency_versions()["flwr-faaa"],
        "settings": settings.to_flat(),
        "plugins": plugin_digests,
    }
    try:
        key["links"] = load_topology(settings.channel).compute_digest()
        key["data"] = create_dataset(settings.data).compute_digest()
        if settings.model.circuit:
            content = Path(settings.model.circuit).expanduser().read_bytes()
            key["circuit"] = hashlib.sha256(content).hexdigest()
    except (InputError, OSError):
        key["is-unreadable"] = "true"  # the run itself fails, and says why
    return compute_json_digest(key)[:24]


def _execute_run(
    path: Path, settings: Settings, plugin_digests: dict[str, str]
) -> tuple[Path, RunResult]:
    timestamps: list[float] = []

    def record_cpu_time(*_: int) -> None:
        timestamps.append(time.process_time())

    try:
        if compute_plugin_digests(settings, Components()) != plugin_digests:
            raise InputError(f"A worker has different code for {', '.join(plugin_digests)}.")
        _warm_up_process()
        record_cpu_time()
        record = run_in_process(settings, on_round=record_cpu_time)
    except Exception as error:  # one failed run must not end the others
        return path, {"error": str(error) if isinstance(error, FaaaError) else repr(error)}
    gc.collect(1)  # each QuantumCircuit is a reference cycle, and workers seldom collect
    return path, summarize_record(record) | {CPU_SECONDS: timestamps[-1] - timestamps[0]}


@cache
def _warm_up_process() -> None:
    """Load the modules and kernels, which would otherwise count as the first run's CPU time."""
    run_in_process(Settings.from_flat(_WARM_UP_SETTINGS))
