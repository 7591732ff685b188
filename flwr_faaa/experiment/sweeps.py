"""A grid of settings times seeds."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr_faaa.app.migration import DEFAULTS_FORMAT, get_stored_defaults, migrate_settings
from flwr_faaa.app.settings import Settings
from flwr_faaa.channel.topology import load_topology
from flwr_faaa.config.sources import normalize_keys
from flwr_faaa.data.options import DataOptions
from flwr_faaa.errors import InputError
from flwr_faaa.experiment.batch import Progress, run_batch
from flwr_faaa.experiment.reports import SWEEP_FILE, SWEEP_FORMAT, Sweep, regenerate_report
from flwr_faaa.experiment.run_groups import Reference, resolve_reference
from flwr_faaa.experiment.run_results import LabelledResult, collect_versions, migrate_result
from flwr_faaa.files import lock_directory, read_json, write_json
from flwr_faaa.results.provenance import CONFIG_FILE, NON_DEFAULT_KEYS, write_config_file

MAX_RUNS = 200_000

_RESERVED_KEYS = frozenset({"out", "resume"})


def sweep(
    grid: Mapping[str, Sequence[Any]],
    settings: Mapping[str, Any] | None = None,
    *,
    seeds: int | Iterable[int] = 10,
    out: str | Path,
    metric: str | None = None,
    reference: Reference | None = None,
    jobs: int = -1,
    ray_address: str = "",
    plugin_paths: Iterable[str | Path] = (),
    progress: Progress | None = None,
) -> Sweep:
    """Run each combination of `grid` on each seed. Called again, it continues or extends.

    Args:
        grid: The values of each setting that varies.
        settings: The settings that all runs share. A key applies to the runs that use it.
        seeds: The seeds, or their number, counted up from the setting `seed`.
        out: The sweep's directory. The rows that it already has are kept.
        metric: The result that the table and figures compare; by default the task's.
        reference: Values of varied keys, such as `{"rule": "fedavg"}`. Each combination is
            compared with the one that has these values and is otherwise equal.
        jobs: Worker processes; -1 is one per core.
        ray_address: A running Ray cluster to use instead, as HOST:PORT.
        plugin_paths: Directories that hold the modules of `python:` references.
        progress: Called with the numbers of finished and of all runs.
    """
    fixed, directory = normalize_keys(settings or {}), Path(out).expanduser()
    if reserved := _RESERVED_KEYS & {*fixed, *grid} | {"seed"} & {*grid}:
        raise InputError(f"A sweep sets {', '.join(sorted(reserved))} itself.")
    first_seed = _parse_seed(fixed.pop("seed", 0))
    seeds = range(first_seed, first_seed + seeds) if isinstance(seeds, int) else seeds
    seeds = seeds if isinstance(seeds, range) else [_parse_seed(seed) for seed in seeds]
    total = len(seeds) * math.prod(map(len, grid.values()))
    if not 0 < total <= MAX_RUNS:
        raise InputError(f"A sweep has 1 to {MAX_RUNS:,} runs, and this one has {total:,}.")

    points = [[*zip(grid, values, strict=True)] for values in itertools.product(*grid.values())]
    cells = [normalize_keys([*fixed.items(), *point]) for point in points]
    parsed = _parse_cells(cells)
    # Keys that a cell does not use still label its row.
    flat = [each.with_values(cell).to_flat() for each, cell in zip(parsed, cells, strict=True)]
    varied = [*normalize_keys(points[0])]
    labels = [{k: values[k] for k in varied} | {"seed": s} for s in seeds for values in flat]
    with prepare_output_directory(directory, SWEEP_FILE):
        shared = {key: flat[0][key] for key in fixed if key not in varied}
        stored = _read_definition(directory, shared, varied)
        if reference:
            planned = _merge_runs(stored, shared, [(label, {}) for label in labels])
            stored["reference"] = resolve_reference(reference, [label for label, _ in planned])
        if not (directory / SWEEP_FILE).exists():
            write_json(directory / SWEEP_FILE, stored)
        if stored["defaults-format"] < DEFAULTS_FORMAT:
            defaults = get_stored_defaults(stored["defaults-format"])
            migrated = (migrate_settings(defaults | c, stored["defaults-format"]) for c in cells)
            parsed = list(map(Settings.from_flat, migrated))
        runs = [each.with_values({"seed": seed}) for seed in seeds for each in parsed]
        paths = [Path(path).expanduser().resolve() for path in plugin_paths]
        results = run_batch(
            runs,
            directory,
            jobs=jobs,
            ray_address=ray_address,
            plugin_paths=paths,
            progress=progress,
        )
        stored["runs"] = _merge_runs(stored, shared, list(zip(labels, results, strict=True)))
        write_json(directory / SWEEP_FILE, stored)
        if stored["defaults-format"] > 1:  # format 1 is migrated cell by cell
            _write_sweep_config(directory, stored)
        result = regenerate_report(directory, metric)
        if metric and result.groups:  # it is valid
            write_json(directory / SWEEP_FILE, stored | {"metric": metric})
        return result


@contextmanager
def prepare_output_directory(directory: Path, marker: str) -> Iterator[None]:
    """Lock `directory`, which must be new, empty, or hold the file or subdirectory `marker`."""
    if directory.exists() and not (directory / marker).exists() and any(directory.glob("[!.]*")):
        raise InputError(f"{directory} holds something else, which is never overwritten.")
    with lock_directory(directory):
        yield


def _parse_seed(seed: Any) -> int:
    return DataOptions.parse({"seed": seed}).seed


def _parse_cells(cells: Sequence[Mapping[str, Any]]) -> list[Settings]:
    """Each key applies to the cells that use it, and is an error if none does."""
    parsed = [Settings.from_flat(cell, reset_inactive=True) for cell in cells]
    inactive = [set(settings.get_inactive_keys()) for settings in parsed]
    never_used = set.intersection(*inactive)
    for cell, keys in zip(cells, inactive, strict=True):
        Settings.from_flat({key: cell[key] for key in cell.keys() - (keys - never_used)})
    for channel in {settings.channel for settings in parsed}:
        if not channel.is_plugin:
            load_topology(channel)
    return parsed


def _read_definition(directory: Path, fixed: dict[str, Any], varied: list[str]) -> dict[str, Any]:
    """The content of sweep.json, or a new one. A key that no call varies must keep its value."""
    path = directory / SWEEP_FILE
    stored: dict[str, Any] = {"format": SWEEP_FORMAT, "settings": fixed}
    stored["defaults-format"] = DEFAULTS_FORMAT
    if path.exists():
        stored = read_json(path, SWEEP_FORMAT)
    stored.setdefault("defaults-format", stored["format"])
    stored["settings"] = normalize_keys(stored["settings"])
    defaults = get_stored_defaults(stored["defaults-format"])
    before, now = defaults | stored["settings"], defaults | fixed
    ever_varied = {
        *varied,
        *(key for label, _ in stored.get("runs", ()) for key in normalize_keys(label)),
    }
    if changed := [key for key in now if key not in ever_varied and before[key] != now[key]]:
        raise InputError(
            f"The sweep in {directory} had another {', '.join(changed)}. Choose a new out."
        )
    non_default_keys = [key for key, value in before.items() if value != defaults.get(key)]
    return stored | {"format": SWEEP_FORMAT, NON_DEFAULT_KEYS: non_default_keys}


def _merge_runs(
    stored: dict[str, Any], fixed: dict[str, Any], requested: list[LabelledResult]
) -> list[LabelledResult]:
    """The runs in `stored` and the `requested` ones, labelled by every key that has varied."""
    defaults = get_stored_defaults(stored["defaults-format"])
    before, now = defaults | stored["settings"], defaults | fixed
    earlier = [
        (normalize_keys(label), migrate_result(result))
        for label, result in stored.get("runs", ())
        if "error" not in result
    ]
    keys = dict.fromkeys(key for label, _ in earlier + requested for key in label if key != "seed")
    merged = {}
    for shared, runs in ((before, earlier), (now, requested)):
        for label, result in runs:
            complete = {key: label.get(key, shared.get(key)) for key in (*keys, "seed")}
            identity = json.dumps(complete)
            if "error" in result and identity in merged:
                identity += " failed"  # the earlier result stays beside the failure
            merged[identity] = complete, result
    return list(merged.values())


def _write_sweep_config(directory: Path, stored: dict[str, Any]) -> None:
    """Write the smallest grid that contains the `stored` runs, with a list for `seed` too."""
    fixed, runs = stored["settings"], stored["runs"]
    grid = {key: list(dict.fromkeys(label[key] for label, _ in runs)) for key in runs[0][0]}
    defaults = get_stored_defaults(stored["defaults-format"])
    values = grid | {k: v for k, v in (defaults | fixed).items() if k not in grid}
    comments = [f"To repeat this sweep: flwr-faaa sweep --config {CONFIG_FILE} --out NEW_DIRECTORY"]
    if (grid_size := math.prod(map(len, grid.values()))) > len(runs):
        comments.append(f"It has {len(runs):,} of the {grid_size:,} runs that these lists give.")
    write_config_file(
        directory,
        {key: value for key, value in values.items() if key not in _RESERVED_KEYS},
        {*grid, *stored[NON_DEFAULT_KEYS]},
        comments,
        collect_versions([result for _, result in runs]),
    )
