"""What a node has released, and the limits that it enforces."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from flwr_faaa.errors import InputError
from flwr_faaa.files import read_checksummed_json, write_checksummed_json
from flwr_faaa.privacy.accounting import PrivacyCost, sum_costs

LEDGER_FILE = "privacy-ledger.json"
_FORMAT = 2  # `read_checksummed_json` requires a checksum from format 2 on
_TOLERANCE = 1 + 1e-9  # the shares of a budget add up to 1 only within rounding

type _Releases = dict[str, tuple[float, float]]
type _Run = dict[str, dict[str, _Releases]]
"""Costs by split of the rows, by side of that split, and by release id."""


@dataclass(frozen=True)
class PrivacyLimits:
    """A node's `max-epsilon` and `max-total-epsilon`, both at its `max-delta`."""

    max_epsilon: float = math.inf
    max_total_epsilon: float = math.inf
    max_delta: float = 1e-5


class PrivacyLedger:
    """The cost of every release of one node.

    Args:
        directory: Where the ledger is stored. None keeps it in memory, for a simulated node.
        limits: What the node's owner allows.
    """

    def __init__(self, directory: Path | None, limits: PrivacyLimits) -> None:
        self._path, self._limits = directory and directory / LEDGER_FILE, limits
        self._runs: dict[str, _Run] = {}

    def check_run(self, run_id: str, budget: PrivacyCost) -> None:
        """Raise `InputError` unless the limits allow the run to spend its whole `budget`."""
        self._check_budget(budget)
        with self._open_runs() as runs:
            self._check_total(runs, run_id, budget)

    def record_release(
        self,
        run_id: str,
        budget: PrivacyCost,
        rows: tuple[str, str],
        release_id: str,
        cost: PrivacyCost,
    ) -> None:
        """Record a release before it is sent, or raise `InputError` if it must not be sent.

        Args:
            run_id: The run that asked for it.
            budget: What that run may spend.
            rows: The id of a split of the node's rows, and the name of one of its disjoint sides.
            release_id: A release that is already recorded costs nothing more.
            cost: Its cost for each row on that side.
        """
        self._check_budget(budget)
        split, side = rows
        with self._open_runs() as runs:
            sides = runs.get(run_id, {}).get(split, {})
            if release_id in sides.get(side, {}):
                return
            releases = sides.get(side, {}) | {release_id: astuple(cost)}
            run = runs.get(run_id, {}) | {split: sides | {side: releases}}
            spent = _compute_run_cost(run)
            if spent.mu_squared > budget.mu_squared * _TOLERANCE or spent.delta > budget.delta:
                raise InputError("This reply would exceed the run's dp-epsilon on this node.")
            self._check_total(runs, run_id, spent)
            runs[run_id] = run
            if self._path:
                write_checksummed_json(self._path, {"format": _FORMAT, "runs": runs})

    def compute_total_epsilon(self) -> float:
        """The ε of all recorded runs together, at `max-delta`."""
        with self._open_runs() as runs:
            total = sum_costs(map(_compute_run_cost, runs.values()))
        return total.compute_epsilon(self._limits.max_delta)

    def _check_budget(self, budget: PrivacyCost) -> None:
        limits = self._limits
        if (epsilon := self._find_excess(budget, limits.max_epsilon)) is not None:
            raise InputError(
                f"The run's budget is ε = {epsilon:.4g} at this node's max-delta = "
                f"{limits.max_delta:g}, above its max-epsilon = {limits.max_epsilon:g}. "
                "Lower dp-epsilon or dp-delta."
            )

    def _check_total(self, runs: dict[str, _Run], run_id: str, cost: PrivacyCost) -> None:
        others = [_compute_run_cost(run) for key, run in runs.items() if key != run_id]
        limit = self._limits.max_total_epsilon
        if (epsilon := self._find_excess(sum_costs([*others, cost]), limit)) is not None:
            raise InputError(
                f"With this run, the node's runs would total ε = {epsilon:.4g}, above its "
                f"max-total-epsilon = {limit:g}."
            )

    def _find_excess(self, cost: PrivacyCost, max_epsilon: float) -> float | None:
        """The ε of `cost` if it is above `max_epsilon`."""
        if max_epsilon == math.inf:
            return None
        epsilon = cost.compute_epsilon(self._limits.max_delta)
        return epsilon if epsilon > max_epsilon * _TOLERANCE else None

    @contextmanager
    def _open_runs(self) -> Iterator[dict[str, _Run]]:
        """Hold the file's lock, since each message may run in a process of its own."""
        if self._path is None:
            yield self._runs
            return
        from filelock import FileLock

        self._path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self._path.with_suffix(".lock")):
            yield read_checksummed_json(self._path, _FORMAT)["runs"] if self._path.exists() else {}


def _compute_run_cost(run: _Run) -> PrivacyCost:
    """A row lies on one side of each split, so the sides take the maximum and the splits add."""
    costs = []
    for sides in run.values():
        totals = [map(math.fsum, zip(*side.values(), strict=True)) for side in sides.values()]
        costs.append(PrivacyCost(*map(max, zip(*totals, strict=True))))
    return sum_costs(costs)
