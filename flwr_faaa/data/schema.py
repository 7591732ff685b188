"""The features that a model or a first file has, and matching other samples to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from flwr_faaa.data.images import resize_images
from flwr_faaa.data.names import format_names, normalize_name
from flwr_faaa.data.samples import MODALITY_DESCRIPTIONS, Modality, Samples
from flwr_faaa.errors import InputError


@dataclass(frozen=True)
class FeatureSchema:
    """The attributes of `Samples` that do not depend on the rows."""

    modality: Modality
    feature_shape: tuple[int, ...]
    columns: tuple[str, ...] = ()
    categorical_columns: frozenset[int] = frozenset()
    excluded_columns: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_samples(cls, samples: Samples) -> "FeatureSchema":
        return cls(
            samples.modality,
            samples.feature_shape,
            samples.columns,
            frozenset(samples.categories),
            samples.excluded_columns,
        )

    def find_columns(self, other: "FeatureSchema", description: str) -> np.ndarray:
        """The index in `other` of each column: by name if both have names, else by position.

        Args:
            other: The schema of another table.
            description: How error messages refer to that table.
        """
        if self.columns and other.columns:
            indices = {normalize_name(name): index for index, name in enumerate(other.columns)}
            if missing := [name for name in self.columns if normalize_name(name) not in indices]:
                raise InputError(
                    f"The column {format_names(missing)} is missing from {description}, "
                    f"which has {format_names(other.columns)}."
                )
            return np.array([indices[normalize_name(name)] for name in self.columns])
        (expected_count,), (actual_count,) = self.feature_shape, other.feature_shape
        if actual_count != expected_count:
            raise InputError(
                f"Expected {expected_count} columns of features, but {description} has "
                f"{actual_count}. For a file without a header, set label-column or feature-columns."
            )
        return np.arange(expected_count)

    def align_samples(self, samples: Samples, description: str) -> Samples:
        """`samples` with this schema's columns, or its image size."""
        if samples.modality != self.modality:
            raise InputError(
                f"Expected {MODALITY_DESCRIPTIONS[self.modality]}, but {description} holds "
                f"{MODALITY_DESCRIPTIONS[samples.modality]}."
            )
        has_same_shape = samples.feature_shape == self.feature_shape
        if self.modality == "dna" or (has_same_shape and samples.columns == self.columns):
            return samples
        if self.modality == "image":
            return replace(samples, values=resize_images(samples.values, self.feature_shape))
        order = self.find_columns(self.from_samples(samples), description).tolist()
        categories = {
            new: samples.categories[old]
            for new, old in enumerate(order)
            if old in samples.categories
        }
        excluded = {**samples.excluded_columns, **self.excluded_columns}
        return Samples(samples.values[:, order], samples.labels, self.columns, categories, excluded)


def merge_schemas(schemas: Sequence[FeatureSchema], descriptions: Sequence[str]) -> FeatureSchema:
    """The features that all sites share, with columns in the order of the first that has names.

    A column that one site excluded, such as an identifier, is excluded everywhere. A column that
    one site lacks altogether is an error, which names the site by its entry in `descriptions`.
    """
    index = next((index for index, schema in enumerate(schemas) if schema.columns), 0)
    merged = schemas[index]
    for schema, description in zip(schemas, descriptions, strict=True):
        if schema.modality != merged.modality:
            raise InputError(
                f"The sites differ: {descriptions[index]} holds "
                f"{MODALITY_DESCRIPTIONS[merged.modality]}, and {description} "
                f"{MODALITY_DESCRIPTIONS[schema.modality]}."
            )
    if merged.modality != "numbers":
        shape = np.max([schema.feature_shape for schema in schemas], axis=0)
        return replace(merged, feature_shape=tuple(shape.tolist()))

    excluded = {name: reason for s in schemas for name, reason in s.excluded_columns.items()}
    merged = _drop_columns(merged, excluded)
    categorical_columns: set[int] = set()
    for schema, description in zip(schemas, descriptions, strict=True):
        order = merged.find_columns(schema, description).tolist()
        _drop_columns(schema, excluded).find_columns(merged, descriptions[index])
        categorical_columns |= {
            i for i, old in enumerate(order) if old in schema.categorical_columns
        }
    return replace(merged, categorical_columns=frozenset(categorical_columns))


def _drop_columns(schema: FeatureSchema, excluded: Mapping[str, str]) -> FeatureSchema:
    if not schema.columns or not excluded:
        return schema
    keys = set(map(normalize_name, excluded))
    columns = tuple(name for name in schema.columns if normalize_name(name) not in keys)
    if not columns:
        raise InputError("No column is a feature at every site. Set feature-columns.")
    return FeatureSchema("numbers", (len(columns),), columns, frozenset(), excluded)
