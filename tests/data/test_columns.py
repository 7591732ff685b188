"""A column's values decide whether it holds numbers, categories or no feature."""

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer

from flwr_faaa.data import (
    DataOptions,
    as_samples,
    check_site_file,
    describe,
    read_samples,
    save_samples,
)
from flwr_faaa.errors import InputError

ROW_COUNT = 200
RNG = np.random.default_rng(0)
INDICES = np.arange(ROW_COUNT)
BASE = {"dose": RNG.normal(size=ROW_COUNT).round(2), "label": np.repeat(["case", "control"], 100)}


def draw_cells(*values):
    return np.random.default_rng(1).choice(values, ROW_COUNT)


@pytest.fixture
def read_with_column(write_table):
    def read_with_column(name, cells, **settings):
        columns = {"dose": BASE["dose"], name: cells, "label": BASE["label"]}
        return read_samples(write_table(columns), DataOptions(**settings))

    return read_with_column


EXCLUDED_COLUMNS = {
    "row number": ("X", INDICES + 1, "identifier"),
    "descending": ("serial", 5000 - 10 * INDICES, "identifier"),
    "shuffled": ("X", RNG.permutation(ROW_COUNT), "identifier"),
    "shuffled subset": ("X", RNG.permutation(3 * ROW_COUNT)[:ROW_COUNT], "identifier"),
    "restarting": ("X", INDICES % 100, "identifier"),
    "increasing with gaps": ("MRN", np.cumsum(RNG.integers(1, 90, ROW_COUNT)), "identifier"),
    "random code": ("MRN", RNG.integers(10**6, 10**7, ROW_COUNT), "identifier"),
    "repeated patient": ("PatientId", INDICES // 25, "identifier"),
    "repeated visits": ("MRN", 700 + INDICES // 4, "identifier"),
    "shuffled visits": ("MRN", draw_cells(*RNG.integers(10**6, 10**7, 50)), "identifier"),
    "Unix time": ("time", 1_700_000_000 + 60 * INDICES, "identifier"),
    "compact date": ("visit", 20240101 + INDICES % 9, "dates"),
    "repeated code": ("who", [f"P{i // 4:03}" for i in INDICES], "codes"),
    "ticket": ("ticket", [f"QX {i}" if i % 3 else 7 * i % 199 for i in INDICES], "codes"),
    "free text": ("remark", [f"seen by {chr(65 + i % 26)}{i}x" for i in INDICES], "free text"),
    "ISO date": ("visit", [f"2024-01-{1 + i % 9:02}" for i in INDICES], "dates"),
    "local date": ("visit", [f"{1 + i % 9}.3.2024" for i in INDICES], "dates"),
    "constant site": ("site", ["oslo"] * ROW_COUNT, "site"),
}


@pytest.mark.parametrize(
    ("name", "cells", "reason"), EXCLUDED_COLUMNS.values(), ids=EXCLUDED_COLUMNS
)
def test_identifiers_and_dates_are_excluded_with_reason(read_with_column, name, cells, reason):
    samples = read_with_column(name, cells)
    assert (samples.columns, len(samples)) == (("dose",), ROW_COUNT)
    assert reason in samples.excluded_columns[name]


MEASURED_COLUMNS = {
    **{
        name: RNG.normal(size=ROW_COUNT).round(2) for name in ("id", "index", "NO", "site", "lipid")
    },
    "age": RNG.integers(18, 90, ROW_COUNT),
    "sorted_age": np.sort(RNG.integers(18, 90, ROW_COUNT)),
    "income": RNG.lognormal(11, 0.6, ROW_COUNT).astype(int),
    "sorted_income": np.sort(RNG.lognormal(11, 0.6, ROW_COUNT).astype(int)),
    "platelets": RNG.normal(250_000, 50_000, ROW_COUNT).astype(int),
    "hour": INDICES % 24,
    "day": INDICES + 1,
    "Year": 1950 + INDICES // 4,
    "elapsedSeconds": 30 * INDICES,
    "odometer (km)": 100_000 + np.cumsum(RNG.integers(1, 900, ROW_COUNT)),
    "salary": RNG.integers(10_000, 100_000, ROW_COUNT),
}


@pytest.mark.parametrize("name", MEASURED_COLUMNS)
def test_measured_column_is_feature_whatever_its_name(read_with_column, name):
    samples = read_with_column(name, MEASURED_COLUMNS[name])
    np.testing.assert_array_equal(samples.values[:, 1], MEASURED_COLUMNS[name])


def test_relabelled_samples_keep_their_features(read_with_column):
    samples = read_with_column("X", INDICES, feature_columns="X,dose")
    assert as_samples(samples, samples.labels).fingerprint() == samples.fingerprint()
    images = as_samples(np.ones((2, 30, 30)), image_size=24)
    assert as_samples(images, [0, 1]).feature_shape == (24, 24)


def test_feature_columns_overrides_identifier_detection(read_with_column):
    assert read_with_column("X", INDICES, feature_columns="X,dose").columns == ("X", "dose")


@pytest.mark.parametrize("cells", [np.cumsum(RNG.integers(1, 90, ROW_COUNT)), 900 - 5 * INDICES])
def test_ordered_numbers_of_unknown_name_are_ambiguous(read_with_column, cells):
    with pytest.raises(InputError, match=r"'Pegel' .* measurement, or an identifier.*feature-col"):
        read_with_column("Pegel", cells)
    samples = read_with_column("Pegel", cells, feature_columns="dose,Pegel")
    np.testing.assert_array_equal(samples.values[:, 1], cells)
    assert read_with_column("Pegel_id", cells).columns == ("dose",)
    assert read_with_column("Pegel", cells, data_version=2).columns == ("dose",)


@pytest.mark.parametrize("to_labels", [lambda y: np.where(y > 100, "a", "b"), lambda y: y])
def test_counter_is_ambiguous_only_if_unsorted_labels_follow_it(write_table, to_labels):
    def read_columns(targets):
        return read_samples(
            write_table(BASE | {"Tag": INDICES, "label": to_labels(targets)})
        ).columns

    trend = INDICES + np.random.default_rng(0).normal(0, 40, ROW_COUNT)
    with pytest.raises(InputError, match="'Tag' holds whole numbers in order"):
        read_columns(trend)
    assert read_columns(np.sort(trend)) == ("dose",)
    assert read_columns(np.random.default_rng(0).permutation(trend)) == ("dose",)


def test_node_starts_on_an_ambiguous_file_for_its_stored_run(write_table, caplog):
    check_site_file(write_table(BASE | {"Pegel": 5 * INDICES}), DataOptions())
    assert "data-version=2" in caplog.text and "'Pegel'" in caplog.text


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (draw_cells("M", "F", " m", "F."), ("f", "m")),
        (draw_cells("yes", "no", "Yes", "?"), ("no", "yes")),
        (draw_cells("0", "1", "2", "3+"), ("0", "1", "2", "3+")),
        (draw_cells("none", "mild", "NULL"), ("mild", "none")),
        (draw_cells("GATA", "TACC"), ("gata", "tacc")),
    ],
)
def test_text_column_becomes_categories(read_with_column, cells, categories):
    samples = read_with_column("kind", cells)
    assert samples.categories == {1: categories}
    decoded = [None if np.isnan(code) else categories[int(code)] for code in samples.values[:, 1]]
    assert decoded == [None if c in ("?", "NULL") else c.strip(" .").lower() for c in cells]


