"""Sites that record the same thing differently are named, and real label skew is accepted."""

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine

from flwr_faaa.data import DataOptions, collect_federation, create_dataset, load_federation
from flwr_faaa.errors import InputError


def make_site(seed, classes=("0", "1"), offset=0):
    rng = np.random.default_rng(seed)
    y = np.arange(100) % 2
    X = rng.normal([100, 0, 37, 75], [20, 1, 0.5, 12], (100, 4))
    X[:, 1] += 2 * (y + offset)
    return X, np.array(classes)[y]


def load_sites(sites, **settings):
    return collect_federation(create_dataset(DataOptions(**settings), sites))


@pytest.mark.parametrize(
    ("column", "factor", "shift"),
    [(0, 1 / 18, 0), (1, 1000, 0), (2, 1.8, 32), (3, 2.2, 0), (2, 1.609, 0), (2, 1, 273.15)],
    ids=["mmol/l", "around zero", "Fahrenheit", "pounds", "miles", "Kelvin"],
)
def test_site_in_other_units_is_named(column, factor, shift):
    sites = list(map(make_site, range(3)))
    sites[2][0][:, column] = sites[2][0][:, column] * factor + shift
    with pytest.raises(InputError, match=f"'client-2' seem to use different units.*'{column + 1}'"):
        load_sites(sites)
    assert len(load_sites(sites, check_sites=False).shards) == 3


def test_shifted_population_is_accepted_and_so_is_a_small_factor_in_a_stored_run():
    sites = list(map(make_site, range(3)))
    sites[2][0][:, 2] += 0.609 * 37
    assert len(load_sites(sites).shards) == 3
    sites[2] = make_site(2)
    sites[2][0][:, 2] *= 1.609
    assert len(load_sites(sites, data_version=2).shards) == 3


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("0", "1"), ("neg", "pos")),
        (("B", "M"), ("benign", "malignant")),
        (("no", "yes"), ("ill", "well")),
        (("healthy", "tumor"), ("healthy", "tumour")),
    ],
)
def test_sites_with_other_class_names_are_named(first, second):
    with pytest.raises(InputError, match=f"'client-0'.*{first[0]}.*'client-1'.*{second[0]}"):
        load_sites([make_site(0, first), make_site(1, second)])


def test_class_in_two_cases_across_sites_is_rejected():
    with pytest.raises(InputError, match="'Case', 'case'"):
        load_sites([make_site(0, ("case", "x")), make_site(1, ("Case", "x"))])


def test_dna_sites_with_other_class_names_are_named(make_sequences):
    names = [["case", "control"], ["ill", "well"]]
    with pytest.raises(InputError, match="other names"):
        load_sites([(make_sequences(60, seed=i), names[i] * 30) for i in range(2)])


def test_similar_name_of_different_class_is_accepted():
    sites = [make_site(0, ("bird", "cat")), make_site(1, ("bird", "cattle"))]
    sites[1][0][1::2, 3] += 300
    assert len(load_sites(sites).test.class_counts) == 3


def test_sites_with_different_classes_are_accepted():
    sites = [make_site(0, ("cat", "dog")), make_site(1, ("fox", "owl"), offset=2)]
    assert len(load_sites(sites).test.class_counts) == 4


@pytest.mark.parametrize("load", [load_iris, load_wine, load_breast_cancer, load_digits])
@pytest.mark.parametrize("partition", ["dirichlet", "by-class", "star"])
def test_label_skew_in_real_data_is_accepted(load, partition):
    for seed in range(5):
        options = DataOptions(partition=partition, seed=seed, num_clients=2 + seed)
        shards = collect_federation(create_dataset(options, load(return_X_y=True))).shards
        sites = [(shard.train.values, shard.train.labels) for shard in shards]
        assert len(load_sites(sites).shards) == len(shards)


def test_site_in_two_spellings_is_rejected(write_table):
    X, y = make_site(0)
    path = write_table(
        {"site": ["Lab A", "lab_a", "Lab B", "Lab B"] * 25, "x": X[:, 0], "label": y}
    )
    with pytest.raises(InputError, match="'Lab A', 'lab_a'"):
        load_federation(DataOptions(data=str(path), site_column="site"))
