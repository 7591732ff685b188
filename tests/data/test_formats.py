"""Files as people save them give the same samples as a clean one."""

import bz2
import gzip
import textwrap

import numpy as np
import openpyxl
import pytest

from flwr_faaa.data import DataOptions, as_samples, describe, read_samples, save_samples

DNA = [
    ("ACGTACGTTTGACCA", "promoter"),
    ("TTGACNRYACGTTTGACCAGT", "exon"),
    ("GGGCGCATTA", "promoter"),
    ("CATCATTTGGA", "intron é"),
    ("TGCATGCATG", "exon"),
    ("ATATATCGCG", "exon"),
]
NUMBERS = [(1.234, 1500.5, "a"), (-0.25, 20.0, "b"), (3e-05, 1234567.0, "a"), (7.0, -2.5, "b")]


def format_table(header, row, rows=DNA):
    return "".join(f"{line}\n" for line in [*header, *(row.format(*cells) for cells in rows)])


def format_fasta(title, line_width=100, edit=str):
    return "".join(
        f">{title.format(number, label)}\n{edit(textwrap.fill(sequence, line_width))}\n"
        for number, (sequence, label) in enumerate(DNA)
    )


CLEAN = format_table(["sequence,label"], "{},{}")
CLEAN_NUMBERS = format_table(["dose,mass,label"], "{},{},{}", NUMBERS)
SEMICOLON_NUMBERS = CLEAN_NUMBERS.replace(",", ";")

DNA_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": format_table(["sequence label"], '{}   "{}"'),
    "padded cells": CLEAN.replace(",", " , "),
    "quoted cells": format_table(['"sequence","label"'], '"{}","{}"'),
    "quoted notes": format_table(["note,sequence,label"], '"one, two;\n""three""",{},{}'),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,\n  \n"),
    "title": "Promoters, second batch, 2024\n\n" + CLEAN,
    "title like a header": "Class,Pilot\nRows,6\n" + CLEAN,
    "padded title": "My data;\n;\n" + CLEAN.replace(",", ";"),
    "Excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "column order": format_table(["label,id,sequence"], "{1},7,{0}"),
    "letter case of names": format_table(["SEQUENCE,Label"], "{},{}"),
    "other names": format_table(["read,kind"], "{},{}"),
    "no header": format_table([], "{},{}"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "repeated header": CLEAN.replace("exon\n", "exon\nsequence,label\n", 1),
    "lower-case bases": format_table(["seq,class"], "{},{}", [(s.lower(), y) for s, y in DNA]),
    "RNA": CLEAN.replace("T", "U"),
    "bases in blocks": CLEAN.replace("TTT", "T TT"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "FASTA": format_fasta("s{}|{}"),
    "FASTA keys": format_fasta('s{} chr1 label="{}" x=2'),
    "FASTA brackets": format_fasta("s{} [class={}]"),
    "wrapped FASTA": format_fasta("s{}|{}", line_width=4),
    "FASTA from Windows": "\ufeff\n" + format_fasta("s{}|{}", 7).replace("\n", "\r\n\r\n"),
    "lower-case RNA FASTA": format_fasta(
        "s{}|{}", edit=lambda text: text.lower().replace("t", "u")
    ),
}
TABLE_VARIANTS = {
    "clean": CLEAN_NUMBERS,
    "semicolons": SEMICOLON_NUMBERS,
    "decimal commas": SEMICOLON_NUMBERS.replace(".", ","),
    "decimal commas and tabs": CLEAN_NUMBERS.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": format_table(["dose,mass,label"], '"{}","{}",{}', NUMBERS).replace(
        ".", ","
    ),
    "thousands": format_table(["dose,mass,label"], '{},"{:,}",{}', NUMBERS),
    "thousands with points": format_table(["dose;mass;label"], "{};{:,};{}", NUMBERS).translate(
        str.maketrans(".,", ",.")
    ),
    "another name for the label": CLEAN_NUMBERS.replace("label", "diagnosis"),
    "minus sign": CLEAN_NUMBERS.replace("-", "−"),
    "title": "Trial 4\nExported,2024\n\n" + CLEAN_NUMBERS,
    "column order and case": format_table(["Label,MASS,Dose"], "{2},{1},{0}", NUMBERS),
    "row numbers and identifiers": format_table(
        [",patient_id,dose,mass,label"], "1,2,{},{},{}", NUMBERS
    ),
    "a column of dates": format_table(["dose,mass,label,day"], "{},{},{},2024-05-01", NUMBERS),
}


