"""Users' classes by name: `python:package.module:Name`, or an entry point in `flwr_faaa.<key>`.

Parsing settings never imports a plugin. Only `load_plugin` and its callers do.
"""

import hashlib
import inspect
import json
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator

from flwr_faaa.config.group import Unset
from flwr_faaa.errors import FaaaError, InputError

PYTHON_PREFIX = "python:"
_REFERENCE_PATTERN = re.compile(rf"{PYTHON_PREFIX}(\w+(\.\w+)*:\w+(\.\w+)*)")


def _normalize_options(value: Any) -> str | None:
    if value is None or value == "":
        return None
    try:
        options = json.loads(value) if isinstance(value, str) else value
        if isinstance(options, Mapping):
            return json.dumps(dict(options), sort_keys=True, allow_nan=False) if options else None
    except (ValueError, TypeError, RecursionError):
        pass
    raise ValueError('expected a JSON object, such as {"eta": 0.05}')


PluginOptions = Annotated[str | None, BeforeValidator(_normalize_options), Unset("")]
"""The type of a `<key>-options` setting: keyword arguments as one canonical JSON object."""


def parse_plugin_options(options: str | None) -> dict[str, Any]:
    """The keyword arguments in a `PluginOptions` value."""
    return json.loads(options) if options else {}


def is_plugin(key: str, name: str) -> bool:
    """Whether `name` is a reference or an entry point for the setting `key`. Imports nothing.

    Check built-in names first: a plugin cannot shadow one, and listing entry points takes time.
    """
    return name.startswith(PYTHON_PREFIX) or name in _list_entry_points(key)


def check_component_name(key: str, name: str, builtin_names: Iterable[str]) -> str:
    """Return `name` if it is built in or names a plugin for `key`; else raise `ValueError`."""
    names = list(builtin_names)
    if name not in names and not is_plugin(key, name):
        choices = ", ".join([*names, *_list_entry_points(key)])
        raise ValueError(f"expected one of {choices}, or {PYTHON_PREFIX}package.module:Name")
    return name


def load_plugin(key: str, name: str) -> Any:
    """Import the object that `name` refers to, as the value of the setting `key`."""
    entry_point = _get_entry_point(key, name)
    try:
        return entry_point.load()
    except Exception as error:  # importing runs the user's module, which can raise anything
        raise InputError(
            f"{key} = {name!r} cannot be imported: {type(error).__name__}: {error}."
        ) from error


def create_plugin(key: str, name: str, options: str | None, interface: type, *args: Any) -> Any:
    """Import the class `name`, call it with `args` and the JSON `options`, and check the result."""
    plugin = load_plugin(key, name)
    try:
        instance = plugin(*args, **parse_plugin_options(options))
    except FaaaError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{key} = {name!r} cannot be created with {key}-options = {options or '{}'}: {error}."
        ) from error
    check_interface(instance, interface, f"{key} = {name!r}")
    return instance


def check_interface(instance: object, interface: type, description: str) -> None:
    """Raise `InputError` if `instance` lacks a public method or attribute of `interface`.

    Args:
        instance: The user's object.
        interface: A `Protocol` class.
        description: How the error message refers to `instance`.
    """
    members = sorted(interface.__protocol_attrs__)  # type: ignore[attr-defined]
    if missing := [member for member in members if not hasattr(instance, member)]:
        raise InputError(
            f"{description} does not implement {interface.__name__}: it lacks {', '.join(missing)}."
        )


def compute_plugin_digest(key: str, name: str) -> str:
    """The version of the plugin's distribution, if any, and the SHA-256 of its module's file."""
    entry_point = _get_entry_point(key, name)
    module = inspect.getmodule(load_plugin(key, name)) or sys.modules[entry_point.module]
    path = getattr(module, "__file__", None)
    # A notebook's module has no file, and so no digest.
    content = Path(path).read_bytes() if path and Path(path).is_file() else b""
    version = f"{entry_point.dist.version}+" if entry_point.dist else ""
    return version + hashlib.sha256(content).hexdigest()


def _get_entry_point(key: str, name: str) -> EntryPoint:
    if match := _REFERENCE_PATTERN.fullmatch(name):
        return EntryPoint(name, match[1], f"flwr_faaa.{key}")
    if name in _list_entry_points(key):
        return _list_entry_points(key)[name]
    raise InputError(
        f"{key} = {name!r} is neither of the form {PYTHON_PREFIX}package.module:Name nor an "
        f"installed entry point in the group flwr_faaa.{key}."
    )


@cache
def _list_entry_points(key: str) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group=f"flwr_faaa.{key}")}
