"""The data sets that need no download. CREDITS.md says where they come from."""

import json
from functools import cache
from pathlib import Path

import numpy as np

from flwr_faaa.data.samples import Samples

DNA_PATH = Path(__file__).with_name("human_worm_mini.json")
ROWS_PER_CLIENT = 100


@cache
def load_bundled() -> tuple[Samples, Samples]:
    """The training and test splits of the DNA set."""
    splits = json.loads(DNA_PATH.read_bytes())
    return _to_samples(splits["train"]), _to_samples(splits["test"])


def load_digits() -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's handwritten digits: images of shape (1797, 8, 8), and their labels."""
    from sklearn import datasets

    digits = datasets.load_digits()
    return digits.images, digits.target


def _to_samples(rows: list[list[str]]) -> Samples:
    sequences, labels = zip(*rows, strict=True)
    return Samples(np.array(sequences, dtype=object), np.array(labels))
