"""Only real classes become classes, and a continuous target becomes regression."""

import gzip

import numpy as np
import pytest
from sklearn.datasets import load_diabetes

from flwr_faaa.data import (
    DataOptions,
    EncodingOptions,
    as_samples,
    check_site_file,
    collect_federation,
    create_dataset,
    fit_encoder,
    load_federation,
    pool_target_moments,
    read_inputs,
    read_samples,
    summarise,
)
from flwr_faaa.data.options import ReadOptions
from flwr_faaa.errors import InputError

CLEAN = ["case", "control"] * 20
CLEAN_COUNTS = {"case": 20, "control": 20}
RNG = np.random.default_rng(0)


def test_placeholder_rows_are_skipped_with_warning(write_dna_file, caplog):
    samples = read_samples(write_dna_file([*CLEAN, "?", "NULL", "None", "-", "#VALUE!", ""]))
    assert samples.class_counts == CLEAN_COUNTS
    assert "'#VALUE!', '-', '?', 'NULL', 'None'" in caplog.text


@pytest.mark.parametrize("classes", [("+", "-"), ("mild", "none"), ("ER+", "ER-"), ("-1", "1")])
def test_common_class_that_resembles_placeholder_is_kept(write_dna_file, classes):
    assert tuple(read_samples(write_dna_file(classes * 20)).class_counts) == classes


def test_invisible_characters_are_removed(write_dna_file):
    path = write_dna_file(["case\u200b", "\ufeffcontrol\xa0", *CLEAN[2:]])
    assert read_samples(path).class_counts == CLEAN_COUNTS


@pytest.mark.parametrize("pair", [("01", "1"), ("+1", "1"), ("non smoker", "non-smoker")])
def test_two_spellings_of_class_are_rejected(write_dna_file, pair):
    with pytest.raises(InputError, match="spelled in two ways") as raised:
        read_samples(write_dna_file([*pair, "0"] * 10))
    assert all(repr(name) in str(raised.value) for name in pair)


@pytest.mark.parametrize("captions", [("Total", "Mean"), ("Summe", "Mittelwert")])
def test_total_rows_are_skipped(write_table, captions):
    values = RNG.uniform(1, 9, (40, 2))
    values = np.vstack([values, values.sum(axis=0), values.mean(axis=0)]).round(2)
    path = write_table({"label": [*CLEAN, *captions], "a": values[:, 0], "b": values[:, 1]})
    assert read_samples(path).class_counts == CLEAN_COUNTS


def test_rare_last_class_is_not_total(write_table):
    values = RNG.uniform(1, 9, (41, 2)).round(2)
    path = write_table({"label": [*CLEAN, "rare"], "a": values[:, 0], "b": values[:, 1]})
    assert read_samples(path).class_counts == CLEAN_COUNTS | {"rare": 1}


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (load_diabetes().target, "regression"),
        (load_diabetes().target[:40], "regression"),
        (RNG.uniform(1, 9, 40).round(1), "regression"),
        (RNG.integers(3, 9, 500), "classification"),
        (np.arange(1000) % 100, "classification"),
        (np.tile([0.5, 1.5], 20), "classification"),
    ],
)
def test_task_is_inferred_from_label_values(write_dna_file, y, task):
    samples = read_samples(write_dna_file(y))
    assert samples.task == task
    np.testing.assert_array_equal(samples.labels.astype(float), y)


def test_ambiguous_labels_require_task(write_dna_file):
    path = write_dna_file(RNG.integers(20, 60, 500))
    with pytest.raises(InputError, match="Set task"):
        read_samples(path)
    check_site_file(path, ReadOptions())
    assert read_samples(path, DataOptions(task="regression")).labels.dtype == np.float64
    assert len(read_samples(path, DataOptions(task="classification")).class_counts) == 40


def test_target_with_decimal_commas_is_continuous(write_file):
    rows = [f"{index % 7};{index},5\n" for index in range(40)]
    samples = read_samples(write_file("".join(["dose;target\n", *rows])))
    np.testing.assert_array_equal(samples.labels, np.arange(40) + 0.5)


def test_sites_that_infer_different_tasks_are_rejected():
    X = RNG.normal(size=(40, 2))
    dataset = create_dataset(DataOptions(), [(X, X[:, 0]), (X + 1, np.arange(40) % 3)])
    with pytest.raises(InputError, match=r"'client-1' look like classes.*'client-0'.*Set task"):
        dataset.count_clients()


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "by-class", "star", "cycle"])
def test_continuous_target_is_split_by_quantile(partition):
    X, y = load_diabetes(return_X_y=True)
    federation = collect_federation(create_dataset(DataOptions(partition=partition), (X, y)))
    trains = [shard.train for shard in federation.shards]
    targets = np.concatenate([train.labels for train in trains])
    assert sorted([*targets, *federation.test.labels]) == sorted(y)
    assert federation.test.labels.mean() == pytest.approx(y.mean(), abs=4)
    assert (np.std([train.labels.mean() for train in trains]) < 4) == (partition == "iid")
    summaries = [summarise(train, EncodingOptions()) for train in trains]
    assert pool_target_moments(summaries) == pytest.approx((targets.mean(), targets.var()), 0.01)


