"""Large batches take other paths through hashing and parsing than the few items of the recorded cases."""

import random

import numpy as np
import pytest

from asyncflow.ir import INT64, STRING
from asyncflow.ops.models.example_records import parse_examples
from asyncflow.ops.strings.hashing import siphash, text_hash


@pytest.mark.parametrize("sizes", [range(20), range(4, 8), range(8, 17), [0], [5] * 20 + [12, 70]])
def test_many_strings_hash_as_each_does_alone(sizes):
    source = random.Random(0)
    texts = [source.randbytes(source.choice(sizes)) for _ in range(400)]
    keyed = text_hash.kernel(np.array(texts, object), method="siphash", key=(-1, 2**63))
    assert keyed.tolist() == [siphash(2**64 - 1, 2**63, text) for text in texts]


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number, data):
    return bytes([number << 3 | 2]) + varint(len(data)) + data


def entry(key, kind, *pieces):
    return field(1, field(1, key) + field(2, field(kind, b"".join(field(1, piece) for piece in pieces))))


def parsed(dtype, *entries):
    records = np.array([field(1, one) for one in entries], object)
    return [x.tolist() for x in parse_examples.kernel(records, keys=(b"a",), dtypes=(dtype,), shapes=(None,))]


@pytest.mark.parametrize("count", [1, 30])
def test_integers_of_every_width(count):
    rows = [[0, 127, 128], [], [-1, 2**63 - 1, -(2**63), 2**35]] * count
    values, lengths = parsed(INT64, *(entry(b"a", 3, b"".join(map(varint, row))) for row in rows))
    assert values == [number for row in rows for number in row]
    assert lengths == [len(row) for row in rows]


@pytest.mark.parametrize("count", [1, 60])
@pytest.mark.parametrize("packed", [b"\x80", b"\x80" * 10 + b"\x01"])
def test_a_malformed_integer_does_not_run_into_the_next_record(packed, count):
    with pytest.raises(ValueError, match="not a serialised"):
        parsed(INT64, entry(b"a", 3, packed), *[entry(b"a", 3, varint(300))] * count)


def test_the_last_of_equal_keys_wins_whether_short_or_long():
    short, long, other = entry(b"a", 1, b"x"), entry(b"a", 1, b"y" * 200, b"z"), entry(b"b", 3, b"\x01")
    assert parsed(STRING, short + other + long, long + short, other) == [[b"y" * 200, b"z", b"x"], [2, 1, 0]]
