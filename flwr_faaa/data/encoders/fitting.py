"""One encoder for all clients, from their summaries alone."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from flwr_faaa.data.encoders.encoder import Encoder
from flwr_faaa.data.encoders.sequence import create_base_contrasts
from flwr_faaa.data.limits import MAX_AMPLITUDE_QUBITS, MAX_PCA_FEATURES
from flwr_faaa.data.names import argsort_names
from flwr_faaa.data.options import ANGLE_MAPS, EncodingName, EncodingOptions
from flwr_faaa.data.pooling import PooledMoments, pool_column_counts, pool_moments, select_moments
from flwr_faaa.data.samples import MODALITY_DESCRIPTIONS
from flwr_faaa.data.schema import FeatureSchema, merge_schemas
from flwr_faaa.data.summary import MIN_GROUP_ROWS, MIN_ROWS_FOR_MEAN, DataSummary
from flwr_faaa.errors import InputError

_DEFAULT_DNA_ENCODING: EncodingName = "kmer-contrast"
_FEATURE_MAP_QUBITS = 4
_MAX_AUTOMATIC_ANGLE_QUBITS = 10
_PROJECTION_GAIN = 0.5  # the argument of tanh at one standard deviation of the first component
_CONTRAST_SCALE = 0.1  # a 10-point change of GC content moves its contrast by this much
_INDICATOR_SCALE = 0.5**0.5  # two equally common categories then have a total variance of 1
_TAIL_THRESHOLD = 4.0
# A larger constant weakens the quadratic terms of the model against the linear ones. With 1, small
# noisy tables are overfitted; with 3, a product of two features is no longer learned.
_REFERENCE_SCALE = 2.0

_logger = logging.getLogger(__name__)


def fit_encoder(summaries: Sequence[DataSummary], options: EncodingOptions) -> Encoder:
    """Create the encoder for the clients that sent `summaries`.

    Raises:
        InputError: If the clients' features differ, or do not fit the encoding in `options`.
    """
    if not any(summary.row_count for summary in summaries):
        raise InputError("No client has any training rows.")
    schema = merge_client_schemas(summaries)
    encoding = options.encoding
    if encoding in ("one-hot", "kmer-contrast") and schema.modality != "dna":
        description = MODALITY_DESCRIPTIONS[schema.modality]
        raise InputError(f"encoding={encoding} needs DNA. For {description}, use amplitude.")
    if encoding == "auto" and schema.modality == "dna":
        encoding = _DEFAULT_DNA_ENCODING
    elif encoding in ("auto", "kmer", "amplitude"):
        encoding = "kmer" if schema.modality == "dna" else "amplitude"
    image_shape = schema.feature_shape if schema.modality == "image" else ()
    encoder = Encoder(
        encoding=encoding,
        modality=schema.modality,
        num_qubits=1,
        k=options.k,
        image_shape=image_shape,
    )
    if schema.modality == "numbers":
        encoder = _fit_table(encoder, schema, summaries, options.qubits)
    else:
        encoder = _fit_amplitudes(encoder, summaries, options.qubits)
    encoder.check_size(max(summary.row_count for summary in summaries))
    return encoder


def merge_client_schemas(summaries: Sequence[DataSummary]) -> FeatureSchema:
    """The features that the clients of `summaries` share."""
    descriptions = [f"client {index}" for index in range(len(summaries))]
    return merge_schemas([summary.feature_schema for summary in summaries], descriptions)


def _update(encoder: Encoder, **fields: Any) -> Encoder:
    return Encoder(**dict(encoder) | fields)


def _set_qubits(
    encoder: Encoder, summaries: Sequence[DataSummary], requested_qubits: int | None
) -> Encoder:
    encoding, size = encoder.encoding, encoder.feature_count
    class_count = len({name for summary in summaries for name in summary.classes})
    readout_qubits = max(2, (class_count - 1).bit_length())  # each class needs its own outcome
    if encoding == "raw":
        return _update(
            encoder, num_qubits=min(max(1, (size - 1).bit_length()), MAX_AMPLITUDE_QUBITS)
        )
    if not encoder.amplitude:
        if size > MAX_PCA_FEATURES:
            raise InputError(
                f"encoding={encoding} takes at most {MAX_PCA_FEATURES:,} features, not {size:,}. "
                "Lower k or image-size, choose feature-columns, or use an amplitude encoding."
            )
        layer_count = math.ceil(size / _MAX_AUTOMATIC_ANGLE_QUBITS)
        qubits = math.ceil(size / layer_count) if encoding == "angle" else _FEATURE_MAP_QUBITS
        return _update(encoder, num_qubits=requested_qubits or max(qubits, readout_qubits))
    if requested_qubits and requested_qubits > MAX_AMPLITUDE_QUBITS:
        raise InputError(
            f"qubits={requested_qubits} exceeds the limit of {MAX_AMPLITUDE_QUBITS} for "
            "amplitudes. Use encoding=angle or a feature map for a wider circuit."
        )
    max_length = max(summary.feature_shape[0] for summary in summaries)
    amplitude_count, subject, remedy = {
        "dna": (size, f"{size:,} k-mers", "Lower k"),
        "one-hot": (4 * max_length, f"sequences of {max_length:,} bases", "Use encoding=kmer"),
        "numbers": (size + 1, f"{size:,} features and a constant", "Choose feature-columns"),
        "image": (size, f"{size:,} pixels", "Lower image-size"),
    }["one-hot" if encoding == "one-hot" else encoder.modality]
    qubits = (amplitude_count - 1).bit_length()
    if qubits > (requested_qubits or MAX_AMPLITUDE_QUBITS):
        bound = (
            f"qubits={requested_qubits}"
            if requested_qubits
            else f"the limit is {MAX_AMPLITUDE_QUBITS}"
        )
        raise InputError(
            f"encoding={encoding} needs {qubits} qubits for {subject}, but {bound}. "
            f"{remedy}{', or leave qubits at 0' if requested_qubits else ''}."
        )
    return _update(encoder, num_qubits=requested_qubits or max(qubits, readout_qubits))


def _fit_table(
    encoder: Encoder,
    schema: FeatureSchema,
    summaries: Sequence[DataSummary],
    requested_qubits: int | None,
) -> Encoder:
    is_raw = encoder.encoding == "raw"
    encoder, frequencies = _select_columns(encoder, schema, summaries)
    encoder = _set_qubits(encoder, summaries, requested_qubits)
    has_projection = encoder.encoding in ANGLE_MAPS
    pooled = _pool_columns(summaries, schema, encoder.numeric_columns, has_projection)
    if pooled is None:
        if not (is_raw or summaries[0].private):
            _logger.warning(
                "No client has the %d distinct rows that hide a sample in a mean, so the columns "
                "are not standardised. Fewer, larger clients will learn better.",
                MIN_ROWS_FOR_MEAN,
            )
        return _set_projection(encoder, None) if has_projection else encoder
    encoder = _update(encoder, mean=[*pooled.mean.tolist(), *frequencies.tolist()])
    if is_raw:
        return encoder
    scale = np.append(_compute_scale(pooled), np.full(len(frequencies), _INDICATOR_SCALE))
    encoder = _update(encoder, scale=scale.tolist())
    if all(summary.data_version > 1 for summary in summaries):
        encoder = _update(encoder, tail_threshold=_TAIL_THRESHOLD, reference_scale=_REFERENCE_SCALE)
    if not has_projection:
        return encoder
    covariance = np.diag(np.append(pooled.within_variance, frequencies * (1 - frequencies)))
    numeric = (slice(len(pooled.mean)),) * 2
    if pooled.within_covariance is not None:
        covariance[numeric] = pooled.within_covariance
    covariance[numeric] += pooled.between_covariance
    correlation = covariance / np.outer(scale, scale)
    return _set_projection(encoder, _compute_principal_axes(correlation, encoder.num_qubits))


def _select_columns(
    encoder: Encoder, schema: FeatureSchema, summaries: Sequence[DataSummary]
) -> tuple[Encoder, np.ndarray]:
    """Set the columns and categories that have statistics. Also return each category's share."""
    (column_count,), is_raw = schema.feature_shape, encoder.encoding == "raw"
    row_count = sum(summary.row_count for summary in summaries)
    missing_counts, category_counts = pool_column_counts(summaries, schema)
    pooled = _pool_columns(summaries, schema, list(range(column_count)), has_covariance=False)

    def is_usable(column: int) -> bool:
        if column in category_counts:
            counts = category_counts[column]
            return len(counts) > 1 or 0 < counts.total() < row_count - missing_counts[column]
        if pooled is None or is_raw:
            return missing_counts[column] < row_count
        return bool(pooled.value_counts[column])

    is_sorted = schema.columns and not is_raw
    order = argsort_names(schema.columns).tolist() if is_sorted else range(column_count)
    layout = list(filter(is_usable, order))
    if not layout and summaries[0].private:
        raise InputError("The privacy noise hides every column. Raise dp-epsilon, or add rows.")
    if not layout:
        raise InputError(
            f"No column can be used: a client must have {MIN_ROWS_FOR_MEAN} distinct rows with a "
            f"number, or {MIN_GROUP_ROWS} with the same category. Use fewer, larger clients."
        )
    categories = [(i, sorted(category_counts[i])) for i in layout if i in category_counts]
    frequencies = [
        category_counts[column][name] / max(row_count - missing_counts[column], 1)
        for column, names in categories
        for name in names
    ]
    fields = {"column_count": column_count, "columns": schema.columns, "categories": categories}
    return _update(encoder, layout=layout, **fields), np.array(frequencies)


