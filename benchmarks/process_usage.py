"""Timing a whole process."""

import os
import subprocess
import sys
import time
from typing import Any, NamedTuple

FLWR_FAAA = [sys.executable, "-m", "flwr_faaa"]


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def measure(command: list[str], **options: Any) -> Usage:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak / 1e6, output)


def measure_median(repeats: int, command: list[str], **options: Any) -> Usage:
    return sorted(measure(command, **options) for _ in range(repeats))[repeats // 2]
