import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.passes.rewrite.quantisation import BYTE_PRODUCTS, IN_INTEGERS
from asyncflow.passes.rewrite.rewriter import rewritten
from tests.passes.rewrite.checking import check, traced

RNG = np.random.default_rng(0)
BYTES = RNG.integers(0, 256, (8, 8)).astype(np.uint8)
WEIGHTS = RNG.integers(-128, 128, (8, 5)).astype(np.float32)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("centred", "is_found"),
    [
        (lambda x: x, True),
        (lambda x: x - 3, True),
        (lambda x: (x - 3).T[::-1], True),
        (lambda x: np.broadcast_to(x[:1] - 3, (2, 4, 8)), True),
        (lambda x: (x - 3)[np.array([5, 0, 5])], True),
        (lambda x: x - 3 - 4, False),
        (lambda x: x - 0.5, False),
        (lambda x: x - 256, False),
        (lambda x: 3 - x, False),
        (lambda x: x - x[0], False),
        (lambda x: x + x, False),
    ],
)
def test_a_product_of_whole_numbers_is_found(centred, is_found, dtype):
    counts = check(BYTE_PRODUCTS, lambda x: centred(x.astype(np.float32)) @ WEIGHTS, BYTES.astype(dtype))
    assert (counts["matmul"], counts["integer_matmul"]) == (not is_found, is_found)


def test_a_convolution_is_padded_with_a_zero_point_that_comes_at_run_time():
    filters = RNG.integers(-128, 128, (3, 8, 2)).astype(np.float32)

    def layer(x, zero):
        image = x.astype(np.float32) - zero.astype(np.float32)
        return ops.conv(image, filters, strides=(1,), dilations=(1,), padding=((2, 1),), groups=1)

    assert check(BYTE_PRODUCTS, layer, BYTES[None], np.array([77], np.uint8))["integer_conv"] == 1


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: (x + 0.5) @ WEIGHTS,
        lambda x: x @ (WEIGHTS + 0.5),
        lambda x: (x + 40_000) @ WEIGHTS,
        lambda x: (x + 30_000) @ (WEIGHTS * 200),
        lambda x: x @ x,
    ],
)
def test_fractions_large_numbers_and_weights_that_vary_are_left(layer):
    assert check(BYTE_PRODUCTS, lambda x: layer(x.astype(np.float32)), BYTES)["matmul"] == 1


@pytest.mark.parametrize("shift", [-127, -1, 1, 128])
def test_weights_that_had_a_zero_point_of_their_own_are_found(shift):
    weights = np.concatenate([WEIGHTS, np.tile(np.float32([[-128], [127]]), (4, 1))], 1) + shift
    assert check(BYTE_PRODUCTS, lambda x: x.astype(np.float32) @ weights, BYTES)["integer_matmul"] == 1


# Powers of two, so that the floats are exact too.
SCALE, ZERO = np.float32(0.25), np.uint8(7)
FILTERS = RNG.integers(-128, 128, (3, 8, 4)).astype(np.int8)
UNITS = np.float32([0.5, 0.125, 1, 2])
BIAS = RNG.integers(-999, 999, 4).astype(np.int32)
GEOMETRY = {"strides": (1,), "dilations": (2,), "padding": ((2, 1),)}


def real(x, scale=SCALE, zero=ZERO):
    return ops.dequantise(af.constant(x) if isinstance(x, np.ndarray) else x, scale, zero)


def stored(x):
    return ops.quantise(x, SCALE, ZERO)


def in_integers(function):
    return check(IN_INTEGERS, function, BYTES[None], folds=False)


def convolved(x, units=UNITS, offset=np.int8(0)):  # noqa: B008
    return ops.conv(real(x), real(FILTERS, units, offset), groups=1, **GEOMETRY)


@pytest.mark.parametrize("units", [UNITS, UNITS[0]])
@pytest.mark.parametrize("offset", [np.int8(0), np.int8([3, -128, 127, 0])])
def test_a_layer_and_its_bias_are_added_up_as_integers(units, offset):
    def layer(x):
        sums = convolved(x, units, offset) + real(BIAS, SCALE * units, np.int32(0))
        return ops.quantise(sums, np.float32(64), np.int8(-3))

    counts = in_integers(layer)
    assert (counts["conv"], counts["integer_conv"], counts["dequantise"]) == (0, 1, 1)


@pytest.mark.parametrize(("bias", "units"), [(BIAS, UNITS), (BIAS * 0 + (2**31 - 1), SCALE * UNITS)])
def test_a_bias_in_other_units_or_that_could_overflow_is_added_as_floats(bias, units):
    assert in_integers(lambda x: convolved(x) + real(bias, units, np.int32(0)))["dequantise"] == 2


def test_a_residual_sum_is_scaled_before_it_is_added_up():
    def block(x):
        layer = ops.quantise(convolved(x), np.float32(64), ZERO)
        return ops.quantise(real(layer) + real(x[:, :7, :4], SCALE * 2), np.float32(2), ZERO)

    after = rewritten(traced(block, BYTES[None], folds=False), IN_INTEGERS)
    assert [op.operands[1].constant for op in after.ops if op.name == "quantise"] == [1, 1]
    in_integers(block)


def test_weights_keep_their_scales_through_a_transpose():
    weights = FILTERS[0].T.copy()
    assert in_integers(lambda x: real(x) @ real(weights, UNITS[:, None], np.int8(0)).T)["integer_matmul"] == 1


def test_scales_that_vary_within_a_sum_keep_the_floats():
    units = np.tile(UNITS, 2)[:, None]
    assert in_integers(lambda x: convolved(x, units))["conv"] == 1
    assert in_integers(lambda x: real(x, units.T) @ real(FILTERS[0], UNITS, np.int8(0)))["matmul"] == 1


def pooled(x, padding):
    return ops.pool(x, reduce="max", window=(2,), strides=(1,), dilations=(1,), padding=(padding,))


@pytest.mark.parametrize(
    ("move", "needs_floats"),
    [
        (lambda x: x.reshape(4, 16).T[::-1], False),
        (lambda x: np.take(x, np.array([5, 0, 5]), 1), False),
        (lambda x: np.pad(x, 2), False),
        (lambda x: pooled(x, (1, 1)), False),
        (lambda x: np.pad(x, 2, constant_values=1), True),
        (lambda x: pooled(x, (2, 0)), True),
    ],
)
def test_integers_are_moved_and_pooled_as_they_are(move, needs_floats):
    assert in_integers(lambda x: stored(move(real(x))))["quantise"] == needs_floats


def test_a_negative_scale_turns_the_maximum_round():
    assert in_integers(lambda x: stored(pooled(real(x, -SCALE), (0, 0))))["quantise"] == 1
