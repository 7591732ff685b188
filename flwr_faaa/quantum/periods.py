"""The shift of each weight that leaves a circuit the same, up to a global phase."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from fractions import Fraction

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit import Parameter, ParameterVector

from flwr_faaa.engine.base import DeviceOptions
from flwr_faaa.engine.ir import tape as ops
from flwr_faaa.engine.ir.gates import AMPLITUDE_LOADER
from flwr_faaa.engine.ir.tape import Tape
from flwr_faaa.errors import InputError
from flwr_faaa.quantum.amplitude import AmplitudeLoader
from flwr_faaa.quantum.readout import defer_measurements
from flwr_faaa.quantum.slots import SlotCircuit
from flwr_faaa.quantum.states import StatevectorEvaluator

_TWO_PI = 2 * math.pi
_MAX_SIMULATED_QUBITS = 14
_DIVISORS = (2, 3, 5, 7)

Dependence = tuple[float, float]
"""(slope, period): a value is slope · weight plus a function with that period, or with 0, none."""

_CONSTANT, _APERIODIC = (0.0, 0.0), (0.0, math.inf)


def compute_weight_periods(
    circuit: QuantumCircuit, inputs: Sequence[Parameter], weights: Sequence[Parameter]
) -> np.ndarray:
    """A period follows from the gates' expressions; simulation then looks for a shorter one."""
    slots, tape = SlotCircuit(circuit, use_trees=False), Tape(inputs, weights)
    nodes = [tape.record_angle(expression) for expression in slots.expressions]
    dependences = _compute_dependences(tape)
    periods, use_counts = np.zeros(len(weights)), np.zeros(len(weights), int)
    for slot, node in enumerate(nodes):
        for weight, dependence in dependences[node].items():
            slot_period = _compute_outer_period(
                dependence, _TWO_PI if slot in slots.angles else math.inf
            )
            periods[weight] = _compute_common_period(periods[weight], slot_period)
            use_counts[weight] += 2 if dependence[1] else 1
    periods[periods == 0] = _TWO_PI  # the weight changes nothing, so any period is true
    candidate_indices = np.flatnonzero((use_counts > 1) & np.isfinite(periods))
    if len(candidate_indices):
        _minimize_periods(periods, candidate_indices, circuit, inputs, weights)
    return periods


def _compute_common_period(a: float, b: float) -> float:
    """The least common multiple of two periods."""
    if not (a and b) or math.inf in (a, b):
        return max(a, b)
    ratio = Fraction(max(a, b) / min(a, b)).limit_denominator(1000)
    exact = math.isclose(ratio, max(a, b) / min(a, b), rel_tol=1e-12)
    return max(a, b) * ratio.denominator if exact else math.inf


def _compute_outer_period(dependence: Dependence, outer: float) -> float:
    """The period of a function of period `outer`, applied to the value."""
    slope, period = dependence
    return _compute_common_period(period, outer / abs(slope)) if slope else period


def _compute_dependences(tape: Tape) -> list[dict[int, Dependence]]:
    """For each node, how it depends on each of the weights that it does depend on."""
    result: list[dict[int, Dependence]] = []
    for node in tape.nodes:
        if node.op == ops.WEIGHT:
            result.append({node.a: (1.0, 0.0)})
        elif not node.depends_on_weight:
            result.append({})
        else:
            left, right = result[node.a], result[node.b]
            result.append(
                {
                    weight: _combine_dependences(
                        tape, node, left.get(weight, _CONSTANT), right.get(weight, _CONSTANT)
                    )
                    for weight in left | right
                }
            )
    return result


def _combine_dependences(
    tape: Tape, node: ops.TapeNode, a: Dependence, b: Dependence
) -> Dependence:
    left, right = tape.nodes[node.a], tape.nodes[node.b]
    if node.op in (ops.ADD, ops.SUB):
        return a[0] + (b[0] if node.op == ops.ADD else -b[0]), _compute_common_period(a[1], b[1])
    if node.op == ops.MUL and left.op == ops.CONSTANT:
        return b[0] * left.value, b[1]
    if node.op in (ops.MUL, ops.DIV) and right.op == ops.CONSTANT:
        return a[0] * right.value if node.op == ops.MUL else a[0] / right.value, a[1]
    if node.op in (ops.SIN, ops.COS, ops.TAN):
        return 0.0, _compute_outer_period(a, math.pi if node.op == ops.TAN else _TWO_PI)
    return _APERIODIC if a[0] or b[0] else (0.0, _compute_common_period(a[1], b[1]))


def _minimize_periods(
    periods: np.ndarray,
    candidate_indices: Iterable[int],
    circuit: QuantumCircuit,
    inputs: Sequence[Parameter],
    weights: Sequence[Parameter],
) -> None:
    """Divide periods for as long as the gates still act the same on a random state."""
    gates = [item for item in defer_measurements(circuit).data if item.name != "measure"]
    if gates[0].name == AMPLITUDE_LOADER and set(inputs).issuperset(gates[0].params):
        del gates[0]
    qubits = [*dict.fromkeys(qubit for item in gates for qubit in item.qubits)]
    if len(qubits) > _MAX_SIMULATED_QUBITS or circuit.has_control_flow_op():
        return
    start = ParameterVector("a random state", 2 ** len(qubits))
    probe = QuantumCircuit(qubits)
    probe.append(AmplitudeLoader(start[:]), qubits)
    for item in gates:
        probe._append(item)
    point = np.random.default_rng(0).uniform(0.1, 0.9, len(weights) + len(inputs) + len(start))
    point[-len(start) :] -= 0.5
    # The periods found so far are true; they stay if the probe cannot be simulated.
    with suppress(InputError):
        states = StatevectorEvaluator(probe, [*weights, *inputs, *start], (), DeviceOptions("cpu"))
        [reference] = states.compute_states(point[None], np.empty(0))

        def is_period(weight: int, shift: float) -> bool:
            shifted = point + shift * (np.arange(len(point)) == weight)
            [state] = states.compute_states(shifted[None], np.empty(0))
            return bool(np.linalg.norm(state - np.vdot(reference, state) * reference) < 1e-10)

        for weight in candidate_indices:
            if not is_period(weight, periods[weight] / math.e):  # or else every shift is one
                for divisor in _DIVISORS:
                    while is_period(weight, periods[weight] / divisor):
                        periods[weight] /= divisor
