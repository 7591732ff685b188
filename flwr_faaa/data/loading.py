"""Reading all sources of a location, so that their rows have the same features and task."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flwr_faaa.data import readers
from flwr_faaa.data.names import format_names
from flwr_faaa.data.options import ReadOptions, SampleOptions
from flwr_faaa.data.readers.base import (
    AmbiguousColumnError,
    AmbiguousTaskError,
    ReadRequest,
    ReadResult,
    UnlabelledSequencesError,
)
from flwr_faaa.data.samples import Samples
from flwr_faaa.data.schema import FeatureSchema, merge_schemas
from flwr_faaa.data.sources import FileSource, Location
from flwr_faaa.errors import InputError

if TYPE_CHECKING:
    from flwr_faaa.data.encoders.encoder import Encoder

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedData:
    """Rows with matching features, by name: one part, or one for each client."""

    parts: dict[str, ReadResult]
    test: ReadResult | None = None
    has_file_per_client: bool = False


def read_samples(
    path: Path | str, options: ReadOptions | None = None, *, labelled: bool = True
) -> Samples:
    """Read the rows of one file or directory.

    Args:
        path: Any format in docs/data.md.
        options: The settings for reading, such as a `DataOptions`.
        labelled: If false, labels are optional and no row is skipped.
    """
    request = ReadRequest((options or ReadOptions()).to_sample_options(), labelled)
    return readers.read_path(Path(path).expanduser(), request).samples


def read_inputs(
    path: Path | str, encoder: "Encoder", options: ReadOptions, *, labelled: bool = False
) -> Samples:
    """Like `read_samples`, with the columns and image size that `encoder` was fitted to."""
    request = ReadRequest(options.to_sample_options(), labelled, schema=encoder.feature_schema)
    samples = readers.read_path(Path(path).expanduser(), request).samples
    if not labelled:
        encoder.check_sequences(samples)
    return samples


def check_site_file(path: Path | str, options: ReadOptions) -> None:
    """Raise `InputError` unless a node can read `path`. The run will set the task if needed."""
    sample_options = options.to_sample_options()
    try:
        read_samples(path, sample_options)
    except AmbiguousTaskError:
        if sample_options.task == "regression":
            raise
        check_site_file(path, sample_options.model_copy(update={"task": "regression"}))
    except AmbiguousColumnError as error:
        _logger.warning("Only a stored run with data-version=2 can use this file: %s", error)
        check_site_file(path, sample_options.model_copy(update={"data_version": 2}))


def load_location(location: Location, options: SampleOptions) -> LoadedData:
    """Read every source of `location`, and align their columns."""
    request = ReadRequest(options, requires_sites=not location.has_file_per_client)
    parts, has_file_per_client = _read_parts(location, request)
    if not (parts := {name: part for name, part in parts.items() if len(part.samples)}):
        raise InputError(f"classes = {options.classes!r}: no row has any of them.")

    names_by_task = {part.samples.task: name for name, part in parts.items()}
    if len(names_by_task) > 1:
        raise InputError(
            f"The labels of {format_names([names_by_task['classification']])} look like classes, "
            f"and those of {format_names([names_by_task['regression']])} like a continuous "
            "target. Set task to classification or regression."
        )
    descriptions = [f"the data of {name}" for name in parts]
    schema = merge_schemas(
        [FeatureSchema.from_samples(p.samples) for p in parts.values()], descriptions
    )
    for (name, part), description in zip(parts.items(), descriptions, strict=True):
        parts[name] = replace(part, samples=schema.align_samples(part.samples, description))

    test = None
    if location.test:
        test_options = options.model_copy(update={"task": next(iter(names_by_task))})
        test = location.test.read_rows(ReadRequest(test_options, schema=schema))
        if not len(test.samples):
            raise InputError(f"classes = {options.classes!r}: no test row has any of them.")
        test = replace(test, samples=schema.align_samples(test.samples, "the test data"))
    return LoadedData(parts, test, has_file_per_client)


def _read_parts(location: Location, request: ReadRequest) -> tuple[dict[str, ReadResult], bool]:
    """The rows of each source, or of all if each is a class; and whether each is a client."""
    files = [source.path for source in location.sources if isinstance(source, FileSource)]
    try:
        parts = {source.name: source.read_rows(request) for source in location.sources}
    except UnlabelledSequencesError:
        if not readers.are_class_files(files, request):
            raise
    else:
        # A word that every title of every file has, such as the organism, is not the label.
        samples = [part.samples for part in parts.values()]
        is_guessed = len(files) > 1 and not request.options.label_column
        is_second_word = all(
            ("Label", "field 2 of each title") in part.notes for part in parts.values()
        )
        if not (
            is_guessed
            and is_second_word
            and len({c for rows in samples for c in rows.class_counts}) == 1
        ):
            return parts, location.has_file_per_client
    return {"data": readers.read_class_files(files, request)}, False
