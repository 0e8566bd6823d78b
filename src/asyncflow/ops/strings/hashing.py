"""Hashes of strings. Models store what they return, so each must stay exact to the bit."""

import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import farmhash
import mmh3
import numpy as np

from asyncflow.ir import STRING, Array, TensorType, Value
from asyncflow.ir.dtypes import UINT32, UINT64
from asyncflow.ops.registry import define
from asyncflow.ops.rules import broadcast_rows, require
from asyncflow.ops.strings.text import array_like, items_of, text_type

Method = Literal["farmhash", "murmur", "siphash"]
# An int, or an array of uint64.
Word = Any

_MASK = 2**64 - 1
MURMUR_MULTIPLIER = 0xC6A4A7935BD1E995
_MANY = 32  # Fewer strings are hashed sooner one by one.


def _words(data: bytes, start: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}Q", data, start)


def _rotated(word: Word, right: int) -> Word:
    word = word & _MASK
    return (word >> right | word << 64 - right) & _MASK


def _shift_mixed(word: int) -> int:
    word &= _MASK
    return word ^ word >> 47


def murmur(seed: int, data: bytes) -> int:
    """MurmurHash64A."""
    whole = len(data) // 8
    state = seed ^ len(data) * MURMUR_MULTIPLIER
    for word in _words(data, 0, whole):
        state ^= _shift_mixed(word * MURMUR_MULTIPLIER) * MURMUR_MULTIPLIER
        state = state * MURMUR_MULTIPLIER & _MASK
    if len(data) % 8:
        state = (state ^ int.from_bytes(data[8 * whole :], "little")) * MURMUR_MULTIPLIER
    return _shift_mixed(_shift_mixed(state) * MURMUR_MULTIPLIER)


def _sip_rounds(count: int, a: Word, b: Word, c: Word, d: Word) -> tuple[Word, Word, Word, Word]:
    for _ in range(count):
        a, c = (a + b) & _MASK, (c + d) & _MASK
        b, d = _rotated(b, 64 - 13) ^ a, _rotated(d, 64 - 16) ^ c
        a, c = (_rotated(a, 32) + d) & _MASK, (c + b) & _MASK
        b, d = _rotated(b, 64 - 17) ^ c, _rotated(d, 64 - 21) ^ a
        c = _rotated(c, 32)
    return a, b, c, d


def _sip_padded(data: bytes) -> bytes:
    return data + bytes(7 - len(data) % 8) + bytes([len(data) & 0xFF])


def _sip_words(first: Word, second: Word, words: Iterable[Word]) -> Word:
    constants = struct.unpack(">4Q", b"somepseudorandomlygeneratedbytes")
    a, b, c, d = (constant ^ key for constant, key in zip(constants, (first, second) * 2))
    for word in words:
        a, b, c, d = _sip_rounds(2, a, b, c, d ^ word)
        a ^= word
    a, b, c, d = _sip_rounds(4, a, b, c ^ 0xFF, d)
    return a ^ b ^ c ^ d


def siphash(first: int, second: int, data: bytes) -> int:
    """SipHash-2-4, with a key of two words."""
    return int(_sip_words(first, second, _words(_sip_padded(data), 0, len(data) // 8 + 1)))


def _siphash_many(first: int, second: int, texts: list[bytes]) -> Array:
    """The same for many strings. NumPy takes those with an equal number of words together."""
    counts = np.fromiter(map(len, texts), np.int64, len(texts)) // 8 + 1
    hashes = np.empty(len(texts), UINT64)
    for count in np.unique(counts).tolist():
        chosen = (counts == count).nonzero()[0]
        own = [texts[at] for at in chosen.tolist()]
        if len(own) < _MANY:
            hashes[chosen] = [siphash(first, second, text) for text in own]
        else:
            words = np.frombuffer(b"".join(map(_sip_padded, own)), "<u8").reshape(-1, count)
            hashes[chosen] = _sip_words(np.full(1, first, UINT64), np.full(1, second, UINT64), words.T)
    return hashes


# Each function, and the number of words in its key.
_METHODS: dict[Method, tuple[Callable[..., int], int]] = {
    # As pyfarmhash spells it, or cityhash. Each installs this module, on platforms of its own.
    "farmhash": (getattr(farmhash, "fingerprint64", None) or farmhash.Fingerprint64, 0),
    "murmur": (murmur, 1),
    "siphash": (siphash, 2),
}


def _hash_type(x: Value, *, method: Method, key: tuple[int, ...]) -> TensorType:
    require(len(key) == _METHODS[method][1], f"{method} takes a key of {_METHODS[method][1]} numbers")
    return text_type(x, UINT64)


def _hash(x: Array, *, method: Method, key: tuple[int, ...]) -> Array:
    words = [word & _MASK for word in key]
    if method == "siphash" and not isinstance(x, bytes) and x.size >= 2 * _MANY:
        return _siphash_many(words[0], words[1], items_of(x)).reshape(x.shape)
    function = _METHODS[method][0]
    return array_like(x, map(partial(function, *words) if key else function, items_of(x)), UINT64)


text_hash = define("text_hash", _hash_type, _hash, rows=broadcast_rows)


def _murmur3_type(x: Value, *, seed: int) -> TensorType:
    require(x.dtype == STRING or x.dtype.kind in "iuf", f"expected strings or numbers, not {x.type}")
    return TensorType(x.tensor.shape, UINT32)


def _murmur3(x: Array, *, seed: int) -> Array:
    x = np.asarray(x)
    items = items_of(x) if x.dtype == STRING else [number.tobytes() for number in x.flat]
    return array_like(x, (mmh3.hash(item, seed % 2**32, signed=False) for item in items), UINT32)


# MurmurHash3's 32 bits, which feature hashing in scikit-learn and ONNX uses: of each string, or of the bytes
# of each number.
murmur3 = define("murmur3", _murmur3_type, _murmur3, rows=broadcast_rows)
