"""The checksum of TensorFlow's checkpoints, in NumPy.

A CRC is linear, so many words can advance side by side: lane i takes every `_LANES`-th word from i, and the
lanes are then folded together by halves.
"""

from functools import cache

import numpy as np

from asyncflow.ir import Array

_POLYNOMIAL = 0x82F63B78
_LANES = 1 << 14


def masked_crc32c(data: bytes) -> int:
    """The checksum as it is stored: rotated and offset, so that data may hold checksums of its own."""
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def crc32c(data: bytes) -> int:
    count = len(data) // 4
    state = _over_words(np.frombuffer(data, "<u4", count)) if count else 0xFFFFFFFF
    for byte in data[4 * count :]:
        state = int(_after_bits(np.uint32(state ^ byte), 8))
    return state ^ 0xFFFFFFFF


def _over_words(words: Array) -> int:
    width = min(_LANES, 1 << (len(words) - 1).bit_length())
    # Zeros in front change nothing. The initial state is the same as inverting the first word.
    head = (len(words) - 1) % width + 1
    lanes = np.concatenate([np.zeros(width - head, np.uint32), ~words[:1], words[1:head]])
    for row in words[head:].reshape(-1, width):
        lanes = _after_words(lanes, width) ^ row
    while width > 1:
        width //= 2
        lanes = _after_words(lanes[:width], width) ^ lanes[width:]
    return int(_after_words(lanes, 1)[0])


def _after_bits(states: Array | np.uint32, count: int) -> Array:
    for _ in range(count):
        states = (states >> 1) ^ (states & 1) * np.uint32(_POLYNOMIAL)
    return np.asarray(states)


def _after_words(states: Array, count: int) -> Array:
    """The states after `count` zero words, a power of two."""
    table, parts = _table(count), states.astype("<u4", copy=False).view(np.uint8).reshape(-1, 4)
    result: Array = table[0].take(parts[:, 0])
    for place in (1, 2, 3):
        result ^= table[place].take(parts[:, place])
    return result


@cache
def _table(count: int) -> Array:
    """What each byte of a state, in each of its four places, becomes after `count` zero words."""
    if count > 1:
        return _after_words(_table(count // 2).ravel(), count // 2).reshape(4, 256)
    return _after_bits(np.arange(256, dtype=np.uint32) << np.array([[0], [8], [16], [24]], np.uint32), 32)
