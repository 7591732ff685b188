"""The settings of runs that earlier releases stored."""

import math
from collections.abc import Mapping
from typing import Any

from flwr_faaa.app.settings import Settings
from flwr_faaa.privacy.accounting import THRESHOLD_DELTA_FRACTION, PrivacyCost

_FORMAT_1_VALUES = {"data-version": 1}
"""For each key that format 1 lacks, the value that gives its behaviour, if not the default."""
_FORMAT_1_DEFAULTS: dict[str, Any] = {
    "num-clients": 5,
    "num-server-rounds": 10,
    "encoding": "kmer",
    "depth": 3,
    "logit-scale": 16.0,
    "learning-rate": 0.15,
    "final-rate": 0.03,
    "correct-skew": True,
    "uplink": "phase",
    "dp-clip": 0.5,
}
"""The defaults of format 1 that have changed since. A sweep stores only the given keys."""
_FORMAT_2_DEFAULTS = {"data-version": 2}

DEFAULTS_FORMAT = 3
"""Identifies today's defaults in a sweep. It rises when a default changes."""


def get_stored_defaults(stored_format: int) -> dict[str, Any]:
    """The flat defaults of a sweep whose `defaults-format` is `stored_format`."""
    changed = {1: _FORMAT_1_VALUES | _FORMAT_1_DEFAULTS, 2: _FORMAT_2_DEFAULTS}
    return Settings.get_flat_defaults() | changed.get(stored_format, {})


def migrate_settings(stored: Mapping[str, Any], stored_format: int) -> dict[str, Any]:
    """Today's flat keys for the `stored` ones, such that the run behaves as it did."""
    values = dict(stored)
    if stored_format == 1:
        values = _FORMAT_1_VALUES | values
        if values["optimizer"] == "auto" and _all_clients_use_shots(values):
            values["optimizer"] = "spsa"
        for key in ("gate-error", "readout-error"):  # they applied only to clients on `aer`
            rates = [values[key] if name == "aer" else 0 for name in values["backend"].split(",")]
            values[key] = ",".join(map(str, rates))
        if values["rule"] == "faaa" and not values.get("rule-options"):
            values["rule-options"] = '{"stateful": false}'
        if float(values["dp-epsilon"]):
            values |= _convert_per_round_privacy(values)
    return Settings.from_flat(values, reset_inactive=True).to_stored()


def _convert_per_round_privacy(values: Mapping[str, Any]) -> dict[str, Any]:
    """The whole run's budget that gives each round the noise of format 1's per-round ε."""
    delta, round_count = float(values["dp-delta"]), int(values["num-server-rounds"])
    round_mu = float(values["dp-epsilon"]) / math.sqrt(2 * math.log(1.25 / delta))
    cost = PrivacyCost(round_count * round_mu**2, THRESHOLD_DELTA_FRACTION * delta)
    return {
        "dp-epsilon": cost.compute_epsilon(delta),
        "dp-unit": "client",
        "dp-statistics-share": 0,
    }


def _all_clients_use_shots(values: Mapping[str, Any]) -> bool:
    return bool(int(values["shots"])) or "exact" not in values["backend"].split(",")