@pytest.mark.parametrize("token", ["", "?", "NA", "nan", "NULL", "None", "-", ".", "#DIV/0!"])
def test_missing_value_keeps_its_row(read_with_column, token):
    samples = read_with_column("mass", [token if i % 10 == 0 else i % 7 for i in INDICES])
    np.testing.assert_array_equal(samples.values[:, 1], np.where(INDICES % 10, INDICES % 7, np.nan))


@pytest.mark.parametrize("template", ["{} %", "${}", "{}mg"])
def test_shared_unit_is_stripped(read_with_column, template):
    samples = read_with_column("mass", list(map(template.format, BASE["dose"])))
    np.testing.assert_array_equal(samples.values[:, 1], BASE["dose"])


@pytest.mark.parametrize(("period", "advises_skipping"), [(50, True), (3, True), (-3, False)])
def test_advice_never_drops_most_rows(read_with_column, period, advises_skipping):
    is_invalid = (INDICES % period == 0) ^ (period < 0)
    with pytest.raises(InputError, match=r"line \d: column 'mass' is not a number") as raised:
        read_with_column("mass", np.where(is_invalid, "<0.5", BASE["dose"].astype(str)))
    assert ("skip-bad-rows" in str(raised.value)) == advises_skipping


@pytest.mark.parametrize(
    "first_row",
    [["?", "?", "?", "red", "a"], ["1", "x", "y", "red", "a"], ["2", "x", "y", "odd", "a"]],
)
def test_headerless_file_keeps_first_row(write_table, first_row):
    body = [
        draw_cells(1, 2, 3),
        draw_cells("x", "y"),
        draw_cells("y", "n"),
        draw_cells("red", "blue"),
        draw_cells("a", "b"),
    ]
    columns = {
        i: [first, *rest] for i, (first, rest) in enumerate(zip(first_row, body, strict=True))
    }
    path = write_table(columns, has_header=False)
    assert len(read_samples(path, DataOptions(label_column="5"))) == ROW_COUNT + 1


def test_header_above_text_columns_is_not_a_row(write_table):
    path = write_table({"color": draw_cells("red", "blue"), "kind": BASE["label"]})
    samples = read_samples(path, DataOptions(label_column="2"))
    assert (samples.columns, len(samples)) == (("color",), ROW_COUNT)


