"""The settings of the server's strategy."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, field_validator

from flwr_faaa.config.group import SettingsGroup, Unset
from flwr_faaa.config.plugins import PluginOptions, check_component_name
from flwr_faaa.strategy.rules import RULES

_EXPONENT_KEYS = ("alpha", "gamma", "delta", "epsilon")
FAAA_KEYS = (*_EXPONENT_KEYS, "beta", "anchored")
FloatOrAuto = Annotated[NonNegativeFloat | None, Unset("auto")]


class StrategyOptions(SettingsGroup):
    """How the server aggregates the clients' models."""

    rule: str = "faaa"
    """The [strategy](strategy.md#rules): a built-in name, or `python:package.module:Name`."""
    rule_options: PluginOptions = None
    """The strategy's keyword arguments, as a JSON object."""
    alpha: FloatOrAuto = None
    """Eq. (1)'s exponent of fidelity; with `rule=faaa`, giving any exponent selects Eq. (1)."""
    gamma: FloatOrAuto = None
    """Eq. (1)'s exponent of latency."""
    delta: FloatOrAuto = None
    """Eq. (1)'s exponent of instability."""
    epsilon: FloatOrAuto = None
    """Eq. (1)'s ε; `auto` is the cohort's median of each quantity."""
    beta: FloatOrAuto = Field(None, le=1)
    """The weight of the circular mean in the blend; `auto` is 1, or 0.8 for `faaa-blend`."""
    anchored: bool = True
    """Measure angles from the round's starting model, and not from zero as the paper writes."""
    server_final_rate: float = Field(1.0, gt=0, le=1)
    """The server's learning rate in the last round; it decays geometrically from 1."""
    server_momentum: float = Field(0.0, ge=0, lt=1)
    """The fraction of its previous step that the server adds to the next."""

    @field_validator("rule")
    @classmethod
    def _check_rule(cls, name: str) -> str:
        return check_component_name("rule", name, RULES)

    @property
    def required_metrics(self) -> tuple[str, ...]:
        """The client metrics that a built-in rule reads. A plugin declares its own once created."""
        return RULES[self.rule].required_metrics if self.rule in RULES else ()

    @property
    def requires_accuracies(self) -> bool:
        """Whether the rule reads the clients' `accuracy` metric."""
        return "accuracy" in self.required_metrics

    def get_inactive_keys(self) -> dict[str, str]:
        rule = RULES.get(self.rule)
        inactive: dict[str, str] = {}
        if rule is None or rule.flower_class:
            inactive |= dict.fromkeys(FAAA_KEYS, f"rule={self.rule} is not a variant of FAAA")
        elif "weigher" in rule.keywords:
            reason = f"rule={self.rule} does not weight by Eq. (1)"
            inactive |= dict.fromkeys(_EXPONENT_KEYS, reason)
        if rule and rule.has_momentum:
            inactive["server-momentum"] = f"rule={self.rule} sets its momentum in rule-options"
        return inactive
