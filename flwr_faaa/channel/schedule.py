"""The built-in topologies."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from flwr_faaa.channel.base import Link, Topology, Transmission
from flwr_faaa.channel.links import TeleportationLink
from flwr_faaa.channel.options import LinkOptions
from flwr_faaa.errors import InputError


class LinkSchedule:
    """A row of links per round. Rows and links repeat in order; None is a classical channel."""

    def __init__(self, rounds: Sequence[Sequence[Link | None]]) -> None:
        self.rounds = rounds
        self._digest: str | None = None

    def get_link(self, client_index: int, server_round: int) -> Link | None:
        links = self.rounds[(server_round - 1) % len(self.rounds)]
        return links[client_index % len(links)]

    def compute_digest(self) -> str:
        if self._digest is None:
            self._digest = _hash_json(self.rounds)
        return self._digest


@dataclasses.dataclass(frozen=True)
class ConfiguredTopology:
    """Applies `copies-scale` and `teleportation` to the links of `topology`.

    `code_digest` identifies the module of a plugin.
    """

    topology: Topology
    options: LinkOptions
    code_digest: str = ""

    def get_link(self, client_index: int, server_round: int) -> Link | None:
        link = self.topology.get_link(client_index, server_round)
        options = self.options
        if link is None or (options.copies_scale, options.teleportation) == (1, "exact"):
            return link
        if not isinstance(link, TeleportationLink):
            raise InputError(
                "copies-scale and teleportation apply only to built-in links, not to "
                f"{type(link).__name__}."
            )
        return _ConfiguredLink(link, options)

    def compute_digest(self) -> str:
        options = self.options
        settings = [options.links_options, options.copies_scale, options.teleportation]
        return _hash_json([self.topology.compute_digest(), self.code_digest, *settings])


@dataclasses.dataclass(frozen=True)
class _ConfiguredLink:
    link: TeleportationLink
    options: LinkOptions

    def transmit_phases(self, phases: np.ndarray, rng: np.random.Generator) -> Transmission:
        copies = max(2, round(self.link.copies * self.options.copies_scale))
        return self.link.teleport_phases(phases, rng, copies, self.options.teleportation)


def _hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=_describe_object).encode()).hexdigest()


def _describe_object(value: Any) -> Any:
    """A JSON form from the public attributes. `repr` can hold an address, so it is not used."""
    if isinstance(value, TeleportationLink):
        return value.model_dump(exclude_defaults=True) | {"kind": value.kind}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, complex | bytes):
        return repr(value)
    if isinstance(value, set | frozenset):
        return sorted(map(_hash_json, value))
    if dataclasses.is_dataclass(value):
        attributes = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    else:
        attributes = getattr(value, "__dict__", {})
    public = {name: item for name, item in attributes.items() if not name.startswith("_")}
    return [getattr(value, "__qualname__", type(value).__qualname__), public]
