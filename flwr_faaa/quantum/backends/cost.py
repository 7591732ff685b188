"""The jobs, shots and QPU time of a run, estimated before anything is sent."""

import math
from dataclasses import dataclass

from flwr_faaa.errors import InputError
from flwr_faaa.quantum.backends.options import BackendOptions, is_paid

MAX_EXECUTIONS = 10_000_000
"""IBM's limit on circuits times shots in one job."""

# IBM's approximation of the QPU time that it bills for a job of short circuits.
QPU_SECONDS_PER_JOB = 2.0
QPU_SECONDS_PER_SHOT = 0.00035


def count_circuits_per_job(shots: int) -> int:
    """How many circuits of `shots` shots each fit in one job."""
    return max(1, MAX_EXECUTIONS // shots)


@dataclass(frozen=True)
class Cost:
    """Jobs, and shots summed over their circuits. Costs add up: `sum(costs, Cost())`."""

    jobs: int = 0
    shots: int = 0

    @property
    def qpu_seconds(self) -> float:
        """The estimated QPU time on an IBM device."""
        return self.jobs * QPU_SECONDS_PER_JOB + self.shots * QPU_SECONDS_PER_SHOT

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.jobs + other.jobs, self.shots + other.shots)

    def __str__(self) -> str:
        return f"{self.jobs:,} jobs, {self.shots:,} shots"

    def format_with_qpu_time(self) -> str:
        """The jobs, the shots and the estimated QPU time."""
        seconds = self.qpu_seconds
        unit, size = ("hours", 3600) if seconds >= 7200 else ("minutes", 60)
        duration = f"{seconds:.0f} s" if seconds < 120 else f"{seconds / size:,.1f} {unit}"
        return f"{self} and about {duration} of QPU time"


def estimate_cost(
    backend: str, options: BackendOptions, calls: int, circuits_per_call: int
) -> Cost:
    """The cost of sampling on a back end.

    Args:
        backend: The back end's name.
        options: Gives the shots per circuit.
        calls: The number of sampler calls.
        circuits_per_call: The rows of parameter values in each call.
    """
    shots = options.get_shots(backend)
    if shots is None:
        return Cost()
    jobs_per_call = math.ceil(circuits_per_call / count_circuits_per_job(shots))
    return Cost(calls * jobs_per_call, calls * circuits_per_call * shots)


def check_budget(backend: str, options: BackendOptions, cost: Cost) -> None:
    """Raise `InputError` if `backend` is paid and `cost` exceeds a budget in `options`."""
    budgets = {
        "shot-budget": (options.shot_budget, cost.shots),
        "qpu-budget": (options.qpu_budget, cost.qpu_seconds),
    }
    exceeded = {key: pair for key, pair in budgets.items() if pair[1] > pair[0]}
    if exceeded and is_paid(backend):
        current = " and ".join(f"{key} is {limit:,.0f}" for key, (limit, _) in exceeded.items())
        required = " and ".join(f"{key}={math.ceil(n)}" for key, (_, n) in exceeded.items())
        raise InputError(
            f"This run needs {cost.format_with_qpu_time()} on {backend}, a paid device, but "
            f"{current}. Set {required} to allow it, or use fewer shots, rows, steps or rounds."
        )
