"""The mean and variance of a column without known bounds, from a noisy histogram.

The bins are logarithmic and do not depend on the data, so one row adds a vector of norm at most 1
whatever its value. Coarse bins detect a wide distribution, and fine bins locate a narrow one.
"""

from functools import cache

import numpy as np

_MIN_EXPONENT, _MAX_EXPONENT = -24, 40  # of 2: magnitudes from 6e-8 to 1e12
_OCTAVES_PER_BIN = (2.0, 0.25)
_CENTER_STEP = 0.125  # in octaves
_RELATIVE_DEVIATIONS = 2.0 ** np.array([-6, *np.arange(-4, 3, 0.5)])
_MIN_RELATIVE_VARIANCE = 2.0**-8  # the fine bins resolve nothing narrower
_MIN_TEMPLATE_ENTRY = 0.01
_MIN_SIGNAL_TO_NOISE = 4.2  # the best of all fits to pure noise rarely reaches this
_PRIOR_OCTAVES = 10.0  # the standard deviation of a normal prior on log2 |mean|


def compute_histogram(values: np.ndarray) -> np.ndarray:
    """The weighted counts of `values`, of shape (rows,). Those of zero and of NaN come last."""
    nonzero = values[np.abs(values) > 0]
    levels = [
        np.bincount(np.searchsorted(edges, nonzero), minlength=len(edges) + 1)
        for edges in _get_edges()
    ]
    special_counts = np.sum(values == 0), np.isnan(values).sum()
    return np.append(np.concatenate(levels) / np.sqrt(len(levels)), special_counts)


def get_histogram_size() -> int:
    """The length of `compute_histogram`'s result."""
    return sum(len(edges) + 1 for edges in _get_edges()) + 2


def estimate_moments(
    histogram: np.ndarray, deviation: float, row_count: int
) -> tuple[float, float] | None:
    """Fit a normal distribution to the values other than zero, and add the zeros.

    Args:
        histogram: A sum of `compute_histogram`'s results, with noise.
        deviation: The standard deviation of the noise in each entry.
        row_count: The rows that it covers.

    Returns:
        The mean and the variance, or None if the noise hides the values.
    """
    means, deviations, templates, norms = _get_templates()
    zero_count, missing_count = np.where(histogram[-2:] > 2 * deviation, histogram[-2:], 0)
    count = max(row_count - zero_count - missing_count, 1)
    responses = templates @ histogram[:-2].astype(np.float32)
    log_likelihoods = count * norms * (responses - count * norms / 2) / deviation**2
    best = np.argmax(log_likelihoods - (np.log2(np.abs(means)) / _PRIOR_OCTAVES) ** 2 / 2)
    if responses[best] < _MIN_SIGNAL_TO_NOISE * deviation:
        return None
    # A narrow fit to the most common of a few values leaves the others unexplained.
    fine_bins = slice(len(_get_edges()[0]) + 1, templates.shape[1])
    fitted = histogram[fine_bins][templates[best, fine_bins] > _MIN_TEMPLATE_ENTRY]
    explained = fitted.sum() + 1.5 * deviation * np.sqrt(len(fitted))
    unexplained = 1 - np.sqrt(len(_OCTAVES_PER_BIN)) * explained / count
    fraction, mean = count / (count + zero_count), means[best]
    variance = max(deviations[best] ** 2, max(unexplained, _MIN_RELATIVE_VARIANCE) * mean**2)
    return float(fraction * mean), float(fraction * (variance + (1 - fraction) * mean**2))


@cache
def _get_edges() -> list[np.ndarray]:
    """The offset keeps 1 and the other powers of 2 away from an edge."""
    offset = _OCTAVES_PER_BIN[-1] / 2
    exponents = (np.arange(_MIN_EXPONENT, _MAX_EXPONENT, s) + offset for s in _OCTAVES_PER_BIN)
    return [np.concatenate([-(2 ** e[::-1]), [0], 2**e]) for e in exponents]


@cache
def _get_templates() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Candidate means and deviations, their expected histograms at unit norm, and those norms."""
    from scipy.special import ndtr

    magnitudes = 2 ** np.arange(_MIN_EXPONENT, _MAX_EXPONENT, _CENTER_STEP)
    centers = np.concatenate([-magnitudes, magnitudes])
    means = np.repeat(centers, len(_RELATIVE_DEVIATIONS))
    deviations = np.outer(np.abs(centers), _RELATIVE_DEVIATIONS).ravel()
    levels = []
    for edges in _get_edges():
        scores = ((edges - means[:, None]) / deviations[:, None]).astype(np.float32)
        levels.append(np.diff(ndtr(scores), prepend=np.float32(0), append=np.float32(1)))
    templates = np.hstack(levels) / np.float32(np.sqrt(len(levels)))
    norms = np.linalg.norm(templates, axis=1)
    return means, deviations, templates / norms[:, None], norms
