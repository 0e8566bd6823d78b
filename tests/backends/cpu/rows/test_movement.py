"""Views, joins and gathers, and the checks that guard them."""

from unittest import mock

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.rows.transposes import WeaveKernel
from asyncflow.ops.flow.checks import ensure
from tests.backends.cpu.native import Native, check, random, spec, spec_of

VIEWS = {
    "transposed": lambda x: x.transpose(2, 0, 1),
    "flattened after a transpose": lambda x: x.transpose(1, 0, 2).reshape(-1),
    "merged": lambda x: x.reshape(x.shape[0] * x.shape[1], -1),
    "reversed": lambda x: x[::-1, :, ::-3],
    "window": lambda x: x[1:, -3:-1, 2:100],
    "one index": lambda x: x[-1, :, 2],
    "stretched": lambda x: np.broadcast_to(x[:, None], (x.shape[0], 3, *x.shape[1:])),
    "joined": lambda x: np.concatenate([x, x[:, 1:] * 2, x[:, :0]], 1),
    "interleaved": lambda x: np.stack([x, -x], -1),
    "padded": lambda x: np.pad(x, [(1, 0), (0, 0), (2, 3)], constant_values=7),
    "updated": lambda x: ops.update_slice(x, x[:, :1] * 2, 1, 3, axis=1, step=1),
    "positions": lambda x: x + ops.iota(x.shape[2]).astype(np.float32) * x.shape[0],
}


@pytest.mark.parametrize("name", VIEWS)
def test_movement_between_computations(name):
    check(lambda x: (VIEWS[name](x + 1) * 2, VIEWS[name](x) - 1), random(4, 5, 18), tolerance=1e-6)


def test_sizes_as_data():
    check(lambda x: (x * 2 + 1, ops.shape(x) * ops.cast(x[0, :2], dtype=np.dtype("int64"))), random(3, 7))


def test_joining_an_empty_part():
    native = Native(lambda past, new: np.concatenate([past, new * 2], 1), spec(3, "p", 20), spec(3, "n", 20))
    native.check_between_guards(random(3, 0, 20), random(3, 2, 20))


PICKS = {
    "rows": lambda x, i: np.take(x, i, 0),
    "columns": lambda x, i: np.take(x, i, 1),
    "along an axis": lambda x, i: np.take_along_axis(x[: i.shape[0]], i, 1),
    "pairs": lambda x, i: ops.gather(x, i, i[:1]),
    "of a computed array": lambda x, i: np.take(np.exp(x), i[0], 0).sum(1),
}


@pytest.mark.parametrize("name", PICKS)
def test_indices_count_from_either_end_and_are_checked(target, name):
    native = Native(lambda x, i: PICKS[name](x, i) + 1, spec("n", "n"), spec(3, "k", dtype="int64"))
    x = random(21, 21)
    for count in (1, 15, 16, 17, 35):
        indices = random(3, count, dtype="int64") % 42 - 21
        native.check_between_guards(x, indices)
        for wrong in (21, -22, 2**40, -(2**63)):
            indices[0, -1] = wrong
            assert native(x, indices) is None


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_index_dtypes(dtype):
    table = random(100, 9)
    native = Native(lambda i: ops.take(table, i, axis=0) * 2, spec("n", dtype=dtype))
    native.check(np.array([0, 99], dtype))
    assert native(np.array([np.iinfo(dtype).max], dtype)) is None


def test_a_bad_index_counts_even_if_its_element_is_never_used():
    table = random(5, 9)
    native = Native(lambda i: ops.take(table, i, axis=0)[:1] * 2, spec("n", dtype="int64"))
    assert native(np.array([0, 5])) is None