def assert_is_dna(samples):
    assert list(zip(samples.values, samples.labels, strict=True)) == DNA
    assert samples.fingerprint() == as_samples(*zip(*DNA, strict=True)).fingerprint()


def assert_is_numbers(samples):
    names = [name.lower() for name in samples.columns]
    assert sorted(names) == ["dose", "mass"]
    values = samples.values[:, [names.index("dose"), names.index("mass")]]
    assert [(*row, y) for row, y in zip(values.tolist(), samples.labels, strict=True)] == NUMBERS


@pytest.mark.parametrize("form", DNA_VARIANTS)
def test_dna_file_variant_equals_clean_file(write_file, form):
    assert_is_dna(read_samples(write_file(DNA_VARIANTS[form], "data.txt")))


@pytest.mark.parametrize("form", TABLE_VARIANTS)
def test_table_variant_equals_clean_file(write_file, form):
    samples = read_samples(write_file(TABLE_VARIANTS[form]))
    assert_is_numbers(samples)
    assert (
        samples.fingerprint() == read_samples(write_file(CLEAN_NUMBERS, "clean.csv")).fingerprint()
    )


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        ("a.csv.gz", gzip.compress(CLEAN.encode()), {}),
        ("a.fa.bz2", bz2.compress(format_fasta("s{}|{}").encode()), {}),
        ("a.csv", CLEAN.encode("utf-16"), {"charset": "utf-16"}),
        ("a.csv", CLEAN.encode("cp1252"), {"charset": "cp1252"}),
        ("a.csv", CLEAN.replace(",", ":"), {"delimiter": ":"}),
        ("a.csv", CLEAN.replace(",", "\t"), {"delimiter": "tab"}),
        ("a.csv", "ACGTACGT,x\n" + CLEAN, {"header_line": 2}),
        ("a.csv", format_table([], "{},{}"), {"header_line": -1}),
        ("a.csv", format_table([], "{1},x,{0}"), {"label_column": "1"}),
        ("a.csv", format_table(["a,b,label"], "ACGTT,{},{}"), {"sequence_column": "B"}),
        ("a.csv", CLEAN.replace("exon", "EXON", 1), {"label_text": "lower-case"}),
        ("a.fa", format_fasta("s{}|{}|chr2"), {"label_column": "2"}),
        ("a.fa", format_fasta('s{} kind="{}"'), {"label_column": "kind"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_read_settings_and_compression_give_clean_samples(write_file, name, content, settings):
    assert_is_dna(read_samples(write_file(content, name), DataOptions(**settings)))


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.234), (".", 1234)])
def test_decimal_setting_resolves_ambiguous_number(write_file, decimal, value):
    path = write_file("x;label\n1,234;a\n5;b\n")
    assert read_samples(path, DataOptions(decimal=decimal)).values[0, 0] == value


def test_decimal_mark_is_found_beyond_first_rows(write_file):
    path = write_file("x;label\n" + "1,234;a\n" * 500 + "0,5;b\n")
    assert set(read_samples(path).values.ravel()) == {1.234, 0.5}


