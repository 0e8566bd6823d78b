"""Decodes image files. The codecs come with the `images` extra."""

import io
from typing import Any

import numpy as np

from asyncflow.errors import needs_extra
from asyncflow.ir import Array, TensorType, Value, tensor
from asyncflow.ir.dtypes import UINT8
from asyncflow.ops.registry import define
from asyncflow.ops.rules import require
from asyncflow.ops.strings.text import items_of, require_strings

# Over all frames. A file of a few kilobytes may claim billions.
MAX_PIXELS = 2**26
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP")
_RARER_FORMATS = ("TIFF", "JPEG2000", "PPM")
_BITS_PER_SAMPLE = 258  # TIFF's tag.
# libpng's weights of red, green and blue in grey, out of 2**15.
_GREY = np.array([9797, 19234, 3737])


def codecs() -> tuple[Any, Any]:
    """Pillow can't choose JPEG's transform and upsampling apart, and a model's pixels depend on both."""
    with needs_extra("images", "Decoding an image"):
        import simplejpeg
        from PIL import Image
    return simplejpeg, Image


def _decode_type(
    data: Value,
    *,
    channels: int,
    every_frame: bool,
    fast_transform: bool,
    fast_upsampling: bool,
    rarer_formats: bool = False,
) -> TensorType:
    require_strings(data)
    require(not data.ranked or data.ndim == 0, f"expected one file, not {data.type}")
    require(0 <= channels <= 4, f"an image can't have {channels} channels")
    return tensor([None if every_frame else 1, None, None, channels or None], UINT8)


def _require_modest(pixels: int) -> None:
    require(pixels <= MAX_PIXELS, f"the image has {pixels:,} pixels, and the limit is {MAX_PIXELS:,}")


def opened(library: Any, content: bytes, formats: tuple[str, ...]) -> Any:
    """Pillow's image, of which only the header has been read."""
    try:
        image = library.open(io.BytesIO(content), formats=formats)
    except library.UnidentifiedImageError:
        raise ValueError(f"{content[:16]!r}… is not an image in {', '.join(formats)}") from None
    except library.DecompressionBombError:
        raise ValueError(f"the image has too many pixels: the limit is {MAX_PIXELS:,}") from None
    _require_modest(image.width * image.height)
    return image


def eight_bits_deep(library: Any, image: Any) -> Any:
    """Pillow would clip deeper greys to 8 bits, and so make nearly every pixel white."""
    if not image.mode.startswith(("I", "F")):
        return image
    is_unsigned = "16" in image.mode or (image.mode == "I" and image.format != "TIFF")
    require(is_unsigned, "its pixels are floats, signed or 32 bits deep; save it with 8 or 16 unsigned bits")
    bits = image.tag_v2[_BITS_PER_SAMPLE][0] if image.format == "TIFF" else 16
    return library.fromarray((np.asarray(image) >> bits - 8).astype(UINT8))


def _jpeg(data: bytes, channels: int, fast_transform: bool, fast_upsampling: bool) -> Array:
    library = codecs()[0]
    height, width, space, _ = library.decode_jpeg_header(data)
    _require_modest(height * width)
    require(channels in (0, 1, 3), f"a JPEG can't give {channels} channels")
    wanted = "GRAY" if channels == 1 or (channels == 0 and space == "Gray") else "RGB"
    return np.asarray(library.decode_jpeg(data, wanted, fast_transform, fast_upsampling))


def _own_channels(image: Any) -> int:
    if image.format == "GIF":
        return 3
    is_grey = image.mode in ("1", "L", "LA") or image.mode.startswith("I")
    return (1 if is_grey else 3) + bool(image.has_transparency_data)


def _frame(image: Any, channels: int) -> Array:
    pixels = np.asarray(eight_bits_deep(codecs()[1], image).convert("RGBA"))
    if channels > 2:
        return pixels[..., :channels]
    grey = (pixels[..., :3] @ _GREY >> 15).astype(UINT8)
    return np.stack([grey, pixels[..., 3]][:channels], axis=-1)


def _decode(
    data: Array,
    *,
    channels: int,
    every_frame: bool,
    fast_transform: bool,
    fast_upsampling: bool,
    rarer_formats: bool = False,
) -> Array:
    (content,) = items_of(data)
    if content.startswith(b"\xff\xd8\xff"):
        return _jpeg(content, channels, fast_transform, fast_upsampling)[None]
    with opened(codecs()[1], content, _FORMATS + _RARER_FORMATS * rarer_formats) as image:
        count, frames = getattr(image, "n_frames", 1) if every_frame and image.format != "PNG" else 1, []
        for at in range(count):
            image.seek(at)
            _require_modest(count * image.height * image.width)
            frames.append(_frame(image, channels or _own_channels(image)))
    return np.stack(frames)


# JPEG, PNG, GIF, BMP or WebP; and with `rarer_formats` TIFF, JPEG 2000 or PNM. The result is
# `[frames, height, width, channels]`, eight bits deep. With `channels` 0, as many as the file has.
decode_image = define("decode_image", _decode_type, _decode)
