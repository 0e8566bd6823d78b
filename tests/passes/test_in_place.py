"""Updates of a loop's state and of variables: NumPy's answers, with no copy of the whole array."""

import threading
from unittest import mock

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.backends.cpu.clusters import Cluster
from asyncflow.ops.flow import ownership
from tests.allocations import peak_bytes
from tests.backends.cpu.native import Native, guarded, random, spec, spec_of

WRITES = [
    "x[i] = i",
    "x[:, i] = x[:, 0] + 1",
    "x[..., i] += 2",
    "x[i, 2:5] = x[0, 1:4]",
    "x[i, :, i] = x[i - 1, :, i] * 2",
    "x[1:3] = x[:2]",
    "x[i, 1:, 1:] = x[0, 0, 0]",
    "x[np.stack([i, 0, i]), 1] = x[:3, 2]",
    "old = x[i].sum(); x[i] = 0; x[0, 0, 0] += old",
    "x[1] = x[0] + i; x[1, 1:] = 3; x[:, 2] = x[:, 1]",
]


@af.op(returns=lambda i: af.Spec([], "int64"))
async def awaited(i):
    return i


# How a loop is run: whole in native code, by Python around native code, on NumPy, and step by step.
def native(i):
    return i


def with_emit(i):
    af.emit(i)
    return i


WAYS = [(native, True), (with_emit, True), (native, False), (awaited, True)]
ways = pytest.mark.parametrize(("index", "jit"), WAYS, ids=["native", "driven", "numpy", "scheduled"])


def writer(statement, index=native):
    names = {"np": np}
    exec(f"def update(i, x):\n    x = x.copy()\n    {statement}\n    return x", names)
    update = names["update"]
    return lambda x, n: af.while_loop(
        lambda i, x: i < n, lambda i, x: (i + 1, update(index(i), x)), (np.int64(0), x)
    )[1]


@pytest.mark.parametrize("statement", WRITES)
def test_a_native_loop_writes_as_numpy_does(statement):
    x = random(6, 7, 19)
    for shape in (x.shape, ("a", "b", "c")):
        loop = Native(writer(statement), spec(*shape), spec(dtype="int64"))
        (result,) = loop(guarded(x), np.array(6))
        np.testing.assert_allclose(result, writer(statement)(x, 6), rtol=1e-5)


@pytest.mark.parametrize("statement", WRITES)
def test_a_loop_on_numpy_writes_as_numpy_does_and_leaves_its_argument(statement):
    x = random(6, 7, 100)
    result = af.function(writer(statement), jit=False)(x, np.int64(6))
    np.testing.assert_array_equal(x, random(6, 7, 100))
    np.testing.assert_array_equal(result, writer(statement)(x, 6))


@ways
@pytest.mark.parametrize("statement", WRITES[:4])
def test_writing_a_row_copies_the_state_only_once(statement, index, jit):
    x, f = random(64, 64, 64), af.function(writer(statement, index), jit=jit)
    assert peak_bytes(lambda: f(x, np.int64(6))) < 1.3 * x.nbytes
    np.testing.assert_array_equal(f(x, np.int64(6)), writer(statement)(x, 6))
    assert not any(
        "copy" in line for line in f._compiled[0].executable.describe().split("\n") if "262144" in line
    )


@ways
def test_an_old_version_that_is_still_needed_is_not_overwritten(index, jit):
    def f(x, index=native):
        def step(i, x, last, total):
            new = x.copy()
            new[index(i)] = i + 10
            return i + 1, new, x, total + x[i].sum() + last[i - 1].sum()

        return af.while_loop(lambda i, *_: i < 4, step, (np.int64(0), x, x, np.float32(0)))[1:]

    x = np.ones((5, 1024), np.float32)
    for result, expected in zip(af.function(lambda x: f(x, index), jit=jit)(x), f(x), strict=True):
        np.testing.assert_array_equal(result, expected)


@ways
def test_a_bad_index_in_a_later_iteration_is_numpys_error(index, jit):
    x = np.zeros((4, 2048), np.float32)
    with pytest.raises(af.OpError, match=r"scatter.*index 4 is out of bounds"):
        af.function(writer("x[i] = x[i - 1] + 1", index), jit=jit)(x, np.int64(5))
    assert not x.any()


def test_attention_reads_a_cache_as_it_was_before_a_write():
    def f(keys, values, query):
        def step(i, keys, total):
            scores = np.exp(query @ keys.transpose(0, 2, 1) / 8)
            keys = keys.copy()
            keys[:, i] = 0
            return i + 1, keys, total + (scores / scores.sum(-1, keepdims=True)) @ (values + keys[:, :1])

        return af.while_loop(lambda i, *_: i < 3, step, (np.int64(0), keys, query))[2]

    arrays = random(2, 20, 16), random(2, 20, 16, seed=1), random(2, 9, 16)
    np.testing.assert_allclose(Native(f, *map(spec_of, arrays))(*arrays)[0], f(*arrays), rtol=1e-4, atol=1e-5)


def decoder(index=native):
    """Its first step appends several positions to an empty cache, and later ones one each."""

    def generate(x, n):
        def step(i, new, cache):
            cache = np.concatenate([cache, np.tanh(new + index(i).astype(np.float32))], axis=1)
            weights = np.exp(new @ cache.transpose(0, 2, 1) / 8)
            return i + 1, (weights / weights.sum(-1, keepdims=True) @ cache)[:, -1:], cache

        return af.while_loop(lambda i, *_: i < n, step, (np.int64(0), x, x[:, :0]))[1:]

    return generate


@pytest.fixture
def stores():
    """The shape of each store that is made."""
    made, claim = [], ownership.claimed_store

    def claimed(x, axis, length):
        store = claim(x, axis, length)
        made.extend([store.shape] * (store is not x.base))
        return store

    with mock.patch.object(ownership, "claimed_store", claimed):
        yield made


