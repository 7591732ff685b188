"""The public import path of `InProcessGrid`."""

from flwr_faaa.flower.grid import InProcessGrid

__all__ = ["InProcessGrid"]
