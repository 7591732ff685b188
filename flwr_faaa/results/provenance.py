"""What is needed to repeat a run or a sweep: its settings as TOML, and its dependency versions."""

import platform
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import tomli_w

from flwr_faaa.files import write_atomically

CONFIG_FILE = "config.toml"
NON_DEFAULT_KEYS = "non-default-keys"
"""The entry of a run's summary that lists the settings that the user changed."""

_NUMERICAL_DISTRIBUTIONS = (
    *("flwr-faaa", "flwr", "numba", "llvmlite", "numpy", "pillow", "scikit-learn", "scipy"),
    *("qiskit", "qiskit-aer", "qiskit-ibm-runtime", "qiskit-machine-learning"),
)


@cache
def get_dependency_versions() -> dict[str, str]:
    """The versions of Python and of the installed distributions that can change a result."""
    versions = {"python": platform.python_version()}
    for name in _NUMERICAL_DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def write_config_file(
    directory: Path,
    settings: Mapping[str, Any],
    leading_keys: Collection[str],
    comments: Sequence[str],
    versions: Mapping[str, str],
) -> None:
    """Write `CONFIG_FILE`, which `--config` accepts.

    Args:
        directory: The directory of the run or sweep.
        settings: Every flat key, so that a later release's defaults change nothing.
        leading_keys: The keys to list first.
        comments: Lines for the header.
        versions: Dependency versions, for the header.
    """
    header = [*comments, "Relative paths start at the working directory.", "", "Dependencies:"]
    header += [f"  {name}=={number}" for name, number in versions.items()]
    parts = [
        "".join(f"# {line}".rstrip() + "\n" for line in header),
        tomli_w.dumps({k: v for k, v in settings.items() if k in leading_keys}),
        "# The defaults, pinned.\n"
        + tomli_w.dumps({k: v for k, v in settings.items() if k not in leading_keys}),
    ]
    write_atomically(directory / CONFIG_FILE, "\n".join(filter(None, parts)))


def write_run_config(
    directory: Path, summary: Mapping[str, Any], objects: Mapping[str, str], baselines: str | None
) -> None:
    """Write the `CONFIG_FILE` of a finished run.

    Args:
        directory: The run's directory.
        summary: The run's summary.
        objects: The description of each setting that an argument of `simulate` replaced. It is
            written as an invalid value, since the object's state cannot be stored.
        baselines: The `baselines` setting, if it was given.
    """
    command = "run" if summary["simulated"] else "deploy submit SERVER_DIRECTORY"
    comments = [f"To repeat this run: flwr-faaa {command} --config {CONFIG_FILE}"]
    if objects:
        comments.append(f"First set {', '.join(objects)}, which simulate was given as objects.")
    if summary["settings"]["dp-epsilon"]:
        comments.append("The privacy noise is secret, so a repetition has different noise.")
    changes = {key: f"<object: {description}>" for key, description in objects.items()}
    changes |= {"baselines": baselines} if baselines else {}
    leading_keys = {*summary[NON_DEFAULT_KEYS], *changes}
    settings = summary["settings"] | changes
    write_config_file(directory, settings, leading_keys, comments, summary["dependencies"])