@ways
def test_a_growing_cache_is_copied_only_when_its_room_doubles(index, jit, stores):
    x, f = random(3, 5, 16), af.function(decoder(index), jit=jit)
    f.trace(spec(3, "n", 16), spec(dtype="int64"))
    given, run_arrays = [], Cluster.run_arrays

    def watched(cluster, inputs, *others):
        given.extend(inputs)
        results = run_arrays(cluster, inputs, *others)
        assert results is not None
        return results

    with mock.patch.object(Cluster, "run_arrays", watched):
        results = f(x, np.int64(60))
    for result, expected in zip(results, decoder()(x, 60), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)
        assert result.flags.c_contiguous
    assert stores == [(3, 16, 16), (3, 34, 16), (3, 70, 16)]
    assert all(x.flags.c_contiguous for x in given if x.ndim == 3 and x.shape[1] > 5)


@ways
def test_two_lists_that_grow_from_one_keep_their_own_ends(index, jit):
    def f(x, index=native):
        def step(i, a, b, c):
            more = np.zeros((2, 1), np.int64) + index(i)
            odd = af.cond(i % 2, lambda: np.concatenate([c, more, more], 1), lambda: c)
            longer = np.concatenate([np.concatenate([a, more], 1), more * 2], 1)
            return i + 1, longer, np.concatenate([a, -more], 1) if x.ndim else b, odd

        return af.while_loop(lambda i, *_: i < 20, step, (np.int64(0), x, x, x))[1:]

    x = np.ones((2, 1), np.int64)
    for result, expected in zip(af.function(lambda x: f(x, index), jit=jit)(x), f(x), strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("jit", [True, False])
def test_appending_what_does_not_fit_is_numpys_error(jit):
    def f(x, row):
        step = lambda i, x: (i + 1, np.concatenate([x, np.exp(row) + 1]))  # noqa: E731
        return af.while_loop(lambda i, x: i < 3, step, (0, x))[1]

    f = af.function(f, jit=jit).trace(spec("n", "a"), spec(1, "b"))
    with pytest.raises(af.OpError, match=r"concatenate.*must match"):
        f(random(2, 4), random(1, 1))


def test_strings_grow_too():
    def f(words):
        step = lambda i, x: (i + 1, np.concatenate([x, words[i : i + 1]]))  # noqa: E731
        return af.while_loop(lambda i, x: i < 3, step, (0, words[:0]))[1]

    assert af.function(f)(np.array(["a", "b", "c"])).tolist() == [b"a", b"b", b"c"]


def row_setter(table, checked=False):
    def put(i, row):
        rows = table.read()
        if checked:
            af.check(i != 3, "not that row")
        rows[:, i] = row
        table.assign(rows)
        return i if checked else rows[0, i]

    return af.function(put)


@pytest.mark.parametrize("checked", [False, True])
def test_writing_a_row_of_a_variable_costs_that_row(checked):
    table = af.Variable(np.zeros((256, 1024), np.float32))
    put, row = row_setter(table, checked), np.ones(256, np.float32)
    assert peak_bytes(lambda: put(np.int64(1), row)) < 100_000
    assert trio.run(put.acall, np.int64(2), row * 2) == 2
    for index in (1024, 3)[: 1 + checked]:
        with pytest.raises(af.OpError, match=r"out of bounds|not that row"):
            put(np.int64(index), row)
    assert table.read().sum(0)[:4].tolist() == [0, 256, 512, 0]


def test_adding_to_a_row_of_a_variable_in_a_loop_costs_that_row():
    table = af.Variable(np.zeros((1024, 256), np.float32))

    @af.function
    def count(indices):
        for at in indices:
            rows = table.read()
            rows[at, 1:] += 1
            table.assign(rows)

    assert peak_bytes(lambda: count(np.arange(200) % 2)) < 100_000
    assert table.read()[:3, :2].tolist() == [[0, 200], [0, 200], [0, 0]]


def test_a_view_assigned_to_another_place_is_still_written():
    def f(x, i):
        x, j = x.copy(), np.array(i)
        x[3] = 0
        row = x[j]
        j += 1
        x[j] = row
        x[0, 1:] = x[0, :-1]
        return x

    np.testing.assert_array_equal(af.function(f)(random(4, 3), np.int64(1)), f(random(4, 3), 1))


def test_a_value_read_from_a_variable_never_changes():
    table = af.Variable(np.zeros((2, 2), np.float32))

    @af.function
    def swap(i):
        old, new = table.read(), table.read()
        new[i] = old[i] + 1
        table.assign(new)
        return old, table.read()

    for count in range(3):
        old, new = swap(np.int64(0))
        assert (old[0, 0], new[0, 0]) == (count, count + 1)


def test_a_reader_on_another_thread_never_sees_half_a_write():
    table, stop = af.Variable(np.zeros((50_000, 2), np.float32)), threading.Event()
    put = row_setter(table)

    def write():
        while not stop.is_set():
            put(np.int64(0), np.full(50_000, np.random.rand(), np.float32))

    put(np.int64(0), np.ones(50_000, np.float32))
    (thread := threading.Thread(target=write)).start()
    try:
        assert not any(np.ptp(table.read()[:, 0]) for _ in range(200))
    finally:
        stop.set()
        thread.join()


def test_a_device_sees_each_write_to_a_variable():
    table = af.Variable(np.zeros((2, 2), np.float32))
    put, total = row_setter(table), af.function(lambda x: (table.read() * x).sum(), device="stream:0")
    for count in range(1, 4):
        put(np.int64(0), np.full(2, count, np.float32))
        assert total(np.float32(1)) == 2 * count
