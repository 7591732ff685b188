"""The interface between a model's raw outputs and the problem that it solves."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict

from flwr_faaa.array_types import FloatArray
from flwr_faaa.data import Samples

type Statistics = dict[str, np.ndarray]


class MetricSpec(NamedTuple):
    """How sweeps and reports present a metric.

    Attributes:
        name: Its key in a run's summary and tables.
        label: Its name in text and on axes.
        is_fraction: Whether it lies in [0, 1] and is shown in per cent.
        higher_is_better: Its direction.
    """

    name: str
    label: str
    is_fraction: bool = False
    higher_is_better: bool = True


class TaskSpec(BaseModel):
    """What the server knows about the targets. Every process builds its `Task` from this.

    Attributes:
        name: A built-in task, or a plugin reference.
        options: A plugin's keyword arguments, as JSON.
        loss: The `loss` setting.
        classes: The class names, in the order of the outputs; empty for continuous targets.
        class_shares: Each class's share of all clients' training rows; empty if withheld.
        target_mean: The mean of continuous targets.
        target_scale: Their standard deviation.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = "classification"
    options: str | None = None
    loss: str = "cross-entropy"
    classes: tuple[str, ...] = ()
    class_shares: tuple[float, ...] = ()
    target_mean: float = 0.0
    target_scale: float = 1.0


class Task(Protocol):
    """A learning problem, constructed from a `TaskSpec`.

    `outputs` always has the shape (rows, `output_count`), and `targets` one entry per row.
    """

    spec: TaskSpec
    output_count: int
    primary_metric: MetricSpec

    def encode_targets(self, samples: Samples) -> np.ndarray:
        """The targets of `samples`, as the other methods take them."""

    def compute_loss(self, outputs: FloatArray, targets: np.ndarray) -> tuple[float, FloatArray]:
        """The mean loss over the rows, and its gradient with respect to `outputs`."""

    def compute_output_offset(self, class_counts: dict[str, int]) -> FloatArray:
        """What a client with these `class_counts` adds to its outputs to correct label skew."""

    def compute_statistics(self, outputs: FloatArray, targets: np.ndarray) -> Statistics:
        """Sums over the rows, so that the clients' statistics add up to those of all rows."""

    def compute_metrics(self, statistics: Statistics) -> dict[str, Any]:
        """JSON values by name, with `primary_metric` among them."""

    def decode_outputs(self, outputs: FloatArray) -> dict[str, np.ndarray]:
        """The columns of `flwr-faaa predict`; the first is named `prediction`."""
