"""From TOML files, `--set` assignments and dictionaries to one mapping of flat keys."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from flwr_faaa.config.toml_files import read_toml
from flwr_faaa.errors import InputError


def merge_setting_sources(config: Path | None, assignments: Iterable[str]) -> dict[str, Any]:
    """The unvalidated values of the TOML file `config`, overridden by KEY=VALUE `assignments`."""
    items = list(read_toml(config).items()) if config else []
    return _fold_items([*items, *map(parse_assignment, assignments)])


def normalize_keys(values: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """`values` with kebab-case keys, paths as text, and `x-options.name` inside `x-options`."""
    return _fold_items(values.items() if isinstance(values, Mapping) else values)


def parse_assignment(assignment: str) -> tuple[str, str]:
    """The key and value of KEY=VALUE, without any quotes around the value."""
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise InputError(f"{assignment!r} is not of the form KEY=VALUE.")
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return key, value[1:-1] if is_quoted else value


def _fold_items(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for full_key, value in items:
        key, dot, argument = str(full_key).partition(".")
        key = key.replace("_", "-")
        if dot and key.endswith("-options"):
            arguments = _parse_json(values.get(key) or {})
            if not isinstance(arguments, Mapping):
                raise InputError(f"{key} = {values[key]!r}: expected a JSON object.")
            values[key] = {**arguments, argument: _parse_json(value)}
        else:
            values[key + dot + argument] = (
                os.fspath(value) if isinstance(value, os.PathLike) else value
            )
    return values


def _parse_json(value: Any) -> Any:
    """Text that is JSON as its value, so that `0.05` is a number; anything else unchanged."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value
