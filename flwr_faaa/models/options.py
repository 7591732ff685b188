"""The settings of the model and of local training."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from flwr_faaa.config.group import SettingsGroup, Unset
from flwr_faaa.config.plugins import PluginOptions, check_component_name

SERVER_ADAM, GRADIENT_FREE_OPTIMIZERS = "server-adam", ("cobyla", "spsa")
SHALLOW_DEPTH, LOCAL_LEARNING_RATE, LOCAL_FINAL_RATE = 3, 0.15, 0.03
MAX_SHIFTED_ANGLES = 24
"""With shots, `server-adam` estimates the gradient of more angles than this by perturbation."""
_GRADIENT_FREE_STEPS, _GRADIENT_STEPS = 40, 20
_PERSONAL_STEPS = 10
_MIN_BATCH_SIZE = 256

_ANSATZ_KEYS = (
    "data-uploads",
    "ansatz",
    "depth",
    "entangler",
    "entanglement",
    "readout",
    "logit-scale",
)
_PEGASOS_KEYS = ("pegasos-lambda", "pegasos-mask")
_OPTIMIZER_KEYS = (
    *("optimizer", "loss", "learning-rate", "final-rate", "tolerance", "proximal"),
    *("correct-skew", "freeze-circuit", "backend", "shots", "gate-error", "readout-error"),
)
_INACTIVE_KEYS = {
    "qnn": dict.fromkeys(_PEGASOS_KEYS, "it needs model=pegasos"),
    "vqc": dict.fromkeys(_PEGASOS_KEYS, "it needs model=pegasos"),
    "pegasos": dict.fromkeys(
        (*_ANSATZ_KEYS, *_OPTIMIZER_KEYS),
        "pegasos takes its own steps on the hinge loss, with exact states",
    ),
}
_INACTIVE_KEYS_OF_PLUGINS = dict.fromkeys(
    (*_ANSATZ_KEYS, *_PEGASOS_KEYS, "map-depth", "circuit", "freeze-circuit"),
    "it configures the built-in models; use model-options",
)


class ModelOptions(SettingsGroup):
    """What is trained."""

    model: str = "qnn"
    """`qnn`, a circuit with a trained read-out; `vqc`, a circuit alone; `pegasos`, a
    fidelity-kernel SVM; or [your own](extending.md)."""
    options: PluginOptions = Field(None, alias="model-options")
    """The keyword arguments of your own model, as a JSON object."""
    ansatz: Literal["real-amplitudes", "efficient-su2", "qfedinf"] = "real-amplitudes"
    """The trained rotations of a layer: RY; RY and RZ; or, after a CX chain, RX, RZ and RX."""
    depth: Annotated[NonNegativeInt | None, Unset("auto")] = Field(None, le=200)
    """Entangling layers in the ansatz; `auto` [depends on the qubits](models.md#depth)."""
    entangler: Literal["cx", "cz", "crx", "rzz"] = "cx"
    """The two-qubit gate of the ansatz."""
    entanglement: Literal["reverse-linear", "linear", "circular", "full"] = "reverse-linear"
    """Which qubits the entangler joins."""
    map_depth: int = Field(2, ge=1, le=50)
    """Repetitions of the `z`, `zz` or `pauli` feature map."""
    data_uploads: int = Field(1, ge=1, le=100)
    """Data re-uploading: how often the feature map and the ansatz alternate, with new weights."""
    circuit: Annotated[str | None, Unset("")] = None
    """An OpenQASM or QPY file with your own ansatz, or feature map and ansatz."""
    readout: Annotated[Literal["parity", "linear", "pauli-z"] | None, Unset("auto")] = None
    """`parity` assigns outcomes to classes, `linear` trains a weight for each outcome, and
    `pauli-z` measures a qubit for each class; `auto` is `linear` for a `qnn` on one-hot DNA,
    tables, images or more than two classes, and else `parity`."""
    logit_scale: Annotated[PositiveFloat | None, Unset("auto")] = Field(None, le=1e4)
    """Multiplies the measured values before the softmax; 2 gives `vqc` Qiskit's loss. `auto` is 16,
    or 4 for regression, 10 for `pauli-z`, and twice the qubits, up to 16, for `kmer-contrast`."""

    @property
    def is_variational(self) -> bool:
        """Whether `model` is one of the built-in trained circuits."""
        return self.model in ("qnn", "vqc")

    def get_inactive_keys(self) -> dict[str, str]:
        if self.model not in _INACTIVE_KEYS:
            return _INACTIVE_KEYS_OF_PLUGINS
        inactive = {"model-options": f"model={self.model} is built in"}
        if self.ansatz == "qfedinf":
            inactive |= dict.fromkeys(("entangler", "entanglement"), "qfedinf has a fixed CX chain")
        return inactive | _INACTIVE_KEYS[self.model]

    @field_validator("model")
    @classmethod
    def _check_model_name(cls, name: str) -> str:
        return check_component_name("model", name, _INACTIVE_KEYS)

    @model_validator(mode="after")
    def _check_readout(self) -> Self:
        if self.readout == "linear" and self.model == "vqc":
            raise ValueError("readout=linear needs model=qnn: vqc trains no read-out.")
        return self


class TrainingOptions(SettingsGroup):
    """How a client trains in one round."""

    optimizer: Annotated[
        Literal["server-adam", "adam", "gradient-descent", "cobyla", "spsa", "l-bfgs"] | None,
        Unset("auto"),
    ] = None
    """`server-adam` takes one gradient step on each client, and runs Adam on the server. `adam`,
    `gradient-descent`, `cobyla`, `spsa` and `l-bfgs` train on the clients. `auto` is `server-adam`,
    [unless the run needs local training](models.md#training)."""
    loss: Literal["cross-entropy", "squared-error"] = "cross-entropy"
    """The classification loss of `qnn` and `vqc`."""
    local_steps: Annotated[PositiveInt | None, Unset(0)] = Field(None, le=10**6)
    """Optimiser steps a round; 0 is 1 for `server-adam`, 40 for COBYLA and SPSA, 100 for `pegasos`,
    and else 20."""
    learning_rate: Annotated[PositiveFloat | None, Unset("auto")] = Field(None, le=100)
    """The optimiser's step size in the first round; `auto` is 0.8 / √angles, up to 0.2, for
    `server-adam`, and else 0.15."""
    final_rate: Annotated[PositiveFloat | None, Unset("auto")] = Field(None, le=1)
    """The share of the step size that is left in the last round, along a cosine; `auto` is 0.1 for
    `server-adam` (0.3 below 20 rounds), and else 0.03."""
    batch_size: Annotated[PositiveInt | None, Unset(0)] = None
    """Rows a step; 0 is 256. For `server-adam` it is 64 from 256 angles on; for the others it grows
    if a round would otherwise skip rows."""
    tolerance: float = Field(0.0, ge=0)
    """Gradient descent stops once the loss is at most this."""
    proximal: float = Field(0.0, ge=0)
    """FedProx's μ: the penalty μ/2 · |θᵢ − θ|² holds a client near the global model."""
    correct_skew: Annotated[bool | None, Unset("auto")] = None
    """Train against the client's own class shares, so that label skew does not bias many local
    steps; `auto` is true except for `server-adam`."""
    freeze_circuit: bool = False
    """Keep the initial angles and train only the classical parameters, as a baseline."""
    pegasos_lambda: float = Field(1e-3, gt=0, le=1e3)
    """Pegasos's regularisation λ."""
    pegasos_mask: float = Field(1.0, ge=0, le=100)
    """Noise on a Pegasos update, in units of its largest single row; 0 reveals the samples."""

    def get_inactive_keys(self) -> dict[str, str]:
        if self.optimizer == "gradient-descent":
            return {}
        return {"tolerance": "only optimizer=gradient-descent stops at a tolerance"}

    @property
    def server_adam_rates(self) -> tuple[float, float] | None:
        """The learning rate and the final rate if the server runs Adam, and else None."""
        rates = self.learning_rate or LOCAL_LEARNING_RATE, self.final_rate or LOCAL_FINAL_RATE
        return rates if self.optimizer == SERVER_ADAM else None

    def resolve_client_options(self, uplink: str) -> Self:
        """What a client runs: for `server-adam`, plain gradient descent; else these options."""
        if self.optimizer != SERVER_ADAM:
            return self
        # Adam is independent of this rate. The `phase` uplink's noise is absolute, so it needs
        # large deltas; otherwise small ones keep the circular mean linear.
        values = {"learning_rate": 1.0 if uplink == "phase" else 0.05, "final_rate": 1.0}
        values |= {"batch_size": self.batch_size or _MIN_BATCH_SIZE}
        return self.model_copy(update=values | {"local_steps": self.local_steps or 1})

    def resolve_personal_options(self) -> Self:
        """How a personal model trains. `server-adam` yields none, so local Adam takes its place."""
        if self.optimizer != SERVER_ADAM:
            return self
        values = {"optimizer": "adam", "local_steps": _PERSONAL_STEPS, "correct_skew": True}
        return self.model_copy(update=values | {"batch_size": self.batch_size or _MIN_BATCH_SIZE})

    def resolve_step_count(self) -> int:
        """The optimiser's steps in a round."""
        is_gradient_free = self.optimizer in GRADIENT_FREE_OPTIMIZERS
        return self.local_steps or (_GRADIENT_FREE_STEPS if is_gradient_free else _GRADIENT_STEPS)

    def resolve_batch_size(self, row_count: int, step_count: int | None = None) -> int:
        """The rows in a step, for a client with `row_count` rows that takes `step_count` steps."""
        if self.optimizer in ("cobyla", "spsa", "l-bfgs"):
            # These compare losses, so they keep one batch for the round: by default, every row.
            return min(row_count, self.batch_size or row_count)
        rows_per_step = -(-row_count // (step_count or self.resolve_step_count()))
        return min(row_count, self.batch_size or max(_MIN_BATCH_SIZE, rows_per_step))
