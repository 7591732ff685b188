"""The interface between models and whatever runs their circuits.

Arrays passed to an `Executable` are C-contiguous float64: `inputs` has the shape (rows, input
parameters) and `weights` the shape (weight parameters,).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import numpy as np

from flwr_faaa.array_types import FloatArray
from flwr_faaa.errors import InputError

if TYPE_CHECKING:
    from qiskit import QuantumCircuit
    from qiskit.circuit import Parameter
    from qiskit.quantum_info import SparsePauliOp

type Pullback = Callable[[FloatArray], FloatArray]
"""Maps a loss's gradient by the outputs, (rows, outputs), to its gradient by the weights."""


@dataclass(frozen=True)
class Probabilities:
    """The probability of each outcome, or of each value of `interpret(outcome)`.

    A circuit without measurements is measured on all qubits. Outputs are flattened in C order.

    Attributes:
        interpret: Maps an outcome, as an integer, to an index into `output_shape`.
        output_shape: Required with `interpret`; without it there are 2ⁿ outputs for n qubits.
    """

    interpret: Callable[[int], int | tuple[int, ...]] | None = None
    output_shape: int | tuple[int, ...] | None = None

    def get_output_shape(self, circuit: QuantumCircuit) -> tuple[int, ...]:
        """The shape of one row's outputs, before flattening."""
        if self.interpret is None:
            layout = circuit.layout
            return (2 ** (len(layout.final_index_layout()) if layout else circuit.num_qubits),)
        if self.output_shape is None:
            raise InputError("`output_shape` is required with `interpret`.")
        return tuple(np.atleast_1d(self.output_shape).tolist())


@dataclass(frozen=True)
class Expectations:
    """The expectation value of each observable. Final measurements in the circuit are ignored.

    With shots, each group of qubit-wise commuting terms is measured with that many shots.

    Attributes:
        observables: Pauli sums with real coefficients, or labels such as "IZ". A circuit's layout
            is applied to those that are narrower than the circuit.
    """

    observables: Sequence[SparsePauliOp | str]

    def get_output_shape(self, circuit: QuantumCircuit) -> tuple[int, ...]:
        """The shape of one row's outputs."""
        return (len(self.observables),)


@dataclass(frozen=True)
class States:
    """The statevector itself, which only a simulator can give. See `StateExecutable`."""

    def get_output_shape(self, circuit: QuantumCircuit) -> tuple[int, ...]:
        """The shape of one row's state."""
        return (2**circuit.num_qubits,)


type Measurement = Probabilities | Expectations | States


@dataclass(frozen=True)
class CircuitRequest:
    """A parameterized circuit and what to measure on it.

    Attributes:
        circuit: Untranspiled; it may begin with `create_amplitude_loader`'s instruction.
        input_params: The parameters that the columns of `inputs` bind.
        weight_params: The parameters that `weights` binds.
        measurement: What the outputs are.
    """

    circuit: QuantumCircuit
    input_params: Sequence[Parameter]
    weight_params: Sequence[Parameter]
    measurement: Measurement = Probabilities()

    @property
    def output_count(self) -> int:
        """The number of outputs per row."""
        return math.prod(self.measurement.get_output_shape(self.circuit))

    def compute_weight_periods(self) -> FloatArray:
        """The shift of each weight that leaves the circuit unchanged, or `np.inf` if none does."""
        from flwr_faaa.quantum.periods import compute_weight_periods

        return compute_weight_periods(self.circuit, self.input_params, self.weight_params)


class Executable(Protocol):
    """A compiled `CircuitRequest`. It owns and caches any device memory."""

    def compute_outputs(self, inputs: FloatArray, weights: FloatArray) -> FloatArray:
        """The outputs, of shape (rows, outputs)."""

    def compute_vjp(self, inputs: FloatArray, weights: FloatArray) -> tuple[FloatArray, Pullback]:
        """The outputs, and the pullback, whose gradient is summed over the rows."""

    def compute_jacobian(
        self, inputs: FloatArray, weights: FloatArray, *, include_inputs: bool
    ) -> FloatArray:
        """Shape (rows, outputs, parameters): the inputs if `include_inputs`, then the weights."""


class StateExecutable(Protocol):
    """A compiled request for `States`."""

    def compute_states(self, inputs: FloatArray, weights: FloatArray) -> np.ndarray:
        """Shape (rows, 2ⁿ), in Qiskit's order; real if the circuit has only real gates."""


class ComputeBackend(Protocol):
    """A simulator or a device. Shots and noise are constructor arguments.

    Two methods are optional. `compile_states(request) -> StateExecutable` serves requests for
    `States`. `set_seed(seed: np.random.SeedSequence)` is called on a user's class after its
    construction, with another seed for each client and round. If the attribute `is_reusable` is
    true, one instance serves all of them, and `set_seed` must reach the circuits that it compiled.
    """

    @property
    def shots(self) -> int | None:
        """Shots per circuit, or None if the outputs are exact."""

    @property
    def is_paid(self) -> bool:
        """Whether running circuits is billed to an account."""

    def check_support(self, request: CircuitRequest) -> None:
        """Raise `InputError` if `request` cannot run here. Runs no circuit."""

    def compile_circuit(self, request: CircuitRequest) -> Executable:
        """Do the work that all calls for `request` share."""


def compile_states(backend: ComputeBackend, request: CircuitRequest) -> StateExecutable:
    """Compile a request for `States`, or raise `InputError` if `backend` has no statevectors."""
    if not hasattr(backend, "compile_states"):
        raise InputError(f"{type(backend).__name__} gives no statevectors; use backend=exact.")
    return backend.compile_states(request)
