"""Categories, missing values and outliers, and what a summary may reveal about them."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import StandardScaler

from flwr_faaa.data import (
    DataOptions,
    DataSummary,
    Encoder,
    EncodingOptions,
    as_samples,
    fit_encoder,
    format_preprocessing,
    load_federation,
    load_site,
    read_inputs,
    summarise,
)
from flwr_faaa.data.options import ReadOptions
from flwr_faaa.errors import InputError

VALUES = np.random.default_rng(0).normal(50, 10, (120, 3))
FRAME = pd.DataFrame(
    {
        "mass": np.where(np.arange(120) % 8, VALUES[:, 0], np.nan),
        "color": ["red", "blue"] * 30 + ["red", "green"] * 29 + ["secret", None],
    }
)


def fit_to_halves(X, **settings):
    options = EncodingOptions(**settings)
    messages = [summarise(as_samples(part), options).model_dump_json() for part in (X[:60], X[60:])]
    summaries = list(map(DataSummary.model_validate_json, messages))
    return Encoder.model_validate_json(fit_encoder(summaries, options).model_dump_json()), summaries


def recover_features(encoder, X):
    inputs, count = encoder.encode(encoder.convert_inputs(X)), encoder.feature_count
    return inputs[:, 1 : count + 1] / inputs[:, :1] * 2 * np.sqrt(count)


def test_missing_values_get_pooled_mean():
    X = np.where(np.random.default_rng(1).random(VALUES.shape) < 0.2, np.nan, VALUES)
    X[:60, 2] = np.nan
    encoder, _ = fit_to_halves(X, encoding="raw")
    np.testing.assert_allclose(encoder.encode(as_samples(X)), SimpleImputer().fit_transform(X))
    expected = np.nan_to_num(StandardScaler().fit_transform(X))
    np.testing.assert_allclose(recover_features(fit_to_halves(X)[0], X), expected, atol=1e-9)


def test_sites_agree_on_categories_without_rare_ones():
    encoder, summaries = fit_to_halves(FRAME, encoding="raw")
    assert encoder.categories == ((1, ("blue", "green", "red")),)
    assert "secret" not in summaries[1].model_dump_json()
    rows = pd.DataFrame({"Color": ["GREEN", "unseen", None], "note": list("abc"), "mass": 1.0})
    indicators = encoder.encode(encoder.convert_inputs(rows))[:, 1:]
    np.testing.assert_allclose(indicators, [[0, 1, 0], [0, 0, 0], np.array([30, 29, 59]) / 119])


def test_copies_of_one_row_do_not_disclose_its_category():
    frame = pd.concat([FRAME, FRAME[118:119].iloc[[0] * 9]])
    assert "secret" not in summarise(as_samples(frame), EncodingOptions()).model_dump_json()


@pytest.mark.parametrize("encoding", ["amplitude", "angle", "zz", "raw"])
def test_single_row_file_is_encoded_as_in_training(write_file, encoding):
    encoder, _ = fit_to_halves(FRAME, encoding=encoding)
    path = write_file(FRAME[61:62].iloc[:, ::-1].to_csv())
    expected = encoder.encode(as_samples(FRAME))[61:62]
    np.testing.assert_allclose(encoder.encode(read_inputs(path, encoder, ReadOptions())), expected)


def test_text_in_numeric_column_is_not_predicted():
    with pytest.raises(InputError, match="row 1: column 'mass' is not a number"):
        fit_to_halves(FRAME)[0].convert_inputs(pd.DataFrame({"mass": ["heavy"], "color": ["red"]}))


def test_preprocessing_lines_name_columns_and_counts():
    encoder, summaries = fit_to_halves(FRAME.assign(row=range(120), empty=np.nan, unit="kg"))
    assert format_preprocessing(summaries, encoder) == [
        "Columns used: 'mass', 'color'",
        "Categories: color (3)",
        "Columns left out: 'row' (identifier); 'empty' (too few values); "
        "'unit' (one category, or only rare ones)",
        "Missing values imputed: mass (15), color (1)",
    ]


def test_column_that_one_site_excludes_is_excluded_everywhere(write_table):
    for name, codes in (("a", np.arange(60)), ("b", np.arange(60) // 20)):
        columns = {"code": codes, "mass": VALUES[:60, int(name == "a")], "label": [0, 1] * 30}
        path = write_table(columns, f"sites/{name}.csv")
    assert load_federation(DataOptions(data=str(path.parent))).test.columns == ("mass",)
    shards = [load_site(file, DataOptions()) for file in path.parent.iterdir()]
    summaries = [summarise(shard.train, EncodingOptions()) for shard in shards]
    encoder = fit_encoder(summaries, EncodingOptions())
    assert {encoder.encode(shard.train).shape for shard in shards} == {(48, 4)}


def test_sentinel_values_do_not_change_scale():
    X = VALUES.copy()
    X[[5, 9, 100], 0] = -999, 9999, 9999
    is_clean = (X == VALUES).all(axis=1)
    features, expected = (recover_features(fit_to_halves(x)[0], x) for x in (X, VALUES))
    np.testing.assert_allclose(features[is_clean], expected[is_clean], atol=0.1)
    assert np.abs(features).max() < 12


@pytest.mark.parametrize("encoding", ["amplitude", "zz"])
@pytest.mark.parametrize("rare_values", [[731.0], [0.2, 0.3, 1e6], [1, 2, 3, 4, 1e6]])
@pytest.mark.parametrize("usual_value", [0, 7])
def test_summary_does_not_depend_on_rare_cells(encoding, rare_values, usual_value):
    X = np.column_stack([VALUES, np.full(120, usual_value)])
    expected = summarise(as_samples(X), EncodingOptions(encoding=encoding))
    X[: len(rare_values), 3] += rare_values
    assert summarise(as_samples(X), EncodingOptions(encoding=encoding)) == expected


def test_column_with_few_values_is_withheld():
    X = VALUES.copy()
    X[9:, 0] = np.nan
    moments = summarise(as_samples(X), EncodingOptions()).moments
    assert (moments.mean[0], moments.variance[0]) == (None, None)


def test_target_moments_follow_same_rules():
    def get_target_moments(y):
        samples = as_samples(VALUES[: len(y)], y, "regression")
        return summarise(samples, EncodingOptions()).target_moments

    assert get_target_moments(VALUES[:9, 0]) is None
    assert get_target_moments([0.0] * 50 + [731.0]).mean == (0,)
    samples = as_samples(VALUES, VALUES[:, 0])
    assert summarise(samples, EncodingOptions(), private=True).target_moments is None


def test_kmer_of_one_sequence_is_withheld():
    sequences = ["".join(row) for row in np.random.default_rng(0).choice(list("ACG"), (60, 30))]
    moments = summarise(as_samples([*sequences, "TTTT"]), EncodingOptions(encoding="zz")).moments
    assert moments.mean[-1] == moments.variance[-1] == 0


def test_node_rejects_version_1_if_mean_would_reveal_row(write_table):
    path = write_table({"a": VALUES[:, 0], "b": [0] * 116 + [9] * 4, "label": [0, 1] * 60})
    with pytest.raises(InputError, match="reveals a row"):
        load_site(path, DataOptions(data_version=1))


def test_angle_encoding_is_monotonic_in_each_feature():
    encoder, _ = fit_to_halves(VALUES, encoding="angle")
    angles = encoder.encode(as_samples(VALUES))
    assert (encoder.num_qubits, encoder.amplitude) == (3, False)
    assert 0 < angles.min() < angles.max() < np.pi
    np.testing.assert_array_equal(angles.argsort(axis=0), VALUES.argsort(axis=0))
    np.testing.assert_allclose(encoder.encode(as_samples([VALUES.mean(axis=0)])), np.pi / 2)
    wide, _ = fit_to_halves(np.tile(VALUES, 8), encoding="angle")
    assert (wide.num_inputs, wide.num_qubits) == (24, 8)
