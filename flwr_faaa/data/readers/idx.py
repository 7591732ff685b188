"""IDX files, the format of MNIST: `*images-idx3-ubyte` beside `*labels-idx1-ubyte`."""

import math
import re
from pathlib import Path

import numpy as np

from flwr_faaa.data.limits import MAX_ARRAY_BYTES, check_limit
from flwr_faaa.data.readers.arrays import build_from_arrays
from flwr_faaa.data.readers.base import MissingLabelsError, ReadResult
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.text import open_file, strip_compression_suffix
from flwr_faaa.errors import InputError

_IMAGE_NAME_PATTERN = re.compile(r"images([-.])idx3-ubyte$")
_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def is_image_file(path: Path) -> bool:
    return _IMAGE_NAME_PATTERN.search(strip_compression_suffix(path).name) is not None


def find_label_file(path: Path) -> Path | None:
    """The labels that belong to `path`, if it is an IDX file of images."""
    if not is_image_file(path):
        return None
    name = _IMAGE_NAME_PATTERN.sub(r"labels\1idx1-ubyte", strip_compression_suffix(path).name)
    candidates = (path.with_name(name + suffix) for suffix in (path.suffix, "", ".gz"))
    return next(filter(Path.is_file, candidates), None)


def find_splits(directory: Path) -> list[Path]:
    """The IDX file of training images in `directory`, and any of test images."""
    paths = sorted(directory.glob("*idx3-ubyte*"), reverse=True)
    # torchvision keeps each file both compressed and decompressed.
    files = {strip_compression_suffix(p): p for p in paths if p.is_file() and is_image_file(p)}
    tests = [path for path in files.values() if re.search("t10k|test", path.name)]
    trains = [path for path in files.values() if path not in tests]
    if len(trains) > 1 or len(tests) > 1:
        raise InputError(
            f"{directory} holds several IDX data sets. Set data and test-data to files."
        )
    return trains + tests


def read_idx(path: Path, builder: SampleBuilder) -> ReadResult:
    builder.notes.append(("Format", "IDX"))
    label_path, labels = find_label_file(path), None
    if label_path:
        try:
            labels = _read_array(label_path, rank=1)
        except Exception as error:
            reason = error if isinstance(error, InputError) else "it is damaged or truncated."
            raise InputError(f"{label_path.name}: {reason}") from None
    elif builder.request.labelled:
        raise MissingLabelsError("there is no matching labels-idx1-ubyte file beside it.")
    return build_from_arrays(_read_array(path, rank=3), labels, builder)


def _read_array(path: Path, rank: int) -> np.ndarray:
    with open_file(path, "rb") as file:
        header = file.read(4 + 4 * rank)
        is_complete = len(header) == 4 + 4 * rank
        if (
            not is_complete
            or header[:2] != b"\0\0"
            or header[2] not in _DTYPES
            or header[3] != rank
        ):
            raise InputError(f"not an IDX file with {rank} dimensions.")
        shape, dtype = np.frombuffer(header[4:], ">u4").tolist(), np.dtype(_DTYPES[header[2]])
        size = math.prod(shape) * dtype.itemsize
        check_limit(size, MAX_ARRAY_BYTES, "bytes of arrays")
        content = file.read(size + 1)
    if len(content) != size or not size:
        raise InputError(f"it is damaged or truncated: its header announces {size:,} bytes.")
    return np.frombuffer(content, dtype).reshape(shape)
