"""Whole runs in which an honest client resembles a faulty one, and the converse."""

import numpy as np
import pytest
from faulty_clients import get_limited_clients, make_first_client_faulty
from sklearn.datasets import load_iris

from flwr_faaa.experiment import simulate

SKEW, BY_CLASS = {"dirichlet-alpha": 0.1}, {"partition": "by-class"}


@pytest.mark.parametrize(
    "settings",
    [
        SKEW | {"model": "pegasos", "seed": 1005},
        {"model": "pegasos", "num-clients": 50, "rows-per-client": 20, "seed": 1000},
        SKEW | {"optimizer": "l-bfgs", "seed": 1005},
        SKEW | {"num-clients": 20, "rows-per-client": 30, "clients-per-round": 4, "seed": 1001},
        BY_CLASS | {"num-clients": 4, "size-skew": 1.0, "seed": 1034},
        {"uplink": "phase", "links": "two-bad", "encoding": "zz", "seed": 1009},
        {"gate-error": "0.001,0.003,0.01,0.03,0.1", "num-clients": 10, "rows-per-client": 50}
        | {"seed": 1004},
    ],
    ids=[
        "one client with two classes",
        "many small clients",
        "local solver",
        "sample of new clients",
        "initial model fits the median client",
        "noisy phase uplink",
        "one noisy device",
    ],
)
def test_no_honest_client_is_limited(settings):
    assert not get_limited_clients(simulate(settings))


@pytest.mark.parametrize(
    "settings",
    [
        BY_CLASS | {"num-clients": 3, "seed": 1000},
        {"num-clients": 6, "clients-per-round": 3, "links": "high"}
        | {"dirichlet-alpha": 0.05, "seed": 115},
        {"num-clients": 3, "gate-error": "0,0.1,0.01", "readout-error": "0.05,0"}
        | {"dirichlet-alpha": 0.05, "seed": 416},
        {"num-clients": 6, "gate-error": "0.001,0.003,0.01,0.03,0.1", "links": "high"}
        | (BY_CLASS | {"uplink": "phase", "seed": 30151}),
    ],
    ids=[
        "oscillating gradients",
        "most clients fitted",
        "model adapted to a noisy device",
        "unequal devices",
    ],
)
def test_no_client_with_a_hard_class_is_limited(settings):
    assert not get_limited_clients(simulate(settings, data=load_iris(return_X_y=True)))


@pytest.mark.parametrize(
    ("settings", "row_count", "positive_share"),
    [
        ({"encoding": "zz", "seed": 16}, 300, 0.5),
        ({"encoding": "zz", "num-clients": 20, "seed": 0}, 300, 0.5),
        ({"num-clients": 10, "dirichlet-alpha": 1.0, "seed": 1}, 1200, 0.25),
    ],
    ids=["oscillating accuracy", "few rows", "minority class never predicted"],
)
def test_labels_without_signal_are_no_fault(settings, row_count, positive_share):
    rng = np.random.default_rng(settings["seed"])
    sequences = ["".join(bases) for bases in rng.choice(list("ACGT"), (row_count, 60))]
    labels = (rng.random(row_count) < positive_share).astype(int)
    assert not get_limited_clients(simulate(settings, data=(sequences, labels)))


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"model": "pegasos"}, 1000),
        ({"gate-error": "0,0.1"}, -1),
        ({"clients-per-round": 4}, 10),
        (SKEW | {"uplink": "phase"}, -1),
    ],
    ids=str,
)
def test_a_fault_is_found_where_the_bounds_are_wider(settings, factor, monkeypatch):
    make_first_client_faulty(monkeypatch, factor)
    assert get_limited_clients(simulate(settings)) == {"client-0"}
