"""The default settings under label skew, bad links and faulty clients."""

from dataclasses import replace

import numpy as np
import pytest
from faulty_clients import get_limited_clients, make_first_client_faulty
from sklearn.datasets import load_diabetes
from toy import make_gc_dataset

from flwr_faaa.data import FederatedDataset, load_federation
from flwr_faaa.data.options import DataOptions
from flwr_faaa.experiment import simulate


@pytest.mark.parametrize("links", ["metro", "two-bad", "mostly-bad"])
@pytest.mark.parametrize("skew", [{"partition": "by-class"}, {"dirichlet-alpha": 0.1}], ids=str)
def test_clients_with_one_class_train_a_good_model(skew, links):
    run = simulate(skew | {"links": links})
    assert run.accuracy > 0.87
    assert not get_limited_clients(run)


@pytest.mark.parametrize("site", [0, 4], ids=["clean link", "bad link"])
def test_class_of_a_single_site_is_learnt(site):
    rng = np.random.default_rng(0)
    profiles = {"a": [0.3, 0.2, 0.2, 0.3], "b": [0.2, 0.3, 0.3, 0.2], "c": [0.35, 0.15, 0.3, 0.2]}

    def draw_rows(classes):
        labels = list(classes) * 50
        return ["".join(rng.choice(list("ACGT"), 200, p=profiles[c])) for c in labels], labels

    shards = [draw_rows("ac" if index == site else "ab") for index in range(5)]
    run = simulate({"links": "two-bad"}, data=shards, test_data=draw_rows("abc"))
    assert run.summary["confusion"][2][2] / 50 > 0.8
    assert not get_limited_clients(run)


@pytest.mark.parametrize(("factor", "offset"), [(-1, 0), (10, 0), (1000, 0), (1, 100)])
def test_faulty_client_is_named_and_costs_little_accuracy(factor, offset, monkeypatch):
    make_first_client_faulty(monkeypatch, factor, offset)
    run = simulate()
    assert run.accuracy > 0.88
    assert get_limited_clients(run) == {"client-0"}


def test_clients_with_swapped_labels_are_named():
    federation = load_federation(DataOptions(num_clients=10, partition="iid"))
    shards = list(federation.shards)
    for index in (0, 1):
        rows = shards[index].train
        first, second = rows.class_counts
        swapped = np.where(rows.labels == first, second, first)
        shards[index] = replace(shards[index], train=replace(rows, labels=swapped))
    run = simulate(data=FederatedDataset(shards, federation.test))
    assert run.accuracy > 0.88
    assert get_limited_clients(run) == {"client-0", "client-1"}


def test_partition_does_not_change_the_model_over_ideal_links():
    """The mean of full-batch gradients is the pooled gradient."""
    sequences, labels = map(np.array, make_gc_dataset(120))
    values, test = {"links": "ideal", "rule": "fedavg"}, make_gc_dataset(20, seed=1)
    by_class, mixed = (
        simulate(
            values,
            data=[(sequences[rows].tolist(), labels[rows]) for rows in np.split(order, [30, 80])],
            test_data=test,
        ).model.parameters
        for order in (np.argsort(labels), np.arange(120))
    )
    np.testing.assert_allclose(by_class, mixed, atol=1e-4)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, ("server-adam", 15, 11, False)),
        ({"clients-per-round": 2}, ("server-adam", 40, 11, False)),
        ({"num-server-rounds": 2}, ("auto", 2, 11, True)),
        ({"local-steps": 1}, ("auto", 10, 11, True)),
        ({"optimizer": "spsa", "local-steps": 1}, ("spsa", 10, 3, True)),
        ({"model": "pegasos", "local-steps": 1}, ("auto", 10, "auto", "auto")),
    ],
    ids=str,
)
def test_run_records_the_resolved_defaults(values, expected):
    settings = simulate(values | {"rows-per-client": 20}).settings
    keys = ("optimizer", "num-server-rounds", "depth", "correct-skew")
    assert tuple(settings[key] for key in keys) == expected


def test_regression_on_diabetes_is_level_with_pooled_ridge():
    rows = load_diabetes(return_X_y=True)
    summaries = [simulate({"baselines": "linear", "seed": s}, data=rows).summary for s in range(3)]
    assert np.mean([each["r2"] - each["ridge-r2"] for each in summaries]) > -0.03
