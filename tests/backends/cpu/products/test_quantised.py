"""Products of small whole numbers that are held as floats, as the importers write quantised layers."""

from unittest import mock

import numpy as np
import onnx
import pytest

import asyncflow as af
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.processor import compiling_for, current_processor
from asyncflow.backends.cpu.products.tiles import PAIRS, QUADS, Tiles, has_vnni, is_plain_avx2
from tests.backends.cpu.native import Native, integer_processors, random, spec
from tests.backends.cpu.windows.test_convolution import CONVOLUTIONS, convolve


@pytest.fixture
def used_integers(monkeypatch):
    """Tells whether any product that the test has compiled so far is multiplied as int16 pairs, or bytes."""
    spy = mock.Mock(wraps=compiler.load)
    monkeypatch.setattr(compiler, "load", spy)

    def used(*lanes):
        return any(
            isinstance(recipe := call.args[0], Tiles) and recipe.dtype in (lanes or (PAIRS, QUADS))
            for call in spy.call_args_list
        )

    return used


@pytest.fixture(params=integer_processors())
def target(request):
    chosen = integer_processors()[request.param]
    with compiling_for(chosen):
        yield chosen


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
    assert used_integers() == current_processor().has("avx2")


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -128, 127)])
@pytest.mark.parametrize("depth", [4100, 40_000])
def test_the_largest_sums_neither_saturate_nor_wrap_around(dtype, low, high, depth):
    weights = np.tile([255.0, -255.0, 127.0, -128.0], (depth, 1))
    native = quantised_layer(weights, dtype)
    for value, zero in [(high, low), (low, high)]:
        (result,) = native(np.full((1, 3, depth), value, dtype), np.array(zero, dtype))
        np.testing.assert_array_equal(result[0], np.tile(weights.sum(0) * (value - zero), (3, 1)))


@pytest.mark.parametrize(("depth", "columns"), [(4, 15), (20, 17), (4100, 65)])
def test_small_weights_are_exact_as_bytes(target, used_integers, depth, columns):
    native = quantised_layer(random(depth, columns, dtype="int8").clip(-64, 64).astype(np.float64))
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13):
        x = random(2, rows, depth, dtype="uint8")
        native.check_between_guards(x, np.array(19 * rows, np.uint8), tolerance=0)
    assert used_integers(QUADS) == (is_plain_avx2(target) or has_vnni(target))


@pytest.mark.parametrize("weight", [64, -64, 65, -65, 127, -128, 128, -129])
def test_bytes_are_multiplied_only_where_they_cannot_saturate(target, used_integers, weight):
    weights = np.full((8, 3), weight, np.float32)
    native = Native(lambda x: x.astype(np.float32) @ weights, spec(7, 8, dtype="uint8"))
    native.check(np.full((7, 8), 255, np.uint8), tolerance=0)
    assert used_integers(QUADS) == (
        -128 <= weight < 128 if has_vnni(target) else abs(weight) == 64 and is_plain_avx2(target)
    )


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
        lambda x: (x - 3)[2:5],
        lambda x: x[::-1] - 3,
        lambda x: np.broadcast_to(x[:1] - 3, (2, 4, 8)),
        lambda x: np.concatenate([x - 3, x - 4]),
        lambda x: x - 1000,
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_other_ways_to_centre_bytes_are_exact(centred, dtype):
    weights, x = (random(8, 5, dtype="int8") // 2).astype(np.float32), random(8, 8, dtype=dtype)
    Native(lambda x: centred(x.astype(np.float32)) @ weights, spec(8, 8, dtype=dtype)).check(x, tolerance=0)


@pytest.mark.parametrize(
    ("left", "right"), [((3, 5, 8), (3, 8, 7)), ((5, 8), (3, 8, 7)), ((2, 1, 5, 8), (3, 8, 7))]
)
def test_stacks_of_weights_are_exact(left, right):
    weights, x = (random(*right, dtype="int8") // 2).astype(np.float32), random(*left, dtype="uint8")
    native = Native(lambda x: (x.astype(np.float32) - 9) @ weights, spec(*left, dtype="uint8"))
    native.check_between_guards(x, tolerance=0)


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


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 255), ("int8", -128), ("int8", 128), ("uint8", -1)])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_of_bytes_is_padded_with_their_zero(used_integers, dtype, zero, groups):
    filters = (random(3, 3, 8 // groups, 80, dtype="int8") // 2).astype(np.float32)
    options = {"padding": ((1, 2), (2, 0)), "groups": groups}

    def layer(x):
        return convolve((x.astype(np.float32) - zero).transpose(0, 2, 3, 1), filters, options)

    native = Native(layer, spec("n", 8, 5, 6, dtype=dtype))
    native.check_between_guards(random(2, 8, 5, 6, dtype=dtype), tolerance=0)
    has_bytes = has_vnni(current_processor()) or is_plain_avx2(current_processor())
    assert used_integers(QUADS) == (has_bytes and np.iinfo(dtype).min <= zero <= np.iinfo(dtype).max)


@pytest.mark.parametrize("zero", [0, 255, -1, 256])
def test_padding_is_right_for_a_zero_that_comes_at_run_time(zero):
    filters, x = (random(3, 3, 4, 5, dtype="int8") // 2).astype(np.float32), random(1, 4, 4, 4, dtype="uint8")

    def layer(x, high, low):
        zero = high.astype(np.float32) + low.astype(np.float32)
        return convolve(x.astype(np.float32) - zero, filters, {"padding": ((1, 1), (1, 1))})

    arguments = x, np.array(np.clip(zero, 0, 255), np.uint8), np.array(zero - np.clip(zero, 0, 255), np.int8)
    np.testing.assert_array_equal(af.function(layer)(*arguments), af.function(layer, jit=False)(*arguments))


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
    assert used_integers() == current_processor().has("avx2")
