import itertools
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from flwr_faaa.data import (
    DataOptions,
    DataSummary,
    Encoder,
    EncodingOptions,
    Samples,
    as_samples,
    fit_encoder,
    load_federation,
    read_samples,
    summarise,
)
from flwr_faaa.data.encoders.encoder import ANGLE_CENTER, ANGLE_HALF_RANGE
from flwr_faaa.errors import InputError

ENCODINGS = ["kmer", "one-hot", "amplitude", "z", "zz", "pauli"]


def fit_via_json(*shards, private=False, **settings):
    """Fit as a federation does, serializing every message."""
    options = EncodingOptions(**settings)
    sent = [summarise(shard, options, private=private).model_dump_json() for shard in shards]
    encoder = fit_encoder([DataSummary.model_validate_json(text) for text in sent], options)
    return Encoder.model_validate_json(encoder.model_dump_json())


def make_correlated_table(rows, columns=6):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, columns)) @ rng.normal(size=(columns, columns)) * 50 + 1e4


@given(st.lists(st.text("AACCGGTTNR", min_size=4, max_size=40), min_size=1), st.integers(1, 4))
def test_kmer_amplitudes_match_scikit_learn(sequences, k):
    words = list(map("".join, itertools.product("ACGT", repeat=k)))
    counter = CountVectorizer(
        analyzer="char", ngram_range=(k, k), vocabulary=words, lowercase=False
    )
    counts = counter.transform(sequences).toarray()
    counts[counts.sum(axis=1) == 0] = 1
    samples = Samples(np.array(sequences, object))
    expected = counts / counts.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        fit_via_json(samples, k=k, encoding="kmer").encode(samples) ** 2, expected, atol=1e-14
    )


def test_row_encoding_is_independent_of_other_rows(make_sequences):
    samples = as_samples([*make_sequences(300, 1000), "A", *make_sequences(2, 90_000), "NNAN"])
    encoder = fit_via_json(samples, k=7)
    for row in (0, 150, 300, 301, 303):
        assert (encoder.encode(samples)[row] == encoder.encode(samples.take([row]))[0]).all()


def test_one_hot_sets_one_entry_per_base():
    encoder = fit_via_json(as_samples(["ACT", "GN"]), encoding="one-hot")
    inputs = encoder.encode(as_samples(["ACT", "GN", "AAAACC"]))
    assert [np.flatnonzero(row).tolist() for row in inputs] == [[0, 5, 11], [2], [0, 4, 8, 12]]
    np.testing.assert_allclose(np.linalg.norm(inputs, axis=1), 1)


def test_numbers_are_standardised_as_if_pooled_and_keep_sign_and_length():
    values = make_correlated_table(90)
    values = values[np.argsort(values[:, 0])]
    encoder = fit_via_json(as_samples(values[:20]), as_samples(values[20:]))
    inputs = encoder.encode(as_samples(values))
    assert (encoder.encoding, encoder.num_qubits, encoder.amplitude) == ("amplitude", 3, True)
    np.testing.assert_allclose(np.linalg.norm(inputs, axis=1), 1)
    recovered = inputs[:, 1:7] / inputs[:, :1] * 2 * np.sqrt(6)
    np.testing.assert_allclose(recovered, StandardScaler().fit_transform(values), atol=1e-9)


def test_angles_are_the_principal_components_of_the_pooled_rows():
    values = make_correlated_table(200)
    values = values[np.argsort(values[:, 0])]
    encoder = fit_via_json(as_samples(values[:60]), as_samples(values[60:]), encoding="zz")
    scores = np.arctanh((encoder.encode(as_samples(values)) - ANGLE_CENTER) / ANGLE_HALF_RANGE)
    expected = PCA(4).fit_transform(StandardScaler().fit_transform(values))
    expected *= scores[:, 0].std() / expected[:, 0].std()
    np.testing.assert_allclose(np.abs(scores), np.abs(expected), atol=1e-8)


