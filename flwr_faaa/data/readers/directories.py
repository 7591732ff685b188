"""Directories with a subdirectory per class, and a file per sequence or image."""

import os
from pathlib import Path

from flwr_faaa.data.readers.base import InvalidRowError, MissingLabelsError, ReadResult
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.columns import TextColumn
from flwr_faaa.data.readers.image_files import IMAGE_SUFFIXES, read_image_files
from flwr_faaa.data.readers.text import read_lines
from flwr_faaa.errors import InputError

_OTHER_IMAGE_SUFFIXES = (".bmp", ".gif", ".tif", ".tiff", ".webp", ".heic", ".dcm", ".pgm")


def list_entries(directory: Path | str) -> list[os.DirEntry[str]]:
    """The contents of `directory` by name, without hidden files and Office's lock files."""
    with os.scandir(directory) as entries:
        visible = [entry for entry in entries if not entry.name.startswith((".", "~$", "__"))]
    return sorted(visible, key=lambda entry: entry.name)


def list_subdirectories(directory: Path) -> list[Path]:
    return [Path(entry) for entry in list_entries(directory) if entry.is_dir()]


def find_splits(directory: Path) -> list[Path]:
    """The `train` directory and any `test` directory, or nothing if there is no `train`."""
    paths = {path.name.lower(): path for path in list_subdirectories(directory)}
    return [paths[name] for name in ("train", "test") if name in paths and "train" in paths]


def has_image_classes(directory: Path) -> bool:
    """Whether at least two subdirectories hold images. One may hold a data set's figures."""
    return sum(bool(_list_images(path)) for path in list_subdirectories(directory)) > 1


def read_directory(directory: Path, builder: SampleBuilder) -> ReadResult:
    if builder.request.needs_site_column:
        raise InputError("a directory names no sites. Leave site-column empty.")
    splits = find_splits(directory) or [directory]
    class_directories = [path for split in splits for path in list_subdirectories(split)]
    paths = [path for parent in class_directories or [directory] for path in _list_images(parent)]
    has_images = bool(paths)
    if not has_images:
        paths = [Path(entry) for parent in class_directories for entry in list_entries(parent)]
    if not paths:
        raise InputError("expected a file, or a directory with a subdirectory for each class.")
    if not class_directories and builder.request.labelled:
        raise MissingLabelsError("the images have no labels. Put each class in a subdirectory.")

    builder.unit = "file"
    content = "image" if has_images else "sequence"
    builder.notes.append(("Format", f"a directory with a file for each {content}"))
    builder.add_locations(os.path.relpath(path, directory) for path in paths)
    sequences = [] if has_images else _read_sequences(paths, builder)
    builder.set_labels(
        TextColumn(path.parent.name for path in paths) if class_directories else None
    )
    return read_image_files(paths, builder) if has_images else builder.build_sequences(sequences)


def _list_images(directory: Path) -> list[Path]:
    """Images in other formats are listed too, so that they are rejected and not overlooked."""
    suffixes = IMAGE_SUFFIXES + _OTHER_IMAGE_SUFFIXES
    return [Path(e) for e in list_entries(directory) if e.name.lower().endswith(suffixes)]


def _read_sequences(paths: list[Path], builder: SampleBuilder) -> list[str]:
    cells, charset = [], builder.options.charset
    for row, path in enumerate(paths):
        try:
            lines = filter(str.strip, read_lines(path, charset))
            cells.append(next(lines, "").strip())
            if next(lines, None):  # joining the lines would hide a second sequence
                raise InvalidRowError("it has several lines, where one sequence is expected")
        except (UnicodeError, IsADirectoryError, InvalidRowError) as error:
            cells[row:] = [""]
            is_row_error = isinstance(error, InvalidRowError)
            builder.reject_rows([row], str(error) if is_row_error else f"it is not {charset} text")
    return list(builder.clean_sequences(cells))
