"""Where circuits run, with how many shots, and how many of them may be paid for."""

import re
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from pydantic import Field, ValidationInfo, field_validator

from flwr_faaa.config.group import SettingsGroup, Unset
from flwr_faaa.config.plugins import PluginOptions, is_plugin
from flwr_faaa.engine.base import Device, DeviceOptions, Precision
from flwr_faaa.errors import InputError

EXACT = "exact"
AER = "aer"
DEFAULT_SHOTS = 1024

_BACKEND_NAME = re.compile(r"exact|aer|(fake|ibm)_[a-z0-9_]+")


def is_paid(backend: str) -> bool:
    """Whether shots on this back end use up an account's time."""
    return backend.startswith("ibm_")


def is_builtin(backend: str) -> bool:
    """Whether the name has a built-in form. `check_backend` finds out if the device exists."""
    return bool(_BACKEND_NAME.fullmatch(backend))


def check_backend_name(backend: str) -> None:
    """Raise `InputError` if the name is neither built in nor a plugin's. Imports no plugin."""
    if not (is_builtin(backend) or is_plugin("backend", backend)):
        raise InputError(
            f"{backend!r} is not a back end: choose exact, aer, fake_<device> (such as "
            "fake_manila), ibm_<device> or python:package.module:Name, or list several with commas"
        )


def _parse_rates(value: float | str) -> list[float]:
    return [float(part) for part in str(value).split(",")]


class ClientBackend(NamedTuple):
    """What distinguishes the back ends of a run's clients."""

    name: str
    gate_error: float
    readout_error: float

    def apply_to(self, options: "BackendOptions") -> "BackendOptions":
        """`options` with these error rates."""
        rates = {"gate_error": self.gate_error, "readout_error": self.readout_error}
        return options.model_copy(update=rates)


class BackendOptions(SettingsGroup):
    """Settings of the simulators and devices."""

    backend: str = EXACT
    """`exact`, `aer`, `fake_<device>`, `ibm_<device>` or a plugin; a list repeats over clients."""

    backend_options: PluginOptions = None
    """Keyword arguments of a plugin back end, as a JSON object."""

    shots: Annotated[Annotated[int, Field(gt=0, le=1_000_000)] | None, Unset(0)] = None
    """Shots a circuit; 0 means exact probabilities on `exact` and 1024 shots elsewhere."""

    device: Device = "auto"
    """Where the engine runs: `cpu`, `cuda`, or `auto` for the GPU where that is faster."""

    precision: Precision = "float64"
    """The precision of states on a GPU. The CPU always uses `float64`."""

    gate_error: float | str = 0.0
    """On `exact` and `aer`, the depolarising error of a two-qubit gate; one-qubit gates get a tenth
    of it. A list repeats over clients."""

    readout_error: float | str = 0.0
    """On `exact` and `aer`, the chance that a measured bit flips. A list repeats over clients."""

    state_preparation_noise: bool = True
    """Whether the gates that load amplitude inputs have noise, on `exact` and `fake_<device>`."""

    device_noise: bool = True
    """Whether a `fake_<device>` has its device's noise as well as its gates and layout."""

    shot_budget: int = Field(default=0, ge=0)
    """The most shots that a run may send to `ibm_<device>` back ends; 0 allows none."""

    qpu_budget: float = Field(default=600.0, ge=0)
    """The most seconds of QPU time that a run may use on `ibm_<device>` back ends."""

    job_timeout: float = Field(default=86400.0, gt=0)
    """Seconds to wait for one job on an `ibm_<device>`, including its time in the queue."""

    @field_validator("backend")
    @classmethod
    def _check_names(cls, text: str) -> str:
        names = [name.strip() for name in text.split(",")]
        for name in names:
            check_backend_name(name)
        return ",".join(names)

    @field_validator("gate_error", "readout_error", mode="before")
    @classmethod
    def _check_error_rates(cls, value: Any, info: ValidationInfo) -> float | str:
        limit = 1 if info.field_name == "gate_error" else 0.5
        with suppress(ValueError):
            rates = _parse_rates(value)
            if all(0 <= rate <= limit for rate in rates):
                return rates[0] if len(set(rates)) == 1 else ",".join(map(str, rates))
        raise ValueError(f"give a number from 0 to {limit}, or several separated by commas")

    def get_inactive_keys(self) -> dict[str, str]:
        names = self.backends
        inactive: dict[str, str] = {}
        if not {EXACT, AER}.intersection(names):
            reason = "only backend=exact and backend=aer have uniform noise"
            inactive |= dict.fromkeys(("gate-error", "readout-error"), reason)
        if not all(name == EXACT or name.startswith("fake_") for name in names):
            reason = "only backend=exact and backend=fake_<device> can load a state without gates"
            inactive["state-preparation-noise"] = reason
        if not any(name.startswith("fake_") for name in names):
            inactive["device-noise"] = "only backend=fake_<device> has a device's noise"
        if not any(map(is_paid, names)):
            inactive["shot-budget"] = "only backend=ibm_<device> is paid for"
        if all(map(is_builtin, names)):
            inactive["backend-options"] = "only a plugin back end takes options"
        if not any(map(is_builtin, names)):
            inactive["shots"] = "a plugin back end takes its shots from backend-options"
        if self.device == "cpu":
            inactive["precision"] = "device=cpu always uses float64"
        return inactive

    @property
    def device_options(self) -> DeviceOptions:
        """`device` and `precision`, as the engine takes them."""
        return DeviceOptions(self.device, self.precision)

    @property
    def backends(self) -> list[str]:
        """The listed back ends, in order."""
        return self.backend.split(",")

    def get_backend_name(self, client_index: int) -> str:
        """The back end of the client with this 0-based index."""
        return self.backends[client_index % len(self.backends)]

    def get_error_rates(self, client_index: int = 0) -> tuple[float, float]:
        """`gate_error` and `readout_error` of the client with this 0-based index."""
        gate, readout = _parse_rates(self.gate_error), _parse_rates(self.readout_error)
        return gate[client_index % len(gate)], readout[client_index % len(readout)]

    def select_backend(self, name: str, client_index: int) -> ClientBackend:
        """The back end `name` with the noise of the client with this 0-based index."""
        rates = self.get_error_rates(client_index) if name in (EXACT, AER) else (0.0, 0.0)
        return ClientBackend(name, *rates)

    def get_shots(self, backend: str) -> int | None:
        """Shots a circuit on this built-in back end; None if it is exact, or a plugin."""
        if not is_builtin(backend):
            return None
        return self.shots or (None if backend == EXACT else DEFAULT_SHOTS)
