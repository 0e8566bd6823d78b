"""64-bit hashes of strings. Models store what they return, so each must stay exact to the bit."""

import struct
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import numpy as np

from asyncflow.ir import Array, TensorType, Value
from asyncflow.ops.registry import define
from asyncflow.ops.rules import broadcast_rows, require
from asyncflow.ops.strings.text import array_like, items_of, text_type

Method = Literal["farmhash", "murmur", "siphash"]
Pair = tuple[int, int]
# An int, or an array of uint64.
Word = Any

UINT64 = np.dtype(np.uint64)
_MASK = 2**64 - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
MURMUR_MULTIPLIER = 0xC6A4A7935BD1E995
# By a string's size, the width of the two words that FarmHash reads of it; or 0 if it works another way.
_SIZE_CLASSES = np.array([0] * 4 + [4] * 4 + [8] * 9 + [0])
_MANY = 32  # Fewer strings are hashed sooner one by one.


def _words(data: bytes, start: int, count: int) -> tuple[int, ...]:
    return struct.unpack_from(f"<{count}Q", data, start)


def _rotated(word: Word, right: int) -> Word:
    word = word & _MASK
    return (word >> right | word << 64 - right) & _MASK


def _shift_mixed(word: int) -> int:
    word &= _MASK
    return word ^ word >> 47


def _mixed(u: int, v: int, multiplier: int) -> int:
    # Every short string comes this way, so it makes no calls.
    a = (u ^ v) * multiplier & _MASK
    b = (v ^ a ^ a >> 47) * multiplier & _MASK
    return (b ^ b >> 47) * multiplier & _MASK


def farmhash(data: bytes) -> int:
    """FarmHash's Fingerprint64. Sums and products are cut to 64 bits only where high bits would move down."""
    size = len(data)
    multiplier = _K2 + 2 * size
    if size == 0:
        return _K2
    if size < 4:
        low, high = data[0] + (data[size >> 1] << 8), size + (data[-1] << 2)
        return _shift_mixed(low * _K2 ^ high * _K0) * _K2 & _MASK
    if size < 8:
        whole = int.from_bytes(data, "little")
        return _mixed(size + ((whole & 0xFFFFFFFF) << 3), whole >> 8 * size - 32, multiplier)
    if size <= 16:
        a, b = int.from_bytes(data[:8], "little") + _K2, int.from_bytes(data[-8:], "little")
        return _mixed(_rotated(b, 37) * multiplier + a, (_rotated(a, 25) + b) * multiplier, multiplier)
    if size > 64:
        return _farmhash_long(data)
    (a, b), (d, c) = _words(data, 0, 2), _words(data, size - 16, 2)
    a, c, d = a * (_K1 if size <= 32 else _K2), c * multiplier, d * _K2
    y = _rotated(a + b, 43) + _rotated(c, 30) + d
    z = _mixed(y, a + _rotated(b + _K2, 18) + c, multiplier)
    if size <= 32:
        return z
    (e, f), (g, h) = _words(data, 16, 2), _words(data, size - 32, 2)
    e, g, h = e * multiplier, (y + g) * multiplier, (z + h) * multiplier
    return _mixed(_rotated(e + f, 43) + _rotated(g, 30) + h, e + _rotated(f + a, 18) + g, multiplier)


def _seeded(words: tuple[int, ...], a: int, b: int) -> Pair:
    start = a + words[0]
    total = start + words[1] + words[2]
    return (total + words[3]) & _MASK, (
        _rotated(b + start + words[3], 21) + _rotated(total, 44) + start
    ) & _MASK


