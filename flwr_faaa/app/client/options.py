"""The keys of a SuperNode's --node-config, and how they override a run's settings."""

import math
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from flwr_faaa.app.settings import Settings
from flwr_faaa.channel.presets import PRESETS
from flwr_faaa.config.group import Unset
from flwr_faaa.config.plugins import PluginOptions
from flwr_faaa.data.options import ReadOptions
from flwr_faaa.engine.base import Device
from flwr_faaa.errors import InputError
from flwr_faaa.privacy.ledger import PrivacyLimits
from flwr_faaa.quantum.backends.options import is_builtin, is_paid

OptionalText = Annotated[str | None, Unset("")]


class NodeOptions(ReadOptions):
    """What a node's owner decides. A key that a run also has always takes the node's value."""

    partition_id: int = Field(ge=0)
    num_partitions: Annotated[PositiveInt | None, Unset(0)] = None
    """Set by Flower's simulation."""
    name: OptionalText = None
    data: OptionalText = None
    data_options: PluginOptions = None
    links: OptionalText = None
    """Without it, the run may choose a preset."""
    links_options: PluginOptions = None
    backend: OptionalText = None
    """Without it, the run may choose a built-in simulator."""
    backend_options: PluginOptions = None
    shot_budget: int = Field(0, ge=0)
    qpu_budget: float = Field(600.0, ge=0)
    device: Device = "auto"
    min_rows: int = Field(20, ge=1)
    """The fewest distinct training rows with which the node takes part."""
    max_epsilon: PositiveFloat | None = None
    """The largest ε of one run. With either cap, the node refuses runs without privacy."""
    max_total_epsilon: PositiveFloat | None = None
    """The largest ε of all runs in the node's ledger together."""
    max_delta: float = Field(1e-5, gt=0, lt=1)
    """The δ at which both hold, whatever a run's `dp-delta`."""
    allowed_plugins: str = ""
    """The models and tasks that a run may name, separated by commas."""
    ledger_directory: str = Field("~/.flwr-faaa/ledger", alias="ledger")
    secret_file: OptionalText = None
    state_directory: OptionalText = None

    @property
    def is_simulated(self) -> bool:
        return self.data is None

    @property
    def privacy_limits(self) -> PrivacyLimits:
        caps = (self.max_epsilon or math.inf, self.max_total_epsilon or math.inf)
        return PrivacyLimits(*caps, self.max_delta)

    def override_settings(self, settings: Settings) -> Settings:
        """`settings` with the node's values: a run chooses no file, plugin or paid device."""
        # Version 1 sends exact class names, and refuses a table for its rare values.
        is_private = settings.privacy.is_enabled and settings.data.data_version > 1
        if (self.max_epsilon or self.max_total_epsilon) and not is_private:
            key = "max-epsilon" if self.max_epsilon else "max-total-epsilon"
            raise InputError(
                f"This node's {key} = {self.to_flat()[key]:g} admits only private runs. "
                "Start a new run with dp-epsilon."
            )
        if self.links is None and settings.channel.links not in PRESETS:
            raise InputError(
                "A node opens no link file or plugin that a run names; "
                "set links in its node config."
            )
        if self.backend is None and not all(
            is_builtin(name) and not is_paid(name) for name in settings.backend.backends
        ):
            raise InputError(
                "A run cannot choose a paid back end or a plugin; set backend in the node config."
            )
        run_keys = Settings.get_flat_defaults()
        overrides = {key: value for key, value in self.to_flat().items() if key in run_keys}
        overrides["links"] = self.links or settings.channel.links
        overrides["backend"] = self.backend or settings.backend.backend
        return settings.with_values(overrides, "node config")

    def check_plugin_allowed(self, key: str, name: str) -> None:
        """Raise `InputError` if a real node's owner has not allowed the plugin `name`."""
        allowed = [entry.strip() for entry in self.allowed_plugins.split(",")]
        if not self.is_simulated and name not in allowed:
            raise InputError(f"{key} = {name!r} is not in this node's allowed-plugins.")
