"""The state of Flower's own strategies, which have no checkpoint methods.

Types are matched exactly, because a subclass can add state.
"""

from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy import Strategy

from flwr_faaa.aggregation.periods import Arrays

_ADAPTIVE_TYPES = (flower.FedAdam, flower.FedYogi, flower.FedAdagrad)
_MOMENT_ATTRIBUTES = ("m_t", "v_t")
_SIZE_WEIGHTED_TYPES = (flower.FedAvg, flower.FedProx, flower.FedAvgM, *_ADAPTIVE_TYPES)
_ROBUST_TYPES = (flower.FedMedian, flower.FedTrimmedAvg, flower.Krum, flower.MultiKrum)


def is_known(strategy: Strategy) -> bool:
    """Whether `read_state` returns the whole state of `strategy`."""
    return type(strategy) in (*_SIZE_WEIGHTED_TYPES, *_ROBUST_TYPES)


def is_size_weighted(strategy: Strategy) -> bool:
    """Whether `strategy` weights the replies by their example counts."""
    return type(strategy) in _SIZE_WEIGHTED_TYPES


def read_state(strategy: Strategy) -> Arrays:
    """The optimizer state of `strategy`; empty before its first aggregation or if it has none."""
    if isinstance(strategy, flower.FedAvgM):
        return {f"momentum.{i}": array for i, array in enumerate(strategy.momentum_vector or ())}
    if isinstance(strategy, _ADAPTIVE_TYPES):
        return {
            f"{attribute}.{name}": array
            for attribute in _MOMENT_ATTRIBUTES
            for name, array in (getattr(strategy, attribute) or {}).items()
        }
    return {}


def write_state(strategy: Strategy, state: Arrays) -> None:
    """The inverse of `read_state`."""
    if isinstance(strategy, flower.FedAvgM):
        buffers = select_prefix(state, "momentum.")
        strategy.momentum_vector = [buffers[str(i)] for i in range(len(buffers))] or None
    elif isinstance(strategy, _ADAPTIVE_TYPES):
        for attribute in _MOMENT_ATTRIBUTES:
            setattr(strategy, attribute, select_prefix(state, f"{attribute}.") or None)


def forget_model(strategy: Strategy) -> None:
    """Make `FedAvgM` step from the next round's arrays, and not from its own last result."""
    if isinstance(strategy, flower.FedAvgM):
        strategy.current_arrays = None


def select_prefix(state: Arrays, prefix: str) -> Arrays:
    """The arrays whose keys start with `prefix`, with the prefix removed."""
    return {key.removeprefix(prefix): a for key, a in state.items() if key.startswith(prefix)}
