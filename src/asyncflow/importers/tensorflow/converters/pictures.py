"""Ops that decode image files. As in TensorFlow, each takes any format, whatever its name."""

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import cast, integer, scalar
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.model import Tensor
from asyncflow.importers.tensorflow.operands import checked, sliced
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.ir import DType
from asyncflow.ir.dtypes import UINT8
from asyncflow.ops.models import pictures
from asyncflow.ops.strings.encodings import text_to_bytes

# The byte of a PNG file that says how many bits a sample has.
_PNG_DEPTH = 24


def _frames(data: Tensor, channels: int, every: bool, method: str = "", fancy: bool = True) -> Tensor:
    pictures.codecs()  # A missing package is reported now, not at the first call.
    speeds = {"fast_transform": method != "INTEGER_ACCURATE", "fast_upsampling": not fancy}
    return pictures.decode_image(data, channels=channels, every_frame=every, **speeds)


@converts("DecodeJpeg")
def decode_jpeg(
    data: Tensor, *, channels: int = 0, ratio: int = 1, fancy_upscaling: bool = True, dct_method: str = ""
) -> Tensor:
    if ratio != 1:
        raise Unsupported("it can't shrink an image while decoding it; use tf.image.resize")
    return ops.squeeze(_frames(data, channels, False, dct_method, fancy_upscaling), axes=(0,))


@converts("DecodePng", "DecodeBmp")
def decode_still(data: Tensor, *, channels: int = 0, dtype: DType = UINT8) -> Tensor:
    return decode_image(data, channels=channels, dtype=dtype, expand_animations=False)


converts("DecodeGif")(lambda data: _frames(data, 3, every=True))


@converts("DecodeImage")
def decode_image(
    data: Tensor, *, channels: int = 0, dtype: DType = UINT8, expand_animations: bool = True
) -> Tensor:
    """With `expand_animations`, a GIF or a WebP has an axis of frames, and other formats don't."""
    frames, header = _frames(data, channels, expand_animations), text_to_bytes(scalar(data), _PNG_DEPTH + 1)
    if dtype != UINT8:
        is_png = _starts_with(header, b"\x89PNG")
        message = "a PNG of 16 bits can be decoded only as uint8"
        frames = cast(checked(frames, ~is_png | (header[_PNG_DEPTH] < 16), message), dtype)
        frames = frames * cast(1 / 255 if dtype.kind == "f" else np.where(is_png, 257, 256), dtype)
    if not expand_animations:
        return ops.squeeze(frames, axes=(0,))
    is_still = ~(_starts_with(header, b"GIF8") | _starts_with(header, b"RIFF"))
    return ops.reshape_to(frames, sliced(ops.shape(frames), 0, integer(is_still)))


def _starts_with(header: Tensor, magic: bytes) -> Tensor:
    return np.all(header[: len(magic)] == np.frombuffer(magic, UINT8))
