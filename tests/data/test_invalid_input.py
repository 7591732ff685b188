"""Bad and ambiguous input gets a message with the cause, and never with a sample."""

import contextlib
import gzip
import os
import traceback

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flwr_faaa.data import DataOptions, as_samples, limits, load_site, read_samples
from flwr_faaa.errors import InputError

SECRET = "GATTACAGATTACA"
GOOD = "sequence,label\nACGTAC,a\nTTGACC,b\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{GOOD}{SECRET}E,a\n", "line 4: 'E' at position 15.*skip-bad-rows"),
        (f"{GOOD}\n\n" + f"{SECRET},\n" * 3, "line 6: the label is missing"),
        (f"{GOOD}{SECRET}\n", "line 4: it has 1 cells"),
        (f"{GOOD}{SECRET},NA\n", "line 4: .*label-text=verbatim"),
        (f"{GOOD}NA,a\n", "line 4: the sequence is missing"),
        (f"{GOOD}{SECRET},a,b\n", "line 4: it has 3 cells"),
        (f'{GOOD}"{SECRET},a\nACGT,b\n', "line 4 has a quote"),
        (f'{GOOD}{SECRET},"a\nACGT,b"\n', "line 4: the label holds a line break"),
        (f'seq,label,note\nACGT,a,"x\ny"\n{SECRET}?,b,z\n', "line 4"),
        (f"{GOOD}{SECRET},A\n", "'A', 'a'.*label-text=lower-case"),
        (f"{GOOD}{SECRET},a.\n", "'a', 'a.'.*label-text=verbatim"),
        (f"{SECRET},a\n{GOOD}", "line 1 looks like data.*header-line=2"),
        (f"{SECRET}\nACGT,a\nACGT,b\n", "line 1: it has 1 cells"),
        (f"{SECRET},a,x\nACGT,b,y\n", "no header was found.*label-column"),
        (f"one,two,label\n{SECRET},ACGT,a\n", "'one', 'two'.*sequence-column"),
        (f"seq,class,label\n{SECRET},x,a\n", "'class', 'label'.*label-column"),
        (f"seq,label,label\n{SECRET},x,a\n", "'label', 'label'.*label-column"),
        (f"seq,organism,active\n{SECRET},worm,1\n", "Set label-column"),
        ("mass,species,active\n0.5,worm,1\n", "Set label-column"),
        ("x;label\n5;a\n1,234;b\n", "line 3 .*Set decimal"),
        ("x;label\n1.234;a\n", "line 2 .*Set decimal"),
        ("x;label\n0.5;a\n0,5;b\n", "line 3: column 'x' is not a number"),
        ("x,y,label\n0,5,1,5,a\n", "line 2: it has 5 cells"),
        ("x,z,label\n1,2,a\n1,1e999,b\n", "line 3: column 'z' exceeds the limit"),
        ("x,z,label\n1,2%,a\n1,3,b\n", "line 2: column 'z'"),
        ("x,z,label\n1,2_0,a\n1,3,b\n", "line 2: column 'z'"),
        ("x,X,label\n1,2,a\n", "the same name"),
        ("x,z,kind\n1,2,a\n", "'x', 'z', 'kind'. Set label-column"),
        (f">a x\nACGT\n>b y\nAC\n{SECRET}E\n", "line 3: 'E'"),
        (">a x\n>b y\nACGT\n", "line 1: the sequence is missing"),
        (f">a x\nACGT\n>b y z\n{SECRET}\n", "line 3: the title has 3 fields"),
        (f">a Homo sapiens\n{SECRET}\n", "do not show the label.*label-column"),
        ("".join(f">read{n}\n{SECRET}\n" for n in range(9)), "identifiers"),
        ("", "no rows"),
        ("sequence,label\n", "no rows"),
        (f"{GOOD}{SECRET},é\n".encode("cp1252"), "charset"),
        (GOOD.encode("utf-16-le"), "charset"),
    ],
)
def test_error_names_cause_without_quoting_sample(write_file, content, message):
    with pytest.raises(InputError, match=message) as raised:
        load_site(write_file(content), DataOptions())
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_skipped_rows_are_reported(write_file, caplog):
    path = write_file(f"{GOOD}AC?T,c\nGGCC,a\n")
    options = DataOptions(skip_bad_rows=True)
    assert read_samples(path, options).class_counts == {"a": 2, "b": 1}
    assert "line 4" in caplog.text
    with pytest.raises(InputError, match="line 4"):
        read_samples(path, options, labelled=False)


