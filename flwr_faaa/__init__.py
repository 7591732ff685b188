"""Quantum federated learning for Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr_faaa.aggregation.report import RoundReport
    from flwr_faaa.strategy.euclidean import EuclideanAdapter
    from flwr_faaa.strategy.legacy import LegacyFAAA
    from flwr_faaa.strategy.message_api import FAAA
    from flwr_faaa.strategy.momentum import ServerAdam, ServerMomentum

__all__ = ["FAAA", "EuclideanAdapter", "LegacyFAAA", "RoundReport", "ServerAdam", "ServerMomentum"]

# Loaded on first use, so that the command line starts without importing Flower. This does not use
# lazy-loader, because the strategy-only distribution depends on Flower and NumPy alone.
_MODULES = {
    "EuclideanAdapter": "strategy.euclidean",
    "FAAA": "strategy.message_api",
    "LegacyFAAA": "strategy.legacy",
    "RoundReport": "aggregation.report",
    "ServerAdam": "strategy.momentum",
    "ServerMomentum": "strategy.momentum",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
