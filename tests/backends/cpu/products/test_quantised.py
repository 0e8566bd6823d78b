"""Products of bytes, and the steps between them. Every result is exact."""

from unittest import mock

import numpy as np
import onnx
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.backends.cpu.llvm import compiler
from asyncflow.backends.cpu.processor import compiling_for, current_processor
from asyncflow.backends.cpu.products.tiles import PAIRS, QUADS, Tiles, has_vnni, is_plain_avx2
from tests.backends.cpu.native import Native, integer_processors, random, spec, spec_of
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


def any_bytes(*shape, dtype):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(np.uint8).view(dtype)


def dense_layer(weights, dtype="uint8", offset=0):
    offset = np.array(offset, weights.dtype)
    return Native(
        lambda x, zero: ops.integer_matmul(x, weights, zero, offset),
        spec("b", "m", len(weights), dtype=dtype),
        spec(dtype=dtype),
    )


@pytest.mark.parametrize(("depth", "columns", "reach"), [(1, 15, 128), (70, 33, 128), (4101, 65, 64)])
def test_every_height_is_exact(target, used_integers, depth, columns, reach):
    native = dense_layer(any_bytes(depth, columns, dtype="int8").clip(-reach, reach - 1))
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 9, 193):
        x = any_bytes(2, rows, depth, dtype="uint8")
        native.check_between_guards(x, np.array(rows, np.uint8), tolerance=0)
    assert used_integers() == target.has("avx2")


@pytest.mark.parametrize(("dtype", "low", "high"), [("uint8", 0, 255), ("int8", -128, 127)])
@pytest.mark.parametrize(("depth", "offset"), [(4100, 0), (4100, -128), (40_000, 127)])
def test_the_largest_sums_never_saturate_and_wrap_only_past_int32(target, dtype, low, high, depth, offset):
    weights = np.tile(np.int8([127, -128]), (depth, 1))
    native = dense_layer(weights, dtype, offset)
    for value, zero in [(high, low), (low, high), (high, high)]:
        (result,) = native(np.full((1, 3, depth), value, dtype), np.array(zero, dtype))
        wanted = (weights.astype(np.int64) - offset).sum(0) * (value - zero)
        np.testing.assert_array_equal(result[0], np.tile(wanted.astype(np.int32), (3, 1)))


@pytest.mark.parametrize("weight", [64, -64, 65, -65, 127, -128])
def test_bytes_are_multiplied_only_where_they_cannot_saturate(target, used_integers, weight):
    native = dense_layer(np.full((8, 3), weight, np.int8))
    native.check(np.full((1, 7, 8), 255, np.uint8), np.uint8(0), tolerance=0)
    assert used_integers(QUADS) == (has_vnni(target) or (abs(weight) == 64 and is_plain_avx2(target)))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_each_row_and_column_may_have_its_own_zero_point(target, used_integers, dtype):
    weights, offsets = any_bytes(2, 13, 19, dtype=dtype), any_bytes(1, 1, 19, dtype=dtype)
    given = any_bytes(2, 5, 13, dtype=dtype), any_bytes(2, 5, 1, dtype=dtype)
    native = Native(lambda x, zeros: ops.integer_matmul(x, weights, zeros, offsets), *map(spec_of, given))
    native.check_between_guards(*given, tolerance=0)
    assert used_integers(QUADS) == has_vnni(target)


def test_weights_that_come_at_run_time_are_exact():
    given = any_bytes(3, 700, dtype="uint8") | 240, any_bytes(700, 5, dtype="uint8") | 240, np.uint8(1)
    native = Native(lambda x, weights, zero: ops.integer_matmul(x, weights, zero, zero), *map(spec_of, given))
    (result,) = native.check_between_guards(*given, tolerance=0)
    np.testing.assert_array_equal(result, (given[0].astype(int) - 1) @ (given[1].astype(int) - 1))


