"""Facts about the enclosing Flower code, for which Flower has no API."""

import inspect
from collections.abc import Iterator
from types import FrameType

from flwr_faaa.errors import InputError


def iter_calling_classes() -> Iterator[str]:
    """Yield the names of the Flower classes whose methods are on the call stack."""
    return (frame.f_code.co_qualname.partition(".")[0] for frame in _iter_flower_frames())


def get_legacy_round_count() -> int | None:
    """The `num_rounds` of the calling `Server.fit` or workflow, which legacy strategies lack."""
    for frame in _iter_flower_frames():
        config = getattr(frame.f_locals.get("context"), "config", None)
        count = frame.f_locals.get("num_rounds", getattr(config, "num_rounds", None))
        if isinstance(count, int):
            return count
    return None


def reject_incompatible_wrappers() -> None:
    """Raise under a wrapper that would void the trust weights, or whose guarantee they void."""
    for name in iter_calling_classes():
        if name.startswith(("DifferentialPrivacy", "DPFedAvg")):
            raise InputError(
                f"{name} calibrates its noise for an unweighted mean. Trust weights raise one "
                "client's influence, which voids that guarantee. Use Flower's LocalDpMod on the "
                "clients instead."
            )
        if name.startswith("SecAgg"):
            raise InputError(
                "Under secure aggregation the strategy receives only a linear mean, so trust "
                "weights and circular averaging would have no effect. Use FedAvg with SecAgg+, or "
                "FAAA with Flower's LocalDpMod on the clients."
            )


def _iter_flower_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith("flwr."):
            yield frame
        frame = frame.f_back
