"""Running the app in this process: single runs, sweeps, and the published experiments."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flwr_faaa.experiment.loading import RunRecord as RunRecord
    from flwr_faaa.experiment.loading import TrainedModel as TrainedModel
    from flwr_faaa.experiment.loading import load_model as load_model
    from flwr_faaa.experiment.loading import load_run as load_run
    from flwr_faaa.experiment.simulation import simulate as simulate
    from flwr_faaa.experiment.sweeps import sweep as sweep

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "loading": ["RunRecord", "TrainedModel", "load_model", "load_run"],
        "simulation": ["simulate"],
        "sweeps": ["sweep"],
    },
)
