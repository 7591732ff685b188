"""The boundary between the compiler and a device."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol, get_args

import numpy as np

from flwr_faaa.errors import InputError

Device = Literal["auto", "cpu", "cuda"]
Precision = Literal["float64", "float32"]

type Pullback = Callable[[np.ndarray], np.ndarray]
"""Maps a loss's gradient by the outputs to its gradient by the weights, summed over the rows."""

type InputPullback = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Like `Pullback`, but returns the gradient by the inputs, (rows, inputs), and by the weights."""


@dataclass(frozen=True)
class DeviceOptions:
    """Where the engine runs. `precision` is that of states on a GPU; the CPU uses float64."""

    device: Device = "auto"
    precision: Precision = "float64"
    gpu_log: set[str] | None = field(default=None, compare=False)
    """If given, receives the name of a GPU when that first runs a circuit."""

    def __post_init__(self) -> None:
        for name, choices in (("device", get_args(Device)), ("precision", get_args(Precision))):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"`{name}` must be one of {', '.join(choices)}, not {value!r}.")


DEFAULT_DEVICE_OPTIONS = DeviceOptions()


class Simulator(Protocol):
    """Computes a circuit's outputs and their derivatives.

    `inputs` has the shape (rows, inputs) and `weights` the shape (weights,). Arrays are
    C-contiguous float64; kernels do not check that. A non-finite value raises `InputError`.
    """

    def compute_outputs(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Shape (rows, outputs)."""

    def compute_vjp(self, inputs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, Pullback]:
        """The outputs and their pullback, which may be called any number of times."""

    def compute_input_vjp(
        self, inputs: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, InputPullback]:
        """Like `compute_vjp`; the same backward pass also differentiates by the inputs."""

    def compute_jacobian(
        self, inputs: np.ndarray, weights: np.ndarray, *, include_inputs: bool
    ) -> np.ndarray:
        """Shape (rows, outputs, parameters): the inputs if `include_inputs`, then the weights."""


class StatevectorSimulator(Simulator, Protocol):
    """A `Simulator` of a `Program`."""

    def compute_row_vjp(
        self, inputs: np.ndarray, weights: np.ndarray, output_gradients: np.ndarray
    ) -> np.ndarray:
        """The pullback of `output_gradients` for each row, of shape (rows, weights)."""

    def compute_stored_states(self, inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Shape (rows, 1 or 2, amplitudes): the real part, and any imaginary part."""
