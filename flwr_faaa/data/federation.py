"""From loaded rows to each client's shard and the test split."""

import logging
from dataclasses import replace

import numpy as np

from flwr_faaa.data import partition
from flwr_faaa.data.base import FederatedDataset, Shard
from flwr_faaa.data.bundled import ROWS_PER_CLIENT
from flwr_faaa.data.loading import LoadedData
from flwr_faaa.data.names import format_names
from flwr_faaa.data.options import BUNDLED, PARTITION_KEYS, DataOptions, EncodingOptions
from flwr_faaa.data.partition import Strata
from flwr_faaa.data.readers.base import ReadResult
from flwr_faaa.data.samples import Samples, concatenate
from flwr_faaa.data.site_checks import check_sites
from flwr_faaa.data.summary import summarise
from flwr_faaa.errors import InputError

_logger = logging.getLogger(__name__)


def split_federation(data: LoadedData, options: DataOptions) -> FederatedDataset:
    """Hold out test rows, and divide the training rows among the clients."""
    if data.has_file_per_client and options.site_column:
        raise InputError("Give either one file per client or site-column, not both.")
    name, first = next(iter(data.parts.items()))
    _reject_unused_keys(data, first.samples, options)
    _check_labels(data, options)
    if data.has_file_per_client:
        has_test = data.test is not None
        shards = [split_site(n, part.samples, options, has_test) for n, part in data.parts.items()]
        shards = _drop_shared_rows(shards)
    elif first.sites is not None:
        shards = _split_by_site(first.samples, first.sites, options, data.test is not None)
    elif data.test is None:
        is_test = _choose_test_rows(first.samples, options)
        test = _require_rows(first.samples.take(is_test))
        return _partition_pool(name, first.samples.take(~is_test), test, options)
    else:
        return _partition_pool(name, first.samples, data.test.samples, options)

    _compare_sites(shards, options)
    if data.test is None:
        return FederatedDataset(shards, _require_rows(concatenate([s.held_out for s in shards])))
    strata = Strata([part.samples for part in data.parts.values()])
    held_out = _distribute_to_sites(data.test, shards, strata, options.seed)
    shards = [replace(shard, held_out=rows) for shard, rows in zip(shards, held_out, strict=True)]
    return FederatedDataset(shards, data.test.samples)


def split_site(name: str, samples: Samples, options: DataOptions, has_test_data: bool) -> Shard:
    """The shard of a site that has its own file. It holds no row out if `has_test_data`."""
    is_test = np.zeros(len(samples), bool) if has_test_data else _choose_test_rows(samples, options)
    return _create_shard(name, samples, is_test, options)


def _reject_unused_keys(data: LoadedData, samples: Samples, options: DataOptions) -> None:
    """The keys whose use depends on the data, so that `get_inactive_keys` cannot decide."""
    inactive: dict[str, str] = {}
    if data.has_file_per_client:
        inactive |= dict.fromkeys(PARTITION_KEYS, "the data already has a part for each client")
    if samples.modality != "image":
        inactive["image-size"] = "the data has no images"
    unused_keys = [key for key in options.get_non_default_keys() if key in inactive]
    if unused_keys and options.data_version > 1:
        raise InputError(f"{unused_keys[0]} cannot be used here: {inactive[unused_keys[0]]}.")


def _check_labels(data: LoadedData, options: DataOptions) -> None:
    parts = [part.samples for part in data.parts.values()]
    if parts[0].task == "regression":
        if not np.ptp(np.concatenate([np.asarray(part.labels) for part in parts])):
            raise InputError("Every row has the same target, so there is nothing to learn.")
        return
    classes = Strata(parts).classes
    if absent := [name for name in options.selected_classes if name not in classes]:
        raise InputError(f"classes = {options.classes!r}: no row has {format_names(absent)}.")
    if len(classes) < 2:
        raise InputError(
            f"Every row has the label {format_names(classes)}; training needs two classes."
        )
    if data.test and (unseen := sorted(set(data.test.samples.class_counts) - set(classes))):
        raise InputError(
            f"The test rows have the class {format_names(unseen)}, but the training rows only "
            f"{format_names(classes)}."
        )


def _compare_sites(shards: list[Shard], options: DataOptions) -> None:
    # DNA and images have moments only for angles, and need them only if classes differ.
    have_same_classes = len({tuple(shard.train.class_counts) for shard in shards}) == 1
    encoding = EncodingOptions(encoding="amplitude" if have_same_classes else "angle")
    check_sites({shard.name: summarise(shard.train, encoding) for shard in shards}, options)


