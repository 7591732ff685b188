"""Seeded selections of rows: the test split, and each client's share."""

from collections.abc import Sequence

import numpy as np

from flwr_faaa.data.names import argsort_names
from flwr_faaa.data.options import DEFAULT_CLIENT_COUNT, DataOptions
from flwr_faaa.data.samples import Samples
from flwr_faaa.errors import InputError

_STREAM = 0xDA7A  # keeps these draws independent of other uses of the run's seed
_TARGET_BIN_COUNT = 5


class Strata:
    """The groups that splits and partitions balance: classes, or quantile bins of a target."""

    def __init__(self, parts: Sequence[Samples]) -> None:
        self.classes = sorted({name for part in parts for name in part.class_counts})
        self._edges = np.empty(0)
        if not self.classes:
            targets = np.concatenate([np.asarray(part.labels) for part in parts])
            levels = np.arange(_TARGET_BIN_COUNT) / _TARGET_BIN_COUNT
            self._edges = np.unique(np.quantile(targets, levels, method="higher"))[1:]

    def __len__(self) -> int:
        return len(self.classes) or len(self._edges) + 1

    def assign_strata(self, samples: Samples) -> np.ndarray:
        """The index of each row's stratum."""
        if self.classes:
            return np.searchsorted(self.classes, list(samples.class_counts))[samples.class_index]
        return np.searchsorted(self._edges, np.asarray(samples.labels), side="right")

    def count_rows(self, samples: Samples) -> np.ndarray:
        """The number of rows in each stratum."""
        return np.bincount(self.assign_strata(samples), minlength=len(self))

    def sort_strata(self, selected_classes: Sequence[str]) -> np.ndarray:
        """The strata in the order of `selected_classes`, or else in natural order."""
        if selected_classes:
            return np.searchsorted(self.classes, selected_classes)
        return argsort_names(self.classes) if self.classes else np.arange(len(self))


def create_rng(seed: int) -> np.random.Generator:
    return np.random.default_rng([_STREAM, seed])


def apportion_total(total: int, weights: np.ndarray) -> np.ndarray:
    """Integer shares of `total` in proportion to `weights`, by largest remainder."""
    exact = total * (weights / weights.sum())
    shares = np.floor(exact).astype(np.int64)
    shares[np.argsort(shares - exact, kind="stable")[: total - shares.sum()]] += 1
    return shares


def choose_test_rows(
    samples: Samples, strata: np.ndarray, fraction: float, seed: int
) -> np.ndarray:
    """A mask over about `fraction` of each stratum that keeps equal rows together.

    Rows are ranked by a seeded hash of their content, so sites that hold the same row tend to put
    it on the same side without communicating. Every stratum keeps a row for training.
    """
    salt = create_rng(seed).integers(2**64, dtype=np.uint64)
    ranks = (samples.digests ^ salt) * np.uint64(0x9E3779B97F4A7C15)
    _, first_rows, groups, sizes = np.unique(
        ranks, return_index=True, return_inverse=True, return_counts=True
    )
    is_test = np.zeros(len(first_rows), bool)
    for members in group_rows(strata[first_rows]):
        target_count = fraction * sizes[members].sum()
        # A row with more copies than the test split has rows would dominate it.
        members = members[:-1][sizes[members[:-1]] <= 2 * target_count]
        is_test[members[np.cumsum(sizes[members]) - sizes[members] / 2 <= target_count]] = True
    # Equal rows with several labels count for the first only, which can empty another stratum.
    is_emptied = ~np.isin(strata, strata[~is_test[groups]])
    is_test[groups[is_emptied]] = False
    return is_test[groups]


def group_rows(group_indices: np.ndarray, group_count: int = 0) -> list[np.ndarray]:
    """For each group 0, 1, ..., the positions in `group_indices` that hold it."""
    ends = np.cumsum(np.bincount(group_indices, minlength=group_count))
    return np.split(np.argsort(group_indices, kind="stable"), ends[:-1])


def count_clients(options: DataOptions, class_count: int) -> int:
    """The number of clients among which a pool of rows is divided."""
    default = max(class_count - 1, 1) if options.partition == "star" else DEFAULT_CLIENT_COUNT
    return options.num_clients or default


def plan_mixed_counts(
    class_totals: np.ndarray, options: DataOptions, rng: np.random.Generator
) -> np.ndarray:
    """Row counts of shape (clients, classes) for `iid`, `dirichlet` and `by-class`.

    The columns sum to `class_totals`, and no client is empty.
    """
    class_count = len(class_totals)
    client_count = count_clients(options, class_count)
    weights = np.exp(options.size_skew * rng.standard_normal(client_count))
    sizes = 1 + apportion_total(int(class_totals.sum()) - client_count, weights)
    if options.partition == "by-class":
        order = rng.permutation(class_count)
        return _fill_in_order(sizes, class_totals[order])[:, np.argsort(order)]
    if options.partition == "iid":
        shares = np.ones((client_count, class_count))
    else:
        shares = rng.dirichlet(np.full(class_count, options.dirichlet_alpha), client_count) + 1e-12
    return _round_to_margins(_scale_to_margins(shares, sizes, class_totals), sizes, class_totals)


