"""What version 1 stored must still open, and mean the same."""

import enum
import re

import numpy as np
import pytest

import asyncflow as af
from asyncflow import bytecode
from tests.bytecode.programs import HOME
from tests.importers.onnx.test_recorded import assert_replays
from tests.importers.tensorflow.recorded import IMPORTERS, Recorded

MODELS = sorted((HOME / "v1" / "models").iterdir())


@pytest.mark.parametrize("file", MODELS, ids=lambda file: file.name)
def test_a_saved_model_gives_the_answers_of_its_own_runtime(file):
    (case,) = IMPORTERS.glob(f"*/corpus/{file.name.partition('.')[0]}")
    module = af.load(file, jit=False)
    if case.is_relative_to(IMPORTERS / "onnx"):
        assert_replays(module, case)
    else:
        Recorded(case).replay(module)


def attributes_by_op(table):
    rows = re.findall(r"^\| `(\w+)` \| .*? \| (.*?) \|[^|]*\|$", table.read_text("utf-8"), re.MULTILINE)
    return {op: dict(re.findall(r"(\[?\w+): ([^`]*)", attributes)) for op, attributes in rows}


def test_every_op_keeps_its_attributes_and_needs_no_new_one():
    frozen, current = attributes_by_op(HOME / "v1" / "ops.md"), attributes_by_op(HOME / "ops.md")
    assert frozen["call"] == {"function": "function"}
    for op, attributes in frozen.items():
        assert attributes.items() <= current[op].items(), op
        assert all(name.startswith("[") for name in current[op].keys() - attributes.keys()), op


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def test_a_frozen_trace_keeps_to_the_order_and_the_member_that_it_was_made_for():
    weighted = af.load(HOME / "v1" / "expects.afb")["main"]
    a, b = np.array([1.0, 2.0]), np.array([3.0, 4.0])
    assert weighted({"a": a, "b": b}, Level.HIGH).tolist() == [42, 86]
    for arguments in (({"b": b, "a": a}, Level.HIGH), ({"a": a, "b": b}, Level.LOW)):
        with pytest.raises(af.SignatureError):
            weighted(*arguments)


def test_every_op_that_is_newer_than_the_first_table_is_in_a_frozen_file():
    newer = attributes_by_op(HOME / "ops.md").keys() - attributes_by_op(HOME / "v1" / "ops.md").keys()
    graphs = [graph for file in (HOME / "v1").rglob("*.afb") for graph in bytecode.read(file).graphs()]
    assert newer - {op.name for graph in graphs for op in graph.ops} == set()