def _choose_test_rows(samples: Samples, options: DataOptions) -> np.ndarray:
    strata = Strata([samples]).assign_strata(samples)
    return partition.choose_test_rows(samples, strata, options.test_fraction, options.seed)


def _require_rows(test: Samples) -> Samples:
    if not len(test):
        raise InputError(
            "There are too few distinct rows to hold any out. Raise test-fraction or set test-data."
        )
    return test


def _split_by_site(
    samples: Samples, sites: np.ndarray, options: DataOptions, has_test_data: bool
) -> list[Shard]:
    names, site_indices = np.unique(sites, return_inverse=True)
    is_test = np.zeros(len(samples), bool)
    if not has_test_data:
        strata = Strata([samples])
        pairs = site_indices * len(strata) + strata.assign_strata(samples)
        pair_indices = np.unique(pairs, return_inverse=True)[1]
        fraction = options.test_fraction
        is_test = partition.choose_test_rows(samples, pair_indices, fraction, options.seed)
    return [
        _create_shard(name, samples.take(rows), is_test[rows], options)
        for name, rows in zip(names.tolist(), partition.group_rows(site_indices), strict=True)
    ]


def _create_shard(name: str, samples: Samples, is_test: np.ndarray, options: DataOptions) -> Shard:
    train = samples.take(~is_test)
    if options.rows_per_client and options.rows_per_client < len(train):
        strata = Strata([train]).assign_strata(train)
        counts = partition.apportion_total(options.rows_per_client, np.bincount(strata))
        rng = partition.create_rng(options.seed)
        train = train.take(partition.assign_rows(strata, counts[None], rng)[0])
    return Shard(name, train, samples.take(is_test))


def _drop_shared_rows(shards: list[Shard]) -> list[Shard]:
    """Sites split their files independently, so one may hold out a row that another trains on."""
    trained = np.concatenate([shard.train.digests for shard in shards])
    is_shared = np.isin(np.concatenate([shard.held_out.digests for shard in shards]), trained)
    if not is_shared.any():
        return shards
    _logger.warning(
        "%d held-out rows are not used: another client trains on a copy.", is_shared.sum()
    )
    masks = np.split(~is_shared, np.cumsum([len(shard.held_out) for shard in shards[:-1]]))
    return [replace(s, held_out=s.held_out.take(m)) for s, m in zip(shards, masks, strict=True)]


def _partition_pool(
    name: str, train: Samples, test: Samples, options: DataOptions
) -> FederatedDataset:
    strata, rng = Strata([train]), partition.create_rng(options.seed)
    class_totals = strata.count_rows(train)
    client_count = partition.count_clients(options, len(strata))
    size, test_count = options.rows_per_client, len(test)
    if name == options.data == BUNDLED:
        size = size or min(ROWS_PER_CLIENT, len(train) // client_count)
        test_count = min(len(test), client_count * ROWS_PER_CLIENT)
    if client_count * (size or 1) > len(train):
        raise InputError(
            f"{client_count:,} clients of {size or 1:,} rows need more than the {len(train):,} "
            f"training rows of {name}. Lower num-clients or rows-per-client."
        )
    if options.partition in ("star", "cycle"):
        order = strata.sort_strata(options.selected_classes)
        counts = partition.plan_pattern_counts(class_totals[order], options, size)
        counts = counts[:, np.argsort(order)]
    else:
        total = client_count * size if size else len(train)
        class_totals = partition.apportion_total(total, class_totals)
        counts = partition.plan_mixed_counts(class_totals, options, rng)
    trains = map(train.take, partition.assign_rows(strata.assign_strata(train), counts, rng))
    held_out = _distribute_test_rows(test, test_count, strata, counts, rng)
    names = [f"client-{index}" for index in range(client_count)]
    return FederatedDataset(list(map(Shard, names, trains, held_out)), test)


def _distribute_to_sites(
    test: ReadResult, shards: list[Shard], strata: Strata, seed: int
) -> list[Samples]:
    if test.sites is not None:
        # Rows of a site that does not train count for the global model only.
        return [test.samples.take(test.sites == shard.name) for shard in shards]
    counts = np.array([strata.count_rows(shard.train) for shard in shards])
    rng = partition.create_rng(seed)
    return _distribute_test_rows(test.samples, len(test.samples), strata, counts, rng)


def _distribute_test_rows(
    test: Samples, total: int, strata: Strata, train_counts: np.ndarray, rng: np.random.Generator
) -> list[Samples]:
    """Give out `total` test rows, to each client in the proportions of its training rows."""
    class_totals = partition.apportion_total(total, strata.count_rows(test))
    counts = partition.plan_held_out_counts(train_counts, class_totals)
    return list(map(test.take, partition.assign_rows(strata.assign_strata(test), counts, rng)))