def write_workbook(path, corner=(0, 0), **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row, cells in enumerate(rows, 1 + corner[0]):
            for column, value in enumerate(cells, 1 + corner[1]):
                sheet.cell(row, column, value)
    book.save(path)
    return path


@pytest.mark.parametrize("corner", [(0, 0), (3, 2)])
def test_workbook_with_a_title_and_a_sheet_of_notes(tmp_path, corner):
    rows = [["Batch 2"], [], ["Sequence", "Label"], *DNA]
    path = write_workbook(tmp_path / "a.xlsx", corner, notes=[["Read me"]], data=rows)
    assert_is_dna(read_samples(path))
    assert dict(describe(path))["Header"] == f"row {3 + corner[0]}"


def test_workbook_mixes_real_numbers_with_decimal_commas_in_text(tmp_path):
    rows = [["dose", "mass", "label"], *([x, str(m).replace(".", ","), y] for x, m, y in NUMBERS)]
    assert_is_numbers(read_samples(write_workbook(tmp_path / "a.xlsx", data=rows)))


def test_workbook_with_two_tables_requires_sheet(tmp_path):
    header = ["sequence", "label"]
    path = write_workbook(tmp_path / "a.xlsx", old=[header, DNA[0]], new=[header, *DNA])
    with pytest.raises(ValueError, match=r"'old', 'new'.*Set sheet"):
        read_samples(path)
    assert_is_dna(read_samples(path, DataOptions(sheet="new")))


def test_numpy_files(tmp_path):
    sequences, labels = zip(*DNA, strict=True)
    np.savez(tmp_path / "a.npz", X=np.array(sequences, "S"), y=labels)
    assert_is_dna(read_samples(tmp_path / "a.npz"))
    np.save(tmp_path / "b.npy", np.array(DNA, [("seq", "U30"), ("label", "U9")]))
    assert_is_dna(read_samples(tmp_path / "b.npy"))
    np.save(tmp_path / "c.npy", [[0.5, 2, 1], [1.5, 3, 0]])
    samples = read_samples(tmp_path / "c.npy", DataOptions(label_column="3"))
    assert (samples.values.tolist(), list(samples.labels)) == ([[0.5, 2], [1.5, 3]], ["1", "0"])


def test_numpy_savetxt(tmp_path):
    np.savetxt(tmp_path / "a.txt", [[0.5, 2, 1], [1.5, 3, 0]], delimiter=",", header="a,b,label")
    samples = read_samples(tmp_path / "a.txt")
    assert (samples.columns, list(samples.labels)) == (("a", "b"), ["1", "0"])


def test_saved_samples_round_trip(write_file, tmp_path):
    for text, check in ((CLEAN, assert_is_dna), (CLEAN_NUMBERS, assert_is_numbers)):
        save_samples(read_samples(write_file(text)), tmp_path / "saved.npz")
        check(read_samples(tmp_path / "saved.npz"))


def test_class_directories_give_labels(write_file, tmp_path):
    for number, (sequence, label) in enumerate(DNA):
        write_file(sequence, f"set/train/{label}/{number}.txt")
    write_file(b"\0\1", "set/train/exon/.DS_Store")
    samples = read_samples(tmp_path / "set")
    assert sorted(zip(samples.values, samples.labels, strict=True)) == sorted(DNA)


def test_class_named_target_is_not_header(write_file):
    path = write_file("0.5,1.5,target\n0.1,0.2,decoy\n0.3,0.4,target\n")
    assert len(read_samples(path, DataOptions(label_column="3"))) == 3


def test_columns_named_by_numbers(write_file):
    samples = read_samples(write_file("400,410,label\n0.5,1.5,a\n0.1,0.2,b\n"))
    assert (samples.columns, len(samples)) == (("400", "410"), 2)
    assert len(read_samples(write_file("0,1,2,3\n0.5,1,2,3\n"), labelled=False)) == 1


def test_labels_stay_text(write_file):
    labels = ["007", "7", "=1+1", "<b>", "None", "1e3", "NA"]
    path = write_file(format_table(["seq,label"], "ACGT,{}", [[label] for label in labels]))
    assert list(read_samples(path, DataOptions(label_text="verbatim")).labels) == labels


@pytest.mark.parametrize(
    "text",
    [
        format_table(["sequence"], "{}"),
        format_table([], "{}"),
        format_table([], "{}").replace("TTTG", "TTT G"),
        format_table(["id,sequence,label"], "x,{},"),
        CLEAN.replace("exon", "", 1),
        format_fasta("read{}"),
        format_fasta("read{} some words here"),
    ],
)
def test_rows_to_predict_need_no_labels(write_file, text):
    samples = read_samples(write_file(text), labelled=False)
    assert (list(samples.values), samples.labels) == ([sequence for sequence, _ in DNA], None)


def test_rows_to_predict_exclude_label_from_features(write_file):
    assert_is_numbers(read_samples(write_file(CLEAN_NUMBERS), labelled=False))


def test_describe(write_file):
    path = write_file("Title\nid,seq,label\n1,ACGT,a\n\n2,AC!T,a\n3,ACGTNN,b\n4,ACGT,a\n")
    notes = dict(describe(path, DataOptions(skip_bad_rows=True)))
    assert notes == {
        "Rows": "3",
        "Classes": "a (2), b (1)",
        "Lengths": "4 to 6 bases, median 4",
        "Rows with ambiguous letters": "1",
        "Repeated rows": "1",
        "Format": "text separated by commas",
        "Header": "line 2",
        "Skipped title": "above line 2",
        "Label column": "'label'",
        "Sequence column": "'seq'",
        "Columns left out": "'id' (the sequence is the input)",
        "Skipped empty rows": "1",
        "Skipped rows": "1: line 5: '!' at position 3 is not a DNA or RNA letter",
    }


def test_describe_a_file_without_labels(write_file):
    notes = dict(describe(write_file(format_table(["sequence"], "{}"))))
    assert notes["Rows"] == "6"
    assert "only to predict" in notes["Classes"]
