"""The text of the links in format 1's node fingerprint. Stored runs depend on every character."""

from flwr_faaa.channel.links import DepolarizingLink, FiberLink, RecordedLink
from flwr_faaa.channel.options import LinkOptions
from flwr_faaa.channel.topology import load_builtin_schedule

_COMMON_FIELDS = ("copies", "drift", "outage")
_SCHEMAS: dict[type, tuple[str, tuple[str, ...]]] = {
    DepolarizingLink: ("NoisyLink", ("depolarizing", "latency")),
    RecordedLink: ("RecordedLink", ("fidelity", "latency", "instability")),
    FiberLink: (
        "PhysicalLink",
        (
            "length_km",
            "attenuation",
            "detector_efficiency",
            "source_rate",
            "memory_coherence",
            "pair_fidelity",
        ),
    ),
}


def format_links(options: LinkOptions) -> str:
    """The text for the preset or file that `options.links` names."""
    rounds = load_builtin_schedule(options.links).rounds
    rows = (f"[{', '.join(map(_format_link, links))}]" for links in rounds)
    return f"[{', '.join(rows)}]"


def _format_link(link: object) -> str:
    if link is None:
        return "None"
    name, fields = _SCHEMAS[type(link)]
    values = (f"{field}={getattr(link, field)!r}" for field in (*_COMMON_FIELDS, *fields))
    return f"{name}({', '.join(values)})"
