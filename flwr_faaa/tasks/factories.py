"""From the clients' summaries to a `TaskSpec`, and from that to a `Task`."""

from collections.abc import Callable, Sequence

import numpy as np

from flwr_faaa.config.plugins import check_interface, create_plugin
from flwr_faaa.data import DataSummary, pool_target_moments, resolve_task
from flwr_faaa.errors import InputError
from flwr_faaa.tasks.base import Task, TaskSpec
from flwr_faaa.tasks.classification import ClassificationTask, sort_class_names
from flwr_faaa.tasks.regression import RegressionTask

type TaskClass = Callable[[TaskSpec], Task]

BUILTIN_TASKS: dict[str, TaskClass] = {
    "classification": ClassificationTask,
    "regression": RegressionTask,
}


def create_task_spec(summaries: Sequence[DataSummary], loss: str = "cross-entropy") -> TaskSpec:
    """Describe the targets of all clients' training rows, for the built-in task that fits them."""
    if resolve_task(summaries) == "regression":
        if (moments := pool_target_moments(summaries)) is None:
            raise InputError(
                "Regression needs the target's mean and variance; no client sent them."
            )
        mean, variance = moments
        return TaskSpec(name="regression", target_mean=mean, target_scale=variance**0.5 or 1.0)
    classes = sort_class_names(name for summary in summaries for name in summary.classes)
    if len(classes) < 2:
        raise InputError(f"The clients together hold only the class {classes}; two are needed.")
    counts = np.array([[s.class_counts.get(name, 0) for name in classes] for s in summaries])
    totals = np.maximum(counts.sum(axis=0), 1)
    shares = (totals / totals.sum()).tolist() if counts.any() else []
    return TaskSpec(loss=loss, classes=classes, class_shares=shares)


def create_task(spec: TaskSpec, task_class: TaskClass | None = None) -> Task:
    """The task of `spec`: an instance of `task_class`, or else of the class that `spec` names."""
    task_class = task_class or BUILTIN_TASKS.get(spec.name)
    if task_class is None:
        return create_plugin("task", spec.name, spec.options, Task, spec)
    check_interface(task := task_class(spec), Task, f"task = {spec.name!r}")
    return task