@pytest.mark.parametrize(
    ("limit", "value", "rows"),
    [
        ("MAX_ROWS", 3, "seq,label\n" + "ACGT,a\n" * 4),
        ("MAX_LENGTH", 5, "seq,label\nACGTAC,a\n"),
        ("MAX_BASES", 7, "seq,label\n" + "ACGT,a\n" * 2),
        ("MAX_CLASSES", 2, "seq,label\nACGT,a\nACGT,b\nACGT,c\n"),
        ("MAX_NUMBERS", 3, "a,b,label\n" + "1,2,a\n" * 2),
    ],
)
def test_reading_stops_at_a_limit_even_when_skipping(write_file, monkeypatch, limit, value, rows):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=f"more than the limit of {value} "):
        read_samples(write_file(rows), DataOptions(skip_bad_rows=True))


@pytest.mark.parametrize(
    "text",
    [
        "seq,label\n" + "A" * 200_000 + ",a\n",
        "A" * 5_000_000,
        ">a b\n" + ("A" * 999 + "\n") * 5_000,
    ],
    ids=["cell", "line", "record"],
)
def test_oversized_sequence_is_rejected(write_file, text):
    with pytest.raises(InputError, match="limit"):
        read_samples(write_file(gzip.compress(text.encode(), 1), "data.gz"))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.xlsx", "a.npz", "a.npy", "a.csv.xz"])
@pytest.mark.parametrize("content", [b"", b"PK\3\4 junk", gzip.compress(GOOD.encode())[:-12]])
def test_damaged_files(write_file, name, content):
    with pytest.raises(InputError, match=name):
        read_samples(write_file(content, name))


def test_missing_files_and_pipes(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_samples(tmp_path / "absent.csv")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="pipe or device"):
        read_samples(tmp_path / "pipe")


def test_pickles_are_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.array(["ACGT"], object), y=[1])
    with pytest.raises(InputError, match="pickle"):
        read_samples(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (["ACGT", "AEGT"], None, "row 2: 'E'"),
        (["ACGT", None], None, "row 2: the sequence is missing"),
        (["ACGT", "ACGT"], [1, np.nan], "row 2: the label is missing"),
        (["ACGT"], [1, 2], "as many labels"),
        ([[1, 2], [3, np.inf]], None, "row 2: column .2. exceeds"),
        ([[1, 2], [3]], None, "2-D array"),
        ([1, 2], None, "2-D array"),
        ([[1j]], None, "real numbers"),
        ("ACGT", None, "list of sequences"),
        ([], None, "no rows"),
    ],
)
def test_arrays_are_checked(X, y, message):
    with pytest.raises(InputError, match=message):
        as_samples(X, y)


def test_arrays_are_copied_and_labels_become_text():
    values = np.eye(8)
    samples = as_samples(values, np.arange(8.0))
    values[0, 0] = 5
    assert samples.values[0, 0] == 1
    assert list(samples.labels) == list("01234567")


def test_data_frames_keep_their_column_names():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1, 2], "b": [True, False], "seq": ["acgu", "NNAC"]})
    samples = as_samples(frame[["a", "b"]], frame["a"])
    assert (samples.columns, samples.values.tolist()) == (("a", "b"), [[1, 1], [2, 0]])
    assert list(as_samples(frame[["seq"]]).values) == ["ACGT", "NNAC"]


PIECES = [*',,,;\t"\n\n\n >|=.-#', "label", "seq", "ACGT", "ACGT", "1", "0.5", "a", "é", "²"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=25), min_size=25), st.booleans())
def test_arbitrary_text_is_read_or_rejected(tmp_path_factory, texts, labelled):
    path = tmp_path_factory.getbasetemp() / "fuzz.csv"
    for pieces in texts:
        path.write_text("".join(pieces), encoding="utf-8")
        with contextlib.suppress(InputError):
            assert len(read_samples(path, labelled=labelled)) > 0
