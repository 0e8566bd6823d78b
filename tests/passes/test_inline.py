import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ir import TensorType
from asyncflow.ops.builder import Builder
from asyncflow.passes.lower import lower


def lowered(function, *specs):
    return lower(signature_of(af.function(function).trace(*specs)).traces[0].graph)


def names(graph):
    return [op.name for op in graph.ops if op.name != "constant"]


def test_calls_are_inlined_constants_folded_and_repeats_merged():
    scaled = af.function(lambda x, k: np.sin(x) * np.sqrt(k))
    graph = lowered(lambda x: scaled(x, 4.0) + scaled(x, 4.0), af.Spec(["n"], "float64"))
    assert names(graph) == ["sin", "multiply", "add"]


def test_zeros_of_different_sign_are_not_merged():
    positive, negative = af.function(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)))(np.ones(()))
    assert (positive, negative) == (np.inf, -np.inf)


def test_a_large_broadcast_stays_an_op():
    assert names(lowered(lambda: ops.broadcast_to(af.constant(1.0), 1000, 1000))) == ["broadcast_to"]


def test_only_a_resource_that_is_written_gets_a_chain():
    read_only, written = af.Variable(1), af.Variable(1)
    graph = lowered(lambda: (written.assign(read_only.read()), written.read()))
    assert [(op.name, len(op.waits)) for op in graph.ops if op.name != "join"] == [
        ("variable_read", 0),
        ("variable_assign", 0),
        ("variable_read", 1),
    ]
    assert len(graph.results) == 3


def test_a_function_that_would_inline_without_end_is_refused():
    graph = None
    for _ in range(40):
        builder = Builder("twice")
        x = builder.parameter(TensorType((), np.dtype(float)))
        for _ in range(2 if graph else 0):
            x = builder.add(ops.call, [x], {"function": graph}).result
        graph = builder.finish([x])
    with pytest.raises(af.UnsupportedError, match="once its calls are inlined"):
        lower(graph)
