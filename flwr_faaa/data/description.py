"""What `flwr-faaa data` and `flwr-faaa run` print about the data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from flwr_faaa.data.datasets import SourceDataset, collect_federation, create_dataset
from flwr_faaa.data.encoders.encoder import Encoder
from flwr_faaa.data.encoders.fitting import merge_client_schemas
from flwr_faaa.data.loading import LoadedData, load_location
from flwr_faaa.data.names import format_names
from flwr_faaa.data.options import DataOptions
from flwr_faaa.data.pooling import pool_column_counts
from flwr_faaa.data.readers.base import MissingLabelsError, Note, ReadRequest, ReadResult
from flwr_faaa.data.samples import Samples, concatenate
from flwr_faaa.data.summary import DataSummary

_MAX_LISTED_COLUMNS = 40


def describe(path_or_name: Path | str, options: DataOptions | None = None) -> list[Note]:
    """Rows, classes, lengths, chosen columns, and what was skipped and why, as (heading, text).

    Args:
        path_or_name: A value of the setting `data`.
        options: The other settings for reading.
    """
    options = (options or DataOptions()).model_copy(update={"data": str(path_or_name)})
    dataset, sample_options = create_dataset(options), options.to_sample_options()
    if not isinstance(dataset, SourceDataset):
        federation = collect_federation(dataset)
        parts = {shard.name: ReadResult(shard.train) for shard in federation.shards}
        return list(_describe_data(LoadedData(parts, ReadResult(federation.test))))
    try:
        return list(_describe_data(load_location(dataset.location, sample_options)))
    except MissingLabelsError as error:
        if len(dataset.location.sources) > 1 or dataset.location.test:
            raise
        result = dataset.location.sources[0].read_rows(ReadRequest(sample_options, labelled=False))
        unlabelled = replace(result, samples=replace(result.samples, labels=None))
        note = "Classes", f"none, so it serves only to predict. {error}"
        return [*_describe_data(LoadedData({options.data: unlabelled})), note]


def format_preprocessing(summaries: Sequence[DataSummary], encoder: Encoder) -> list[str]:
    """Lines that name the columns used, those left out with the reason, and the imputed counts."""
    schema = merge_client_schemas(summaries)
    excluded = dict(schema.excluded_columns)
    if schema.modality != "numbers":
        excluded = {k: v for summary in summaries for k, v in summary.excluded_columns.items()}
        return [f"{heading}: {text}" for heading, text in _describe_excluded(excluded)]
    names = _get_column_names(encoder.columns, encoder.column_count)
    used = set(encoder.layout or range(len(names)))
    for index in sorted(set(range(len(names))) - used):
        is_categorical = index in schema.categorical_columns
        excluded[names[index]] = (
            "one category, or only rare ones" if is_categorical else "too few values"
        )
        if summaries[0].private:
            excluded[names[index]] = "hidden by the privacy noise"
    missing_counts = pool_column_counts(summaries, schema)[0]
    notes = _describe_columns(
        [names[index] for index in sorted(used)],
        {names[index]: len(categories) for index, categories in encoder.categories},
        excluded,
        {names[index]: count for index, count in sorted(missing_counts.items()) if index in used},
    )
    return [f"{heading}: {text}" for heading, text in notes]


def _describe_data(data: LoadedData) -> Iterator[Note]:
    samples = concatenate([part.samples for part in data.parts.values()])
    yield "Rows", f"{len(samples):,}"
    yield from _describe_labels(samples, "Classes", "Target")
    yield from _describe_features(samples)
    if repeated_count := len(samples) - len(np.unique(samples.digests)):
        yield "Repeated rows", f"{repeated_count:,}"
    if len(data.parts) > 1:
        yield "Clients", _format_counts({name: len(p.samples) for name, p in data.parts.items()})
    for name, part in data.parts.items():
        if part.sites is not None:
            sites, counts = np.unique(part.sites, return_counts=True)
            yield "Sites", _format_counts(dict(zip(sites.tolist(), counts.tolist(), strict=True)))
        prefix = f"{name}: " if len(data.parts) > 1 else ""
        yield from ((prefix + heading, text) for heading, text in part.notes)
    if data.test:
        test = data.test.samples
        yield "Test rows", f"{len(test):,}"
        yield from _describe_labels(test, "Test classes", "Test target")
        if shared_count := np.isin(test.digests, samples.digests).sum():
            yield "Test rows also in training", f"{shared_count:,}"
        yield from ((f"Test: {heading}", text) for heading, text in data.test.notes)


def _describe_labels(samples: Samples, class_heading: str, target_heading: str) -> Iterator[Note]:
    if samples.task == "classification":
        yield class_heading, _format_counts(samples.class_counts)
    elif samples.labels is not None:
        yield (
            target_heading,
            f"continuous, from {samples.labels.min():g} to {samples.labels.max():g}",
        )


def _describe_features(samples: Samples) -> Iterator[Note]:
    if samples.modality == "image":
        yield "Images", "{} × {} pixels".format(*samples.feature_shape)
    elif samples.modality == "numbers":
        names = _get_column_names(samples.columns, samples.feature_shape[0])
        missing_counts = np.isnan(samples.values).sum(axis=0).tolist()
        yield "Features", f"{len(names):,}"
        yield from _describe_columns(
            names,
            {names[index]: len(categories) for index, categories in samples.categories.items()},
            samples.excluded_columns,
            {name: count for name, count in zip(names, missing_counts, strict=True) if count},
        )
    else:
        shortest, median, longest = np.quantile(samples.lengths, [0, 0.5, 1]).tolist()
        if shortest == longest:
            yield "Lengths", f"{longest:,g} bases"
        else:
            yield "Lengths", f"{shortest:,g} to {longest:,g} bases, median {median:,g}"
        if count := sum(bool(text.encode().translate(None, b"ACGT")) for text in samples.values):
            yield "Rows with ambiguous letters", f"{count:,}"
        yield from _describe_excluded(samples.excluded_columns)


def _describe_columns(
    names: Sequence[str],
    category_counts: Mapping[str, int],
    excluded: Mapping[str, str],
    missing_counts: Mapping[str, int],
) -> Iterator[Note]:
    yield "Columns used", format_names(names, _MAX_LISTED_COLUMNS)
    if category_counts:
        yield "Categories", _format_counts(category_counts, _MAX_LISTED_COLUMNS)
    yield from _describe_excluded(excluded)
    if missing_counts:
        yield "Missing values imputed", _format_counts(missing_counts, _MAX_LISTED_COLUMNS)


def _describe_excluded(excluded: Mapping[str, str]) -> Iterator[Note]:
    names_by_reason = defaultdict(list)
    for name, reason in excluded.items():
        names_by_reason[reason].append(name)
    if excluded:
        groups = names_by_reason.items()
        texts = (f"{format_names(names, _MAX_LISTED_COLUMNS)} ({why})" for why, names in groups)
        yield "Columns left out", "; ".join(texts)


def _get_column_names(columns: Sequence[str], column_count: int) -> Sequence[str]:
    return columns or [f"feature {index + 1}" for index in range(column_count)]


def _format_counts(counts: Mapping[str, int], max_count: int | None = None) -> str:
    texts = [f"{name} ({count:,})" for name, count in counts.items()]
    is_truncated = max_count is not None and len(texts) > max_count
    return ", ".join(texts[:max_count]) + (
        f" and others, {sum(counts.values()):,} in all" if is_truncated else ""
    )
