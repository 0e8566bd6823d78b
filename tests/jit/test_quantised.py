"""Products of small whole numbers that are held as floats, as the importers write quantised layers."""

from unittest import mock

import numpy as np
import onnx
import pytest

import asyncflow as af
from asyncflow.jit.kernels.integers import QUADS, is_plain_avx2
from asyncflow.jit.kernels.tiles import Tiles
from asyncflow.jit.native import compiler
from asyncflow.jit.target import current_target
from tests.jit.native import Native, random, spec
from tests.jit.test_convolution import CONVOLUTIONS, convolve


@pytest.fixture
def used_integers(monkeypatch):
    """Tells whether any product that the test has compiled so far is multiplied as int16 pairs, or bytes."""
    spy = mock.Mock(wraps=compiler.load)
    monkeypatch.setattr(compiler, "load", spy)
    return lambda dtype=np.int32: any(call.args[0] == Tiles(np.dtype(dtype)) for call in spy.call_args_list)


def quantised_layer(weights, dtype="uint8"):
    def layer(x, zero):
        return (x.astype(weights.dtype) - zero.astype(weights.dtype)) @ weights

    return Native(layer, spec("b", "m", len(weights), dtype=dtype), spec(dtype=dtype))


@pytest.mark.parametrize(("depth", "columns"), [(2, 15), (70, 33)])
def test_every_height_is_exact(target, used_integers, depth, columns):
    native = quantised_layer(random(depth, columns, dtype="int8").astype(np.float32))
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 9, 193):
        native.check_between_guards(
            random(2, rows, depth, dtype="uint8"), np.array(77, np.uint8), tolerance=0
        )
    assert used_integers() == current_target().has("avx2")


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -128, 127)])
@pytest.mark.parametrize("depth", [4100, 40_000])
def test_the_largest_sums_neither_saturate_nor_wrap_around(dtype, low, high, depth):
    weights = np.tile([255.0, -255.0, 127.0, -128.0], (depth, 1))
    native = quantised_layer(weights, dtype)
    for value, zero in [(high, low), (low, high)]:
        (result,) = native(np.full((1, 3, depth), value, dtype), np.array(zero, dtype))
        np.testing.assert_array_equal(result[0], np.tile(weights.sum(0) * (value - zero), (3, 1)))


@pytest.mark.parametrize(("depth", "columns"), [(4, 15), (20, 17), (4100, 65)])
def test_small_weights_are_exact_as_bytes(used_integers, depth, columns):
    native = quantised_layer(random(depth, columns, dtype="int8").clip(-64, 64).astype(np.float64))
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13):
        x = random(2, rows, depth, dtype="uint8")
        native.check_between_guards(x, np.array(19 * rows, np.uint8), tolerance=0)
    assert used_integers(QUADS) == is_plain_avx2(current_target())


@pytest.mark.parametrize("weight", [64, -64, 65, -65])
def test_bytes_are_multiplied_only_where_they_cannot_saturate(used_integers, weight):
    weights = np.full((8, 3), weight, np.float32)
    native = Native(lambda x: x.astype(np.float32) @ weights, spec(7, 8, dtype="uint8"))
    native.check(np.full((7, 8), 255, np.uint8), tolerance=0)
    assert used_integers(QUADS) == (abs(weight) == 64 and is_plain_avx2(current_target()))


@pytest.mark.parametrize(
    "centred",
    [
        lambda x: x - x[:, :1],
        lambda x: x - x[0],
        lambda x: x[1, 2] - x,
        lambda x: x - x[1, 2],
        lambda x: x - 3 - 4,
        lambda x: (x - 3).T,
        lambda x: x.T - 3,
        lambda x: (x - 3)[::-1],
    ],
)
def test_other_ways_to_centre_bytes_are_exact(centred):
    weights, x = (random(8, 5, dtype="int8") // 2).astype(np.float32), random(8, 8, dtype="uint8")
    Native(lambda x: centred(x.astype(np.float32)) @ weights, spec(8, 8, dtype="uint8")).check(x, tolerance=0)


@pytest.mark.parametrize("odd_one", [0.5, 40_000, np.inf, np.nan])
def test_one_weight_that_is_no_small_whole_number_keeps_the_floats(used_integers, odd_one):
    weights = random(70, 9, dtype="int8").astype(np.float32)
    weights[-1, -1] = odd_one
    native = quantised_layer(weights)
    native.check(random(1, 3, 70, dtype="uint8"), np.array(3, np.uint8))
    assert not used_integers()


@pytest.mark.parametrize("change", [lambda x: x + 0.5, lambda x: x / 2, lambda x: x + 40_000])
def test_rows_that_may_not_be_small_whole_numbers_keep_the_floats(used_integers, change):
    weights = random(70, 9, dtype="int8").astype(np.float32)
    native = Native(lambda x: change(x.astype(np.float32)) @ weights, spec("m", 70, dtype="uint8"))
    native.check(random(3, 70, dtype="uint8"))
    assert not used_integers()


@pytest.mark.parametrize("name", ["pointwise", "padded", "grouped", "depthwise", "many channels"])
def test_convolution_is_exact(name):
    image, shape, options = CONVOLUTIONS[name]
    filters = random(*shape, dtype="int8").astype(np.float32)
    native = Native(
        lambda x: convolve(x.astype(np.float32) - 3, filters, options), spec(*image, dtype="int8")
    )
    native.check_between_guards(random(*image, dtype="int8"), tolerance=0)


def test_an_imported_integer_product_is_exact(tmp_path, used_integers):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        layer (uint8[rows, 600] x, uint8 zero) => (int32[rows, 20] y) { y = MatMulInteger(x, weights, zero) }
    """)
    weights, x = random(600, 20, dtype="int8"), random(9, 600, dtype="uint8")
    weights[:, 0], x[0] = -128, 255
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, tmp_path / "layer.onnx")
    result = af.load(tmp_path / "layer.onnx")["main"](x=x, zero=np.array(1, np.uint8))
    np.testing.assert_array_equal(result["y"], (x.astype(np.int64) - 1) @ weights)
    assert used_integers() == current_target().has("avx2")
