"""The circuits and data that every simulator is timed on. Nothing here imports one.

The loss is the mean of (⟨Z…Z⟩ − label)² over the rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np


class Gate(NamedTuple):
    name: str
    qubits: tuple[int, ...]
    weight: int | None = None
    feature: int | None = None


class Form(NamedTuple):
    """One way to use a simulator: from weights to each ⟨Z…Z⟩, and to the gradient."""

    forward: Callable[[np.ndarray], np.ndarray]
    gradient: Callable[[np.ndarray], np.ndarray]


@dataclass
class Task:
    """`real`: amplitude encoding, then `real_amplitudes`. `zz`: the same after `zz_feature_map`.
    `complex`: `zz_feature_map`, then `efficient_su2`. `reupload`: RX(x) before each layer of that.
    `ry`, for the GPU benchmark only: RY(x) on each qubit, then `real_amplitudes`.
    """

    kind: str
    qubits: int
    rows: int
    reps: int = 3

    @classmethod
    def parse(cls, text: str) -> "Task":
        kind, *numbers = text.split(":")
        return cls(kind, *map(int, numbers))

    def __post_init__(self) -> None:
        count, self.gates = 0, []
        for layer in range(self.reps + 1):
            if layer:
                self.gates += [Gate("cx", (q, q + 1)) for q in reversed(range(self.qubits - 1))]
            if self.kind == "reupload":
                self.gates += [Gate("rx", (q,), feature=q) for q in range(self.qubits)]
            for name in ("ry",) if self.kind in ("real", "ry", "zz") else ("ry", "rz"):
                self.gates += [Gate(name, (q,), weight=count + q) for q in range(self.qubits)]
                count += self.qubits
        rng = np.random.default_rng(0)
        self.weights = rng.uniform(-np.pi, np.pi, count)
        self.labels = rng.choice([-1.0, 1.0], self.rows)
        self.inputs = rng.random(
            (self.rows, 2**self.qubits if self.kind == "real" else self.qubits)
        )

    @cached_property
    def parities(self) -> np.ndarray:
        return (-1.0) ** np.bitwise_count(np.arange(2**self.qubits))

    def compute_output_gradients(
        self, expectations: np.ndarray, rows: slice = slice(None)
    ) -> np.ndarray:
        return (expectations - self.labels[rows]) * (2 / self.rows)

    @cached_property
    def states(self) -> np.ndarray:
        """Each row's state before `gates`, with qubit 0 as the lowest bit. Peers get these free."""
        if self.kind == "real":
            return self.inputs / np.linalg.norm(self.inputs, axis=1, keepdims=True) + 0j
        if self.kind == "reupload":
            return np.repeat(np.eye(1, 2**self.qubits, dtype=complex), self.rows, axis=0)
        bits = np.arange(2**self.qubits) >> np.arange(self.qubits)[:, None] & 1
        a, b = np.array([*combinations(range(self.qubits), 2)]).T
        pairs = (np.pi - self.inputs[:, a]) * (np.pi - self.inputs[:, b])
        phases = np.exp(2j * (self.inputs @ bits + pairs @ (bits[a] ^ bits[b])))
        states = phases / 2**self.qubits
        for qubit in range(self.qubits):
            low, high = states.reshape(-1, 2, 1 << qubit).swapaxes(0, 1)
            low[...], high[...] = low + high, low - high
        return states * phases
