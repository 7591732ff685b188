"""Samples from arrays in memory, and from NumPy files. Nothing here is pickled."""

import hashlib
import json
import math
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from flwr_faaa.data import limits
from flwr_faaa.data.images import resize_images
from flwr_faaa.data.limits import check_limit
from flwr_faaa.data.names import format_names, normalize_name
from flwr_faaa.data.options import SampleOptions, TaskSetting
from flwr_faaa.data.readers.base import MissingLabelsError, ReadRequest, ReadResult
from flwr_faaa.data.readers.builder import SampleBuilder
from flwr_faaa.data.readers.columns import MixedColumn, TextColumn
from flwr_faaa.data.readers.header import LABEL_NAMES, SEQUENCE_NAMES
from flwr_faaa.data.readers.image_files import get_target_shape
from flwr_faaa.data.readers.raw_tables import format_cell
from flwr_faaa.data.readers.roles import TableHead
from flwr_faaa.data.readers.tables import build_table
from flwr_faaa.data.samples import Samples, to_category_codes
from flwr_faaa.data.schema import FeatureSchema
from flwr_faaa.errors import InputError

_PACKED_SEQUENCES = "sequence_lines"  # ASCII with newlines; an array of strings would pad each row
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R 601, as Pillow converts files
_SHAPE_ERROR = (
    "X must be a list of sequences, a 2-D array or DataFrame with a sample in each row, or "
    "images of shape (rows, height, width), all of real numbers or text."
)


def as_samples(
    X: Any, y: Any = None, task: TaskSetting = "auto", *, image_size: int | None = None
) -> Samples:
    """Validate and copy rows in memory.

    Args:
        X: A list of sequences; a 2-D array or DataFrame, with NaN or None for a missing value; or
            images of shape (rows, height, width).
        y: The labels, of shape (rows,).
        task: Whether `y` holds classes or a continuous target; `auto` infers it.
        image_size: The side to which images are resized; None is at most 16.
    """
    if isinstance(X, Samples) and y is None:
        return X
    request = ReadRequest(SampleOptions(task=task, image_size=image_size), labelled=y is not None)
    return _read_in_memory(X, y, request).samples


def convert_arrays(X: Any, schema: FeatureSchema) -> Samples:
    """Like `as_samples` without labels, selecting the columns of `schema`."""
    return _read_in_memory(X, None, ReadRequest(SampleOptions(), False, schema=schema)).samples


def read_arrays(name: str, X: Any, y: Any, request: ReadRequest) -> ReadResult:
    """Read `X` and `y` as if they were an `.npz` file called `name`."""
    try:
        if request.needs_site_column:
            raise InputError("arrays name no sites. Give a list with a pair (X, y) for each site.")
        return _read_in_memory(X, y, request)
    except InputError as error:
        raise type(error)(f"{name}: {error}") from None


def _read_in_memory(X: Any, y: Any, request: ReadRequest) -> ReadResult:
    columns = tuple(getattr(X, "columns", ()))
    names = columns if all(isinstance(name, str) for name in columns) else ()
    if isinstance(X, Samples):
        # Its features and task were decided once, and other evidence must not change them.
        options = request.options
        if not options.image_size:
            request = replace(request, schema=FeatureSchema.from_samples(X))
        if y is None and X.task and options.task == "auto":
            request = replace(request, options=options.model_copy(update={"task": X.task}))
        X, y = _decode_categories(X), X.labels if y is None else y
    if y is None and request.labelled:
        raise MissingLabelsError("y is None, but labels are needed.")
    return build_from_arrays(X, y, SampleBuilder("X", request, can_skip=False), names)


def compute_array_digest(X: Any, y: Any) -> str:
    """A hex digest of the content of `X` and `y`, which need not be valid samples."""
    digest = hashlib.sha256(json.dumps(list(map(str, getattr(X, "columns", ())))).encode())
    if isinstance(X, Samples):
        X, y = _decode_categories(X), X.labels if y is None else y
    for array in (_to_rows(X), np.asarray(y, dtype=object)):
        digest.update(json.dumps(array.shape).encode())
        if array.dtype.kind in "biuf":
            digest.update(np.ascontiguousarray(array, "<f8"))
        else:
            digest.update(json.dumps(list(map(format_cell, array.ravel().tolist()))).encode())
    return digest.hexdigest()


