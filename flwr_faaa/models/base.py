"""The interfaces that every model implements, built in or not."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from pydantic import BaseModel, ConfigDict, JsonValue

from flwr_faaa.aggregation.arrays import Arrays
from flwr_faaa.array_types import FloatArray
from flwr_faaa.data import DataSummary, Encoder, EncodingOptions
from flwr_faaa.models.context import TrainingContext
from flwr_faaa.quantum.backends import ComputeBackend
from flwr_faaa.tasks.base import Task, TaskSpec


class ModelSpec(BaseModel):
    """All that defines a model but its parameters. It travels and is stored as JSON.

    Attributes:
        encoder: Maps samples to the model's inputs.
        architecture: Whatever else `ModelFactory.build_model` needs.
        model: The `model` setting. The server fills in this field and the next two.
        options: The `model-options` setting.
        task: What the outputs mean.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    encoder: Encoder
    architecture: dict[str, JsonValue] = {}
    model: str = ""
    options: str | None = None
    task: TaskSpec = TaskSpec()


class Model(Protocol):
    """A stateless function of parameters and inputs, and its local training.

    Set the attribute `uses_output_offset = False` if training ignores `context.output_offset`.
    """

    def get_periods(self) -> Arrays:
        """The period of each parameter, with their keys and shapes; `np.inf` marks a linear one."""

    def init_parameters(self, rng: np.random.Generator) -> Arrays:
        """The parameters of round 1."""

    def compute_outputs(self, parameters: Arrays, inputs: FloatArray) -> FloatArray:
        """Map `inputs` of shape (rows, features) to the shape (rows, `task.output_count`)."""

    def fit_parameters(self, parameters: Arrays, context: TrainingContext) -> Arrays:
        """One client's training in one round. The arrays in `parameters` are read-only."""


class ModelFactory(Protocol):
    """The server creates the spec once; every process builds its own model from it."""

    def create_spec(
        self, summaries: Sequence[DataSummary], task: Task, encoding: EncodingOptions
    ) -> ModelSpec:
        """Fit the encoder to the clients' `summaries`, and choose the architecture."""

    def build_model(self, spec: ModelSpec, task: Task, backend: ComputeBackend) -> Model:
        """The model of `spec`, with its circuits compiled for `backend`."""
