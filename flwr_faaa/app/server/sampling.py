"""Which clients train in a round."""

from collections.abc import Sequence

import numpy as np

from flwr_faaa.app import messages
from flwr_faaa.app.settings import Settings


def sample_clients(clients: Sequence[int], settings: Settings, server_round: int) -> list[int]:
    """`clients-per-round` of the indices `clients`, which depend on the seed and round alone."""
    if (sample_size := settings.rounds.clients_per_round) is None:
        return list(clients)
    seed = messages.derive_seed_sequence(settings.seed, messages.SAMPLING, server_round)
    rng = np.random.default_rng(seed)
    return sorted(rng.choice(clients, min(sample_size, len(clients)), replace=False).tolist())
