"""Evaluates and differentiates a program's angles on the GPU."""

from typing import Any

import numpy as np

from flwr_faaa.engine.cuda.arguments import AngleBuffers, TapeGradients, TapeTables, TapeUses
from flwr_faaa.engine.cuda.planning import compute_node_flags
from flwr_faaa.engine.cuda.runtime import Runtime
from flwr_faaa.engine.ir.program import Program
from flwr_faaa.engine.ir.tape import CONSTANT


class DeviceTape:
    """The tape of `program`, whose node `slot_nodes[i]` is the angle of slot i."""

    def __init__(
        self, runtime: Runtime, precision: str, program: Program, slot_nodes: np.ndarray
    ) -> None:
        nodes, upload = program.nodes, runtime.xp.asarray
        levels = np.zeros(len(nodes), np.int32)
        uses: list[list[int]] = [[] for _ in nodes]
        for slot, node in enumerate(slot_nodes.tolist()):
            uses[node].append(~slot)
        for index, (op, a, b, *_) in enumerate(nodes.tolist()):
            if op > CONSTANT:
                levels[index] = 1 + max(levels[a], levels[b])
                uses[a].append(2 * index)
                uses[b].append(2 * index + 1)
        level_sizes = np.bincount(levels)
        columns = [nodes["op"], nodes["a"], nodes["b"], compute_node_flags(program)]
        self._tables = TapeTables(
            nodes=upload(np.column_stack(columns), np.int32),
            constants=upload(nodes["value"].copy()),
            order=upload(np.argsort(levels, kind="stable"), np.int32),
            level_starts=upload(np.cumsum([0, *level_sizes]), np.int32),
            level_count=len(level_sizes),
            node_count=len(nodes),
            slot_count=len(slot_nodes),
            input_count=program.circuit.tape.num_inputs,
        )
        self._uses = TapeUses(
            starts=upload(np.cumsum([0, *map(len, uses)]), np.int32),
            uses=upload([use for node_uses in uses for use in node_uses], np.int32),
        )
        self._slot_nodes = upload(slot_nodes)
        self._runtime, self._precision = runtime, precision
        self._thread_count = int(np.clip(-(-level_sizes.max() // 32) * 32, 32, 256))

    def compute_factors(self, inputs: Any, weights: Any) -> tuple[Any, Any]:
        """Each row's node values, and its `SegmentBuffers.factors`."""
        xp, tables = self._runtime.xp, self._tables
        values = xp.empty((len(inputs), tables.node_count))
        factors = xp.empty((len(inputs), tables.slot_count + 1, 2), self._precision)
        buffers = AngleBuffers(self._slot_nodes, inputs, weights, values, factors)
        grid = (len(inputs), self._thread_count)
        self._runtime.launch_kernel("compute_factors", self._precision, grid, tables, buffers)
        return values, factors

    def backpropagate(self, buffers: TapeGradients) -> None:
        """Write the gradients in `buffers`."""
        grid = (len(buffers.values), self._thread_count)
        precision = "float64" if buffers.derivatives.itemsize == 8 else "float32"
        self._runtime.launch_kernel(
            "backpropagate_tape", precision, grid, self._tables, self._uses, buffers
        )