def _pool_columns(
    summaries: Sequence[DataSummary],
    schema: FeatureSchema,
    columns: list[int],
    has_covariance: bool,
) -> PooledMoments | None:
    clients = [
        select_moments(summary, schema.find_columns(summary.feature_schema, "a client")[columns])
        for summary in summaries
    ]
    return pool_moments(clients, has_covariance=has_covariance)


def _compute_scale(pooled: PooledMoments) -> np.ndarray:
    deviation = np.sqrt(pooled.variance)
    # Rounding leaves a constant feature a tiny variance, which must not be amplified.
    is_constant = deviation <= 1e-12 * np.abs(pooled.mean)
    return np.where(is_constant, np.maximum(np.abs(pooled.mean), 1), deviation)


def _fit_amplitudes(
    encoder: Encoder, summaries: Sequence[DataSummary], requested_qubits: int | None
) -> Encoder:
    """Fit to DNA or images, whose features are unit vectors."""
    encoder = _set_qubits(encoder, summaries, requested_qubits)
    if encoder.amplitude:
        return encoder
    size, is_dna = encoder.feature_count, encoder.modality == "dna"
    clients = [
        select_moments(summary, np.arange(size))
        for summary in summaries
        if is_dna or summary.feature_shape == encoder.image_shape
    ]
    pooled = pool_moments(clients, has_covariance=encoder.encoding in ANGLE_MAPS)
    if encoder.encoding == "angle":
        # Without moments, use the size of an entry of the uniform unit vector.
        uniform = np.full(size, size**-0.5)
        mean = uniform * is_dna if pooled is None else pooled.mean
        scale = uniform if pooled is None else _compute_scale(pooled)
        return _update(encoder, mean=mean.tolist(), scale=scale.tolist())
    mean = np.zeros(size) if pooled is None else pooled.mean
    encoder = _update(encoder, mean=mean.tolist(), scale=[1.0] * size)
    if pooled is not None and pooled.within_covariance is not None:
        covariance = pooled.within_covariance + pooled.between_covariance
        return _set_projection(encoder, _compute_principal_axes(covariance, encoder.num_qubits))
    if is_dna:
        contrasts = create_base_contrasts(encoder.k, encoder.num_qubits)
        return _set_projection(encoder, contrasts / _CONTRAST_SCALE)
    axes = _create_cosine_axes(encoder.image_shape, encoder.num_qubits)
    return _set_projection(encoder, axes / (2 * _CONTRAST_SCALE))


