"""The models, their local training, and the interfaces for a model of your own."""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from flwr_faaa.models.base import Model as Model
    from flwr_faaa.models.base import ModelFactory as ModelFactory
    from flwr_faaa.models.base import ModelSpec as ModelSpec
    from flwr_faaa.models.context import TrainingContext as TrainingContext
    from flwr_faaa.models.optimizers import minimize as minimize

# Flower's app bundle drops .pyi files, so the names are listed here and not in a stub.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "base": ["Model", "ModelFactory", "ModelSpec"],
        "context": ["TrainingContext"],
        "optimizers": ["minimize"],
    },
)