def plan_pattern_counts(
    class_totals: np.ndarray, options: DataOptions, max_size: int | None
) -> np.ndarray:
    """Row counts of shape (clients, classes) for `star` and `cycle`.

    The clients that hold a class share its rows equally, up to `max_size` rows per client.
    """
    class_count = len(class_totals)
    client_count = count_clients(options, class_count)
    has_class = np.zeros((client_count, class_count), bool)
    if options.partition == "star":
        pairs = np.arange(max(client_count, class_count - 1))
        has_class[:, 0] = True
        has_class[pairs % client_count, pairs % max(class_count - 1, 1) + (class_count > 1)] = True
    else:
        width = options.classes_per_client
        if not class_count / client_count <= width <= class_count:
            raise InputError(
                f"classes-per-client = {width}: {client_count} clients with {class_count} classes "
                f"need from {-(-class_count // client_count)} to {class_count}."
            )
        starts = np.arange(client_count) * class_count // client_count
        has_class = (np.arange(class_count) - starts[:, None]) % class_count < width
    counts = np.column_stack(list(map(apportion_total, class_totals, has_class.T)))
    if (counts[has_class] == 0).any():
        raise InputError(
            f"partition={options.partition} has more clients for a class than it has training "
            "rows. Lower num-clients, or choose classes."
        )
    if max_size:
        return np.array([apportion_total(min(max_size, row.sum()), row) for row in counts])
    return counts


def _scale_to_margins(
    table: np.ndarray, row_totals: np.ndarray, column_totals: np.ndarray
) -> np.ndarray:
    """Sinkhorn scaling, stopped with no row or column above its total."""
    for _ in range(200):
        table = table * (column_totals / np.maximum(table.sum(axis=0), 1e-300))
        ratio = row_totals / table.sum(axis=1)
        if np.abs(row_totals / ratio - row_totals).max() < 0.1:
            return table * np.minimum(ratio, 1)[:, None]
        table = table * ratio[:, None]
    return table * np.minimum(column_totals / np.maximum(table.sum(axis=0), 1e-300), 1)


def _round_to_margins(
    table: np.ndarray, row_totals: np.ndarray, column_totals: np.ndarray
) -> np.ndarray:
    counts = np.floor(table).astype(np.int64)
    row_deficits = (row_totals - counts.sum(axis=1)).tolist()
    column_deficits = (column_totals - counts.sum(axis=0)).tolist()
    for cell in np.argsort(counts - table, axis=None, kind="stable").tolist():
        row, column = divmod(cell, len(column_totals))
        if row_deficits[row] and column_deficits[column]:
            counts[row, column] += 1
            row_deficits[row] -= 1
            column_deficits[column] -= 1
    return counts + _fill_in_order(np.array(row_deficits), np.array(column_deficits))


def _fill_in_order(row_totals: np.ndarray, column_totals: np.ndarray) -> np.ndarray:
    """The northwest corner rule: a cell is the overlap of its row's and its column's intervals."""
    row_ends, column_ends = np.cumsum(row_totals), np.cumsum(column_totals)
    starts = np.maximum.outer(row_ends - row_totals, column_ends - column_totals)
    return np.maximum(np.minimum.outer(row_ends, column_ends) - starts, 0)


def plan_held_out_counts(train_counts: np.ndarray, class_totals: np.ndarray) -> np.ndarray:
    """Test rows by client and class: each class goes to the clients that train on it."""
    sizes = train_counts.sum(axis=1)
    return np.column_stack(
        [
            apportion_total(total, column if column.any() else sizes)
            for total, column in zip(class_totals, train_counts.T, strict=True)
        ]
    )


def assign_rows(
    class_indices: np.ndarray, counts: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Each client's row indices, drawn without replacement to meet `counts` (clients, classes)."""
    client_count, class_count = counts.shape
    rows = np.concatenate(
        [
            rng.choice(np.flatnonzero(class_indices == index), total, replace=False)
            for index, total in enumerate(counts.sum(axis=0))
        ]
    )
    clients = np.repeat(np.tile(np.arange(client_count), class_count), counts.T.ravel())
    order = rng.permutation(len(rows))
    return [rows[order[members]] for members in group_rows(clients[order], client_count)]
