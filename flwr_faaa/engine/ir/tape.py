"""Qiskit's parameter expressions as a flat list of arithmetic nodes that kernels can evaluate."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression

from flwr_faaa.errors import InputError

WEIGHT, INPUT, CONSTANT, ADD, SUB, MUL, DIV, POW = range(8)
SIN, COS, TAN, ASIN, ACOS, ATAN, EXP, LOG, ABS, SIGN = range(8, 18)

_BINARY = {"ADD": ADD, "SUB": SUB, "MUL": MUL, "DIV": DIV, "POW": POW}
_REFLECTED = {"RSUB": SUB, "RDIV": DIV, "RPOW": POW}
_UNARY = {"SIN": SIN, "COS": COS, "TAN": TAN, "ASIN": ASIN, "ACOS": ACOS, "ATAN": ATAN}
_UNARY |= {"EXP": EXP, "LOG": LOG, "ABS": ABS, "SIGN": SIGN}

NODE_DTYPE = np.dtype(
    [
        ("op", "i4"),
        ("a", "i4"),
        ("b", "i4"),
        ("depends_on_input", "?"),
        ("depends_on_weight", "?"),
        ("value", "f8"),
    ],
    align=True,
)

type Angle = float | ParameterExpression


def evaluate_function(op: int, a: float, b: float) -> tuple[float, float, float]:
    """The value of an operation from POW on, and its derivatives by `a` and by `b`.

    Every device compiles this function into its kernels.
    """
    partial_b = 0.0
    if op == POW:
        value, partial_a = a**b, b * a ** (b - 1.0)
        partial_b = value * math.log(a) if value else 0.0
    elif op == SIN:
        value, partial_a = math.sin(a), math.cos(a)
    elif op == COS:
        value, partial_a = math.cos(a), -math.sin(a)
    elif op == TAN:
        value = math.tan(a)
        partial_a = 1.0 + value * value
    elif op == ASIN:
        value, partial_a = math.asin(a), 1.0 / math.sqrt(1.0 - a * a)
    elif op == ACOS:
        value, partial_a = math.acos(a), -1.0 / math.sqrt(1.0 - a * a)
    elif op == ATAN:
        value, partial_a = math.atan(a), 1.0 / (1.0 + a * a)
    elif op == EXP:
        value = partial_a = math.exp(a)
    elif op == LOG:
        value, partial_a = math.log(a), 1.0 / a
    else:
        sign = math.copysign(1.0, a) if a else 0.0
        value, partial_a = (a * sign, sign) if op == ABS else (a * 0.0 + sign, 0.0)
    return value, partial_a, partial_b


class TapeNode(NamedTuple):
    """`op` applied to nodes `a` and `b`. For a weight or an input, `a` is its column."""

    op: int
    a: int = 0
    b: int = 0
    depends_on_input: bool = False
    depends_on_weight: bool = False
    value: float = 0.0


class Tape:
    """Nodes in the order of evaluation, each held once. Node i is weight i."""

    def __init__(self, inputs: Sequence[Parameter], weights: Sequence[Parameter]) -> None:
        self.nodes = [
            TapeNode(WEIGHT, column, depends_on_weight=True) for column in range(len(weights))
        ]
        self.num_inputs, self.num_weights = len(inputs), len(weights)
        self.input_columns = {parameter: column for column, parameter in enumerate(inputs)}
        self._weight_columns = {parameter: column for column, parameter in enumerate(weights)}
        self._node_indices: dict[TapeNode, int] = {}

    def record_angle(self, angle: Angle) -> int:
        """The node that holds the value of `angle`."""
        if isinstance(angle, Parameter):
            if angle in self._weight_columns:
                return self._weight_columns[angle]
            return self._intern_node(
                TapeNode(INPUT, self.input_columns[angle], depends_on_input=True)
            )
        if isinstance(angle, ParameterExpression) and angle.parameters:
            return self._record_expression(angle)
        value = complex(angle)
        if value.imag or not math.isfinite(value.real):
            raise InputError(f"The circuit holds the value {angle}; it must be real and finite.")
        return self._intern_node(TapeNode(CONSTANT, value=value.real))

    def record_operation(self, op: int, a: int, b: int) -> int:
        left, right = self.nodes[a], self.nodes[b]
        depends_on_input, depends_on_weight = (
            left.depends_on_input or right.depends_on_input,
            left.depends_on_weight or right.depends_on_weight,
        )
        return self._intern_node(TapeNode(op, a, b, depends_on_input, depends_on_weight))

    def to_array(self) -> np.ndarray:
        return np.array(self.nodes, dtype=NODE_DTYPE)

    def _intern_node(self, node: TapeNode) -> int:
        if node not in self._node_indices:
            self._node_indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._node_indices[node]

    def _record_expression(self, expression: Any) -> int:
        # The stack program that QPY stores is the only view of an expression that needs no SymPy.
        stack: list[int] = []
        for entry in expression._qpy_replay:
            stack += [
                self.record_angle(side) for side in (entry.lhs, entry.rhs) if side is not None
            ]
            name = str(entry.op).removeprefix("OpCode.")
            if name in _UNARY:
                stack.append(self.record_operation(_UNARY[name], stack[-1], stack.pop()))
            elif name in _REFLECTED:
                stack.append(self.record_operation(_REFLECTED[name], stack.pop(), stack.pop()))
            elif name in _BINARY:
                stack.append(self.record_operation(_BINARY[name], stack.pop(-2), stack.pop()))
            elif name != "CONJ":
                raise InputError(f"The expression {expression} uses {name}, which is unsupported.")
        return stack.pop()
