"""Everyday NumPy becomes few ops, with sizes that stay exact."""

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import traces_of


def graph_of(function):
    return traces_of(af.function(function, jit=False).trace(af.Spec(["n", "m"], "float32")))[0].graph


@pytest.mark.parametrize(
    ("function", "names", "shape"),
    [
        (lambda x: x**2, "multiply", "n, m"),
        (lambda x: x.mean(1), "reduce_sum cast divide", "n"),
        (lambda x: np.einsum("ij,kj->ik", x, x), "transpose matmul", "n, n"),
        (lambda x: x.dot(x.T), "transpose matmul", "n, n"),
        (lambda x: np.clip(x, 0, 1), "maximum minimum", "n, m"),
        (lambda x: x[:, 1:] - x[:, :-1], "slice slice subtract", "n, relu(m-1)"),
        (lambda x: np.pad(x, 1), "pad", "n+2, m+2"),
        (lambda x: np.zeros((len(x), 3), x.dtype), "broadcast_to", "n, 3"),
    ],
)
def test_the_ops_and_sizes_of(function, names, shape):
    graph = graph_of(function)
    assert [op.name for op in graph.ops if op.name not in ("constant", "dim")] == names.split()
    assert str(graph.results[0].type) == f"float32[{shape}]"


def test_assigning_a_number_through_a_mask_has_no_size_that_depends_on_values():
    def f(x):
        y = x * 2
        y[y < 0] = 0
        return y

    assert {op.name for op in graph_of(f).ops} == {"constant", "multiply", "less", "where"}


def test_a_large_buffer_of_zeros_is_not_stored():
    def f(x):
        buffer = np.zeros((1000, 1000))
        buffer[0, 0] = x.sum()
        return buffer

    assert max(op.result.constant.size for op in graph_of(f).ops if op.name == "constant") == 1