def _decode_categories(samples: Samples) -> np.ndarray:
    """The values of `samples`, with each category as its text."""
    values = samples.values.astype(object) if samples.categories else samples.values
    for column, names in samples.categories.items():
        values[:, column] = np.array([*names, ""])[to_category_codes(samples.values[:, column])]
    return values


def save_samples(samples: Samples, path: Path | str) -> None:
    """Write an `.npz` file that `read_samples` reads back."""
    arrays: dict[str, Any]
    if samples.modality == "dna":
        arrays = {_PACKED_SEQUENCES: np.frombuffer("\n".join(samples.values).encode(), "u1")}
    else:
        values = _decode_categories(samples).astype(str) if samples.categories else samples.values
        arrays = {"X": values, "columns": np.array(samples.columns, dtype=str)}
    if samples.labels is not None:
        arrays |= {"y": samples.labels, "task": np.array(samples.task)}
    with Path(path).open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **arrays)


def read_numpy(path: Path, builder: SampleBuilder) -> ReadResult:
    builder.notes.append(("Format", "NumPy"))
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if not isinstance(loaded, np.ndarray):
            with loaded:
                size = sum(member.file_size for member in loaded.zip.infolist())
                check_limit(size, limits.MAX_ARRAY_BYTES, "bytes of arrays")
                arrays = {name.lower(): np.asarray(loaded[name]) for name in loaded}
    except InputError:
        raise
    except (ValueError, MemoryError, zipfile.BadZipFile):
        raise InputError(
            "not a NumPy file of numbers or text. Arrays of objects need pickle, which is never "
            "loaded: save them with .astype(str) or .astype(float)."
        ) from None
    if not isinstance(loaded, np.ndarray):
        return _read_named_arrays(arrays, builder)
    if loaded.dtype.names:
        return _read_named_arrays({n.lower(): loaded[n] for n in loaded.dtype.names}, builder)
    return _read_matrix(loaded, builder)


def _read_matrix(matrix: np.ndarray, builder: SampleBuilder) -> ReadResult:
    label_column = builder.options.label_column or ""
    if builder.options.feature_columns or builder.request.needs_site_column:
        raise InputError("feature-columns and site-column need names: use an .npz file or a table.")
    number = int(label_column) if label_column.isdecimal() else 0
    if matrix.ndim == 2 and 0 < number <= matrix.shape[1]:
        check_limit(matrix.size, limits.MAX_NUMBERS, "numbers")
        return build_from_arrays(np.delete(matrix, number - 1, 1), matrix[:, number - 1], builder)
    if builder.request.labelled:
        raise MissingLabelsError(
            "one array does not show its labels. Set label-column to a column's number, from 1, "
            "or use numpy.savez(path, X=..., y=...)."
        )
    return build_from_arrays(matrix, None, builder)


def _read_named_arrays(arrays: Mapping[str, np.ndarray], builder: SampleBuilder) -> ReadResult:
    options, request = builder.options, builder.request

    def find_array(role: str, chosen: str | None, usual: set[str], is_required: bool) -> Any:
        found = [name for name in arrays if name in ({chosen.lower()} if chosen else usual)]
        if len(found) == 1:
            builder.notes.append((f"{role.capitalize()} array", repr(found[0])))
            return arrays[found[0]]
        if is_required:
            raise InputError(
                f"it has the arrays {format_names(arrays)}. Name them X and y, "
                f"or set {role}-column."
            )
        return None

    labels = find_array("label", options.label_column, {"y", *LABEL_NAMES}, request.labelled)
    sites = find_array("site", options.site_column, set(), request.needs_site_column)
    if options.task == "auto" and str(arrays.get("task")) in ("classification", "regression"):
        builder.update_options(task=str(arrays["task"]))
    if _PACKED_SEQUENCES in arrays:
        lines = arrays[_PACKED_SEQUENCES].tobytes().decode().splitlines()
        return build_from_arrays(lines, labels, builder, sites=sites)
    usual_names = {"x", "data", "features", "images", *SEQUENCE_NAMES}
    values = find_array("sequence", options.sequence_column, usual_names, is_required=True)
    names = tuple(map(str, np.ravel(arrays.get("columns", ()))))
    return build_from_arrays(values, labels, builder, names, sites)


