"""DequantizePacked, for the GGUF formats whose blocks hold 32 elements and need no large codebook."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.importers.common.operands import astype
from asyncflow.importers.onnx.registry import chosen, converts
from asyncflow.importers.onnx.tensors import dtype_of
from asyncflow.importers.onnx.values import part
from asyncflow.ir.dtypes import DTYPES
from asyncflow.ops.rules import require

_BLOCK = 32
_NONLINEAR_LEVELS = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
# The format has one zero, without a sign.
_FLOAT4_LEVELS = np.arange(16, dtype=np.uint8).view(DTYPES["float4_e2m1fn"]).astype(np.float32) + 0


def _half(blocks: Any, at: int) -> Any:
    low, high = (astype(part(blocks, byte, byte + 1), np.uint16) for byte in (at, at + 1))
    return astype(ops.bitcast(low | (high << 8), dtype=np.dtype(np.float16)), np.float32)


def _nibbles(blocks: Any) -> Any:
    """A block's last 16 bytes hold its first half in their low bits, and its second in their high bits."""
    packed = part(blocks, -_BLOCK // 2, ops.END)
    return ops.concatenate(packed & 15, packed >> 4, axis=1)


def _five_bits(blocks: Any, at: int) -> Any:
    element = np.arange(_BLOCK, dtype=np.uint8)
    fifth = (ops.take(blocks, at + element // 8, axis=1) >> (element % 8)) & 1
    return astype(_nibbles(blocks) | (fifth << 4), np.float32)


def _signed_bytes(blocks: Any) -> Any:
    return astype(ops.bitcast(part(blocks, -_BLOCK, ops.END), dtype=np.dtype(np.int8)), np.float32)


def _microscaled(blocks: Any) -> Any:
    scale = np.ldexp(np.float32(1), astype(part(blocks, 0, 1), np.int32) - 128)
    return scale * ops.take(2 * _FLOAT4_LEVELS, _nibbles(blocks), axis=0)


# By format: the bytes in a block, and how a matrix of blocks decodes.
_FORMATS: dict[str, tuple[int, Callable[[Any], Any]]] = {
    "gguf:q4_0": (18, lambda blocks: _half(blocks, 0) * (astype(_nibbles(blocks), np.float32) - 8)),
    "gguf:q4_1": (20, lambda blocks: _half(blocks, 0) * _nibbles(blocks) + _half(blocks, 2)),
    "gguf:q5_0": (22, lambda blocks: _half(blocks, 0) * (_five_bits(blocks, 2) - 16)),
    "gguf:q5_1": (24, lambda blocks: _half(blocks, 0) * _five_bits(blocks, 4) + _half(blocks, 2)),
    "gguf:q8_0": (34, lambda blocks: _half(blocks, 0) * _signed_bytes(blocks)),
    "gguf:q8_1": (36, lambda blocks: _half(blocks, 0) * _signed_bytes(blocks)),
    "gguf:iq4_nl": (
        18,
        lambda blocks: _half(blocks, 0) * ops.take(_NONLINEAR_LEVELS, _nibbles(blocks), axis=0),
    ),
    "gguf:mxfp4": (17, _microscaled),
}


@converts("DequantizePacked", since=29)
def dequantise_packed(x: Any, *, format: str, shape: tuple[int, ...], output_dtype: int = 1) -> Any:
    if 0 in shape:
        return np.zeros(shape, dtype_of(output_dtype))
    size, decode = chosen(_FORMATS, format, "format")
    require(shape and shape[-1] % _BLOCK == 0, f"the last size of {shape} must be a multiple of {_BLOCK}")
    blocks = ops.reshape(x, math.prod(shape) // _BLOCK, size)
    return astype(ops.reshape(decode(blocks), *shape), dtype_of(output_dtype))
