"""A nest gives NumPy's answers, stays inside its arrays, frees its memory, and can be stopped."""

import ctypes

import numpy as np
import pytest

import asyncflow as af
from asyncflow.backends.cpu.clusters import NestCluster, fuse
from asyncflow.passes.lower import lower
from tests.backends.cpu.native import guarded, random
from tests.frontend.numpy.comparing import assert_same, plainly


def written(a, *steps):
    a = a.copy()
    for key, value in steps:
        a[key] = value(a)
    return a


def added_at(a, index, values):
    np.add.at(a := a.copy(), index, values)
    return a


# Each is of a matrix whose sizes depend on the loop's index, a vector as long as its rows, and that index.
STEPS = {
    "reductions": lambda a, v, i: (
        a.sum(),
        a.sum(0),
        a.max(1),
        a.min(0, keepdims=True),
        (a > 0).all(1),
        v.prod(),
    ),
    "searches": lambda a, v, i: (a.argmax(0), a.argmin(1), a.argmax(), np.where(v > 1, np.nan, v).argmin()),
    "products": lambda a, v, i: (a @ v, v @ a.T, a.T @ a[:, 0], a[:, 0] @ a, v @ v, a @ a.T),
    "slices": lambda a, v, i: (
        v[::-2],
        v[-i:],
        v[i::3],
        v[i:-99:-1],
        a[:, None, -1],
        a.T[::2],
        a.reshape(-1, 1),
    ),
    "picks": lambda a, v, i: (
        v[np.arange(len(v))[::-1]],
        a[[0, -1]],
        a[:, [-1, 0]],
        a[[0, 0], [-1, 0]],
        a[a > 0],
    ),
    "division": lambda a, v, i: (
        a // v,
        a % v,
        *divmod(np.arange(len(v)) - i, 3),
        np.arange(len(v)) ** i,
        v**3,
    ),
    "joins": lambda a, v, i: (np.vstack([a, v]), np.hstack([a, a]), np.append(v[v > 0], i), np.sort(v) + 1),
    "writes": lambda a, v, i: (
        written(
            a, (np.s_[:, 1:], lambda a: a[:, :-1]), (np.s_[:, -1], lambda a: a[::-1, 0]), (0, lambda a: v)
        ),
        written(a, (np.s_[[0, -1]], lambda a: a[[-1, 0]]), (np.s_[:, ::2], lambda a: i)),
        added_at(v, np.arange(2 * len(v)) // 2, 1),
    ),
}


def looped(step):
    def function(matrix, count):
        for i in range(count):
            a = matrix[: i + 1, : 4 * i + 1]
            results = step(a, matrix[-1, : a.shape[1]], i)
        return results

    return function


def nest_of(function, *args):
    """A function of the arguments that runs natively alone, and gives None if the nest gives up."""
    graph = lower(af.function(function).trace(*args)._compiled[0].trace.graph)
    ops = [op for op in graph.ops if op.name != "constant"]
    assert any(isinstance(step, NestCluster) for step in fuse(ops, set(graph.results), 1))
    nest = NestCluster(ops, list(dict.fromkeys(graph.results)), 1)

    def run(*args, poll=lambda: None):
        given = dict(zip(graph.parameters, args))
        outputs = nest.run([given[value] for value in nest.inputs], poll)
        return outputs and [outputs[nest.outputs.index(x)] for x in graph.results if str(x.type) != "chain"]

    return run


def check_step(name, dtype):
    function, matrix = looped(STEPS[name]), random(20, 77, dtype=dtype)
    run = nest_of(function, matrix, 1)
    for count in (1, 2, 3, 20):
        for at_end in (False, True):
            assert_same(run(guarded(matrix, at_end), count), plainly(function, matrix, count))


@pytest.mark.parametrize("name", STEPS)
def test_ops_on_sizes_that_depend_on_the_index(name):
    check_step(name, "float32")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8"])
@pytest.mark.parametrize("name", STEPS)
def test_them_on_other_dtypes_and_processors(name, dtype, target):
    check_step(name, dtype)


def test_an_update_in_place_leaves_the_input_and_earlier_copies_alone():
    def function(x, count):
        x, total = x.copy(), 0.0
        for i in range(count):
            before, row = x.copy(), x[i % 3].copy()
            for j in range(i):
                x[i % 3, j:] += before[j % 3, j:] + row[j]
            total += before.sum() + row.sum()
        return x, total

    x = random(3, 9, dtype="float64")
    x.flags.writeable, before = False, x.copy()
    assert_same(nest_of(function, x, 1)(x, 7), function(x, 7))
    assert np.array_equal(x, before)


def growing(x, count, at):
    kept = x[:0]
    for i in range(count):
        kept = np.concatenate([kept[-5000:], x[i % 2 :]])
    return kept[: kept[at:].size + 1][at]


class _HeapFigures(ctypes.Structure):
    _fields_ = [(f"figure{at}", ctypes.c_size_t) for at in range(10)]


def test_it_gives_up_on_a_bad_index_and_frees_its_memory_however_it_ends():
    library = ctypes.CDLL(None)
    if not hasattr(library, "mallinfo2"):
        pytest.skip("only glibc says how much memory is in use")
    library.mallinfo2.restype = _HeapFigures

    def in_use():
        figures = library.mallinfo2()
        return figures.figure4 + figures.figure7

    def stop():
        raise KeyboardInterrupt

    x = np.arange(100_000.0)
    run = nest_of(growing, x, 1, 0)
    assert run(x, 3, 7) == [growing(x, 3, 7)]
    before = in_use()
    for _ in range(3):
        assert run(x, 3, 7) is not None and run(x, 3, 10**6) is None
        with pytest.raises(KeyboardInterrupt):
            run(x, 2**60, 0, poll=stop)
    assert in_use() - before < x.nbytes / 2
    with pytest.raises(af.OpError, match="index 1000000 is out of bounds"):
        af.function(growing)(x, 3, 10**6)


def test_a_size_that_turns_out_to_be_stretched_gives_numpys_answer():
    def function(x, count):
        for i in range(count):
            x = x[x > -9] + x[i : i + 1]
        return x

    assert_same(af.function(function)(np.arange(5.0), 3), function(np.arange(5.0), 3))
