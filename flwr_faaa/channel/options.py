"""The settings of the uplink."""

from typing import Literal

from pydantic import Field

from flwr_faaa.channel.presets import PRESETS
from flwr_faaa.config.group import SettingsGroup
from flwr_faaa.config.plugins import PluginOptions, is_plugin


class LinkOptions(SettingsGroup):
    links: str = "metro"
    """A preset (`ideal`, `low`, `medium`, `high`, `metro`, `two-bad`, `mostly-bad`, `slow-clean`),
    a TOML link file, a CSV file of recorded telemetry, or `python:package.module:Name`."""
    links_options: PluginOptions = None
    """The keyword arguments of a plugin's link or topology, as a JSON object."""
    uplink: Literal["phase", "scaled"] = "scaled"
    """Send the angles themselves, as in the paper, or their deltas times a gain."""
    copies_scale: float = Field(1.0, gt=0, le=1e6)
    """Multiplies every link's copies; at least 2 remain."""
    teleportation: Literal["exact", "aer"] = "exact"
    """Draw the counts from their exact distribution, or run the three-qubit circuit on Aer."""

    @property
    def is_plugin(self) -> bool:
        """Whether `links` names a user's class, and not a preset or a file. Imports no plugin."""
        return self.links not in PRESETS and is_plugin("links", self.links)

    def get_inactive_keys(self) -> dict[str, str]:
        if self.is_plugin:
            reason = "a plugin's link takes its arguments from links-options"
            return dict.fromkeys(("copies-scale", "teleportation"), reason)
        return {"links-options": f"links={self.links} is not a plugin"}
