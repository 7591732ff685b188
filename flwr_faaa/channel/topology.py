"""From the `links` setting, or a user's objects, to a topology."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from flwr_faaa.channel.base import Link, Topology
from flwr_faaa.channel.files import read_schedule
from flwr_faaa.channel.options import LinkOptions
from flwr_faaa.channel.presets import PRESETS
from flwr_faaa.channel.schedule import ConfiguredTopology, LinkSchedule
from flwr_faaa.config.plugins import check_interface, compute_plugin_digest, create_plugin
from flwr_faaa.errors import InputError

LinkObjects = Link | Sequence[Link | None] | Topology
_PRESET_SCHEDULES = {name: LinkSchedule([links]) for name, links in PRESETS.items()}


class _AnyInterface(Protocol):
    """A plugin is checked by `_convert_to_topology`, since it can implement either interface."""


def load_topology(options: LinkOptions | str | Path, links: LinkObjects | None = None) -> Topology:
    """Open the preset, file or plugin that `options.links` names, or use `links`.

    Args:
        options: The uplink's settings, or only the value of `links`.
        links: One link for all clients, a sequence that repeats over the clients, or a topology.
            A result of this function is returned as it is.

    Raises:
        InputError: If the file, the plugin or the object is invalid.
    """
    if not isinstance(options, LinkOptions):
        options = LinkOptions(links=str(options))
    code_digest = ""
    if links is not None:
        if keys := [key for key in options.get_non_default_keys() if key.startswith("links")]:
            raise InputError(f"{', '.join(keys)} cannot be used together with a links= object.")
        if isinstance(links, ConfiguredTopology):
            return links
        topology = _convert_to_topology(links, "links=")
    elif options.is_plugin:
        instance = create_plugin("links", options.links, options.links_options, _AnyInterface)
        topology = _convert_to_topology(instance, f"links = {options.links!r}")
        code_digest = compute_plugin_digest("links", options.links)
    else:
        topology = load_builtin_schedule(options.links)
    configured = ConfiguredTopology(topology, options, code_digest)
    configured.get_link(0, 1)  # raises before round 1 if a setting does not apply
    return configured


def load_builtin_schedule(name: str) -> LinkSchedule:
    """Open a preset, a TOML file of `[[link]]` tables, or a CSV file of telemetry."""
    if name in PRESETS:
        return _PRESET_SCHEDULES[name]
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"links = {name!r} is neither a file nor a preset ({', '.join(PRESETS)}), nor of the "
            "form python:package.module:Name."
        )
    return read_schedule(path)


def _convert_to_topology(links: object, description: str) -> Topology:
    is_list = isinstance(links, list | tuple)
    items: list[Any] = list(links) if isinstance(links, list | tuple) else [links]
    if not items:
        raise InputError(f"{description} is empty; it needs at least one link.")
    if classes := [item.__name__ for item in items if inspect.isclass(item)]:
        raise InputError(f"{description} takes instances: write {classes[0]}().")
    if hasattr(links, "get_link"):
        check_interface(links, Topology, description)
        return links  # type: ignore[return-value]
    for index, item in enumerate(items):
        if item is not None or not is_list:
            check_interface(item, Link, f"{description}[{index}]" if is_list else description)
    return LinkSchedule([items])
