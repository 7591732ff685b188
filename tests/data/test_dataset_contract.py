"""What every `Dataset` guarantees."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_wine

from flwr_faaa.data import (
    DataOptions,
    Dataset,
    as_samples,
    collect_federation,
    create_dataset,
    load_federation,
    save_samples,
)
from flwr_faaa.errors import InputError

PLUGIN = "python:blobs_plugin:Blobs"
X, Y = load_wine(return_X_y=True)
PAIRS = [(X[start::3], Y[start::3]) for start in range(3)]


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.chdir(tmp_path)
    Path("clients").mkdir()
    save_samples(as_samples(X, Y), "wine.npz")
    for index, pair in enumerate(PAIRS):
        save_samples(as_samples(*pair), f"clients/client-{index}.npz")


# Each takes a variant, 0 or 1, that changes the rows.
FACTORIES = {
    "bundled": lambda variant: create_dataset(DataOptions(seed=variant)),
    "digits": lambda variant: create_dataset(DataOptions(data="digits", image_size=4 + variant)),
    "file": lambda variant: create_dataset(DataOptions(data="wine.npz", num_clients=2 + variant)),
    "client files": lambda variant: create_dataset(DataOptions(data="clients", seed=variant)),
    "arrays": lambda variant: create_dataset(DataOptions(), (X + variant, Y)),
    "client arrays": lambda variant: create_dataset(
        DataOptions(), PAIRS[1:], (X[variant::3], Y[variant::3])
    ),
    "federation": lambda variant: load_federation(DataOptions(seed=variant)),
    "plugin": lambda variant: create_dataset(
        DataOptions(data=PLUGIN, data_options={"client_count": 2 + variant})
    ),
}


def get_content(dataset):
    return collect_federation(dataset).compute_digest()


@pytest.mark.parametrize("name", FACTORIES)
def test_dataset_contract(name):
    dataset, same, other = map(FACTORIES[name], [0, 0, 1])
    assert isinstance(dataset, Dataset)
    shards = [dataset.load_shard(index) for index in range(dataset.count_clients())]
    assert len({shard.name for shard in shards}) == len(shards) > 1
    test = collect_federation(dataset).test
    for shard in shards:
        assert len(shard.train) > 0
        assert not np.isin(shard.train.digests, test.digests).any()
        for samples in (shard.train, shard.held_out):
            assert (samples.modality, samples.feature_shape) == (test.modality, test.feature_shape)
            assert samples.labels.shape == (len(samples),)
    assert get_content(dataset) == get_content(same) != get_content(other)
    assert dataset.compute_digest() == same.compute_digest() != other.compute_digest()


def test_digests_are_equal_in_another_process():
    code = "from test_dataset_contract import FACTORIES\n"
    code += "print(*(factory(0).compute_digest() for factory in FACTORIES.values()))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == [factory(0).compute_digest() for factory in FACTORIES.values()]


def test_file_digest_depends_on_content_and_not_on_directory():
    def compute_digest(path):
        return create_dataset(DataOptions(data=path)).compute_digest()

    shutil.copytree("clients", "copy", copy_function=shutil.copyfile)
    assert compute_digest("copy") == compute_digest("clients")
    Path("copy/client-0.npz").write_bytes(b"not parsed")
    assert compute_digest("copy") != compute_digest("clients")


@pytest.mark.parametrize(("data", "path"), [((X, Y), "wine.npz"), (PAIRS, "clients")])
def test_arrays_give_same_federation_as_files(data, path):
    expected = get_content(create_dataset(DataOptions(data=path, seed=3)))
    assert get_content(create_dataset(DataOptions(seed=3), data)) == expected


@pytest.mark.parametrize("values", [{"partition": "iid"}, {"image-size": 8}])
def test_key_that_data_leaves_unused_is_rejected(values):
    with pytest.raises(InputError, match=f"{next(iter(values))} cannot be used here"):
        create_dataset(DataOptions(**values), PAIRS).count_clients()


def test_plugin_trains_by_name_and_as_object():
    from blobs_plugin import Blobs

    from flwr_faaa.experiment import simulate

    settings = {"num-server-rounds": 3, "links": "ideal"}
    by_name = simulate(settings | {"data": PLUGIN, "data-options": {"client_count": 2}})
    assert by_name.accuracy == simulate(settings, data=Blobs(2)).accuracy > 0.9
    assert [client["name"] for client in by_name.summary["clients"]] == ["lab-0", "lab-1"]


def test_invalid_plugin_is_rejected_with_cause(monkeypatch):
    from blobs_plugin import Blobs

    monkeypatch.setattr(Blobs, "load_shard", lambda self, index: (X, Y))
    with pytest.raises(InputError, match="load_shard must return Shard"):
        load_federation(DataOptions(data=PLUGIN))
    monkeypatch.delattr(Blobs, "compute_digest")
    with pytest.raises(InputError, match="lacks compute_digest"):
        load_federation(DataOptions(data=PLUGIN))


@pytest.mark.parametrize(
    "values",
    [
        {"dirichlet-alpha": 1, "partition": "iid"},
        {"classes-per-client": 3},
        {"size-skew": 1, "partition": "star"},
        {"test-fraction": 0.5, "test-data": "wine.npz"},
        {"partition": "iid", "site-column": "lab"},
        {"data-options": '{"a": 1}'},
        {"label-column": "y", "data": PLUGIN},
        {"classes": "0,1", "task": "regression"},
        {"k": 3, "encoding": "one-hot"},
    ],
)
def test_inactive_key_is_rejected(values):
    from flwr_faaa.app.settings import Settings

    with pytest.raises(InputError, match=f"{next(iter(values))} cannot be used here"):
        Settings.from_flat(values)
