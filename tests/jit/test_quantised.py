"""Products of small whole numbers that are held as floats, as the importers write quantised layers."""

import numpy as np
import pytest

from asyncflow.jit.kernels.tiles import Tiles
from asyncflow.jit.native import compiler
from asyncflow.jit.target import current_target
from tests.jit.native import Native, random, spec
from tests.jit.test_convolution import CONVOLUTIONS, convolve


@pytest.fixture
def uses_integers(monkeypatch):
    """Tells whether a function's products are multiplied in pairs of int16."""
    loaded, load = [], compiler.load

    def record(recipe, *rest):
        loaded.append(recipe)
        return load(recipe, *rest)

    def ask(native):
        loaded.clear()
        assert native.kernels
        return Tiles(np.dtype(np.int32)) in loaded

    monkeypatch.setattr(compiler, "load", record)
    return ask


def quantised_layer(weights, dtype="uint8"):
    def layer(x, zero):
        return (x.astype(weights.dtype) - zero.astype(weights.dtype)) @ weights

    return Native(layer, spec("b", "m", len(weights), dtype=dtype), spec(dtype=dtype))


@pytest.mark.parametrize(("depth", "columns"), [(2, 15), (70, 33)])
def test_every_height_is_exact(target, uses_integers, depth, columns):
    native = quantised_layer(random(depth, columns, dtype="int8").astype(np.float32))
    assert uses_integers(native) == current_target().has("avx2")
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 9, 193):
        native.check_between_guards(
            random(2, rows, depth, dtype="uint8"), np.array(77, np.uint8), tolerance=0
        )


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -128, 127)])
@pytest.mark.parametrize("depth", [4100, 40_000])
def test_the_largest_sums_neither_saturate_nor_wrap_around(dtype, low, high, depth):
    weights = np.tile([255.0, -255.0, 127.0, -128.0], (depth, 1))
    native = quantised_layer(weights, dtype)
    for value, zero in [(high, low), (low, high)]:
        (result,) = native(np.full((1, 3, depth), value, dtype), np.array(zero, dtype))
        np.testing.assert_array_equal(result[0], np.tile(weights.sum(0) * (value - zero), (3, 1)))


@pytest.mark.parametrize("odd_one", [0.5, 40_000, np.inf, np.nan])
def test_one_weight_that_is_no_small_whole_number_keeps_the_floats(uses_integers, odd_one):
    weights = random(70, 9, dtype="int8").astype(np.float32)
    weights[-1, -1] = odd_one
    native = quantised_layer(weights)
    assert not uses_integers(native)
    native.check(random(1, 3, 70, dtype="uint8"), np.array(3, np.uint8))


@pytest.mark.parametrize("change", [lambda x: x + 0.5, lambda x: x / 2, lambda x: x + 40_000])
def test_rows_that_may_not_be_small_whole_numbers_keep_the_floats(uses_integers, change):
    weights = random(70, 9, dtype="int8").astype(np.float32)
    native = Native(lambda x: change(x.astype(np.float32)) @ weights, spec("m", 70, dtype="uint8"))
    assert not uses_integers(native)
    native.check(random(3, 70, dtype="uint8"))


@pytest.mark.parametrize("name", ["pointwise", "padded", "grouped", "depthwise", "many channels"])
def test_convolution_is_exact(name):
    image, shape, options = CONVOLUTIONS[name]
    filters = random(*shape, dtype="int8").astype(np.float32)
    native = Native(
        lambda x: convolve(x.astype(np.float32) - 3, filters, options), spec(*image, dtype="int8")
    )
    native.check_between_guards(random(*image, dtype="int8"), tolerance=0)
