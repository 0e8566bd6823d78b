"""Mutations that keep a file well formed, and make one of its numbers huge. Changing bytes seldom does."""

import re

import numpy as np
from google.protobuf.message import DecodeError

HUGE = (2**12, 2**16, 2**20, 2**26, 2**31 - 1, 2**40, 2**62, -(2**31))
# Where tensors hold their elements as bytes.
PACKED = ("raw_data", "tensor_content")


def in_text(data, chance):
    numbers = list(re.finditer(rb"(?<![\w%#])\d+", data))
    if not numbers:
        return data
    number = chance.choice(numbers)
    return data[: number.start()] + b"%d" % chance.choice(HUGE) + data[number.end() :]


def in_words(data, chance):
    """Replaces an aligned 32-bit word that holds a small number."""
    words = np.frombuffer(data, "<i4", len(data) // 4).copy()
    small = np.flatnonzero((words > 0) & (words < 64))
    if len(small):
        words[chance.choice(small)] = min(chance.choice(HUGE), 2**31 - 1)
    return words.tobytes() + data[words.nbytes :]


def in_message(kind, start=0):
    """For a protocol buffer that begins at `start`."""

    def inflate(data, chance):
        try:
            message = kind.FromString(data[start:])
        except DecodeError:
            return data
        if places := list(_places(message)):
            owner, field = chance.choice(places)
            value, number = getattr(owner, field.name), chance.choice(HUGE)
            number = number if field.type == field.TYPE_INT64 else min(number, 2**31 - 1)
            if isinstance(value, bytes):
                setattr(owner, field.name, in_words(value, chance))
            elif isinstance(value, int):
                setattr(owner, field.name, number)
            else:
                value[chance.randrange(len(value))] = number
        return data[:start] + message.SerializeToString()

    return inflate


def _places(message):
    for field, value in message.ListFields():
        if field.type in (field.TYPE_INT32, field.TYPE_INT64) or field.name in PACKED:
            yield message, field
        elif field.message_type is None:
            continue
        elif field.message_type.GetOptions().map_entry:
            for key in sorted(value):
                yield from _places(value[key]) if hasattr(value[key], "ListFields") else ()
        else:
            for item in [value] if hasattr(value, "ListFields") else value:
                yield from _places(item)
