"""Validated rows of DNA, tabular features or images, with their labels."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from flwr_faaa.data.names import argsort_names
from flwr_faaa.errors import InputError

Modality = Literal["dna", "numbers", "image"]
TaskName = Literal["classification", "regression"]
MODALITY_DESCRIPTIONS = {"dna": "DNA sequences", "numbers": "a table", "image": "images"}

_MODALITY_BY_RANK: dict[int, Modality] = {1: "dna", 2: "numbers", 3: "image"}
_BLOCK_VALUES = 1 << 17  # small enough for a block's temporary arrays to stay in the CPU cache


@dataclass(frozen=True, eq=False, repr=False)
class Samples:
    """Immutable rows. Create them with `as_samples` or `read_samples`, which validate them.

    Attributes:
        values: Upper-case sequences as `str` objects, of shape (rows,); a float64 table of shape
            (rows, columns), with NaN for a missing value; or float32 images of shape
            (rows, height, width).
        labels: Shape (rows,): `str` for classes, and float64 for a continuous target.
        columns: The names of a table's columns, if it has any.
        categories: For the index of each categorical column, the categories that its values index.
        excluded_columns: The reason for each column of the file that is not a feature.
    """

    values: np.ndarray
    labels: np.ndarray | None = None
    columns: tuple[str, ...] = ()
    categories: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    excluded_columns: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.values.setflags(write=False)
        if self.labels is not None:
            self.labels.setflags(write=False)

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"Samples({len(self)} rows of {self.modality}, shape {self.feature_shape})"

    @property
    def modality(self) -> Modality:
        return _MODALITY_BY_RANK[self.values.ndim]

    @cached_property
    def feature_shape(self) -> tuple[int, ...]:
        """(length of the longest sequence,), (columns,) or (height, width)."""
        return self.values.shape[1:] or (int(self.lengths.max(initial=0)),)

    @property
    def task(self) -> TaskName | None:
        """What the labels are for; None without labels."""
        if self.labels is None:
            return None
        return "regression" if self.labels.dtype.kind == "f" else "classification"

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each row's number of bases, columns or pixels."""
        if self.modality == "dna":
            return np.fromiter(map(len, self.values), np.int64, len(self))
        return np.full(len(self), np.prod(self.values.shape[1:]))

    @property
    def class_index(self) -> np.ndarray:
        """Each row's index in `class_counts`."""
        if self.task != "classification":
            raise InputError("These samples have no class labels.")
        return self._factorized_labels[1]

    @property
    def class_counts(self) -> dict[str, int]:
        """The number of rows of each class, sorted by name. A continuous target has no classes."""
        if self.task == "regression":
            return {}
        names, index = self._factorized_labels
        return dict(zip(names.tolist(), np.bincount(index).tolist(), strict=True))

    @cached_property
    def _factorized_labels(self) -> tuple[np.ndarray, np.ndarray]:
        if self.labels is None:
            raise InputError("These samples have no labels.")
        names = np.unique(self.labels)
        return names, np.searchsorted(names, self.labels)

    @cached_property
    def digests(self) -> np.ndarray:
        """A 64-bit hash of each row's values, the same on every machine. Splits depend on it."""
        rows = map(str.encode, self.values) if self.modality == "dna" else self._iterate_arrays()
        return _hash_rows(rows, len(self))

    def _iterate_arrays(self) -> Iterator[np.ndarray]:
        """Each row in a canonical form, which the order of columns or categories leaves alone."""
        order = argsort_names(self.columns) if self.columns else slice(None)
        category_hashes = {
            column: np.append(_hash_rows(map(str.encode, names), len(names)), np.nan)
            for column, names in self.categories.items()
        }
        for rows in self.iterate_blocks():
            block = self.values[rows].astype("<f8") + 0.0  # turns -0.0 into 0.0
            for column, hashes in category_hashes.items():
                block[:, column] = hashes[to_category_codes(block[:, column])]
            block[np.isnan(block)] = np.nan  # NaN has many bit patterns
            yield from np.ascontiguousarray(block[:, order])

    def iterate_blocks(self, output_count: int = 0) -> Iterator[slice]:
        """Slices of rows whose values, with `output_count` more per row, take bounded memory."""
        block_indices = np.cumsum(self.lengths + output_count) // _BLOCK_VALUES
        starts = np.flatnonzero(np.diff(block_indices, prepend=-1)).tolist()
        return map(slice, starts, [*starts[1:], len(self)])

    def take(self, indices: ArrayLike | slice) -> "Samples":
        """The rows at `indices`, which may also be a boolean mask."""
        rows = indices if isinstance(indices, slice) else np.asarray(indices)
        if isinstance(rows, np.ndarray) and rows.size == 0:
            rows = slice(0)
        labels = None if self.labels is None else self.labels[rows]
        return replace(self, values=self.values[rows], labels=labels)

    def fingerprint(self) -> str:
        """A hex digest of the rows and labels, whatever their file. Stored runs depend on it."""
        labels = None if self.labels is None else self.labels.tolist()
        digest = hashlib.sha256(json.dumps([self.modality, labels]).encode())
        digest.update(self.digests.tobytes())
        return digest.hexdigest()


def _hash_rows(rows: Iterable[bytes | np.ndarray], row_count: int) -> np.ndarray:
    hashes = (hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return np.fromiter(hashes, "S8", row_count).view("<u8")


def to_category_codes(values: np.ndarray) -> np.ndarray:
    """The values of a categorical column as integer indices, with -1 for a missing value."""
    return np.nan_to_num(values, nan=-1).astype(np.intp)


def to_categorical(samples: Samples, column: int) -> tuple[tuple[str, ...], np.ndarray]:
    """The categories of `column`, and each row's index into them (-1 if missing).

    A column of numbers counts as categorical with one category per distinct number.
    """
    values = samples.values[:, column]
    if column in samples.categories:
        return samples.categories[column], to_category_codes(values)
    numbers = np.unique(values[~np.isnan(values)])
    codes = np.where(np.isnan(values), -1, np.searchsorted(numbers, values))
    return tuple(map(format_number, numbers.tolist())), codes


def format_number(value: float) -> str:
    """The canonical text of a number that serves as a category or a label."""
    return repr(value + 0.0).removesuffix(".0")


def concatenate(parts: Sequence[Samples]) -> Samples:
    """The rows of `parts`, which must have the same columns, in order."""
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([part.values for part in parts])
    categories = {}
    for column in {column for part in parts for column in part.categories}:
        factorized = [to_categorical(part, column) for part in parts]
        categories[column] = tuple(sorted({name for names, _ in factorized for name in names}))
        indices = {name: index for index, name in enumerate(categories[column])}
        values[:, column] = np.concatenate(
            [np.array([*map(indices.get, names), np.nan])[codes] for names, codes in factorized]
        )
    labels = [part.labels for part in parts if part.labels is not None]
    all_labels = np.concatenate(labels) if len(labels) == len(parts) else None
    return replace(parts[0], values=values, labels=all_labels, categories=categories)
