"""MurmurHash3's 32-bit variant, which feature hashing in scikit-learn and ONNX uses."""

import mmh3
import numpy as np

from asyncflow.ir import STRING, Array, TensorType, Value
from asyncflow.ops.registry import define
from asyncflow.ops.rules import broadcast_rows, require
from asyncflow.ops.strings.text import array_like, items_of

_UINT32 = np.dtype(np.uint32)


def _hash_type(x: Value, *, seed: int) -> TensorType:
    require(x.dtype == STRING or x.dtype.kind in "iuf", f"expected strings or numbers, not {x.type}")
    return TensorType(x.tensor.shape, _UINT32)


def _hash(x: Array, *, seed: int) -> Array:
    x = np.asarray(x)
    items = items_of(x) if x.dtype == STRING else [number.tobytes() for number in x.flat]
    return array_like(x, (mmh3.hash(item, seed % 2**32, signed=False) for item in items), _UINT32)


# Hashes each string, or the bytes of each number.
murmur3 = define("murmur3", _hash_type, _hash, rows=broadcast_rows)
