"""One reader for each file format. All of them validate their rows with `SampleBuilder`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from flwr_faaa.data.readers import arrays, directories, idx, image_files, parquet, sequences, text
from flwr_faaa.data.readers.base import ReadRequest, ReadResult, UnlabelledSequencesError
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.raw_tables import open_delimited, open_workbook
from flwr_faaa.data.readers.text_tables import read_text_table
from flwr_faaa.data.readers.unsupported import identify_unsupported_format, read_first_bytes
from flwr_faaa.data.samples import concatenate
from flwr_faaa.errors import InputError

Reader = Callable[[Path, SampleBuilder], ReadResult]


def _read_delimited(path: Path, builder: SampleBuilder) -> ReadResult:
    return read_text_table(open_delimited(path, builder.request), builder)


def _read_workbook(path: Path, builder: SampleBuilder) -> ReadResult:
    return read_text_table(open_workbook(path, builder.request), builder)


def _read_image(path: Path, builder: SampleBuilder) -> ReadResult:
    if builder.request.labelled:
        raise InputError("one image has no label. Give a directory with a subdirectory per class.")
    builder.unit = "file"
    builder.add_locations([path.name])
    return image_files.read_image_files([path], builder)


_READERS: dict[str, Reader] = {
    **dict.fromkeys((".fa", ".fasta", ".fna", ".fas", ".ffn"), sequences.read_fasta),
    **dict.fromkeys((".fq", ".fastq"), sequences.read_fastq),
    **dict.fromkeys((".npy", ".npz"), arrays.read_numpy),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), _read_workbook),
    **dict.fromkeys((".parquet", ".pq"), parquet.read_parquet),
}
_DATA_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *_READERS)
_DOCUMENT_NAMES = ("readme", "license", "licence", "notes")


def list_data_files(directory: Path) -> list[Path]:
    """The files in `directory` that hold rows, judging by their names."""
    return [
        path
        for path in map(Path, directories.list_entries(directory))
        if text.get_format_suffix(path) in _DATA_SUFFIXES
        and path.is_file()
        and text.get_file_stem(path).lower() not in _DOCUMENT_NAMES
    ]


def read_path(path: Path, request: ReadRequest) -> ReadResult:
    """Read a file or a directory. Every error message starts with its path."""
    try:
        return _choose_reader(path, request.options.charset)(path, SampleBuilder(path, request))
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None
    except UnicodeError:
        # Not chained: the exception holds the bytes around the error.
        raise InputError(
            f"{path}: not {request.options.charset} text. Save it as UTF-8, or set charset "
            "(cp1252 and utf-16 are common on Windows)."
        ) from None
    except text.READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or "it is damaged or truncated"
        raise InputError(f"{path}: cannot be read: {reason}.") from None


def read_class_files(paths: Sequence[Path], request: ReadRequest) -> ReadResult:
    """Read files of unlabelled sequences, with each file's name as the label of its rows."""
    results = []
    for path in paths:
        label = text.get_file_stem(path)
        if label in (request.options.selected_classes or [label]):
            results.append(read_path(path, replace(request, fixed_label=label)))
    if not results:
        raise InputError(f"classes = {request.options.classes!r}: no file has such a name.")
    notes = [note for result in results for note in result.notes]
    samples = concatenate([result.samples for result in results])
    return ReadResult(samples, notes=tuple(dict.fromkeys([*notes, ("Label", "each file's name")])))


def are_class_files(paths: Sequence[Path], request: ReadRequest) -> bool:
    """Whether `paths` are several files of sequences, none of which has labels."""

    def is_unlabelled(path: Path) -> bool:
        try:
            read_path(path, request)
        except UnlabelledSequencesError:
            return True
        return False

    has_distinct_names = len(set(map(text.get_file_stem, paths))) == len(paths) > 1
    return has_distinct_names and all(map(is_unlabelled, paths))


def _read_directory(path: Path, builder: SampleBuilder) -> ReadResult:
    files = [] if directories.list_subdirectories(path) else list_data_files(path)
    if len(files) > 1 and are_class_files(
        files, replace(builder.request, labelled=True, schema=None)
    ):
        return read_class_files(files, builder.request)
    return directories.read_directory(path, builder)


def _choose_reader(path: Path, charset: str) -> Reader:
    if path.is_dir():
        return _read_directory
    if path.exists() and not path.is_file():
        raise InputError("a pipe or device cannot be read twice. Save it as a file first.")
    if reader := _READERS.get(text.get_format_suffix(path)):
        return reader
    if path.suffix.lower() in image_files.IMAGE_SUFFIXES:
        return _read_image
    if idx.is_image_file(path):
        return idx.read_idx
    first_bytes = read_first_bytes(path)
    if name := identify_unsupported_format(path, first_bytes):
        raise InputError(
            f"this is {name}, a format that is not read. Convert or extract it to CSV, Parquet, "
            "a workbook, FASTA, FASTQ or .npz."
        )
    if first_bytes.startswith(b"PAR1\x15"):
        return parquet.read_parquet
    lines = filter(None, map(str.strip, text.read_lines(path, charset)))
    marks = "".join(next(lines, " ")[0] for _ in range(3))
    if marks[0] == ">":
        return sequences.read_fasta
    return sequences.read_fastq if marks[::2] == "@+" else _read_delimited
