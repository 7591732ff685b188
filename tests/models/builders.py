"""A model and one client's training context, without a federation."""

import numpy as np

from flwr_faaa.app.settings import Settings
from flwr_faaa.data import summarise
from flwr_faaa.models import TrainingContext
from flwr_faaa.models.factories import create_model_factory
from flwr_faaa.quantum.backends.builtin import EngineBackend
from flwr_faaa.tasks import TaskSpec, create_task, create_task_spec


def build_model(values, rows, backend=None, circuit=None, classes=None):
    settings = Settings.from_flat(values)
    summaries = [summarise(rows, settings.encoding)]
    task = create_task(
        TaskSpec(classes=classes)
        if classes
        else create_task_spec(summaries, settings.training.loss)
    )
    factory = create_model_factory(settings.model, circuit)
    spec = factory.create_spec(summaries, task, settings.encoding)
    spec = spec.model_copy(update={"model": settings.model.model, "task": task.spec})
    inputs, targets = spec.encoder.encode(rows), task.encode_targets(rows)
    context = TrainingContext(inputs, targets, task, settings.training, np.random.default_rng(0))
    return factory.build_model(spec, task, backend or EngineBackend()), context
