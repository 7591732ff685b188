"""Resizing stacks of grayscale images."""

import numpy as np

from flwr_faaa.data.options import DEFAULT_IMAGE_SIZE

_BLOCK_PIXELS = 1 << 20


def resolve_image_shape(shape: tuple[int, ...], image_size: int | None) -> tuple[int, ...]:
    """The (height, width) to which the `image-size` setting resizes an image of `shape`."""
    return tuple(image_size or min(side, DEFAULT_IMAGE_SIZE) for side in shape)


def resize_images(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize `images` of shape (rows, height, width) with Pillow's antialiased bilinear filter.

    Returns:
        A new float32 array of shape (rows, *shape).
    """
    resized = np.empty((len(images), *shape), np.float32)
    block_size = max(1, _BLOCK_PIXELS // (images.shape[1] * images.shape[2]))
    for start in range(0, len(images), block_size):
        block = _resize_last_axis(images[start : start + block_size], shape[1])
        block = _resize_last_axis(block.swapaxes(1, 2), shape[0])
        resized[start : start + block_size] = block.swapaxes(1, 2)
    return resized


def _resize_last_axis(images: np.ndarray, size: int) -> np.ndarray:
    """The filter is separable, so one call resizes the pixel rows of all images."""
    from PIL import Image

    if images.shape[2] == size:
        return images
    pixel_rows = np.ascontiguousarray(images, np.float32).reshape(-1, images.shape[2])
    resized = Image.fromarray(pixel_rows).resize((size, len(pixel_rows)), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(*images.shape[:2], size)
