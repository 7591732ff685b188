import numpy as np
import pytest


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes under a name, exactly as given, and return the path."""

    def write_file(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def write_table(write_file):
    """Write a dict of columns as CSV."""

    def write_table(columns, name="data.csv", has_header=True):
        rows = [list(columns)] * has_header + list(zip(*columns.values(), strict=True))
        return write_file("".join(",".join(map(str, row)) + "\n" for row in rows), name)

    return write_table


@pytest.fixture
def make_sequences():
    def make_sequences(row_count, length=30, seed=0):
        letters = np.random.default_rng(seed).choice(list("ACGT"), (row_count, length))
        return list(map("".join, letters))

    return make_sequences


@pytest.fixture
def write_dna_file(write_table, make_sequences):
    """Write a CSV file of distinct sequences with these labels."""

    def write_dna_file(labels, name="data.csv", seed=0):
        sequences = make_sequences(len(labels), seed=seed)
        return write_table({"sequence": sequences, "label": labels}, name)

    return write_dna_file


@pytest.fixture
def encode_idx():
    def encode_idx(array):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        return header + array.astype(np.uint8).tobytes()

    return encode_idx
