import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flwr_faaa.data import DataOptions, load_federation, load_site, partition, read_samples
from flwr_faaa.errors import InputError


def load_data(data="human-worm-mini", **settings):
    return load_federation(DataOptions(data=str(data), **settings))


def count_rows(*parts):
    return Counter(row for part in parts for row in zip(part.values, part.labels, strict=True))


def count_train_rows(federation):
    return count_rows(*(shard.train for shard in federation.shards))


def count_held_out_rows(federation):
    return count_rows(*(shard.held_out for shard in federation.shards))


def compute_human_shares(federation):
    return np.array([np.mean(shard.train.labels == "human") for shard in federation.shards])


def test_default_federation_has_five_balanced_shards():
    federation = load_data()
    assert [len(shard.train) for shard in federation.shards] == [100] * 5
    assert federation.test.class_counts == {"human": 1200, "worm": 1200}
    assert compute_human_shares(federation).mean() == pytest.approx(0.5)
    assert len(count_train_rows(federation)) == 500
    assert not count_train_rows(federation) & count_rows(federation.test)
    assert count_held_out_rows(federation) <= count_rows(federation.test)
    for shard in federation.shards:
        assert shard.held_out.class_counts == shard.train.class_counts


def test_bundled_set_needs_no_reading_library():
    code = (
        "import sys, flwr_faaa.data as data; data.load_federation(data.DataOptions());"
        "print(*sys.modules)"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "numpy" in loaded
    assert not loaded & {"pandas", "Bio", "sklearn", "huggingface_hub", "python_calamine", "qiskit"}


def test_federation_is_cached_and_reproducible_by_seed():
    first = load_data(seed=1)
    assert load_data(seed=1) is first
    others = [load_data(seed=seed) for seed in range(2, 12)]
    assert all(
        other.test is first.test and count_train_rows(other) != count_train_rows(first)
        for other in others
    )
    again = load_data(seed=1)
    assert again is not first
    assert again.shards[3].train.fingerprint() == first.shards[3].train.fingerprint()


def test_label_skew_follows_the_partition():
    def measure_skew(**settings):
        return np.mean(
            [compute_human_shares(load_data(seed=seed, **settings)).std() for seed in range(20)]
        )

    assert measure_skew(partition="iid") == 0
    assert (
        0 < measure_skew(dirichlet_alpha=100) < measure_skew() < measure_skew(dirichlet_alpha=0.05)
    )
    assert sorted(compute_human_shares(load_data(partition="by-class", num_clients=4))) == [
        0,
        0,
        1,
        1,
    ]


def test_dirichlet_shares_have_the_spread_of_the_beta_distribution():
    shares = compute_human_shares(
        load_data(num_clients=200, rows_per_client=36, dirichlet_alpha=0.5)
    )
    assert shares.var() == pytest.approx(1 / (4 * (2 * 0.5 + 1)), rel=0.15)


def test_client_sizes_follow_settings():
    assert {len(shard.train) for shard in load_data(num_clients=1000).shards} == {7}
    sizes = [len(shard.train) for shard in load_data(size_skew=1).shards]
    assert sum(sizes) == 500
    assert max(sizes) > 2 * min(sizes)
    with pytest.raises(InputError, match="7,200 training rows"):
        load_data(rows_per_client=2000)


@given(
    class_rows=st.lists(st.integers(0, 300), min_size=1, max_size=8).filter(any),
    clients=st.integers(1, 40),
    kind=st.sampled_from(["iid", "dirichlet", "by-class"]),
    alpha=st.sampled_from([1e-9, 0.01, 0.5, 1e6]),
    size_skew=st.sampled_from([0, 1, 10]),
)
def test_planned_counts_match_both_margins(class_rows, clients, kind, alpha, size_skew):
    clients = min(clients, sum(class_rows))
    options = DataOptions(
        num_clients=clients, partition=kind, dirichlet_alpha=alpha, size_skew=size_skew
    )
    counts = partition.plan_mixed_counts(np.array(class_rows), options, partition.create_rng(0))
    assert counts.min() >= 0
    assert counts.sum(axis=0).tolist() == class_rows
    assert counts.sum(axis=1).min() >= 1
    assert size_skew or np.ptp(counts.sum(axis=1)) <= 1


def test_file_is_used_whole_and_split_by_class(write_dna_file):
    path = write_dna_file(["a"] * 700 + ["b"] * 250 + ["c"] * 50 + ["lone"])
    federation = load_data(path)
    assert federation.test.class_counts == {"a": 140, "b": 50, "c": 10}
    assert count_train_rows(federation) + count_rows(federation.test) == count_rows(
        read_samples(path)
    )
    assert count_held_out_rows(federation) == count_rows(federation.test)
    for shard in federation.shards:
        for name in "abc":
            expected = shard.train.class_counts.get(name, 0) / 4
            assert shard.held_out.class_counts.get(name, 0) == pytest.approx(expected, abs=1)
    shared = count_rows(federation.test) & count_rows(load_data(path, seed=1).test)
    assert 20 < len(shared) < 60  # independent splits share a fifth of 200


@pytest.mark.parametrize("layout", ["file", "site column", "files"])
def test_equal_sequences_stay_in_one_split(write_file, make_sequences, tmp_path, layout):
    rng = np.random.default_rng(0)
    pool = make_sequences(150)
    for site in "xyz":
        body = "".join(f"{s},{rng.integers(2)},{site}\n" for s in rng.choice(pool, 150))
        write_file("seq,label,site\n" + body, f"sites/{site}.csv")
    joined = write_file("".join(path.read_text() for path in sorted(tmp_path.glob("sites/*"))))
    data = tmp_path / "sites" if layout == "files" else joined
    for seed in range(5):
        federation = load_data(data, seed=seed, site_column="site" * (layout == "site column"))
        assert len(federation.test) > 40
        assert not {sequence for sequence, _ in count_train_rows(federation)} & set(
            federation.test.values
        )


def test_test_data_is_used_as_given(write_dna_file):
    train, test = write_dna_file("ab" * 50), write_dna_file("ab" * 9, "other.csv", seed=1)
    federation = load_data(train, test_data=str(test))
    assert count_train_rows(federation) == count_rows(read_samples(train))
    assert (
        count_held_out_rows(federation)
        == count_rows(federation.test)
        == count_rows(read_samples(test))
    )
    with pytest.raises(InputError, match="test rows have the class 'c'"):
        load_data(train, test_data=str(write_dna_file("ac", "odd.csv")))


@pytest.mark.parametrize("pattern", ["", "*.csv"])
@pytest.mark.parametrize("settings", [{}, {"seed": 4, "rows_per_client": 12}])
def test_nodes_split_their_files_as_the_simulation_does(
    write_dna_file, write_file, pattern, settings
):
    labels = {"oslo": "ab" * 30, "bern": "a" * 20, "rome": "bc" * 10}
    paths = {
        name: write_dna_file(labels[name], f"sites/{name}.csv", seed)
        for seed, name in enumerate(labels)
    }
    directory = write_file("Not data", "sites/README.txt").parent
    federation = load_data(directory / pattern, **settings)
    assert [shard.name for shard in federation.shards] == ["bern", "oslo", "rome"]
    assert count_held_out_rows(federation) == count_rows(federation.test)
    for shard in federation.shards:
        site = load_site(paths[shard.name], DataOptions(**settings))
        assert len(site.train) == settings.get("rows_per_client", 0.8 * len(labels[shard.name]))
        assert site.train.fingerprint() == shard.train.fingerprint()
        assert site.held_out.fingerprint() == shard.held_out.fingerprint()


def test_site_column_defines_clients(write_file):
    body = "".join(f"{n}.5,{10 + n % 3},{'ab'[n % 2]}\n" for n in range(90))
    path = write_file("x,ward,label\n" + body)
    federation = load_data(path, site_column="ward")
    assert [shard.name for shard in federation.shards] == ["10", "11", "12"]
    for number, shard in enumerate(federation.shards):
        assert shard.held_out.class_counts == {"a": 3, "b": 3}
        assert set(shard.train.values.ravel() % 3) == {number + 0.5}
    assert load_site(path, DataOptions(site_column="ward")).train.columns == ("x",)

    test = write_file("label,ward,x\na,12,500\nb,10,600\n", "held.csv")
    shards = load_data(path, site_column="ward", test_data=str(test)).shards
    assert [shard.held_out.values.tolist() for shard in shards] == [[[600]], [], [[500]]]
    with pytest.raises(InputError, match="site-column is 'town'"):
        load_data(path, site_column="town")


def test_sites_are_matched_by_column_name(write_file):
    write_file("a,b,label\n" + "".join(f"{n}.5,-{n}.5,{n % 2}\n" for n in range(1, 21)), "s/1.csv")
    path = write_file(
        "B,A,label\n" + "".join(f"-{n}.5,{n}.5,{n % 2}\n" for n in range(30, 50)), "s/2.csv"
    )
    assert (load_data(path.parent).test.values[:, 0] > 0).all()
    write_file("a,b,c,label\n1,2,3,0\n", "s/3.csv")
    with pytest.raises(InputError, match="'c' is missing"):
        load_data(path.parent)


def test_files_named_train_and_test_are_a_split_and_not_two_clients(write_dna_file):
    write_dna_file("ab" * 20, "set/x_train.csv")
    test = write_dna_file("ab" * 3, "set/x_test.csv", seed=1)
    federation = load_data(test.parent)
    assert (len(federation.shards), len(federation.test)) == (5, 6)
    write_dna_file("ab" * 20, "set/more.csv", seed=2)
    with pytest.raises(InputError, match="Set test-data"):
        load_data(test.parent)
    federation = load_data(test.parent, test_data=str(test))
    assert [len(shard.train) for shard in federation.shards] == [40, 40]
    assert count_held_out_rows(federation) == count_rows(read_samples(test))


def test_genomic_benchmarks_directory_defines_splits(write_file, make_sequences, tmp_path):
    for number, sequence in enumerate(make_sequences(30)):
        path = write_file(
            sequence, f"set/{'train' if number < 20 else 'test'}/{number % 2}/{number}.txt"
        )
    federation = load_data(tmp_path / "set")
    assert (len(count_train_rows(federation)), len(federation.test)) == (20, 10)
    path.write_text("ACGT")
    assert "ACGT" in load_data(tmp_path / "set").test.values


def test_changed_file_is_read_again(write_dna_file):
    path = write_dna_file("ab" * 20)
    first, status = load_data(path), path.stat()
    assert load_data(path) is first
    write_dna_file("cd" * 20)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 1000))
    assert set(load_data(path).test.labels) == {"c", "d"}


def test_untrainable_data_is_rejected(write_dna_file):
    with pytest.raises(InputError, match="two classes"):
        load_data(write_dna_file("a" * 20, "one.csv"))
    with pytest.raises(InputError, match="too few distinct rows"):
        load_data(write_dna_file("ab", "two.csv"))
    with pytest.raises(InputError, match=r"No data at .*demo_human_or_worm"):
        load_data("demo_human_or_fish")
