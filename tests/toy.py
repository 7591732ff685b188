"""Small seeded data sets and settings that several test directories share."""

import numpy as np

FAST_SETTINGS = {"num-server-rounds": 3, "local-steps": 5}


def draw_sequences(rng, rows, length=60, gc=0.5):
    shares = np.array([1 - gc, gc, gc, 1 - gc]) / 2
    return ["".join(row) for row in rng.choice(list("ACGT"), (rows, length), p=shares)]


def make_gc_dataset(rows=120, seed=0, labels=("poor", "rich")):
    """Classes that differ in their share of G and C."""
    rng, shares = np.random.default_rng(seed), np.linspace(0.25, 0.75, len(labels))
    each = rows // len(labels)
    sequences = [row for gc in shares for row in draw_sequences(rng, each, gc=gc)]
    return sequences, np.repeat(list(labels), each).tolist()


def write_csv(path, sequences, labels):
    rows = [f'{s},"{label}"' for s, label in zip(sequences, labels, strict=True)]
    path.write_text("\n".join(["sequence,label", *rows]) + "\n")
    return path