def test_without_covariance_first_angle_follows_difference_between_clients():
    values = np.random.default_rng(0).normal(size=(30, 6))
    values[:15, :2] += 10
    encoder = fit_via_json(as_samples(values[:15]), as_samples(values[15:]), encoding="zz")
    scores = np.arctanh((encoder.encode(as_samples(values)) - ANGLE_CENTER) / ANGLE_HALF_RANGE)
    assert scores[:, 0].std() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("encoding", ["amplitude", "zz"])
def test_constant_column_is_not_amplified(encoding):
    values = np.column_stack([np.arange(50.0), np.full(50, 0.1)])
    encoder = fit_via_json(as_samples(values[:23]), as_samples(values[23:]), encoding=encoding)
    perturbed = encoder.encode(as_samples(values + np.array([0, 1e-9])))
    np.testing.assert_allclose(perturbed, encoder.encode(as_samples(values)), atol=1e-8)


def compute_accuracy(encoder, shards, test):
    inputs = np.vstack([encoder.encode(shard) for shard in shards])
    labels = np.concatenate([shard.labels for shard in shards])
    model = LogisticRegression(alpha=0.01, max_iter=1000).fit(inputs, labels)
    return model.score(encoder.encode(test), test.labels)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_chance_accuracy_on_random_dna_sorted_by_class(write_dna_file, encoding):
    path = write_dna_file(["a"] * 1000 + ["b"] * 1000)
    federation = load_federation(DataOptions(data=str(path), test_fraction=0.5))
    shards = [shard.train for shard in federation.shards]
    score = compute_accuracy(fit_via_json(*shards, encoding=encoding), shards, federation.test)
    assert score == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("settings", "private", "min_accuracy"),
    [
        ({}, False, 0.88),
        ({}, True, 0.75),
        ({"num_clients": 100, "rows_per_client": 5}, False, 0.75),
    ],
)
def test_angles_preserve_accuracy_with_or_without_moments(settings, private, min_accuracy):
    federation = load_federation(DataOptions(**settings))
    shards = [shard.train for shard in federation.shards]
    assert (
        compute_accuracy(
            fit_via_json(*shards, encoding="zz", private=private), shards, federation.test
        )
        > min_accuracy
    )


def test_small_shards_withhold_their_moments():
    def get_moments(values, encoding="zz"):
        return summarise(as_samples(values), EncodingOptions(encoding=encoding)).moments

    assert get_moments(make_correlated_table(9)) is None
    assert get_moments(np.repeat(make_correlated_table(2), 100, axis=0)) is None
    assert get_moments(make_correlated_table(21)).covariance == ()
    assert np.linalg.matrix_rank(get_moments(make_correlated_table(22)).covariance) == 6
    assert get_moments(make_correlated_table(100), "amplitude").covariance == ()


@pytest.mark.parametrize("encoding", ["amplitude", "zz"])
@pytest.mark.parametrize("rows", [3, 12])
def test_encoder_separates_rows_without_moments(caplog, encoding, rows):
    shards = [as_samples(part) for part in np.split(make_correlated_table(4 * rows), 4)]
    with caplog.at_level(logging.WARNING):
        inputs = fit_via_json(*shards, encoding=encoding).encode(shards[0])
    assert len(np.unique(inputs.round(9), axis=0)) == rows
    assert ("not standardised" in caplog.text) == (rows == 3)


def test_summaries_hold_only_what_is_needed(make_sequences):
    samples = as_samples(make_sequences(100), ["a", "b"] * 50)
    plain = summarise(samples, EncodingOptions())
    assert (plain.class_counts, plain.moments) == ({"a": 50, "b": 50}, None)
    other = as_samples(make_sequences(100, 25, seed=1), ["b"] * 99 + ["a"])
    options = EncodingOptions(encoding="zz")
    private = summarise(samples, options, private=True)
    assert private == summarise(other, options, private=True)
    assert private.classes == ("a", "b")
    assert not fit_via_json(as_samples(make_correlated_table(50)), private=True).scale


