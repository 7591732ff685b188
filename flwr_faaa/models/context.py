"""One client's work in one round."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any

import numpy as np

from flwr_faaa.array_types import FloatArray
from flwr_faaa.models.options import LOCAL_FINAL_RATE, LOCAL_LEARNING_RATE, TrainingOptions
from flwr_faaa.tasks.base import Task

type BatchIndex = slice | np.ndarray


@dataclass(frozen=True)
class TrainingContext:
    """What `Model.fit_parameters` trains on.

    Attributes:
        inputs: The client's encoded rows, of shape (rows, features).
        targets: From `task.encode_targets`, one per row.
        task: Defines the loss.
        options: The settings of local training.
        rng: Seeded by the run's seed, the client and the round.
        server_round: Counted from 1.
        round_count: The rounds of the whole run.
        output_offset: Added to the outputs in `compute_loss`, to correct label skew.
        config: What the strategy sent with the parameters, such as FedProx's `proximal-mu`.
        create_secret_rng: Maps trained parameters to a generator that the server cannot reproduce.
    """

    inputs: FloatArray
    targets: np.ndarray
    task: Task
    options: TrainingOptions
    rng: np.random.Generator
    server_round: int = 1
    round_count: int = 1
    output_offset: FloatArray | float = 0.0
    config: Mapping[str, Any] = field(default_factory=dict)
    create_secret_rng: Callable[[FloatArray], np.random.Generator] = lambda _: (
        np.random.default_rng()
    )

    @property
    def learning_rate(self) -> float:
        """This round's step size, on a cosine from the initial rate to `final-rate` times it."""
        progress = (self.server_round - 1) / max(1, self.round_count - 1)
        rate = self.options.learning_rate or LOCAL_LEARNING_RATE
        final = self.options.final_rate or LOCAL_FINAL_RATE
        return rate * (final + (1 - final) * np.cos(progress * np.pi / 2) ** 2)

    @property
    def proximal_mu(self) -> float:
        """FedProx's μ: the strategy's if it sends one, and otherwise the `proximal` setting."""
        return float(self.config.get("proximal-mu") or self.options.proximal)

    def compute_loss(self, outputs: FloatArray, rows: BatchIndex) -> tuple[float, FloatArray]:
        """The mean loss of the `outputs` of the batch `rows`, and its gradient by `outputs`."""
        return self.task.compute_loss(outputs + self.output_offset, self.targets[rows])

    def iterate_batches(self, batch_size: int) -> Iterator[BatchIndex]:
        """Endless batches that pass through all rows before they repeat any."""
        row_count = len(self.targets)
        if batch_size >= row_count:
            yield from repeat(slice(None))
        while True:
            order = self.rng.permutation(row_count)
            for first in range(0, row_count, batch_size):
                yield order.take(np.arange(first, first + batch_size), mode="wrap")
