"""Reductions, alone and fused with their neighbours."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from tests.backends.cpu.native import Native, check, random, spec, spec_of


def normalised_softmax(x):
    centred = x - x.mean(-1, keepdims=True)
    y = np.tanh(centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5))
    powers = np.exp(y - y.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def test_a_chain_of_row_reductions_is_one_kernel_at_every_length(target):
    native = Native(normalised_softmax, spec("m", "n"))
    assert sum("reduce" in line for line in native.kernels) == 1
    for columns in [*range(1, 35), 63, 64, 65, 2047, 2049, 5000]:
        native.check_between_guards(random(3, columns), tolerance=1e-4)
    native.check_between_guards(random(0, 5))
    native.check_between_guards(random(1001, 37))


def test_rows_that_take_their_sweeps_in_turn_keep_their_own_values(target):
    def mixed(x, scale):
        wide, above = np.exp(x.astype(np.float64)) * scale, x > x.mean(-1, keepdims=True)
        any_large = (x > 2).any(-1, keepdims=True)
        return np.where(above ^ any_large, wide / wide.sum(-1, keepdims=True), scale)

    native = Native(mixed, spec("m", "n"), spec("m", 1, dtype="float64"))
    for rows, columns in [(1, 33), (7, 33), (8, 64), (9, 31), (17, 257), (5, 1024), (3, 1025)]:
        native.check_between_guards(random(rows, columns), random(rows, 1, dtype="float64"))


@pytest.mark.parametrize("columns", [2, 3, 5, 8, 9, 17, 20, 24, 37, 2100])
def test_fixed_and_run_time_lengths_give_the_same_bits(target, columns):
    x = random(4, columns)
    (fixed,) = Native(normalised_softmax, spec_of(x)).check_between_guards(x, tolerance=1e-4)
    np.testing.assert_array_equal(fixed, Native(normalised_softmax, spec("m", "n"))(x)[0])


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (), None])
def test_any_axes(axes):
    def reductions(x):
        moved = x.transpose(2, 0, 1)
        return x.sum(axes), moved.max(axes, keepdims=True), x[:, ::2].min(axes), (x > 2).any(axes)

    check(reductions, random(5, 7, 19))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int64", "float64"])
def test_other_dtypes(dtype):
    kinds = [ops.reduce_sum, ops.reduce_prod, ops.reduce_max, ops.reduce_min]
    check(
        lambda x: [kind(x, axes=(axis,), keepdims=False) for kind in kinds for axis in (0, 1)],
        random(6, 21, dtype=dtype),
    )


def test_nan_wins_wherever_it_lies():
    x = np.where(np.eye(37, dtype=bool), np.nan, random(37, 37))[::2].astype(np.float32)
    x[3] = -np.inf
    check(lambda x: (x.max(1), x.min(1), x.max(0), x.argmax(1), x.argmin(1), x.argmax(0)), x, tolerance=0)


def test_a_search_finds_the_first_of_equal_extremes():
    check(lambda x: (x.argmax(1), x.argmin(0)), random(30, 50, dtype="int32") // 60)


def test_an_empty_sum_is_zero_and_an_empty_maximum_is_declined():
    Native(lambda x: (x.sum(0), x.sum(1) + 1, x.sum()), spec("m", "n")).check_between_guards(random(3, 0))
    assert Native(lambda x: x.max(1), spec("m", "n"))(random(3, 0)) is None


@pytest.mark.parametrize("shape", [(5_000_000,), (2000, 2500)])
def test_a_long_sum_stays_accurate(target, shape):
    x = np.full(shape, 0.1, np.float32)
    np.testing.assert_allclose(Native(lambda x: x.sum(), spec_of(x))(x)[0], 500_000, rtol=2e-6)


def test_a_square_array_does_not_confuse_rows_with_columns():
    check(lambda x: (x - x.sum(1), x - x.sum(1)[:, None], x - x.sum(0), x.T * x.max(1)), random(16, 16))


def test_a_gradient_sums_over_the_axes_that_turn_out_to_be_broadcast():
    native = Native(af.grad(lambda a, b: np.tanh(a * b).sum(), (0, 1)), spec("m", "n"), spec("k"))
    for a, b in [((5, 9), 9), ((5, 1), 9), ((5, 9), 1), ((0, 9), 9)]:
        native.check_between_guards(random(*a), random(b))
