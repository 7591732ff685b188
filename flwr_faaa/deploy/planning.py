"""From `deploy submit`'s arguments to a bundle, with the settings checked before it is sent."""

from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from flwr_faaa.app.server.run_directory import load_settings
from flwr_faaa.app.settings import Settings
from flwr_faaa.channel.presets import PRESETS
from flwr_faaa.config.group import format_unknown_key
from flwr_faaa.data.options import PARTITION_KEYS, ReadOptions
from flwr_faaa.deploy.bundles import SERVER_APP, Bundle, build_bundle
from flwr_faaa.deploy.directories import ServerDirectory
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends.options import is_builtin, is_paid

_POOLED_DATA_KEYS = ("data", "data-options", "site-column", *PARTITION_KEYS)
_NODE_KEYS = ("shot-budget", "qpu-budget", "device")
_SERVER_FILE_KEYS = ("test-data", "circuit")


def plan_run(
    directory: ServerDirectory,
    values: dict[str, Any],
    output_directory: Path | None,
    resume: bool = False,
    app_directory: Path | None = None,
) -> Bundle:
    """The bundle of a run.

    Args:
        directory: The server's directory.
        values: Flat settings; for a ServerApp other than ours, keys of its own run config.
        output_directory: The absolute path of the run directory.
        resume: Whether to continue the run in `output_directory`.
        app_directory: A user's Flower app, or None for the installed one.
    """
    directory.read_settings()
    app = build_bundle(app_directory)
    if app.server_app != SERVER_APP:
        values = values | ({"out": str(output_directory)} if output_directory else {})
        values |= {"resume": True} if resume else {}
        return build_bundle(app_directory, _override_run_config(app.run_config, values))
    if output_directory is None:
        raise InputError("--out is missing: name a directory for the results.")
    app_values = Settings.select_given_values(app.run_config)
    settings = resolve_settings(directory, app_values | values, output_directory, resume)
    return build_bundle(app_directory, settings.to_flat())


def resolve_settings(
    directory: ServerDirectory, values: dict[str, Any], output_directory: Path, resume: bool = False
) -> Settings:
    """Settings for all of the server's nodes, with absolute paths. See `plan_run`."""
    node_count = len(directory.list_node_names())
    run_values = {"out": str(output_directory), "resume": resume}
    settings = load_settings({"num-clients": node_count} | values | run_values)
    if (settings.data.num_clients or 0) > node_count:
        raise InputError(
            f"num-clients is {settings.data.num_clients}, but there are {node_count} nodes."
        )
    _reject_node_settings(settings)
    flat = settings.to_flat()
    return settings.with_values({k: _resolve_path(k, flat[k]) for k in _SERVER_FILE_KEYS})


def changes_settings(run_config: dict[str, Any], values: dict[str, Any]) -> bool:
    """Whether the flat `values` differ from a run's `run_config`."""
    paths = {k: _resolve_path(k, str(values[k])) for k in _SERVER_FILE_KEYS if k in values}
    return Settings.from_flat(run_config | values | paths) != Settings.from_flat(run_config)


def _override_run_config(run_config: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """`run_config` with `values`, each converted to the type of the value that it replaces."""
    result = dict(run_config)
    for flat_key, value in values.items():
        key = next((k for k in run_config if k.replace("_", "-") == flat_key), None)
        if key is None:
            raise InputError(f"The app's run config: {format_unknown_key(flat_key, run_config)}")
        try:
            result[key] = TypeAdapter(type(run_config[key])).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{key} = {value!r}: {error.errors()[0]['msg']}.") from None
    return result


def _reject_node_settings(settings: Settings) -> None:
    given_keys = settings.get_non_default_keys()
    if pooled_keys := [key for key in _POOLED_DATA_KEYS if key in given_keys]:
        raise InputError(
            f"{', '.join(pooled_keys)} cannot be set for a deployed run: each node trains on the "
            "file that it was started with."
        )
    # With test-data, the reader's keys describe the server's own file.
    reader_keys = () if settings.data.test_data else ReadOptions.get_field_names()
    backends = settings.backend.backends
    reserved = [f"backend={name}" for name in backends if is_paid(name) or not is_builtin(name)]
    reserved += [key for key in (*_NODE_KEYS, *reader_keys) if key in given_keys]
    if reserved:
        raise InputError(f"Only a node can set {reserved[0]}, with `deploy node --set`.")
    if settings.channel.links not in PRESETS:
        raise InputError(
            f"links = {settings.channel.links!r} is not a preset ({', '.join(PRESETS)}). "
            "Only a node can name a link file or plugin, with `deploy node --set`."
        )


def _resolve_path(key: str, value: str) -> str:
    path = Path(value).expanduser().resolve()
    if not path.exists():
        raise InputError(f"{key} = {value!r}: {path} does not exist.")
    return value and str(path)
