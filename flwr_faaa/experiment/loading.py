"""Opening what a run has stored. This imports neither Flower nor any plugin."""

from pathlib import Path

from flwr_faaa.models.trained import TrainedModel
from flwr_faaa.results.record import RunRecord

load_run = RunRecord.load


def load_model(path: str | Path, *, allow_plugin: bool = False) -> TrainedModel:
    """Read a model file, or that of the run directory `path`.

    Args:
        allow_plugin: Whether a model or task that is stored as `python:...` may be imported.
    """
    model = TrainedModel.load(path, allow_plugin=allow_plugin)
    model.check_plugins_allowed()
    return model