def test_columns_are_matched_by_name():
    values = make_correlated_table(60, 3)
    first = Samples(values[:30], columns=("a", "b", "c"))
    second = Samples(values[30:], columns=("a", "b", "c"))
    permuted = Samples(values[30:, [2, 0, 1]], columns=("C", "A", "B"))
    expected = fit_via_json(first, second, encoding="zz").encode(second)
    np.testing.assert_allclose(
        fit_via_json(first, permuted, encoding="zz").encode(permuted), expected
    )
    renamed = Samples(values, columns=("a", "b", "d"))
    with pytest.raises(InputError, match="'c' is missing"):
        fit_via_json(first).encode(renamed)
    with pytest.raises(InputError, match="'c' is missing"):
        fit_via_json(first, renamed)
    with pytest.raises(InputError, match="Expected 3 columns"):
        fit_via_json(first).encode(as_samples(values[:, :2]))


@pytest.mark.parametrize("encoding", ["amplitude", "zz"])
def test_column_order_does_not_change_inputs(encoding):
    values, order = make_correlated_table(60, 3), [2, 0, 1]
    named = Samples(values, columns=("x1", "x2", "x10"))
    permuted = Samples(values[:, order], columns=("X10", "X1", "X2"))
    expected = fit_via_json(as_samples(values), encoding=encoding).encode(named)
    np.testing.assert_allclose(fit_via_json(named, encoding=encoding).encode(named), expected)
    encoder = fit_via_json(permuted, encoding=encoding)
    np.testing.assert_allclose(encoder.encode(permuted), expected)
    # An array has no names, so it is taken in the order of the training file.
    np.testing.assert_allclose(encoder.encode(as_samples(values[:, order])), expected)


def test_header_of_numbers_is_not_predicted_as_a_sample(write_file):
    encoder = fit_via_json(read_samples(write_file("400,410,label\n0.5,1.5,a\n0.1,0.2,b\n")))
    with pytest.raises(InputError, match="header-line=1"):
        encoder.encode(read_samples(write_file("400,410\n0.5,1.5\n"), labelled=False))


@pytest.mark.parametrize(
    ("shards", "settings", "message"),
    [
        ([["ACGT"], [[1.0]]], {}, "client 0 holds DNA sequences, and client 1 a table"),
        ([[[1.0]], [[1.0, 2.0]]], {}, "Expected 1 columns.*client 1 has 2"),
        ([[[1.0]]], {"encoding": "one-hot"}, "needs DNA"),
        ([["A" * 4097]], {"encoding": "one-hot"}, "15 qubits.*the limit is 14"),
        ([["ACGT"]], {"k": 3, "qubits": 4}, "needs 6 qubits"),
        ([["ACGT"]], {"qubits": 15}, "limit of 14 for amplitudes"),
        ([["ACGT"]], {"k": 6, "encoding": "zz"}, "at most 1,024 features"),
        ([["ACGT"] * 40_000], {"k": 7}, "encoded values"),
    ],
)
def test_incompatible_encoding_is_rejected(shards, settings, message):
    with pytest.raises(InputError, match=message):
        fit_via_json(*map(as_samples, shards), **settings)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_inputs_are_cached_and_read_only(make_sequences, encoding):
    samples = as_samples(make_sequences(50, 8))
    encoder = fit_via_json(samples, encoding=encoding, qubits=6)
    inputs = encoder.encode(samples)
    assert inputs.shape == (50, 64 if encoder.amplitude else 6)
    assert not inputs.flags.writeable
    assert fit_via_json(samples, encoding=encoding, qubits=6).encode(samples) is inputs
    assert fit_via_json(samples, encoding=encoding, qubits=7).encode(samples).shape != inputs.shape
    assert encoder.encode(samples.take([])).shape == (0, encoder.num_inputs)
    with pytest.raises(InputError, match="takes DNA"):
        encoder.encode(as_samples([[1.0]]))
