"""A brief seeded run of what `python -m tests.fuzzing` does at length, and the inputs that it has found."""

import random
from pathlib import Path

import numpy as np
import pytest

import asyncflow as af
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
    for _ in range(10):
        reader.exercise(reader.inflated(seed, chance), tmp_path)


def test_an_error_for_want_of_memory_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncflow.importers.mlir.entries_of", lambda library: np.empty(2**60, np.uint8))
    with pytest.raises(af.UnsupportedError, match="enough memory"):
        READERS["mlir"].exercise(b"", tmp_path)


@pytest.mark.parametrize("file", FOUND, ids=lambda file: f"{file.parent.name}/{file.name}")
def test_an_input_that_the_fuzzer_found_is_refused(file, tmp_path):
    assert not READERS[file.parent.name].exercise(file.read_bytes(), tmp_path)
