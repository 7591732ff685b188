"""Simulated teleportation links that carry a client's angles to the server."""

# ruff: noqa: F401
from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flwr_faaa.channel.base import (
        AngleCodec,
        EncodedAngles,
        Link,
        LinkUnavailableError,
        Topology,
        Transmission,
    )
    from flwr_faaa.channel.links import DepolarizingLink, FiberLink
    from flwr_faaa.channel.mod import Uplink
    from flwr_faaa.channel.transmission import transmit_qubits

# Lazy, so that parsing the settings imports no Flower module.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "base": [
            "AngleCodec",
            "EncodedAngles",
            "Link",
            "LinkUnavailableError",
            "Topology",
            "Transmission",
        ],
        "links": ["DepolarizingLink", "FiberLink"],
        "mod": ["Uplink"],
        "transmission": ["transmit_qubits"],
    },
)
