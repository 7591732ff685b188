"""PNG and JPEG files, decoded with Pillow as grayscale."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flwr_faaa.data import limits
from flwr_faaa.data.images import resize_images, resolve_image_shape
from flwr_faaa.data.readers.base import InvalidRowError, ReadRequest, ReadResult
from flwr_faaa.data.readers.builder import SampleBuilder

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
_FORMATS = ("PNG", "JPEG")


def get_target_shape(shape: tuple[int, ...], request: ReadRequest) -> tuple[int, ...]:
    """The (height, width) to which `request` resizes an image of `shape`."""
    if request.schema and request.schema.modality == "image":
        return request.schema.feature_shape
    return resolve_image_shape(shape, request.options.image_size)


def read_image_files(paths: Sequence[Path], builder: SampleBuilder) -> ReadResult:
    """Decode `paths`, whose locations and labels `builder` already has."""
    is_selected = builder.get_kept_mask()
    if builder.labels is not None and builder.options.classes and builder.request.labelled:
        is_selected &= np.isin(builder.labels, builder.options.selected_classes)
    images: dict[int, np.ndarray] = {}
    for row in np.flatnonzero(is_selected).tolist():
        try:
            pixels = _decode_image(paths[row])[None]
        except InvalidRowError as error:
            builder.reject_rows([row], str(error))
            continue
        images[row] = resize_images(pixels, get_target_shape(pixels.shape[1:], builder.request))
        limits.check_limit(is_selected.sum() * images[row].size, limits.MAX_NUMBERS, "pixels")
    is_kept = builder.select_rows()
    shape = tuple(
        np.max([(1, 1), *(image.shape[1:] for image in images.values())], axis=0).tolist()
    )
    values = np.empty((is_kept.sum(), *shape), np.float32)
    for position, row in enumerate(np.flatnonzero(is_kept).tolist()):
        values[position] = resize_images(images[row], shape)[0]
    return builder.build_result(values, is_kept)


def _decode_image(path: Path) -> np.ndarray:
    from PIL import Image, ImageOps

    too_large = InvalidRowError(
        f"the image exceeds the limit of {limits.MAX_IMAGE_PIXELS:,} pixels"
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > limits.MAX_IMAGE_PIXELS:
                    raise too_large
                image.verify()  # decoding alone ignores a PNG file's checksums
            with Image.open(path, formats=_FORMATS) as image:
                upright = ImageOps.exif_transpose(image)
        if upright.has_transparency_data:
            background = Image.new("RGBA", upright.size, "white")
            upright = Image.alpha_composite(background, upright.convert("RGBA"))
        return np.asarray(upright if upright.mode.startswith("I") else upright.convert("L"))
    except InvalidRowError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's decoders raise many unrelated types
        raise InvalidRowError("the image is damaged, or is not PNG or JPEG") from None
