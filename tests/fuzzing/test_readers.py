"""A brief seeded run of what `python -m tests.fuzzing` does at length, and the inputs that it has found."""

import random
from pathlib import Path

import pytest

from tests.fuzzing.readers import READERS

FOUND = sorted((Path(__file__).parent / "found").glob("*/*"))


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        length = chance.choice([1, 1, 1, 4, 16])
        data[at : at + length] = chance.choice(
            [chance.randbytes(length), data[other : other + length], b"\xff"]
        )
    return bytes(data)


@pytest.mark.parametrize("name", READERS)
def test_a_damaged_model_gives_an_error_or_a_result(name, tmp_path):
    reader, chance = READERS[name], random.Random(name)
    seed = min(reader.seeds(), key=len)
    assert reader.exercise(seed, tmp_path)
    loaded = [reader.exercise(mutated(seed, chance), tmp_path) for _ in range(40)]
    assert not all(loaded)


@pytest.mark.parametrize("file", FOUND, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_an_input_that_the_fuzzer_found_is_refused(file, tmp_path):
    assert not READERS[file.parent.name].exercise(file.read_bytes(), tmp_path)
