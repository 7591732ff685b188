"""The statistics that the default weights keep of each client between rounds."""

import math
from functools import lru_cache

import numpy as np

from flwr_faaa.aggregation.angles import compute_wrapped_delta
from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.aggregation.weights import Cohort

DECAY = 0.9
"""Each round multiplies the running sums by this, so they cover about ten rounds."""
_MAX_SAMPLED_PARAMETERS = 256
_INITIAL_SIZE = "(initial size)"
_SCALARS = (
    *("round_count", "reference_size", "noise_variance", "change_energy", "excess_change_energy"),
    *("response", "response_norm", "residual_energy"),
    *("loss", "loss_agreement", "loss_change_energy", "slope_energy"),
    *("mean_accuracy", "conflict_count"),
)
_VERSION_1_SCALARS = (
    *("round_count", "reference_size", "noise_variance", "change_energy", "excess_change_energy"),
    *("response", "response_norm", "response_variance", "residual_energy"),
    *("accuracy", "mean_accuracy", "accuracy_agreement", "conflict_count"),
)
"""Checkpoints hold either layout. A vector's length identifies it, so the counts must differ."""


@lru_cache(maxsize=8)
def _create_dtype(parameter_count: int, angle_count: int) -> np.dtype:
    """The layout of one client's record. Every field is float64 and starts at 0."""
    vectors = ("delta", "delta_change", "model", "model_change")
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(vectors, (parameter_count,))
    shapes |= {"residual_sum": (angle_count,)} | dict.fromkeys(_SCALARS, ())
    return np.dtype([(name, float, shape) for name, shape in shapes.items()])


def _migrate_vector(vector: np.ndarray) -> np.ndarray:
    """Convert a record of version 1. The fields that it lacks start at 0."""
    offset = len(vector) - len(_VERSION_1_SCALARS)
    values = dict(zip(_VERSION_1_SCALARS, vector[offset:], strict=True))
    return np.concatenate([vector[:offset], [values.get(name, 0.0) for name in _SCALARS]])


class ClientHistory:
    """One record for each client, whose size does not grow with the model's.

    Attributes:
        vectors: The whole state: each client's record by its id, and `initial_size`.
    """

    def __init__(self) -> None:
        self.vectors: Arrays = {}

    @property
    def client_count(self) -> int:
        return len(self.vectors) - (_INITIAL_SIZE in self.vectors)

    @property
    def initial_size(self) -> float:
        """The size check's first nonzero reference in the run, or 0."""
        return float(self.vectors[_INITIAL_SIZE][0]) if _INITIAL_SIZE in self.vectors else 0.0

    @initial_size.setter
    def initial_size(self, size: float) -> None:
        self.vectors[_INITIAL_SIZE] = np.array([size])

    def read_records(self, cohort: Cohort, parameter_count: int, angle_count: int) -> np.ndarray:
        """A structured array of shape (clients,). A new client's record is all zeros."""
        dtype = _create_dtype(parameter_count, angle_count)
        table = np.zeros((len(cohort.updates), dtype.itemsize // 8))
        version_1_shape = (table.shape[1] - len(_SCALARS) + len(_VERSION_1_SCALARS),)
        for row, update in zip(table, cohort.updates, strict=True):
            if (vector := self.vectors.get(update.client)) is None:
                continue
            if vector.shape == row.shape:
                row[:] = vector
            elif vector.shape == version_1_shape:
                row[:] = _migrate_vector(vector)
        return table.view(dtype).ravel()

    def write_records(self, cohort: Cohort, records: np.ndarray) -> None:
        table = records.view(float).reshape(len(records), -1)
        for row, update in zip(table, cohort.updates, strict=True):
            self.vectors[update.client] = row.copy()


def sample_parameters(cohort: Cohort) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An evenly spaced sample of the float parameters.

    Returns:
        The global model's values and the periods, of shape (sample,), and the clients' wrapped
        deltas, of shape (clients, sample).
    """
    arrays = {name: array for name, array in cohort.model.items() if array.dtype.kind == "f"}
    total = sum(array.size for array in arrays.values())
    stride = max(1, math.ceil(total / _MAX_SAMPLED_PARAMETERS))

    def take_samples(sources: list[Arrays]) -> np.ndarray:
        blocks = ([source[name].ravel()[::stride] for source in sources] for name in arrays)
        return np.hstack([np.empty((len(sources), 0)), *map(np.array, blocks)])

    model, periods = take_samples([arrays])[0], take_samples([cohort.periods])[0]
    values = take_samples([update.arrays for update in cohort.updates])
    return model, periods, compute_wrapped_delta(model, values, periods)
