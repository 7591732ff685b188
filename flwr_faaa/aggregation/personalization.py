"""The poster's personalised QFL, on the circle. Models are flat parameter vectors."""

import numpy as np

from flwr_faaa.aggregation.angles import compute_wrapped_delta


def weighted(
    shared: np.ndarray,
    local: np.ndarray,
    periods: np.ndarray,
    global_share: float,
    local_share: float,
) -> np.ndarray:
    """(g·shared + l·local) / (g + l), along the shorter arc of each angle."""
    local_fraction = local_share / (global_share + local_share)
    return shared + local_fraction * compute_wrapped_delta(shared, local, periods)


def euclidean(
    shared: np.ndarray, local: np.ndarray, previous_local: np.ndarray, periods: np.ndarray
) -> np.ndarray:
    """The shared model if the local one is nearer to it than to its own past; else their mean."""
    shared_distance = np.linalg.norm(compute_wrapped_delta(local, shared, periods))
    previous_distance = np.linalg.norm(compute_wrapped_delta(local, previous_local, periods))
    return shared if shared_distance < previous_distance else weighted(shared, local, periods, 1, 1)
