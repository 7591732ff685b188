"""Naming a format that is not read, so that the error gives the true cause."""

import re
from pathlib import Path

from flwr_faaa.data.readers.text import get_format_suffix, open_file

_FORMATS = (
    # name, suffixes, pattern of the first bytes
    ("a ZIP archive", (".zip",), rb"PK\x03\x04"),
    ("a tar archive", (".tar", ".tgz"), rb".{257}ustar"),
    ("a 7-Zip or RAR archive", (".7z", ".rar"), rb"7z\xbc\xaf|Rar!\x1a"),
    ("Zstandard data", (".zst",), rb"\x28\xb5\x2f\xfd"),
    ("gzip data without the suffix .gz", (), rb"\x1f\x8b"),
    ("an Excel workbook without the suffix .xls", (), rb"\xd0\xcf\x11\xe0"),
    ("JSON", (".json", ".jsonl", ".ndjson"), rb'\s*(\[\s*)?\{\s*"[^"]*"\s*:'),
    ("ARFF", (".arff",), rb"(\s*%[^\n]*\n)*\s*@(?i:relation)\s"),
    ("HTML or XML", (".html", ".htm", ".xml"), rb"\s*<(?i:\?xml|!doctype|html)"),
    ("PDF", (".pdf",), rb"%PDF-"),
    ("HDF5", (".h5", ".hdf5", ".h5ad"), rb"\x89HDF"),
    ("Arrow or Feather", (".arrow", ".feather"), rb"ARROW1"),
    ("SQLite", (".sqlite", ".db"), rb"SQLite format 3"),
    ("a Python pickle, which is never loaded", (".pkl", ".pickle", ".pt", ".joblib"), None),
    ("R's binary format", (".rds", ".rda", ".rdata"), None),
    ("an SPSS, Stata or SAS file", (".sav", ".dta", ".sas7bdat", ".xpt"), None),
    ("a MATLAB file", (".mat",), rb"MATLAB \d"),
    ("SAM, BAM or CRAM", (".sam", ".bam", ".cram"), rb"@HD\tVN:"),
    ("VCF", (".vcf", ".bcf"), rb"##fileformat=VCF"),
    ("GenBank", (".gb", ".gbk", ".gbff"), rb"LOCUS {5}"),
    ("BED or GFF, which hold no bases", (".bed", ".gff", ".gff3", ".gtf"), rb"##gff-version"),
    ("an image other than PNG or JPEG", (".tif", ".tiff", ".bmp", ".gif", ".webp", ".dcm"), None),
)


def read_first_bytes(path: Path) -> bytes:
    with open_file(path, "rb") as file:
        return file.read(4096).removeprefix(b"\xef\xbb\xbf")


def identify_unsupported_format(path: Path, first_bytes: bytes) -> str | None:
    """The name of the format of `path`, if it is a known one that has no reader."""
    suffix = get_format_suffix(path)
    by_suffix = (name for name, suffixes, _ in _FORMATS if suffix in suffixes)
    by_content = (
        n for n, _, pattern in _FORMATS if pattern and re.match(pattern, first_bytes, re.S)
    )
    return next(by_suffix, None) or next(by_content, None)
