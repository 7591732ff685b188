"""What stays fixed during a run."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import ConfigRecord

from flwr_faaa.aggregation import personalization
from flwr_faaa.aggregation.arrays import flatten_arrays
from flwr_faaa.app import messages
from flwr_faaa.app.components import Components
from flwr_faaa.app.model_pool import ModelPool
from flwr_faaa.app.server.registry import ClientRegistry
from flwr_faaa.app.server.run_directory import RunIdentity
from flwr_faaa.app.server.scoring import ServerScorer
from flwr_faaa.app.server.state import ServerState
from flwr_faaa.app.settings import Settings
from flwr_faaa.data import Dataset
from flwr_faaa.flower.internals import create_unchecked_record
from flwr_faaa.strategy.managed import ManagedStrategy


@dataclass(frozen=True)
class RunContext:
    """The server's view of a run.

    Attributes:
        settings: With the defaults resolved.
        job: The part of the JOB record that all messages share.
        dataset: The clients' rows, which only a simulation has.
        scorer: None if the server has no test rows.
        reply_timeout: The real seconds that a client's training may take.
    """

    settings: Settings
    components: Components
    identity: RunIdentity
    registry: ClientRegistry
    models: ModelPool
    strategy: ManagedStrategy
    job: dict[str, Any]
    dataset: Dataset | None
    scorer: ServerScorer | None
    reply_timeout: float

    @property
    def is_simulated(self) -> bool:
        return self.dataset is not None

    def build_job_record(self, state: ServerState, client: int, extra: dict) -> ConfigRecord:
        """The JOB record of a training or evaluation message to `client`."""
        job = self.job | extra | {messages.FINGERPRINT: self.registry.clients[client].fingerprint}
        if self.settings.rounds.is_personalized:
            job[messages.PERSONAL_MODEL] = self.compute_personal_vector(state, client).tobytes()
        return create_unchecked_record(ConfigRecord, job)

    def compute_personal_vector(self, state: ServerState, client: int) -> np.ndarray:
        """The parameters of the personalised model of `client`, as one vector."""
        options, shared = self.settings.rounds, flatten_arrays(state.parameters)
        if client not in state.local_models:
            return shared
        (previous, local), periods = state.local_models[client], flatten_arrays(self.models.periods)
        if options.personalize == "euclidean":
            return personalization.euclidean(shared, local, previous, periods)
        shares = options.global_share, options.local_share
        return personalization.weighted(shared, local, periods, *shares)
