"""The one schema behind --set, TOML files, --run-config and `simulate`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, Self

from flwr_faaa.app.options import PrivacyOptions, RoundOptions, RunOptions
from flwr_faaa.channel.options import LinkOptions
from flwr_faaa.config.group import SettingsGroup, format_unknown_key
from flwr_faaa.config.sources import normalize_keys
from flwr_faaa.data.limits import MAX_ROWS
from flwr_faaa.data.options import DataOptions, EncodingOptions
from flwr_faaa.errors import InputError
from flwr_faaa.models.options import SERVER_ADAM, ModelOptions, TrainingOptions
from flwr_faaa.quantum.backends.options import BackendOptions
from flwr_faaa.strategy.options import StrategyOptions

KEYS_MUTABLE_ON_RESUME = {
    *("data", "test-data", "circuit", "links", "num-clients"),
    *("shot-budget", "qpu-budget", "job-timeout"),
}
"""A path may change, since its content is compared; a larger budget may continue a paid run."""
_LOSS_COMPARING_OPTIMIZERS = ("cobyla", "spsa", "l-bfgs")


@dataclass(frozen=True)
class Settings:
    """Every setting of a run, in groups. Flat keys are the only external form."""

    data: DataOptions
    encoding: EncodingOptions
    model: ModelOptions
    training: TrainingOptions
    backend: BackendOptions
    channel: LinkOptions
    strategy: StrategyOptions
    rounds: RoundOptions
    privacy: PrivacyOptions
    run: RunOptions

    @classmethod
    def from_flat(
        cls, values: Mapping[str, Any], source: str = "", *, reset_inactive: bool = False
    ) -> Self:
        """Validate flat keys, or raise one `InputError` that lists every problem.

        Args:
            values: Flat keys and their values; missing keys take their defaults.
            source: Where the values come from, as a prefix for the error message.
            reset_inactive: Give a key that does not apply to this run its default, instead of
                rejecting it. Stored runs and the cells of a sweep need this.
        """
        groups, problems = {}, []
        values, owners = normalize_keys(values), _get_key_owners()
        problems += [format_unknown_key(key, owners) for key in values if key not in owners]
        for name, group_class in get_group_classes().items():
            try:
                groups[name] = group_class.parse(
                    {key: value for key, value in values.items() if owners.get(key) == name}
                )
            except InputError as error:
                problems.append(str(error))
        if not problems:
            settings = cls(**groups)
            unused = settings.get_unused_keys()
            if unused and reset_inactive:
                used = {key: value for key, value in values.items() if key not in unused}
                return cls.from_flat(used, source, reset_inactive=True)
            problems = [f"{key} cannot be used here: {reason}." for key, reason in unused.items()]
            problems += settings._list_conflicts()
        if problems:
            raise InputError((f"{source}: " if source else "") + "\n".join(problems))
        return settings

    @staticmethod
    def get_flat_defaults() -> dict[str, Any]:
        """The default of each flat key."""
        classes = get_group_classes().values()
        return {key: value for c in classes for key, value in c.get_flat_defaults().items()}

    @staticmethod
    def select_given_values(run_config: Mapping[str, Any]) -> dict[str, Any]:
        """The entries that differ from the defaults, since Flower fills in every declared key."""
        defaults = Settings.get_flat_defaults()
        return {k: v for k, v in normalize_keys(run_config).items() if v != defaults.get(k)}

    @property
    def seed(self) -> int:
        return self.data.seed

    @cached_property
    def client_training(self) -> TrainingOptions:
        """`training`, as a client runs it."""
        options = self.training.resolve_client_options(self.channel.uplink)
        if not self.privacy.is_per_record:
            return options
        # With shots, `auto` and `server-adam` could estimate one gradient for all rows.
        replacements = {None: "adam", SERVER_ADAM: "gradient-descent"}
        optimizer = replacements.get(options.optimizer, options.optimizer)
        return options.model_copy(update={"batch_size": MAX_ROWS, "optimizer": optimizer})

    @property
    def is_release_0_1_privacy(self) -> bool:
        """Whether this is a migrated private run, whose clients send their exact class names."""
        return self.privacy.dp_unit == "client" and self.data.data_version == 1

    def to_flat(self) -> dict[str, Any]:
        """The inverse of `from_flat`."""
        return {k: v for group in self._list_groups() for k, v in group.to_flat().items()}

    def to_stored(self) -> dict[str, Any]:
        """The flat keys that determine the result: all but those of `RunOptions`."""
        return {k: v for k, v in self.to_flat().items() if k not in RunOptions.get_field_names()}

    def with_values(self, values: Mapping[str, Any], source: str = "") -> Self:
        """A copy with these flat `values`. Keys that they make inactive are not checked."""
        owners, groups = _get_key_owners(), {}
        for name in {owners[key] for key in values}:
            group = getattr(self, name)
            changes = {key: value for key, value in values.items() if owners[key] == name}
            groups[name] = group.parse(group.to_flat() | changes, source)
        return replace(self, **groups)

    def with_node_count(self, node_count: int) -> Self:
        """A copy whose `num-clients`, if unset, is the size of Flower's simulation."""
        return self if self.data.num_clients else self.with_values({"num-clients": node_count})

    def get_non_default_keys(self) -> list[str]:
        """The flat keys whose values differ from their defaults."""
        return [key for group in self._list_groups() for key in group.get_non_default_keys()]

    def get_unset_keys(self) -> list[str]:
        """The flat keys whose values are None."""
        groups = self._list_groups()
        return [k for g in groups for k, n in g.get_field_names().items() if getattr(g, n) is None]

    def get_inactive_keys(self) -> dict[str, str]:
        """The flat keys that have no effect on this run, each with the reason."""
        groups = self._list_groups()
        inactive = {k: v for group in groups for k, v in group.get_inactive_keys().items()}
        if self.privacy.is_enabled and self.run.baselines != "none":
            inactive["baselines"] = "they train without noise, which voids dp-epsilon"
        return inactive

    def get_unused_keys(self) -> dict[str, str]:
        """The inactive keys that have a non-default value, each with the reason."""
        inactive = self.get_inactive_keys()
        return {key: inactive[key] for key in self.get_non_default_keys() if key in inactive}

    def _list_groups(self) -> list[SettingsGroup]:
        return [getattr(self, name) for name in get_group_classes()]

    def _list_conflicts(self) -> list[str]:
        conflicts = []
        if self.privacy.is_enabled and self.strategy.requires_accuracies:
            conflicts.append(
                f"rule={self.strategy.rule} needs accuracies, which private clients withhold."
            )
        if self.privacy.is_enabled and self.rounds.is_personalized:
            conflicts.append(
                "personalize cannot be used here: personal models reach the server without noise, "
                "which voids dp-epsilon."
            )
        if self.privacy.is_per_record and self.training.optimizer in _LOSS_COMPARING_OPTIMIZERS:
            conflicts.append(
                f"optimizer={self.training.optimizer} needs exact losses, and dp-unit=record gives "
                "only noisy gradients. Leave optimizer at auto, or set dp-unit=client."
            )
        return conflicts


@cache
def get_group_classes() -> dict[str, Any]:
    """The `SettingsGroup` class of each field of `Settings`."""
    return {field.name: field.type for field in fields(Settings)}


@cache
def _get_key_owners() -> dict[str, str]:
    groups = get_group_classes().items()
    return {key: name for name, group_class in groups for key in group_class.get_field_names()}