def test_a_bad_index_in_another_threads_share_is_reported():
    table, indices = random(5, 64), np.zeros(20_000, np.int64)
    native = Native(lambda i: ops.take(table, i, axis=0) * 2, spec_of(indices))
    indices[-1] = 5
    assert native(indices) is None


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda x: x.reshape(-1, 4), (2, 6), (3, 3)),
        (lambda x: x.reshape(x.shape[0], -1, 2), (2, 6), (0, 6)),
        (lambda x: x[3], (4, 2), (3, 2)),
        (lambda x: x[-3], (3, 2), (2, 2)),
        (lambda x: np.squeeze(x, 0), (1, 2), (2, 2)),
        (lambda x: x @ x, (3, 3), (3, 4)),
        (lambda x: np.concatenate([x, x.T]), (3, 3), (3, 4)),
        (lambda x: np.broadcast_to(x, (3, 4)), (1, 4), (2, 4)),
        (lambda x: ops.ensure_shape(x, 3, -1), (3, 5), (4, 5)),
        (lambda x: ops.pad(x, np.float32(0), 0, 0, 0, x.shape[0] - 2, mode="constant"), (3, 5), (1, 5)),
        (lambda x: ensure(x, x.sum(0)[:1] * 0 + x.shape[0] > 2, message=""), (3, 5), (2, 5)),
    ],
)
def test_what_numpy_would_refuse_is_declined(function, good, bad):
    native = Native(lambda x: function(x + 1) * 2, spec("m", "n"))
    native.check(random(*good))
    assert native(random(*bad)) is None


def test_sizes_that_overflow_are_declined():
    def stretch(x):
        n = x.shape[0]
        return (np.broadcast_to(x[0], (n, n, n, n)) + 1).max(0)

    native = Native(stretch, spec("n"))
    native.check(random(3))
    assert native(np.zeros(2**16, np.float32)) is None


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_transposing_copies_at_awkward_sizes(target, dtype):
    def swapped(x):
        return np.concatenate([x[:, ::-1].transpose(0, 2, 1), x.transpose(0, 2, 1)], axis=2)

    native = Native(swapped, spec("b", "h", "w", dtype=dtype))
    for shape in [
        (0, 9, 9),
        (2, 0, 9),
        (1, 1, 1),
        (2, 7, 9),
        (1, 8, 8),
        (3, 63, 65),
        (1, 130, 64),
        (2, 65, 3),
    ]:
        native.check_between_guards(random(*shape, dtype=dtype))


def test_a_broadcast_size_of_one_may_leave_an_array_empty():
    f = af.function(lambda a, b: (np.tanh(a)[1:] * 2).sum() + (a + b)).trace(spec("m"), spec("n"))
    np.testing.assert_array_equal(f(random(1), random(5)), random(1) + random(5))


@pytest.mark.parametrize(("channels", "dtype"), [(2, "float64"), (3, "float32"), (3, "uint8"), (7, "bool")])
def test_planes_are_woven_into_pixels_and_back(target, monkeypatch, channels, dtype):
    def moved(planes, pixels):
        return [np.pad(x.transpose(0, 2, 1), ((0, 0), (1, 2), (0, 0))) for x in (planes, pixels)]

    monkeypatch.setattr(compiler, "load", spy := mock.Mock(wraps=compiler.load))
    native = Native(moved, spec("b", channels, "n", dtype=dtype), spec("b", "n", channels, dtype=dtype))
    for length in (1, 3, 7, 8, 9, 15, 16, 17, 4095, 4097):
        planes, pixels = random(2, channels, length, dtype=dtype), random(2, length, channels, dtype=dtype)
        native.check_between_guards(planes, pixels, tolerance=0)
    recipes = [call.args[0] for call in spy.call_args_list]
    assert {recipe.to_pixels for recipe in recipes if isinstance(recipe, WeaveKernel)} == {False, True}


def test_picking_no_elements_stays_native():
    def fill(x, rows, columns):
        return np.exp(x[rows, columns]), np.take(x, rows, 0).sum(0), np.take_along_axis(x, columns[None], 1)

    native, none = Native(fill, spec("m", "n"), *[spec("k", dtype="int64")] * 2), np.zeros(0, np.int64)
    native.check_between_guards(random(3, 5), none, none)
