"""Writing files so that a crash loses nothing and a spreadsheet runs nothing."""

import csv
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr_faaa.errors import InputError

_CHECKSUM_KEY = "sha256"
_LOCK_FILE = ".lock"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+\.?\d*(e[+-]?\d+)?")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace a file whole or not at all, even if the disk fills or the machine stops."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create `path` and hold its lock, which is freed even if the process is killed."""
    from filelock import FileLock, Timeout

    path.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path / _LOCK_FILE, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{path} is in use by another run. Wait for it, or stop it.") from None
    try:
        yield
    finally:
        if is_unused_directory(path):
            (path / _LOCK_FILE).unlink(missing_ok=True)
        lock.release()


def is_unused_directory(path: Path) -> bool:
    """Whether `path` is absent, or holds only a lock file and the remains of a failed write."""
    if not path.is_dir():
        return not path.exists()
    return all(p.name == _LOCK_FILE or p.name.endswith(".partial") for p in path.iterdir())


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def write_checksummed_json(path: Path, document: Mapping[str, Any]) -> None:
    """Write `document` with a checksum, which `read_checksummed_json` verifies."""
    write_json(path, {**document, _CHECKSUM_KEY: compute_json_digest(document)})


def read_checksummed_json(path: Path, newest_format: int) -> dict[str, Any]:
    """`read_json`, which also rejects a changed document. Format 1 had no checksum."""
    document = read_json(path, newest_format)
    checksum = document.pop(_CHECKSUM_KEY, None)
    if (checksum or document["format"] != 1) and checksum != compute_json_digest(document):
        raise InputError(f"{path} is damaged: its content does not match its checksum.")
    return document


def compute_json_digest(value: Any) -> str:
    """The SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_json(path: Path, newest_format: int) -> dict[str, Any]:
    """Read a stored document, unless its format number exceeds `newest_format`."""
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    found = document.get("format") if isinstance(document, dict) else None
    if not isinstance(found, int):
        raise InputError(f"{path} was not written by flwr-faaa: it has no format number.")
    if found > newest_format:
        raise InputError(f"{path} has format {found}. Upgrade flwr-faaa to open it.")
    return document


def escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def format_csv_rows(rows: Sequence[Mapping[str, object]]) -> str:
    """A table with every column that any row has."""
    names = dict.fromkeys(name for row in rows for name in row)
    return format_csv_columns({name: [row.get(name) for row in rows] for name in names})


def format_csv_columns(columns: Mapping[str, Iterable[object]], header: bool = True) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(map(escape_formula, columns))
    writer.writerows(zip(*(map(escape_formula, cells) for cells in columns.values()), strict=True))
    return text.getvalue()
