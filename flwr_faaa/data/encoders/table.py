"""From a table's columns to features: numbers, and one indicator per category."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from flwr_faaa.data.names import format_names
from flwr_faaa.data.samples import Samples, to_categorical
from flwr_faaa.errors import InputError


def create_table_extractor(
    samples: Samples, numeric_columns: Sequence[int], categories: Mapping[int, Sequence[str]]
) -> Callable[[slice], np.ndarray]:
    """A function from a slice of rows to their features, with NaN for a missing value.

    Args:
        samples: A table.
        numeric_columns: The indices of the columns that give the first features.
        categories: For each categorical column, the categories that get an indicator. Any other
            category has zeros in all of them.
    """
    if text_columns := [index for index in numeric_columns if index in samples.categories]:
        names = [samples.columns[i] if samples.columns else str(i + 1) for i in text_columns]
        raise InputError(f"The model expects numbers in column {format_names(names)}, not text.")
    indicator_codes = []
    for column, known in categories.items():
        present, codes = to_categorical(samples, column)
        indices = {name: index for index, name in enumerate(known)}
        lookup = np.array([*(indices.get(name, len(known)) for name in present), -1])
        indicators = np.vstack([np.eye(len(known) + 1, len(known)), np.full(len(known), np.nan)])
        indicator_codes.append((indicators, lookup[codes]))
    numeric_indices = np.array(numeric_columns, np.intp)

    def extract_features(rows: slice) -> np.ndarray:
        numbers = samples.values[rows][:, numeric_indices]
        if not indicator_codes:
            return numbers
        return np.hstack([numbers, *(table[codes[rows]] for table, codes in indicator_codes)])

    return extract_features


def compress_tails(scores: np.ndarray, threshold: float) -> np.ndarray:
    """`scores` within ±`threshold` unchanged, and growing logarithmically beyond it."""
    clipped = np.clip(scores, -threshold, threshold)
    return clipped + np.sign(scores) * np.log1p(np.abs(scores - clipped))


def prepend_reference(features: np.ndarray, scale: float) -> np.ndarray:
    """Unit rows that start with a constant, `scale` times the usual length of `features`.

    Probabilities are quadratic in the state, so without it x, −x and 2x would be the same input.
    """
    rows = np.column_stack([np.full(len(features), scale * np.sqrt(features.shape[1])), features])
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
