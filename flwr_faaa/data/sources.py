"""Where rows come from: the files, bundled sets or arrays behind the `data` setting."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from flwr_faaa.data import bundled, downloads, readers
from flwr_faaa.data.limits import MAX_CLIENTS, check_limit
from flwr_faaa.data.options import BUNDLED, DIGITS
from flwr_faaa.data.readers import arrays, directories, idx
from flwr_faaa.data.readers.base import ReadRequest, ReadResult
from flwr_faaa.data.readers.text import get_file_stem
from flwr_faaa.errors import InputError
from flwr_faaa.files import compute_json_digest


class Source(Protocol):
    """One file, directory or pair of arrays."""

    @property
    def name(self) -> str: ...
    def read_rows(self, request: ReadRequest) -> ReadResult: ...
    def compute_digest(self) -> str: ...


@dataclass(frozen=True)
class Location:
    """The sources of a data set. Two locations are equal until one of their files changes."""

    sources: tuple[Source, ...]
    test: Source | None = None
    has_file_per_client: bool = False
    has_public_test_rows: bool = False
    """Whether the data set is a published one, or its test rows were given separately."""


@dataclass(frozen=True)
class FileSource:
    path: Path
    name: str
    signature: str
    """A digest of the files' names, sizes and times, which only keys caches in this process."""

    @classmethod
    def from_path(cls, path: Path, name: str | None = None) -> "FileSource":
        try:
            statuses = [(file, os.stat(file)) for file in _list_files(path)]  # noqa: PTH116
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from None
        entries = [(f, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in statuses]
        return cls(path, name or get_file_stem(path), compute_json_digest(entries))

    def read_rows(self, request: ReadRequest) -> ReadResult:
        return readers.read_path(self.path, request)

    def compute_digest(self) -> str:
        return _compute_content_digest(self.path, self.signature)


@dataclass(frozen=True)
class BundledSource:
    """A split of the bundled DNA set, or scikit-learn's digits."""

    name: str
    is_test: bool = False

    def read_rows(self, request: ReadRequest) -> ReadResult:
        if request.options.site_column:
            raise InputError(f"{self.name} has no sites. Set data, or leave site-column empty.")
        if self.name == DIGITS:
            return arrays.read_arrays(DIGITS, *bundled.load_digits(), request)
        samples = bundled.load_bundled()[self.is_test]
        if request.options.classes or request.options.task == "regression":
            return arrays.read_arrays(BUNDLED, samples.values, samples.labels, request)
        return ReadResult(samples)

    def compute_digest(self) -> str:
        if self.name == DIGITS:
            return DIGITS
        return FileSource.from_path(bundled.DNA_PATH).compute_digest()


@dataclass(frozen=True, eq=False)
class ArraySource:
    """A pair (X, y) in memory."""

    name: str
    pair: tuple[Any, Any] = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.pair, tuple) or len(self.pair) != 2:
            raise InputError('Give data as a tuple (X, y), or a file as the setting "data".')

    def read_rows(self, request: ReadRequest) -> ReadResult:
        return arrays.read_arrays(self.name, *self.pair, request)

    def compute_digest(self) -> str:
        return arrays.compute_array_digest(*self.pair)


def locate_arrays(data: tuple[Any, Any] | list[tuple[Any, Any]]) -> Location:
    """The location of one pair (X, y), or of a list with a pair per client."""
    if not isinstance(data, list):
        return Location((ArraySource("data", data),))
    if not data:
        raise InputError("data is an empty list. Give a pair (X, y) for each client.")
    digit_count = len(str(len(data) - 1))
    names = (f"client-{index:0{digit_count}}" for index in range(len(data)))
    return Location(tuple(map(ArraySource, names, data)), has_file_per_client=True)


def locate_data(data: str, test_path: Path | None = None) -> Location:
    """The location that the setting `data` names. `test_path` is never a client's file."""
    if data == BUNDLED:
        test = BundledSource(BUNDLED, is_test=True)
        return Location((BundledSource(BUNDLED),), test, has_public_test_rows=True)
    if data == DIGITS:
        return Location((BundledSource(DIGITS),), has_public_test_rows=True)
    path = Path(data).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (pathlib raises on names that are too long)
        return _locate_splits([path])
    if os.path.isdir(path):  # noqa: PTH112
        if splits := directories.find_splits(path) or idx.find_splits(path):
            return _locate_splits(splits)
        files = readers.list_data_files(path)
        if directories.has_image_classes(path) or (
            not files and directories.list_subdirectories(path)
        ):
            return _locate_splits([path])
    elif downloaded := downloads.fetch_dataset(data):
        return replace(_locate_splits(downloaded), has_public_test_rows=True)
    else:
        files = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        files = [file for file in files if file.is_file()]
    files = [file for file in files if not test_path or file.resolve() != test_path.resolve()]
    if not files:
        raise InputError(
            f"No data at {path.absolute()}. Give a file, a directory, a glob or one of these "
            f"names: {', '.join([BUNDLED, DIGITS, *downloads.list_dataset_names()])}."
        )
    return _locate_client_files(files)


def _locate_splits(paths: Sequence[Path]) -> Location:
    train, *test = map(FileSource.from_path, paths)
    return Location((train,), test[0] if test else None)


def _locate_client_files(files: list[Path]) -> Location:
    """One file per client, unless they are named as a training and a test split."""
    check_limit(len(files), MAX_CLIENTS, "clients")
    names = list(map(get_file_stem, files))
    words = {f: re.split(r"[\W_]+", n.lower()) for f, n in zip(files, names, strict=True)}
    tests = [file for file in files if "test" in words[file]]
    others = [file for file in files if "test" not in words[file]]
    if len(tests) == len(others) == 1 and "train" in words[others[0]]:
        return _locate_splits([others[0], tests[0]])
    if tests and others:
        raise InputError(
            f"{tests[0]} is named like a test split, but would be trained on as a client. "
            "Set test-data to it, rename it, or choose the clients' files with a glob."
        )
    if len(set(names)) < len(names):
        parent = os.path.commonpath(files)
        names = [file.relative_to(parent).as_posix() for file in files]
    return Location(tuple(map(FileSource.from_path, files, names)), has_file_per_client=True)


def _list_files(path: Path | os.DirEntry[str]) -> Iterator[str]:
    """Every file that reading `path` can open."""
    if path.is_dir():
        for entry in directories.list_entries(os.fspath(path)):
            yield from _list_files(entry)
        return
    yield os.fspath(path)
    if isinstance(path, Path) and (label_path := idx.find_label_file(path)):
        yield os.fspath(label_path)


@lru_cache(maxsize=MAX_CLIENTS)
def _compute_content_digest(path: Path, signature: str) -> str:
    """Names within a directory count, since they are labels; the directory's own path does not."""
    parent, entries = path if path.is_dir() else path.parent, []
    try:
        for file in map(Path, _list_files(path)):
            if not file.is_file():  # opening a pipe would block
                continue
            with file.open("rb") as stream:
                checksum = hashlib.file_digest(stream, "sha256").hexdigest()
            entries.append([file.relative_to(parent).as_posix(), checksum])
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}.") from None
    return compute_json_digest(entries)
