"""Images that are deeper than 8 bits, through both ops that decode."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from asyncflow.ops.models.photos import decode_photos
from asyncflow.ops.models.pictures import decode_image

GREYS = (np.arange(12).reshape(3, 4) * 5000).astype(np.uint16)
BIG_ENDIAN = GREYS.astype(">u2").tobytes()


def saved(image, format="TIFF"):
    image.save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def twelve_bit_tiff():
    """Pillow reads these, but doesn't write them."""
    pixels = bytes.fromhex("".join(f"{grey >> 4:03x}" for grey in GREYS.flat))
    tags = {256: 4, 257: 3, 258: 12, 259: 1, 262: 1, 273: 8, 279: len(pixels)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + b"\7\0" + entries + bytes(4)


def as_a_model_does(file):
    settings = {"every_frame": False, "fast_transform": False, "fast_upsampling": False}
    return decode_image(file, channels=0, rarer_formats=True, **settings)[0]


def as_a_photo(file):
    return decode_photos(file, size=())


DEEP = {
    "PNG": saved(Image.fromarray(GREYS), "PNG"),
    "TIFF": saved(Image.fromarray(GREYS)),
    "big-endian TIFF": saved(Image.frombytes("I;16B", (4, 3), BIG_ENDIAN)),
    "12-bit TIFF": twelve_bit_tiff(),
    "PGM": b"P5 4 3 65535\n" + BIG_ENDIAN,
}


@pytest.mark.parametrize("kind", DEEP)
def test_deep_greys_keep_their_top_bits(kind):
    np.testing.assert_array_equal(as_a_model_does(DEEP[kind]), GREYS[..., None] >> 8)
    if kind != "PGM":
        np.testing.assert_array_equal(as_a_photo(DEEP[kind]), np.dstack([GREYS >> 8] * 3))


@pytest.mark.parametrize("decode", [as_a_model_does, as_a_photo])
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_that_have_no_fixed_range_are_refused(decode, dtype):
    with pytest.raises(ValueError, match="save it with 8 or 16 unsigned bits"):
        decode(saved(Image.fromarray(GREYS.astype(dtype))))
