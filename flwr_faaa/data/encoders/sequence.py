"""Fixed maps from DNA sequences to unit vectors."""

import numpy as np

_CONTRAST_FRACTION = 0.7
_AMBIGUOUS_CODE = 4
_BASE_CODES = bytes(
    b"ACGT".index(byte) if byte in b"ACGT" else _AMBIGUOUS_CODE for byte in range(256)
)


def _encode_bases(text: str) -> np.ndarray:
    return np.frombuffer(text.encode().translate(_BASE_CODES), np.uint8)


def _counts_to_amplitudes(counts: np.ndarray) -> np.ndarray:
    """Square roots of each row's relative frequencies. A row of zeros becomes uniform."""
    counts[~counts.any(axis=1)] = 1
    return np.sqrt(counts / counts.sum(axis=1, keepdims=True))


def compute_kmer_amplitudes(sequences: np.ndarray, k: int) -> np.ndarray:
    """Square roots of the frequencies of unambiguous k-mers, alphabetical: (rows, 4**k)."""
    # An N after each sequence keeps k-mers from spanning two of them.
    codes = _encode_bases("N".join(sequences) + "N" * k)
    window_count, kmer_count = len(codes) - k + 1, 4**k
    kmers = np.zeros(window_count, np.uint16)
    code_bits = np.zeros(window_count, np.uint8)
    for offset in range(k):
        bases = codes[offset : offset + window_count]
        kmers = kmers * 4 + bases
        code_bits |= bases
    kmers[code_bits >= _AMBIGUOUS_CODE] = kmer_count
    lengths = np.fromiter(map(len, sequences), np.int64) + 1
    bins = np.repeat(np.arange(len(sequences)) * (kmer_count + 1), lengths) + kmers
    counts = np.bincount(bins, minlength=len(sequences) * (kmer_count + 1))
    return _counts_to_amplitudes(counts.reshape(-1, kmer_count + 1)[:, :kmer_count])


def compute_kmer_contrasts(sequences: np.ndarray, k: int) -> np.ndarray:
    """K-mer amplitudes minus most of each row's own mean, at unit length: (rows, 4**k).

    All spectra are close to the uniform state. Shrinking that component separates their states.
    """
    amplitudes = compute_kmer_amplitudes(sequences, k)
    amplitudes -= _CONTRAST_FRACTION * amplitudes.mean(axis=1, keepdims=True)
    return amplitudes / np.linalg.norm(amplitudes, axis=1, keepdims=True)


def compute_one_hot_amplitudes(sequences: np.ndarray, length: int) -> np.ndarray:
    """Entry 4·position + base of the first `length` bases, zero if ambiguous: (rows, 4·length)."""
    codes = _encode_bases("".join(text[:length].ljust(length, "N") for text in sequences))
    return _counts_to_amplitudes((codes[:, None] == np.arange(4)).reshape(len(sequences), -1))


def create_base_contrasts(k: int, count: int) -> np.ndarray:
    """Up to `count` orthonormal axes of the k-mer spectrum that need no data, as columns.

    Each is a product of one sign pattern per position. GC content is first, followed by the
    correlations of adjacent bases that do not depend on the strand.
    """
    flat, strong, purine, amino = np.array(
        [[1, 1, 1, 1], [-1, 1, 1, -1], [1, -1, 1, -1], [1, 1, -1, -1]]
    )
    if k == 1:
        return np.column_stack([strong, purine, amino])[:, :count] / 2
    pairs = [(strong, flat), (amino, amino), (purine, purine), (strong, strong)]
    pairs += [(purine, amino), (amino, purine), (purine, flat), (amino, flat)]
    pairs += [(strong, purine), (strong, amino), (purine, strong), (amino, strong)]
    axes = [np.repeat(np.kron(*pair), 4 ** (k - 2)) for pair in pairs[:count]]
    return np.column_stack(axes) / 2**k