# The image, the filters, the weights' zero point, and the geometry.
LAYERS = {
    "tall depthwise": (
        (1, 4, 9, 16),
        (5, 5, 1, 16),
        0,
        {"groups": 16, "dilations": (2, 1), "padding": ((9, 5), (2, 2))},
    ),
    "three channels": ((2, 9, 11, 3), (3, 3, 3, 17), 0, {"strides": (2, 2), "padding": ((1, 1), (0, 2))}),
    "weights with a zero point": ((1, 5, 7, 6), (2, 3, 6, 33), 77, {"padding": ((1, 0), (2, 1))}),
    "narrow groups": (
        (1, 4, 5, 16),
        (3, 1, 4, 12),
        0,
        {"groups": 4, "dilations": (2, 1), "padding": ((1, 1), (0, 0))},
    ),
    "odd groups": ((1, 3, 3, 6), (1, 1, 3, 70), -5, {"groups": 2}),
    "depthwise": ((2, 5, 13, 43), (3, 3, 1, 43), -128, {"groups": 43, "padding": ((1, 1), (1, 1))}),
    "strided depthwise": (
        (1, 7, 23, 9),
        (2, 5, 1, 9),
        0,
        {"groups": 9, "strides": (2, 2), "padding": ((0, 1), (2, 2))},
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_convolution_is_exact_and_padded_with_the_zero_point(target, name):
    image, shape, offset, options = LAYERS[name]
    geometry = {"strides": (1, 1), "dilations": (1, 1), "padding": ((0, 0), (0, 0)), "groups": 1} | options
    filters, x = any_bytes(*shape, dtype="int8"), any_bytes(*image, dtype="int8")
    native = Native(
        lambda x, zero: ops.integer_conv(x, filters, zero, np.int8(offset), **geometry),
        spec("n", *image[1:], dtype="int8"),
        spec(dtype="int8"),
    )
    for given, zero in [(x, 5), (x * 0 + 127, -128), (x * 0, 0)]:
        native.check_between_guards(given, np.array(zero, np.int8), tolerance=0)


@pytest.mark.parametrize(("colours", "offset"), [(1, 0), (3, 0), (2, 9)])
def test_colours_that_come_in_planes_are_exact(target, colours, offset):
    filters, x = any_bytes(3, 3, colours, 5, dtype="uint8"), any_bytes(2, colours, 5, 37, dtype="int8")
    geometry = {"strides": (1, 2), "dilations": (1, 1), "padding": ((1, 1), (0, 1)), "groups": 1}

    def layer(x, zeros):
        return ops.integer_conv(x.transpose(0, 2, 3, 1), filters, zeros, np.uint8(128 + offset), **geometry)

    zeros = any_bytes(2, 1, 1, 1, dtype="int8")
    Native(layer, spec_of(x), spec_of(zeros)).check_between_guards(x, zeros, tolerance=0)


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -3), ("uint8", 0), ("uint16", 65_535)])
def test_quantising_rounds_halves_to_even_and_saturates(target, dtype, zero):
    x = np.float32(
        [np.nan, np.inf, -np.inf, 3e38, -3e38, 2**23, 0.25, 0.75, -0.25, -0.75, *range(-70, 140, 7)]
    )
    native = Native(lambda x: ops.quantise(x, np.float32(0.5), np.array(zero, dtype)), spec("n"))
    (result,), limits = native.check_between_guards(x, tolerance=0), np.iinfo(dtype)
    steps = [-(2**20), 2**20, -(2**20), 2**20, -(2**20), 2**20, 0, 2, 0, -2]
    np.testing.assert_array_equal(result[:10], np.clip(np.add(steps, zero), limits.min, limits.max))


@pytest.mark.parametrize("shifts", [0, 1, np.arange(37) % 30 + 2, np.arange(37) % 32])
@pytest.mark.parametrize("halves_up", [False, True])
def test_rescaling_rounds_twice_and_never_overflows(target, shifts, halves_up):
    multipliers = np.resize(np.int32([2**30, 2**31 - 1, 0, 1_518_500_250, 1_234_567_891]), 37)
    shifts, edges = np.array(shifts, np.int32), [-(2**31), 2**31 - 1, 2**30, -(2**30)]
    x = np.int32([*edges, *range(-13, 14), 99_999_999, -87_654_321])[:, None].repeat(37, 1)
    native = Native(
        lambda x: ops.rescale(x, multipliers, shifts, halves_up=halves_up), spec("n", 37, dtype="int32")
    )
    (result,) = native.check_between_guards(x, tolerance=0)
    high = (x.astype(object) * multipliers.astype(object) + 2**30) >> 31
    counts = np.broadcast_to(shifts, 37).astype(object)
    signs = 1 if halves_up else np.sign(high)
    np.testing.assert_array_equal(result, signs * ((2 * signs * high + 2**counts) >> counts + 1))


@pytest.mark.parametrize("shift", [2, 23, 24, 31])
def test_a_zero_point_after_rescaling_never_overflows(shift):
    def layer(x):
        return ops.rescale(x, np.int32(2**31 - 1), np.int32(shift), halves_up=True) + np.int32(-127)

    x = np.int32([-(2**31), 2**31 - 1, *(np.arange(-9, 9, dtype=np.int32) << shift - 1)])
    Native(layer, spec_of(x)).check(x, tolerance=0)


def test_a_residual_block_is_exact_and_fused(target):
    weights, bias = any_bytes(12, 12, dtype="int8") // 2, random(12, dtype="int32")

    def layer(x, zero, new_zero):
        sums = ops.integer_matmul(x, weights, np.int8(zero), np.int8(0)) + bias
        return ops.quantise(
            ops.dequantise(sums, np.float32(1 / 256), np.int32(0)), np.float32(1), np.int8(new_zero)
        )

    def block(x):
        first = layer(x, 0, -5)
        terms = [(first, -5), (layer(first, -5, 9), 9), (layer(first, -5, 2), 2)]
        total = sum(ops.dequantise(term, np.float32(0.3), np.int8(zero)) for term, zero in terms[::-1])
        return ops.quantise(total, np.float32(0.7), np.int8(1))

    native = Native(block, spec("n", 12, dtype="int8"))
    native.check_between_guards(any_bytes(11, 12, dtype="int8"), tolerance=0)
    assert not any("divide" in kernel and "product" not in kernel for kernel in native.kernels)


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
    native = Native(lambda x: x.astype(np.float32) @ weights, spec(3, 70, dtype="uint8"))
    native.check(random(3, 70, dtype="uint8"))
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
