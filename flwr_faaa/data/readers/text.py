"""Opening files that may be compressed, and reading their lines."""

import codecs
import lzma
import zlib
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from flwr_faaa.data.limits import MAX_LINE
from flwr_faaa.errors import InputError

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)
_COMPRESSION_MODULES = {".gz": "gzip", ".bgz": "gzip", ".bz2": "bz2", ".xz": "lzma"}


def strip_compression_suffix(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSION_MODULES else path


def get_format_suffix(path: Path) -> str:
    """The lower-case suffix before any suffix such as `.gz`."""
    return strip_compression_suffix(path).suffix.lower()


def get_file_stem(path: Path) -> str:
    return strip_compression_suffix(path).stem


def open_file(path: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    """Open `path`, decompressing it if its suffix says so."""
    module = import_module(_COMPRESSION_MODULES.get(path.suffix.lower(), "io"))
    return module.open(path, mode, encoding=encoding)


def read_lines(path: Path, charset: str) -> Iterator[str]:
    """The lines of `path` without byte-order marks, which joined files have in the middle too."""
    try:
        file = open_file(path, "rt", codecs.lookup(charset).name)
    except LookupError:
        raise InputError(f"charset={charset} is not a known character set.") from None
    with file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise InputError(f"line {number} exceeds the limit of {MAX_LINE:,} characters.")
            if "\0" in line:
                raise UnicodeError
            yield line.lstrip("\ufeff")
