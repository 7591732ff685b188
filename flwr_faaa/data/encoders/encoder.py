"""The map from samples to a circuit's inputs."""

import math
import re
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from flwr_faaa.data.encoders import image, sequence, table
from flwr_faaa.data.limits import MAX_ENCODED_VALUES, MAX_KMER_LENGTH, MAX_QUBITS
from flwr_faaa.data.options import ANGLE_MAPS, EncodingName
from flwr_faaa.data.readers.arrays import convert_arrays
from flwr_faaa.data.samples import MODALITY_DESCRIPTIONS, Modality, Samples
from flwr_faaa.data.schema import FeatureSchema
from flwr_faaa.errors import InputError

# A feature map's angles lie in (3π/4, π). Near π, ZZ's phase 2(π − x)(π − y) varies slowly enough
# to learn; a real ansatz cannot distinguish π − d from π + d, so the range stays on one side.
ANGLE_CENTER = 7 * np.pi / 8
ANGLE_HALF_RANGE = np.pi / 8
ROTATION_GAIN = 0.25
"""For `encoding=angle`: the argument of tanh at one standard deviation."""

_cache: WeakKeyDictionary[Samples, tuple["Encoder", np.ndarray]] = WeakKeyDictionary()


class Encoder(BaseModel):
    """Created by `fit_encoder` on the server, sent to the clients and stored with the model.

    The aliases are the keys of stored models.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
    )

    encoding: EncodingName
    modality: Modality = Field(alias="kind")
    num_qubits: int = Field(ge=1, le=MAX_QUBITS)
    k: int = Field(2, ge=1, le=MAX_KMER_LENGTH)
    image_shape: tuple[int, ...] = ()
    column_count: int = Field(0, alias="width")
    columns: tuple[str, ...] = ()
    layout: tuple[int, ...] = ()
    """The indices of the columns that the circuit takes, in its order; empty for all of them."""
    categories: tuple[tuple[int, tuple[str, ...]], ...] = ()
    """Each categorical column's index and categories. Their indicators follow the numbers."""
    mean: tuple[float, ...] = Field((), alias="centre")
    """The mean of each feature, which also replaces a missing value."""
    scale: tuple[PositiveFloat, ...] = ()
    """With `mean`, it standardizes the features; a table without it goes through asinh."""
    tail_threshold: PositiveFloat | None = None
    """The standardized value beyond which a feature grows logarithmically."""
    reference_scale: PositiveFloat = 1.0
    """For a table's amplitudes, the constant in units of the square root of `feature_count`."""
    projection: tuple[tuple[float, ...], ...] = Field((), alias="axes")
    """For a feature map, the weights of the standardized features in each qubit's angle."""

    @property
    def amplitude(self) -> bool:
        """Whether the inputs are a state's amplitudes, and not angles."""
        return self.encoding not in (*ANGLE_MAPS, "angle")

    @property
    def feature_schema(self) -> FeatureSchema:
        """The samples that this encoder takes."""
        shape = self.image_shape or (self.column_count,)
        return FeatureSchema(self.modality, shape, self.columns, frozenset(dict(self.categories)))

    @property
    def numeric_columns(self) -> list[int]:
        """The indices of a table's columns of numbers, in the circuit's order."""
        categories = dict(self.categories)
        return [i for i in self.layout or range(self.column_count) if i not in categories]

    @property
    def feature_count(self) -> int:
        """The number of k-mers, pixels, or numbers and category indicators."""
        if self.modality == "numbers":
            return len(self.numeric_columns) + sum(len(names) for _, names in self.categories)
        return math.prod(self.image_shape) if self.image_shape else 4**self.k

    @property
    def num_inputs(self) -> int:
        """The number of columns that `encode` returns."""
        if self.encoding in ("raw", "angle"):
            return self.feature_count
        return 2**self.num_qubits if self.amplitude else self.num_qubits

    def encode(self, samples: Samples) -> np.ndarray:
        """Read-only float64 inputs of shape (rows, num_inputs), cached while `samples` lives."""
        cached = _cache.get(samples)
        if cached is None or cached[0] != self:
            cached = _cache[samples] = self, self._compute_inputs(samples)
        return cached[1]

    def convert_inputs(self, X: Any) -> Samples:
        """Validate rows to predict, in any form that `as_samples` takes, as in training."""
        if isinstance(X, Samples):
            return X
        samples = convert_arrays(X, schema=self.feature_schema)
        self.check_sequences(samples)
        return samples

    def check_sequences(self, samples: Samples) -> None:
        """Reject a sequence without a k-mer, whose prediction would not depend on its bases."""
        if samples.modality == self.modality == "dna" and self.encoding != "one-hot":
            matches = map(re.compile(f"[ACGT]{{{self.k}}}").search, samples.values)
            if row := next((row for row, match in enumerate(matches, 1) if not match), None):
                raise InputError(f"row {row}: the sequence has no {self.k} known bases in a row.")

    def check_size(self, row_count: int) -> None:
        """Raise `InputError` if the inputs of `row_count` rows would exceed the limit."""
        if row_count * self.num_inputs > MAX_ENCODED_VALUES:
            raise InputError(
                f"{row_count:,} rows of {self.num_inputs:,} inputs exceed the limit of "
                f"{MAX_ENCODED_VALUES:,} encoded values. Use fewer rows or fewer qubits."
            )

    def _compute_inputs(self, samples: Samples) -> np.ndarray:
        if samples.modality != self.modality:
            raise InputError(
                f"The model takes {MODALITY_DESCRIPTIONS[self.modality]}, "
                f"not {MODALITY_DESCRIPTIONS[samples.modality]}."
            )
        self.check_size(len(samples))
        extract_features = self._create_extractor(samples)
        mean, scale, projection = map(np.array, (self.mean, self.scale, self.projection))
        is_table = self.modality == "numbers"
        inputs = np.zeros((len(samples), self.num_inputs))
        for rows in samples.iterate_blocks(max(self.num_inputs, len(mean))):
            block = extract_features(rows)
            if is_table:
                block = np.where(np.isnan(block), mean if len(mean) else 0, block)
            if len(scale):
                block = (block - mean) / scale
            elif is_table and self.encoding != "raw":
                block = np.arcsinh(block)
            if self.tail_threshold:
                block = table.compress_tails(block, self.tail_threshold)
            if self.encoding in ANGLE_MAPS:
                block = ANGLE_CENTER + ANGLE_HALF_RANGE * np.tanh(block @ projection.T)
            elif self.encoding == "angle":
                block = np.pi / 2 * (1 + np.tanh(ROTATION_GAIN * block))
            elif self.encoding == "amplitude" and is_table:
                block = table.prepend_reference(block, self.reference_scale)
            inputs[rows, : block.shape[1]] = block
        inputs.setflags(write=False)
        return inputs

    def _create_extractor(self, samples: Samples) -> Callable[[slice], np.ndarray]:
        """A function from a slice of rows to their unscaled features."""
        aligned = self.feature_schema.align_samples(samples, "the data")
        if self.modality == "numbers":
            self._reject_header_as_row(samples)
            categories = dict(self.categories)
            return table.create_table_extractor(aligned, self.numeric_columns, categories)
        values = aligned.values
        if self.modality == "image" and self.encoding == "raw":
            return lambda rows: image.compute_pixel_amplitudes(values[rows])
        if self.modality == "image":
            return lambda rows: image.compute_contrast_amplitudes(values[rows])
        if self.encoding == "one-hot":
            length = self.num_inputs // 4
            return lambda rows: sequence.compute_one_hot_amplitudes(values[rows], length)
        if self.encoding == "kmer-contrast":
            return lambda rows: sequence.compute_kmer_contrasts(values[rows], self.k)
        return lambda rows: sequence.compute_kmer_amplitudes(values[rows], self.k)

    def _reject_header_as_row(self, samples: Samples) -> None:
        """Without a label column, names such as 400, 410, 420 look like a sample."""
        if len(samples) and not samples.columns:
            first_row = [f"{value:.12g}" for value in samples.values[0]]
            if first_row == [name.removesuffix(".0") for name in self.columns]:
                raise InputError("The first row holds the column names. Set header-line=1.")