def test_headerless_file_with_identifier_names_columns_by_number(write_table):
    X, y = load_breast_cancer(return_X_y=True)
    ids = sorted(np.random.default_rng(0).lognormal(14, 2, len(y)).astype(int), key=str)
    path = write_table(dict(enumerate([ids, y, *X.T])), has_header=False)
    samples = read_samples(path, DataOptions(label_column="2"))
    assert samples.columns == tuple(map(str, range(3, 33)))
    np.testing.assert_array_equal(samples.values, X)


def test_error_lists_likely_label_among_many_columns(write_table):
    columns = {f"assay_{i}": np.roll(BASE["dose"], i) for i in range(11)}
    with pytest.raises(InputError, match="Likely: 'quality'"):
        read_samples(write_table(columns | {"quality": draw_cells(5, 6)}))


def test_sequence_beside_measurements_is_ambiguous_unless_named(write_table, make_sequences):
    sequences = make_sequences(ROW_COUNT)
    with pytest.raises(InputError, match="'probe' holds sequences, and 'dose' measurements"):
        read_samples(write_table({"probe": sequences} | BASE))
    samples = read_samples(write_table({"sequence": sequences} | BASE))
    assert (samples.modality, list(samples.excluded_columns)) == ("dna", ["dose"])


FRAME = pd.DataFrame(
    {
        "RecordId": INDICES,
        "dose": np.where(INDICES % 9, BASE["dose"], np.nan),
        "sex": np.where(INDICES % 7, draw_cells("m", "f"), None),
        "is_adult": draw_cells(True, False),
        "label": BASE["label"],
    }
)


def format_r_table(separator):
    rows = FRAME.to_csv(sep=separator, na_rep="NA", header=False)
    return separator.join(f'"{name}"' for name in FRAME) + "\n" + rows


FRAME_WRITERS = {
    "a.parquet": FRAME.set_axis(INDICES**2).to_parquet,
    "a.xlsx": FRAME.to_excel,
    "r.txt": lambda path: path.write_text(format_r_table(" ")),
    "r.tsv": lambda path: path.write_text(format_r_table("\t")),
    "comment.tsv": lambda path: path.write_text(
        "#" + FRAME.iloc[:, ::-1].to_csv(sep="\t", index=False)
    ),
    "joined.csv": lambda path: path.write_text(
        "".join("\ufeff" + part.to_csv(index=False) for part in (FRAME[:50], FRAME[50:])), "utf-8"
    ),
    "units.csv": lambda path: path.write_text(
        FRAME.assign(n=INDICES, m=INDICES).to_csv(index=False).replace("\n", "\n,mg/l,,,,s,ms\n", 1)
    ),
    "a.npz": lambda path: save_samples(as_samples(FRAME.iloc[:, :-1], FRAME["label"]), path),
}


@pytest.mark.parametrize("name", FRAME_WRITERS)
def test_format_gives_same_samples_as_data_frame(tmp_path, name):
    FRAME_WRITERS[name](tmp_path / name)
    samples, expected = (
        read_samples(tmp_path / name),
        as_samples(FRAME.iloc[:, :-1], FRAME["label"]),
    )
    assert sorted(samples.columns) == ["dose", "is_adult", "sex"]
    assert samples.fingerprint() == expected.fingerprint()


def test_merged_cells_keep_columns_and_labels(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["glucose", None, "label"])
    for index in range(20):
        book.active.append([index + 0.5, index % 3, "case" if index < 10 else "control"])
    for cells in ("A1:B1", "C2:C11", "C12:C21"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    samples = read_samples(tmp_path / "a.xlsx")
    assert (samples.feature_shape, samples.class_counts) == ((2,), {"case": 10, "control": 10})
    book.active["XFD1048576"] = "note"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="stray cell"):
        read_samples(tmp_path / "a.xlsx")


def test_describe_lists_columns_and_missing_values(write_file):
    notes = dict(describe(write_file(FRAME.to_csv(index=False))))
    assert notes["Columns used"] == "'dose', 'sex', 'is_adult'"
    assert notes["Columns left out"] == "'RecordId' (identifier)"
    assert notes["Missing values imputed"] == "dose (23), sex (29)"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b"[]", "JSON"),
        ("a.txt", b'[{"sequence": "ACGT", "label": "a"}]', "JSON"),
        ("a.csv", b"PK\3\4\0\0", "ZIP"),
        ("a.dat", b"% comment\n\n@RELATION x\n@data\n1,a\n", "ARFF"),
        ("a.csv", b"<!DOCTYPE html><p>Sign in", "HTML"),
        ("a.rds", b"\x1f\x8b", "R's binary format"),
        ("a.parquet", b"PAR1\x15\x04PAR1", "Parquet file, or one that is damaged"),
    ],
)
def test_error_names_unsupported_format(write_file, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read_samples(write_file(content, name))
