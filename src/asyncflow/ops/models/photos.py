"""Image files as people see them: upright, in RGB, and resized as Pillow does it."""

from typing import Any

import numpy as np

from asyncflow.errors import needs_extra
from asyncflow.ir import Array, TensorType, Value, tensor
from asyncflow.ops.models.pictures import MAX_PIXELS, eight_bits_deep, opened
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require
from asyncflow.ops.strings.text import items_of, require_strings

# In all the pictures of a call that doesn't resize them.
MAX_TOTAL_PIXELS = 2**28
# Pillow reads many more, some by running other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")


def _pillow() -> tuple[Any, Any]:
    with needs_extra("images", "Decoding an image"):
        from PIL import Image, ImageOps
    return Image, ImageOps


def _photos_type(data: Value, *, size: tuple[int, ...]) -> TensorType:
    require_strings(data)
    fits = len(size) == 2 and min(size) > 0 and size[0] * size[1] <= MAX_PIXELS
    require(not size or fits, f"size must be a positive (height, width) of at most {MAX_PIXELS:,} pixels")
    _pillow()
    return tensor([*data.shape, *(size or (None, None)), 3], np.dtype(np.uint8))


def _photo(content: bytes, size: tuple[int, ...]) -> Array:
    images, operations = _pillow()
    with opened(images, content, _FORMATS) as image:
        operations.exif_transpose(image, in_place=True)
        shallow = eight_bits_deep(images, image)
        rgb = shallow if shallow.mode == "RGB" else shallow.convert("RGBA").convert("RGB")
        return np.asarray(rgb.resize(size[::-1], images.Resampling.BILINEAR) if size else rgb)


def _photos(data: Array, *, size: tuple[int, ...]) -> Array:
    contents, photos = items_of(data), list[Array]()
    for content in contents:
        photos.append(_photo(content, size))
        first, last = photos[0].shape[:2], photos[-1].shape[:2]
        require(
            first == last, f"images of {first} and {last} pixels can't be stacked; give size=(height, width)"
        )
        fit = size or len(contents) * first[0] * first[1] <= MAX_TOTAL_PIXELS
        require(fit, f"the images have over {MAX_TOTAL_PIXELS:,} pixels in all; give size=(height, width)")
    shape = photos[0].shape if photos else (*(size or (0, 0)), 3)
    return np.array(photos, np.uint8).reshape(*getattr(data, "shape", ()), *shape)


# Each file's first frame, turned by its EXIF tag and without its alpha, as `[height, width, 3]`. A `size`
# that isn't empty is the `(height, width)` of a bilinear resize, with antialiasing.
decode_photos = define(
    "decode_photos",
    _photos_type,
    _photos,
    rows=lambda op, index, axis: axis if op.attributes["size"] else None,
    cost=lambda op: 10**7,
)
