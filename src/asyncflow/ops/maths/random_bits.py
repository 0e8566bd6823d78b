"""Random bits: from the operating system, or from a key and a counter by Philox 4x32-10 (Salmon et al.)."""

import os

import numpy as np

from asyncflow.ir import INT64, Array, TensorType, Value, tensor
from asyncflow.ir.dtypes import UINT32, UINT64
from asyncflow.ops.registry import Effects, define
from asyncflow.ops.rules import require, size_of

_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_LOW = 0xFFFFFFFF


def _philox_type(key: Value, low: Value, high: Value, count: Value) -> TensorType:
    fits = key.type == low.type == high.type == TensorType((), UINT64)
    require(fits, "the key and the counter's halves must be uint64 scalars")
    return tensor([size_of(count)], UINT32)


def _philox(key: Array, low: Array, high: Array, count: Array) -> Array:
    require(count >= 0, f"a size can't be negative, as {count} is")
    lows = low + np.arange((int(count) + 3) // 4, dtype=np.uint64)
    highs = high + (lows < low).astype(np.uint64)
    a, b, c, d = lows & _LOW, lows >> 32, highs & _LOW, highs >> 32
    for done in range(_ROUNDS):
        first, second = (
            (half + done * step) & _LOW for half, step in zip((int(key), int(key) >> 32), _KEY_STEPS)
        )
        left, right = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = right >> 32 ^ b ^ first, right & _LOW, left >> 32 ^ d ^ second, left & _LOW
    return np.stack([a, b, c, d], axis=1).astype(np.uint32).ravel()[: int(count)]


# `count` words, four for each step of the 128-bit counter that starts at `(low, high)`.
philox = define("philox", _philox_type, _philox)


# Two new words at each call, for the random ops of a model that gives them no seed. It keeps no state, so no
# two loads, workers or forks repeat each other. Its effect stops calls from being merged or folded.
entropy = define(
    "entropy",
    lambda: tensor([2], INT64),
    lambda: np.frombuffer(os.urandom(16), INT64).copy(),
    effects=lambda: Effects(writes=("<entropy>",)),
)
