"""Times several implementations of one function in turn, and prints a Markdown table."""

import argparse
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

type Function = Callable[[], Any]

_ROUND_COUNT = 3
_ROUND_SECONDS = 0.15
_SLOW_SECONDS = 2.0


def parse_arguments(description: str | None, cases: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", default=cases, metavar="CIRCUIT:QUBITS:ROWS")
    parser.add_argument(
        "--cpu-time",
        dest="clock",
        action="store_const",
        const=time.process_time,
        default=time.perf_counter,
        help="measure CPU time, for a busy machine; pin the process to one core",
    )
    return parser.parse_args()


def update_minima(
    seconds: dict[str, float],
    functions: Mapping[str, Function],
    clock: Callable[[], float],
    tolerance: float = 1e-9,
) -> None:
    """Lower each entry of `seconds` to its function's minimum time. The results must agree."""
    results = {}
    for _ in range(_ROUND_COUNT):
        for name, function in functions.items():
            if name in results and seconds[name] > _SLOW_SECONDS:
                continue
            deadline = clock() + _ROUND_SECONDS
            while (start := clock()) < deadline:
                results[name] = function()
                seconds[name] = min(clock() - start, seconds.get(name, np.inf))
    np.testing.assert_allclose(*results.values(), rtol=0, atol=tolerance)


def print_table(rows: Iterable[tuple[str, Mapping[str, float]]]) -> None:
    """Print cases and their seconds by implementation, ours first, as milliseconds and speedups."""
    for index, (case, seconds) in enumerate(rows):
        if not index:
            print("| Circuit | Qubits | Rows |", " | ".join(seconds), "|")
            print("|---" + "|--:" * (len(seconds) + 2) + "|")
        ours, *peers = seconds.values()
        cells = [*case.split(":"), _format_milliseconds(ours)]
        cells += [f"{_format_milliseconds(peer)} ({peer / ours:.1f}×)" for peer in peers]
        print("|", " | ".join(cells), "|", flush=True)


def _format_milliseconds(seconds: float) -> str:
    return f"{float(f'{1e3 * seconds:.3g}'):,g}"