def _compute_principal_axes(covariance: np.ndarray, count: int) -> np.ndarray:
    """The leading components as columns, in units of the first one's standard deviation."""
    variances, vectors = np.linalg.eigh(covariance)
    axes = vectors[:, ::-1][:, :count]
    signs = np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])
    return axes * signs / (np.sqrt(variances[-1]) if variances[-1] > 1e-20 else 1)


def _create_cosine_axes(shape: tuple[int, ...], count: int) -> np.ndarray:
    """The `count` lowest non-constant spatial frequencies of an image, as orthonormal columns."""
    from scipy.fft import dct

    vertical, horizontal = (dct(np.eye(side), norm="ortho") for side in shape)
    order = np.argsort(np.add.outer(*map(np.arange, shape)), axis=None, kind="stable")
    return np.kron(vertical, horizontal)[:, order[1 : count + 1]]


def _set_projection(encoder: Encoder, axes: np.ndarray | None) -> Encoder:
    """Give each qubit one of the columns of `axes`, in turn. None averages every n-th feature."""
    size, qubits = encoder.feature_count, encoder.num_qubits
    if axes is None:
        members = np.arange(size)[:, None] % qubits == np.arange(min(size, qubits))
        axes = members / members.sum(axis=0)
    projection = _PROJECTION_GAIN * axes.T[np.arange(qubits) % axes.shape[1]]
    return _update(encoder, projection=projection.tolist())
