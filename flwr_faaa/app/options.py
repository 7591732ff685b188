"""The settings groups that belong to the app itself."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from flwr_faaa.config.group import SettingsGroup, Unset
from flwr_faaa.privacy.accounting import PrivacyCost, compute_budget

LOCAL_TRAINING_ROUNDS = 10
_DEFAULT_MAX_NORMS = {"record": 1.0, "client": 0.5}


class RunOptions(SettingsGroup):
    """What a run stores, and where. None of these keys changes the trained model."""

    out: Annotated[str | None, Unset("")] = None
    """The run directory; by default a new one under `runs/`."""
    resume: bool = False
    """Continue the run in `out`, with the settings that it has stored."""
    allow_plugin: bool = False
    """Let a resumed run import the `python:` references among its stored settings."""
    baselines: Annotated[Literal["none", "linear", "all"] | None, Unset("auto")] = None
    """Which [baselines](runs.md#baselines) a simulation trains: `none`, `linear` or `all`. `auto`
    is `all` if it writes a report. A private run trains none."""

    @model_validator(mode="after")
    def _check_resume(self) -> Self:
        if self.resume and self.out is None:
            raise ValueError("resume needs out, the directory of the run to continue.")
        return self


class RoundOptions(SettingsGroup):
    """How the server runs its rounds."""

    num_server_rounds: Annotated[PositiveInt | None, Unset("auto")] = Field(None, le=100_000)
    """Rounds of training; `auto` is [15 to 250](models.md#training) with `server-adam`, and else
    10."""
    clients_per_round: Annotated[PositiveInt | None, Unset(0)] = None
    """Clients sampled for each round; 0 is all."""
    round_deadline: Annotated[PositiveFloat | None, Unset(0.0)] = None
    """Seconds after which a round closes: of link time in simulation, of real time on nodes;
    0 waits for every client (on nodes, for an hour)."""
    quorum: int = Field(1, ge=1)
    """Replies that a round waits for past its deadline; with fewer, the model is unchanged."""
    max_staleness: int = Field(2, ge=0)
    """Rounds by which an update may be late and still count."""
    personalize: Literal["none", "weighted", "euclidean"] = "none"
    """How each client mixes the global model with its own."""
    global_share: float = Field(10.0, gt=0)
    """The poster's g in `weighted` personalisation."""
    local_share: float = Field(90.0, ge=0)
    """The poster's l in `weighted` personalisation."""

    @property
    def round_count(self) -> int:
        """`num-server-rounds`, which the server resolves before round 1."""
        return self.num_server_rounds or LOCAL_TRAINING_ROUNDS

    @property
    def is_personalized(self) -> bool:
        return self.personalize != "none"

    def get_inactive_keys(self) -> dict[str, str]:
        if self.personalize == "weighted":
            return {}
        return dict.fromkeys(("global-share", "local-share"), "only personalize=weighted uses it")

    @model_validator(mode="after")
    def _check_quorum(self) -> Self:
        if self.clients_per_round is not None and self.clients_per_round < self.quorum:
            raise ValueError("quorum cannot be larger than clients-per-round.")
        return self


class PrivacyOptions(SettingsGroup):
    """Differential privacy."""

    dp_epsilon: Annotated[float | None, Unset(0.0)] = Field(None, ge=1e-6, le=1e9)
    """The whole run's ε of [differential privacy](privacy.md#differential-privacy); 0 turns it
    off."""
    dp_delta: float = Field(1e-5, ge=1e-100, lt=1)
    """The whole run's δ."""
    dp_unit: Literal["record", "client"] = "record"
    """What the guarantee protects: each row, or a client's whole data set."""
    dp_clip: Annotated[PositiveFloat | None, Unset("auto")] = Field(None, le=1e6)
    """The norm to which a row's gradient, or a client's update, is clipped; `auto` is 1 for
    `record` and 0.5 for `client`."""
    dp_statistics_share: Annotated[float | None, Unset("auto")] = Field(None, ge=0, le=0.9)
    """The share of the budget for column scales, categories and class names; `auto` is what the
    data's shape needs, from 0 to 0.4."""

    @property
    def is_enabled(self) -> bool:
        return self.dp_epsilon is not None

    @property
    def is_per_record(self) -> bool:
        return self.is_enabled and self.dp_unit == "record"

    @property
    def max_norm(self) -> float:
        """`dp-clip`, with `auto` resolved."""
        return self.dp_clip or _DEFAULT_MAX_NORMS[self.dp_unit]

    @property
    def budget(self) -> PrivacyCost:
        """What a private run may spend at each client."""
        assert self.dp_epsilon is not None
        return compute_budget(self.dp_epsilon, self.dp_delta)

    def get_inactive_keys(self) -> dict[str, str]:
        if not self.is_enabled:
            keys = ("dp-delta", "dp-unit", "dp-clip", "dp-statistics-share")
            return dict.fromkeys(keys, "privacy is off without dp-epsilon")
        if self.dp_unit == "client":
            return {}
        keys = ("batch-size", "tolerance", "correct-skew", "freeze-circuit")
        return dict.fromkeys(keys, "dp-unit=record takes noisy gradients of all rows")