@pytest.fixture
def write_fasta(write_file, make_sequences):
    def write_fasta(titles, name="data.fa", seed=0):
        records = zip(titles, make_sequences(len(titles), seed=seed), strict=True)
        return write_file("".join(f">{title}\n{text}\n" for title, text in records), name)

    return write_fasta


@pytest.mark.parametrize(
    ("titles", "cause"),
    [
        ([f"contig{i} {40 + i % 5}" for i in range(40)], "lengths"),
        ([f"patient_{max(i, 1)}" for i in range(40)], "identifiers"),
        ([f"pair_{i // 2}" for i in range(40)], "identifiers"),
    ],
)
def test_lengths_and_identifiers_in_titles_are_not_classes(write_fasta, titles, cause):
    with pytest.raises(InputError, match=cause):
        read_samples(write_fasta(titles))


def test_length_column_is_not_guessed_as_label(write_table):
    sequences = ["ACGT" * (2 + index % 3) for index in range(20)]
    with pytest.raises(InputError, match="lengths"):
        read_samples(write_table({"sequence": sequences, "size": list(map(len, sequences))}))


@pytest.mark.parametrize("template", ["s{0} label={1}", "s{0} label={1} len=30", "s{0}|{1}"])
def test_label_with_space_stays_whole(write_fasta, template):
    names = ["Homo erectus", "Homo sapiens"]
    path = write_fasta([template.format(i, names[i % 2]) for i in range(40)])
    assert list(read_samples(path).class_counts) == names


def test_description_after_label_is_ignored(write_fasta):
    path = write_fasta([f"s{i} label={CLEAN[i]} chr1:{i}-900" for i in range(40)])
    assert read_samples(path).class_counts == CLEAN_COUNTS


@pytest.mark.parametrize("template", ["chr1:{}-900", "read{0} 1:N:0:ATCACG", "s{} human"])
def test_one_file_per_class_is_pooled_and_partitioned(write_fasta, template):
    for seed, name in enumerate(["background", "promoter"]):
        path = write_fasta(list(map(template.format, range(30))), f"set/{name}.fa", seed)
    federation = load_federation(DataOptions(data=str(path.parent)))
    assert (len(federation.shards), federation.test.class_counts) == (
        5,
        {"background": 6, "promoter": 6},
    )
    assert sum(len(shard.train) for shard in federation.shards) == 48


def test_train_and_test_directories_may_hold_one_file_per_class(write_fasta, tmp_path):
    for seed, name in enumerate(["train/neg", "train/pos", "test/neg", "test/pos"]):
        write_fasta([f"s{index}" for index in range(30 - seed)], f"{name}.fa", seed)
    federation = load_federation(DataOptions(data=str(tmp_path)))
    assert federation.test.class_counts == {"neg": 28, "pos": 27}


def test_site_files_with_unrecognized_label_field_are_not_classes(write_fasta):
    for seed, name in enumerate(["bern", "oslo"]):
        path = write_fasta([f"s{i}|chr1|{CLEAN[i]}" for i in range(40)], f"set/{name}.fa", seed)
    with pytest.raises(InputError, match="Likely: label-column=3"):
        load_federation(DataOptions(data=str(path.parent)))


def test_fastq_bgzip_and_masked_bases_are_read(write_file):
    fastq = "@r1 label=a\nACGTxx\n+\n@IIIII\n@r2 label=b\nTTXA\n+\nIIII\n\n"
    fasta = gzip.compress(b">r1 a\nACGTXX\n") + gzip.compress(b">r2 b\nttna\n")
    for content, name in ((fastq, "a.fastq"), (fastq, "a.txt"), (fasta, "a.fa.bgz")):
        samples = read_samples(write_file(content, name))
        assert (list(samples.values), list(samples.labels)) == (["ACGTNN", "TTNA"], ["a", "b"])
    with pytest.raises(InputError, match="record 2 is not FASTQ") as raised:
        read_samples(write_file(fastq[:-4], "a.fq"))
    assert "TTXA" not in str(raised.value)


@pytest.mark.parametrize("text", ["N" * 30, "XXXX", "TBD", "n.d.", "bad", "A"])
def test_sequence_without_usable_base_is_not_predicted(write_file, make_sequences, text):
    sequences, options = make_sequences(3), EncodingOptions()
    encoder = fit_encoder([summarise(as_samples(sequences), options)], options)
    with pytest.raises(InputError, match="row 4: the sequence"):
        encoder.convert_inputs([*sequences, text])
    with pytest.raises(InputError, match=r"(row 4|line 5): the sequence"):
        read_inputs(write_file("\n".join(["sequence", *sequences, text])), encoder, ReadOptions())


def test_sequence_without_base_is_invalid_in_training(write_table, make_sequences):
    path = write_table(
        {"sequence": [*make_sequences(40), "NNNN", "TBD"], "label": [*CLEAN, *CLEAN[:2]]}
    )
    with pytest.raises(InputError, match=r"line 42: .*2 of 42 rows"):
        read_samples(path)
    assert read_samples(path, DataOptions(skip_bad_rows=True)).class_counts == CLEAN_COUNTS