def build_from_arrays(
    X: Any, y: Any, builder: SampleBuilder, names: Sequence[str] = (), sites: Any = None
) -> ReadResult:
    """Validate the rows `X`, whose columns are `names`, with their labels `y` and `sites`."""
    # Arrays hold exact values: nobody typed a placeholder or a stray capital into one.
    if builder.options.label_text == "checked":
        builder.update_options(label_text="verbatim")
    rows = _to_rows(X)
    schema = builder.request.schema
    is_text = any(isinstance(cell, str | bytes) for cell in rows.flat[:100])
    is_table = schema is not None and schema.modality == "numbers"
    is_dna = is_text and (rows.ndim == 1 or (rows.shape[1:] == (1,) and not is_table))
    if not is_dna and (rows.ndim == 1 or (rows.ndim > 2 and rows.dtype.kind not in "biuf")):
        raise InputError(_SHAPE_ERROR)
    builder.unit = "row"
    builder.add_locations(range(1, len(rows) + 1))
    sequences = builder.clean_sequences(_to_texts(rows, len(rows), "rows")) if is_dna else []
    builder.set_sites(None if sites is None else TextColumn(_to_texts(sites, len(rows), "sites")))
    builder.set_labels(None if y is None else TextColumn(_to_texts(y, len(rows), "labels")))
    if is_dna:
        return builder.build_sequences(sequences)
    return _build_table(rows, names, builder) if rows.ndim == 2 else _build_images(rows, builder)


def _to_rows(X: Any) -> np.ndarray:
    try:
        is_list = isinstance(X, list | tuple)
        has_sequences = is_list and any(isinstance(row, str | bytes) for row in X[:100])
        rows = np.asarray(X, dtype=object if has_sequences else None)
    except (TypeError, ValueError):
        raise InputError(_SHAPE_ERROR) from None
    if not 1 <= rows.ndim <= 4 or rows.dtype.kind not in "biufOUST":
        raise InputError(_SHAPE_ERROR)
    check_limit(len(rows), limits.MAX_ROWS, "rows")
    if not rows.size:
        raise InputError("no rows.")
    return rows


def _to_texts(values: Any, row_count: int, description: str) -> list[str]:
    items = np.asarray(values, dtype=object)
    if items.shape not in ((row_count,), (row_count, 1)):
        raise InputError(
            f"{row_count:,} rows need as many {description}, not an array of shape {items.shape}."
        )
    return list(map(format_cell, items.ravel()))


def _build_table(rows: np.ndarray, names: Sequence[str], builder: SampleBuilder) -> ReadResult:
    request, width = builder.request, rows.shape[1]
    check_limit(width, limits.MAX_COLUMNS, "columns")
    check_limit(rows.size, limits.MAX_NUMBERS, "numbers")
    if names and len(set(map(normalize_name, names))) != width:
        raise InputError("each column needs a name of its own.")
    if request.options.feature_columns and not names:
        raise InputError("feature-columns needs names: use a DataFrame, or an array 'columns'.")
    head = TableHead(names or [str(number) for number in range(1, width + 1)], [], bool(names))
    # Without names, an array of numbers is taken as it is.
    is_numeric = rows.dtype.kind in "biuf"
    takes_all = (is_numeric and not names) or request.is_version_1
    kinds = head.select_features(list(range(width)), request, are_chosen=takes_all)
    columns = {index: MixedColumn() for index in kinds}
    for index, column in columns.items():
        cells = rows[:, index]
        column.extend(cells if is_numeric else list(map(format_cell, cells.tolist())))
    return build_table(head, kinds, columns, builder, {})


def _build_images(images: np.ndarray, builder: SampleBuilder) -> ReadResult:
    if images.ndim == 4:  # channels come last in NumPy, and first in PyTorch
        images = images if images.shape[3] in (1, 3) else np.moveaxis(images, 1, 3)
        if images.shape[3] not in (1, 3):
            raise InputError(_SHAPE_ERROR)
        images = images[..., 0] if images.shape[3] == 1 else images @ _LUMA_WEIGHTS
    check_limit(math.prod(images.shape[1:]), limits.MAX_IMAGE_PIXELS, "pixels in an image")
    if images.dtype.kind == "f":
        is_finite = np.maximum(images.max(axis=(1, 2)), -images.min(axis=(1, 2))) <= np.float64(
            1e30
        )
        builder.reject_rows(np.flatnonzero(~is_finite), "a pixel is missing, or larger than 1e30")
    is_kept, shape = builder.select_rows(), get_target_shape(images.shape[1:], builder.request)
    check_limit(int(is_kept.sum()) * math.prod(shape), limits.MAX_NUMBERS, "pixels")
    return builder.build_result(resize_images(images[is_kept], shape), is_kept)
