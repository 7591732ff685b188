"""Fixed maps from images to unit vectors. Neither depends on the scale of the pixel values."""

import numpy as np

_ROUNDING_TOLERANCE = 1e-6  # the relative error that resizing in float32 leaves in a constant image


def compute_pixel_amplitudes(images: np.ndarray) -> np.ndarray:
    """The pixels of each image, row by row, at unit length: (rows, height·width)."""
    return _normalize_rows(images.reshape(len(images), -1).astype(np.float64), 0)


def compute_contrast_amplitudes(images: np.ndarray) -> np.ndarray:
    """Square roots of the pixels, minus each image's own mean, at unit length.

    Centering removes the component that all images share, so that their states overlap less.
    """
    pixels = images.reshape(len(images), -1).astype(np.float64)
    roots = np.sign(pixels) * np.sqrt(np.abs(pixels))
    tolerances = _ROUNDING_TOLERANCE * np.abs(roots).max(axis=1)
    return _normalize_rows(roots - roots.mean(axis=1, keepdims=True), tolerances)


def _normalize_rows(rows: np.ndarray, zero_tolerances: np.ndarray | float) -> np.ndarray:
    """A row of zeros has no direction, and becomes uniform."""
    rows[np.abs(rows).max(axis=1) <= zero_tolerances] = 1
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
