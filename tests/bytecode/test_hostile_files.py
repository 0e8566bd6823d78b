"""Seeded mutations. Each gives a program that saves again, or one of the two errors."""

import copy
import random
import subprocess
import sys

import msgpack
import pytest

import asyncflow as af
from asyncflow import bytecode
from asyncflow.bytecode import container
from asyncflow.ir.text.tokens import Tokens
from tests.bytecode.programs import EVERYTHING, HOME, everything, opened, sealed

SECTIONS, DATA = opened(bytecode.encode(everything()))
TOKENS = Tokens(EVERYTHING).all

FIELDS = [
    None, True, 0, 1, 2, 3, -1, 64, 2**31, 2**63, 2**64 - 1, 0.5, float("nan"), "", "chain", "tensor",
    "dict", b"", [], [[]], {}, {"a": 1}, {b"a": 1}, ["leaf"], ["chain"], [0, 0], [2**62, 0], ["x"] * 40,
    msgpack.Timestamp(0),
    *(msgpack.ExtType(code, bytes([index, 0, 0, 0])) for code in range(6) for index in (0, 1, 200)),
]  # fmt: skip
WORDS = [
    "9" * 5000, "-1", "1e999", "18446744073709551615", "(" * 2000, "sequence<" * 2000, '"',
    '"\\U99999999"', '"\\ud800"', "\0", "é", 'b"\\u0100"', "%", "@", "#", "$", '@"\\q"',
    "nan:0x7ff0000000000001", "string[0, 9223372036854775807]()", 'int8[1](base64 "=")',
    "complex64[1]((1, 2, 3))", "int4[](9)", "int8[4611686018427387904, 0, 4]()", "keyword",
]  # fmt: skip


def slots(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from slots(value[key])


def with_a_changed_field(chance):
    sections = copy.deepcopy(SECTIONS)
    places = list(slots(sections))
    (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
    if chance.random() < 0.15:
        del parent[key]
    else:
        parent[key] = chance.choice(FIELDS) if chance.random() < 0.7 else copy.deepcopy(other[other_key])
    return bytecode.decode(sealed(sections, DATA))


def with_changed_bytes(chance):
    parts = {name: bytearray(container.pack(content)) for name, content in SECTIONS.items()}
    data = bytearray(DATA)
    for _ in range(chance.randint(1, 3)):
        (part,) = chance.choices([*parts.values(), data], [*map(len, parts.values()), 100])
        part[chance.randrange(len(part))] = chance.randrange(256)
    return bytecode.decode(sealed({name: bytes(part) for name, part in parts.items()}, data))


def with_changed_words(chance):
    tokens = list(TOKENS)
    at = chance.randrange(len(tokens))
    replaced = chance.choice([0, 1, 1, 1, 2, len(tokens)])
    tokens[at : at + replaced] = chance.choices(chance.choice([TOKENS, WORDS]), k=chance.choice([0, 1, 1]))
    return bytecode.from_text(" ".join(tokens))


@pytest.mark.parametrize("count", [600, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("load", [with_a_changed_field, with_changed_bytes, with_changed_words])
def test_a_mutated_file_is_refused_or_is_a_sound_program(load, count):
    loaded = 0
    for seed in range(count):
        try:
            program = load(random.Random(seed))
        except (af.FormatError, af.UnsupportedError):
            continue
        loaded += 1
        again = bytecode.from_text(bytecode.to_text(bytecode.decode(bytecode.encode(program))))
        assert bytecode.fingerprint(again) == bytecode.fingerprint(program), f"seed {seed}"
    assert 0 < loaded < count


@pytest.mark.skipif(sys.platform != "linux", reason="it caps memory the way Linux does")
@pytest.mark.parametrize("tries", [40, pytest.param(2000, marks=pytest.mark.slow)])
def test_no_type_rule_hangs_or_allocates_by_a_number_in_the_file(tries):
    command = [sys.executable, "-m", "tests.bytecode.hostile_ops", str(tries)]
    assert subprocess.check_output(command, cwd=HOME.parent, text=True) == ""
