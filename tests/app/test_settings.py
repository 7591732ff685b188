"""Flat keys, groups, and keys that do not apply."""

import pytest

from flwr_faaa.app.settings import Settings, get_group_classes
from flwr_faaa.config.sources import merge_setting_sources
from flwr_faaa.errors import InputError


def test_each_key_belongs_to_one_group():
    keys = [key for group in get_group_classes().values() for key in group.get_field_names()]
    assert len(keys) == len(set(keys))


def test_flat_form_round_trips_also_as_text():
    values = {"shots": 8, "rule": "krum", "rule-options": {"num_malicious_nodes": 1}, "depth": 2}
    settings = Settings.from_flat(values)
    assert Settings.from_flat(settings.to_flat()) == settings
    assert Settings.from_flat({k: str(v) for k, v in settings.to_flat().items()}) == settings
    assert None not in settings.to_flat().values()


def test_sentinels_become_none():
    settings = Settings.from_flat({"shots": "0", "beta": "auto", "circuit": "", "dp-epsilon": 0})
    assert settings == Settings.from_flat({})
    assert settings.backend.shots is settings.strategy.beta is settings.model.circuit is None


@pytest.mark.parametrize(
    "values",
    [
        {"pegasos-lambda": 0.1},
        {"dp-clip": 0.123},
        {"dirichlet-alpha": 0.1, "partition": "iid"},
        {"gate-error": 0.1, "backend": "fake_manila"},
        {"local-share": 5},
        {"entangler": "cz", "model": "pegasos"},
        {"model-options": {"depth": 1}},
        {"alpha": 1, "rule": "fedmedian"},
    ],
    ids=lambda values: next(iter(values)),
)
def test_key_that_does_not_apply_is_rejected_or_reset(values):
    key = next(iter(values))
    with pytest.raises(InputError, match=f"{key} cannot be used here"):
        Settings.from_flat(values)
    assert key not in Settings.from_flat(values, reset_inactive=True).get_non_default_keys()


def test_one_error_lists_every_problem():
    with pytest.raises(InputError, match=r"(?s)Did you mean 'depth'.*quorum = 0"):
        Settings.from_flat({"depht": 1, "quorum": 0})


def test_dotted_assignments_extend_a_toml_table(tmp_path):
    (config := tmp_path / "run.toml").write_text("[rule-options]\neta = 0.5\ntau = 1\n")
    values = merge_setting_sources(config, ["rule-options.eta=0.05", "rule-options.name=x"])
    assert values == {"rule-options": {"eta": 0.05, "tau": 1, "name": "x"}}
