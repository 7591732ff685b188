"""What a model's outputs mean: targets, loss, predictions and metrics."""

from flwr_faaa.tasks.base import MetricSpec, Task, TaskSpec
from flwr_faaa.tasks.classification import ClassificationTask
from flwr_faaa.tasks.factories import create_task, create_task_spec
from flwr_faaa.tasks.regression import RegressionTask

__all__ = [
    "ClassificationTask",
    "MetricSpec",
    "RegressionTask",
    "Task",
    "TaskSpec",
    "create_task",
    "create_task_spec",
]