def _farmhash_long(data: bytes) -> int:
    """Blocks of 64 bytes. The last overlaps the one before, and is mixed in harder."""
    seed, size = 81, len(data)
    x, y = seed * _K2 + _words(data, 0, 1)[0], seed * _K1 + 113
    z = _shift_mixed(y * _K2 + 113) * _K2
    v = w = (0, 0)
    multiplier, weight = _K1, 1
    for start in (*range(0, size - 64, 64), None):
        if start is None:
            start, multiplier, weight = size - 64, _K1 + ((z & 0xFF) << 1), 9
            tail = w[0] + (size - 1) % 64
            v, w = (v[0] + tail, v[1]), (v[0] + 2 * tail, w[1])
        block = _words(data, start, 8)
        x = _rotated(x + y + v[0] + block[1], 37) * multiplier ^ w[1] * weight
        y = _rotated(y + v[1] + block[6], 42) * multiplier + v[0] * weight + block[5]
        z = _rotated(z + w[0], 33) * multiplier
        v, w = _seeded(block[:4], v[1] * multiplier, x + w[0]), _seeded(block[4:], z + w[1], y + block[2])
        x, z = z, x
    low = _mixed(v[0], w[0], multiplier) + _shift_mixed(y) * _K0 + z
    return _mixed(low, _mixed(v[1], w[1], multiplier) + x, multiplier)


def _farmhash_many(texts: list[bytes]) -> Array:
    """The same for many strings at once. NumPy takes those of 4 to 16 bytes, as most ids and words are."""
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    joined, ends = b"".join([*texts, bytes(8)]), sizes.cumsum()
    # A word starts at every byte.
    words = np.ndarray(len(joined) - 7, "<u8", joined, strides=(1,))
    hashes, classes = np.empty(len(texts), UINT64), _SIZE_CLASSES.take(sizes, mode="clip")
    for width, count in enumerate(np.bincount(classes).tolist()):
        if not count:
            continue
        chosen = (classes == width).nonzero()[0]
        if not width or count < _MANY:
            hashes[chosen] = [farmhash(texts[at]) for at in chosen.tolist()]
            continue
        size, end = sizes[chosen], ends[chosen]
        first, last, size = words[end - size], words[end - width], size.view(UINT64)
        multiplier = size + size + np.uint64(_K2)
        if width == 4:
            u, v = size + ((first & 0xFFFFFFFF) << 3), last & 0xFFFFFFFF
        else:
            first += np.uint64(_K2)
            u = (last >> 37 | last << 27) * multiplier + first
            v = ((first >> 25 | first << 39) + last) * multiplier
        a = (u ^ v) * multiplier
        b = (v ^ a ^ a >> 47) * multiplier
        hashes[chosen] = (b ^ b >> 47) * multiplier
    return hashes


def murmur(seed: int, data: bytes) -> int:
    """MurmurHash64A."""
    whole = len(data) // 8
    state = seed ^ len(data) * MURMUR_MULTIPLIER
    for word in _words(data, 0, whole):
        state = (
            state ^ _shift_mixed(word * MURMUR_MULTIPLIER) * MURMUR_MULTIPLIER
        ) * MURMUR_MULTIPLIER & _MASK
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
    "farmhash": (farmhash, 0),
    "murmur": (murmur, 1),
    "siphash": (siphash, 2),
}
_IN_BULK: dict[Method, Callable[..., Array]] = {"farmhash": _farmhash_many, "siphash": _siphash_many}


def _hash_type(x: Value, *, method: Method, key: tuple[int, ...]) -> TensorType:
    require(len(key) == _METHODS[method][1], f"{method} takes a key of {_METHODS[method][1]} numbers")
    return text_type(x, UINT64)


def _hash(x: Array, *, method: Method, key: tuple[int, ...]) -> Array:
    words = [word & _MASK for word in key]
    if method in _IN_BULK and not isinstance(x, bytes) and x.size >= 2 * _MANY:
        return _IN_BULK[method](*words, items_of(x)).reshape(x.shape)
    function = _METHODS[method][0]
    return array_like(x, map(partial(function, *words) if key else function, items_of(x)), UINT64)


text_hash = define("text_hash", _hash_type, _hash, rows=broadcast_rows)
