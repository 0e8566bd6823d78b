"""Decoding an image file."""

from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common import layers
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.registry import chosen, converts
from asyncflow.ops.models import pictures
from asyncflow.ops.strings.encodings import text_from_bytes

# ITU-R 601's weights of red, green and blue, out of 2**16.
_LUMA = np.array([19595, 38470, 7471], np.int32)


def _grey(image: Any) -> Any:
    total = ops.reduce_sum(astype(image, np.int32) * _LUMA, axes=(2,), keepdims=True)
    return astype((total + 2**15) >> 16, np.uint8)


_FORMS = {"RGB": lambda image: image, "BGR": lambda image: layers.flipped(image, 2), "Grayscale": _grey}


@converts("ImageDecoder", since=20)
def decode_image(data: Any, *, pixel_format: str = "RGB") -> Any:
    pictures.codecs()  # A missing package is reported now, not at the first call.
    exact = {"fast_transform": False, "fast_upsampling": False}
    file = text_from_bytes(ops.reshape(data, -1))
    frames = pictures.decode_image(file, channels=3, every_frame=False, rarer_formats=True, **exact)
    return chosen(_FORMS, pixel_format, "pixel_format")(ops.squeeze(frames, axes=(0,)))
