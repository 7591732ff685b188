"""The implementations of `Dataset` that settings and `simulate` create."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from flwr_faaa.config.plugins import check_interface, compute_plugin_digest, create_plugin
from flwr_faaa.data.base import Dataset, FederatedDataset, Shard
from flwr_faaa.data.federation import split_federation, split_site
from flwr_faaa.data.loading import load_location
from flwr_faaa.data.options import BUNDLED, DataOptions
from flwr_faaa.data.samples import Samples, concatenate
from flwr_faaa.data.schema import FeatureSchema, merge_schemas
from flwr_faaa.data.sources import ArraySource, FileSource, Location, locate_arrays, locate_data
from flwr_faaa.data.summary import has_rare_values
from flwr_faaa.errors import InputError
from flwr_faaa.files import compute_json_digest

type LabelledArrays = tuple[Any, Any]


@dataclass(frozen=True)
class SourceDataset:
    """The rows at `location`, which are read and partitioned by `options` on first use."""

    location: Location
    options: DataOptions

    @cached_property
    def federation(self) -> FederatedDataset:
        sources = (*self.location.sources, self.location.test)
        # A cache would keep the caller's arrays alive.
        if any(isinstance(source, ArraySource) for source in sources):
            data = load_location(self.location, self.options.to_sample_options())
            return split_federation(data, self.options)
        return _load_cached_federation(self.location, self.options)

    def count_clients(self) -> int:
        return self.federation.count_clients()

    def load_shard(self, client_index: int) -> Shard:
        return self.federation.load_shard(client_index)

    def load_test_samples(self) -> Samples:
        return self.federation.test

    def compute_digest(self) -> str:
        """From the sources' bytes and the settings other than paths. No file is parsed."""
        location, flat = self.location, self.options.to_flat()
        return compute_json_digest(
            {
                "sources": [[source.name, source.compute_digest()] for source in location.sources],
                "test": location.test and location.test.compute_digest(),
                "has-file-per-client": location.has_file_per_client,
                "settings": {k: v for k, v in flat.items() if k not in ("data", "test-data")},
            }
        )


class PluginDataset:
    """A user's `Dataset`, whose results are validated."""

    def __init__(self, dataset: Dataset, description: str, identity: object = None) -> None:
        self._dataset, self._description, self._identity = dataset, description, identity

    def count_clients(self) -> int:
        count = self._dataset.count_clients()
        self._require(isinstance(count, int) and count > 0, "count_clients", "a positive int")
        return count

    def load_shard(self, client_index: int) -> Shard:
        shard = self._dataset.load_shard(client_index)
        is_valid = isinstance(shard, Shard) and all(
            map(_is_labelled, (shard.train, shard.held_out))
        )
        self._require(is_valid, "load_shard", "Shard(name, as_samples(X, y), as_samples(X, y))")
        return shard

    def load_test_samples(self) -> Samples | None:
        test = self._dataset.load_test_samples()
        is_valid = test is None or _is_labelled(test)
        self._require(is_valid, "load_test_samples", "as_samples(X, y) or None")
        return test

    def compute_digest(self) -> str:
        digest = self._dataset.compute_digest()
        self._require(isinstance(digest, str), "compute_digest", "a str")
        return compute_json_digest([digest, self._identity])

    def _require(self, is_valid: bool, method: str, expected: str) -> None:
        if not is_valid:
            raise InputError(f"{self._description}: {method} must return {expected}.")


def _is_labelled(samples: object) -> bool:
    return isinstance(samples, Samples) and samples.labels is not None


def create_dataset(
    options: DataOptions,
    data: LabelledArrays | list[LabelledArrays] | Dataset | None = None,
    test_data: LabelledArrays | None = None,
) -> Dataset:
    """Create the data set of a simulation. Built-in sources are read on first use.

    Args:
        options: Where the rows are, and how they are read, split and partitioned.
        data: In place of the setting `data`: a pair (X, y) as for `as_samples`, a list with a pair
            per client, or a `Dataset`.
        test_data: In place of the setting `test-data`: a pair (X, y).
    """
    if data is not None and options.data != BUNDLED:
        raise InputError("data is given by a setting and by an argument.")
    if test_data is not None and options.test_data:
        raise InputError("test-data is given by a setting and by an argument.")
    is_object = hasattr(data, "load_shard") or hasattr(data, "count_clients")
    if (is_object or options.is_plugin) and (test_data is not None or options.test_data):
        raise InputError("A Dataset has its own test rows, so test-data cannot be used.")
    if is_object:
        check_interface(data, Dataset, "data")
        return PluginDataset(data, "data")  # type: ignore[arg-type]
    if options.is_plugin:
        plugin = create_plugin("data", options.data, options.data_options, Dataset)
        identity = [options.data, options.data_options, compute_plugin_digest("data", options.data)]
        return PluginDataset(plugin, f"data = {options.data!r}", identity)

    test_path = Path(options.test_data).expanduser() if options.test_data else None
    location = locate_data(options.data, test_path) if data is None else locate_arrays(data)  # type: ignore[arg-type]
    if test_path:
        location = replace(
            location, test=FileSource.from_path(test_path), has_public_test_rows=True
        )
    elif test_data is not None:
        test = ArraySource("test_data", test_data)
        location = replace(location, test=test, has_public_test_rows=True)
    return SourceDataset(location, options)


def collect_federation(dataset: Dataset) -> FederatedDataset:
    """Load all rows of `dataset`."""
    if isinstance(dataset, SourceDataset):
        return dataset.federation
    shards = [dataset.load_shard(index) for index in range(dataset.count_clients())]
    test = dataset.load_test_samples()
    if test is None:
        names = [shard.name for shard in shards]
        schema = merge_schemas([FeatureSchema.from_samples(s.held_out) for s in shards], names)
        test = concatenate([schema.align_samples(s.held_out, s.name) for s in shards])
    if not len(test):
        raise InputError("The data set has neither test rows nor held-out rows.")
    return FederatedDataset(shards, test)


def has_public_test_rows(dataset: Dataset) -> bool:
    """Whether the test rows are published or were given separately, so that privacy omits them."""
    if isinstance(dataset, SourceDataset):
        return dataset.location.has_public_test_rows
    return dataset.load_test_samples() is not None


def is_partitioned_pool(dataset: Dataset) -> bool:
    """Whether one pool of rows is divided among the clients, so that no client owns a test row."""
    return isinstance(dataset, SourceDataset) and not (
        dataset.location.has_file_per_client or dataset.options.site_column
    )


def load_federation(options: DataOptions) -> FederatedDataset:
    """Read, split and partition the data. Results are cached until a file changes."""
    return collect_federation(create_dataset(options))


def load_site(path: Path | str, options: DataOptions) -> Shard:
    """One node's own file, split as `load_federation` splits each of the clients' files."""
    source = FileSource.from_path(Path(path).expanduser())
    return _load_cached_site(Location((source,), has_file_per_client=True), options)


_load_cached_location = lru_cache(maxsize=2)(load_location)


@lru_cache(maxsize=4)
def _load_cached_federation(location: Location, options: DataOptions) -> FederatedDataset:
    return split_federation(_load_cached_location(location, options.to_sample_options()), options)


@lru_cache(maxsize=4)
def _load_cached_site(location: Location, options: DataOptions) -> Shard:
    ((name, part),) = _load_cached_location(location, options.to_sample_options()).parts.items()
    shard = split_site(name, part.samples, options, has_test_data=bool(options.test_data))
    if options.data_version == 1 and has_rare_values(shard.train):
        raise InputError(
            "data-version=1 would send the mean of a column that reveals a row. Start a new run."
        )
    return shard
