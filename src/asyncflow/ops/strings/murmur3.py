"""MurmurHash3's 32-bit variant, which feature hashing in scikit-learn and ONNX uses."""

import struct

import numpy as np

from asyncflow.ir import STRING, Array, TensorType, Value
from asyncflow.ops.registry import define
from asyncflow.ops.rules import broadcast_rows, require
from asyncflow.ops.strings.text import array_like, items_of

_UINT32 = np.dtype(np.uint32)
_MASK = 2**32 - 1


def _rotated(word: int, left: int) -> int:
    word &= _MASK
    return (word << left | word >> 32 - left) & _MASK


def _scrambled(word: int) -> int:
    return _rotated(word * 0xCC9E2D51, 15) * 0x1B873593 & _MASK


def _hashed(data: bytes, seed: int) -> int:
    count, state = len(data) // 4, seed & _MASK
    for word in struct.unpack_from(f"<{count}I", data):
        state = _rotated(state ^ _scrambled(word), 13) * 5 + 0xE6546B64 & _MASK
    state ^= _scrambled(int.from_bytes(data[4 * count :], "little")) ^ len(data) & _MASK
    state = (state ^ state >> 16) * 0x85EBCA6B & _MASK
    state = (state ^ state >> 13) * 0xC2B2AE35 & _MASK
    return state ^ state >> 16


def _hash_type(x: Value, *, seed: int) -> TensorType:
    require(x.dtype == STRING or x.dtype.kind in "iuf", f"expected strings or numbers, not {x.type}")
    return TensorType(x.tensor.shape, _UINT32)


def _hash(x: Array, *, seed: int) -> Array:
    x = np.asarray(x)
    items = items_of(x) if x.dtype == STRING else [number.tobytes() for number in x.flat]
    return array_like(x, (_hashed(item, seed) for item in items), _UINT32)


# Hashes each string, or the bytes of each number.
murmur3 = define("murmur3", _hash_type, _hash, rows=broadcast_rows)
