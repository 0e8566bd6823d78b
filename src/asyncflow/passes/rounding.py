"""Rounds constant weights to 16, 8 or 4 bits each, in the form that `ops.arrays.narrow` describes."""

import math
from typing import NamedTuple

import numpy as np

from asyncflow.ir import Array, DType
from asyncflow.ir.dtypes import BFLOAT16, FLOAT32, UINT8, UINT32
from asyncflow.ops.arrays.narrow import STRIP, Weights, in_strips

NIBBLE_BLOCK = 32
# Each block of a row of activations has its own scale, so that an outlier coarsens only its neighbours.
_BLOCKS = (128, 96, 64, 48, 32, 16)
# Columns are rounded this many elements at a time, which stay in the cache.
_CHUNK = 2**16
_REFITS = 2
_LEAST_GAIN = 2.0**-8


def block_for(depth: int, bits: int) -> int:
    """The longest that adds little padding."""
    if bits == 4:
        return NIBBLE_BLOCK
    return next((block for block in _BLOCKS if -depth % block <= depth // 32), _BLOCKS[-1])


def fits_integers(array: Array) -> bool:
    """Integers can't stand for an infinity or a NaN, and a scale must leave room for a gain."""
    return all(abs(float(extreme)) <= 2.0**126 * _LEAST_GAIN for extreme in (array.min(), array.max()))


def is_worth_narrowing(shape: tuple[int, ...], bits: int) -> bool:
    """Whether the weights would take less room than in float32, once they are padded."""
    depth, columns = shape[-2:]
    padded = (depth + -depth % block_for(depth, bits)) * (columns + -columns % STRIP)
    return 0 not in shape and padded * max(bits, 8) < depth * columns * 32


class Rounded(NamedTuple):
    """Weights; and perhaps a gain for each place in their depth, by which their input is multiplied first."""

    weights: Weights
    gains: Array | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weights.shape

    @property
    def dtype(self) -> DType:
        return FLOAT32

    def widened(self) -> Array:
        return self.weights.widened() if self.gains is None else self.weights.widened() * self.gains[:, None]


def evened_out(array: Array, bits: int) -> Rounded:
    """Rounds weights once every input's have been brought to the same size.

    Trained models give their largest inputs their smallest weights, which plain rounding would blur the most.
    """
    squares, step = np.zeros(array.shape[-2]), max(_CHUNK * array.shape[-1] // array.size, STRIP)
    for first in range(0, array.shape[-1], step):
        own = np.square(array[..., first : first + step], dtype=np.float64)
        own = own.reshape(-1, *own.shape[-2:]).sum(0)
        squares += own @ (1 / np.maximum(own.mean(0), np.finfo(np.float64).tiny))
    gains = np.sqrt(squares / (squares.max() or 1)).clip(_LEAST_GAIN).astype(FLOAT32)
    return Rounded(rounded_weights(array, bits, gains), gains)


def rounded_weights(array: Array, bits: int, gains: Array | None = None) -> Weights:
    """`array` is `[*window, depth, columns]`. Unless `bits` is 16, it must suit `fits_integers`."""
    depth, columns = array.shape[-2:]
    block, taps = block_for(depth, bits), math.prod(array.shape[:-2])
    padded, wholes = depth + -depth % block, list[Array]()
    step = STRIP * max(_CHUNK // (STRIP * taps * padded), 1)
    for first in range(0, columns, step):
        own = array[..., first : first + step].reshape(taps, depth, -1)
        chunk = np.zeros((taps, padded, own.shape[-1]), FLOAT32)
        chunk[:, :depth] = own if gains is None else own / gains[:, None]
        with np.errstate(all="ignore"):
            codes, *tables = _ROUNDERS[bits](chunk.reshape(taps * padded, -1))
        parts = [in_strips(part.T) for part in (_words(codes, bits), *tables)]
        wholes = wholes or [np.empty((-(-columns // STRIP), *part.shape[1:]), part.dtype) for part in parts]
        for whole, part in zip(wholes, parts):
            whole[first // STRIP :][: len(part)] = part
    for whole in wholes:
        whole.flags.writeable = False
    return Weights(wholes[0], tuple(wholes[1:]), array.shape, bits, block)


def _words(codes: Array, bits: int) -> Array:
    count = 32 // bits
    words = codes[::count].astype(UINT32)
    for at in range(1, count):
        words |= codes[at::count].astype(UINT32) << at * bits
    return words


def _to_bfloat16(matrix: Array) -> list[Array]:
    return [matrix.astype(BFLOAT16).view(np.uint16)]


def to_bytes(matrix: Array) -> list[Array]:
    """Codes about 128, and a scale for each column."""
    scales = np.abs(matrix).max(0, keepdims=True) / 127
    return [_codes(matrix, scales, np.float32(128), 255).astype(UINT8), scales]


def _to_nibbles(matrix: Array) -> list[Array]:
    """Each block's levels start evenly spread over its range. Then they are fitted to it by least squares,
    and the codes chosen again.
    """
    blocks = matrix.reshape(-1, NIBBLE_BLOCK, matrix.shape[-1])
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    scales, mean = high / 15 - low / 15, blocks.mean(1, keepdims=True)
    zeros = _ratio(-low, scales)
    for _ in range(_REFITS):
        codes = _codes(blocks, scales, zeros, 15)
        middle = codes.mean(1, keepdims=True)
        codes -= middle
        slope = _ratio(*(np.einsum("bkc,bkc->bc", codes, other)[:, None] for other in (blocks, codes)))
        zero = middle - _ratio(mean, slope)
        # A zero far outside the codes would lose its digits in bfloat16.
        fits = (slope > 0) & (slope < np.inf) & (abs(zero) < 32)
        scales, zeros = np.where(fits, slope, scales), np.where(fits, zero, zeros)
    scales, zeros = scales.astype(BFLOAT16), zeros.astype(BFLOAT16)
    codes = _codes(blocks, scales.astype(FLOAT32), zeros.astype(FLOAT32), 15)
    return [codes.astype(UINT8).reshape(matrix.shape), scales[:, 0], zeros[:, 0]]


def _ratio(above: Array, below: Array) -> Array:
    return np.where(below > 0, above / below, 0)


def _codes(values: Array, scales: Array, zeros: Array | np.floating, highest: int) -> Array:
    codes = values / np.where(scales > 0, scales, np.inf)
    codes += zeros
    clipped: Array = np.clip(np.rint(codes, out=codes), 0, highest, out=codes)
    return clipped


_ROUNDERS = {16: _to_bfloat16, 8: to_bytes, 4: _to_nibbles}
