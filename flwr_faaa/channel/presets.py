"""The built-in values of the `links` setting."""

from collections.abc import Sequence

from flwr_faaa.channel.links import DepolarizingLink


def _create_link(
    depolarizing: float, copies: int, drift: float = 0.0, slowdown: float = 1
) -> DepolarizingLink:
    return DepolarizingLink(
        depolarizing=depolarizing, copies=copies, drift=drift, latency=slowdown / copies
    )


def _create_regime(depolarizing: float) -> list[DepolarizingLink]:
    return [_create_link(depolarizing * factor, 1024) for factor in (0.5, 0.75, 1, 1.25, 1.5)]


_CLEAN = _create_link(0.02, 2048, 0.01)
PRESETS: dict[str, Sequence[DepolarizingLink | None]] = {
    "ideal": [None],
    "low": _create_regime(0.02),
    "medium": _create_regime(0.06),
    "high": _create_regime(0.12),
    "metro": [
        _create_link(0.02, 4096, 0.01),
        _CLEAN,
        _create_link(0.06, 512, 0.03),
        _create_link(0.12, 64, 0.1),
        _create_link(0.12, 16, 0.2),
    ],
    "two-bad": [_CLEAN] * 3 + [_create_link(0.5, 16, 0.5)] * 2,
    "slow-clean": [_CLEAN] * 3 + [_create_link(0.02, 2048, 0.01, slowdown=100)] * 2,
    "mostly-bad": [_CLEAN] + [_create_link(0.4, 16, 0.4)] * 4,
}
