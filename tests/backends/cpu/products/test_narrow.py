"""Products with weights of 4, 8 and 16 bits, against their NumPy kernels, on each set of instructions."""

import numpy as np
import pytest

from asyncflow.backends.cpu.processor import compiling_for
from asyncflow.ir.dtypes import BFLOAT16
from asyncflow.ops.arrays.narrow import Weights, in_strips, narrow_conv, narrow_matmul, round_to_bfloat16
from asyncflow.passes.rounding import rounded_weights
from tests.backends.cpu.native import Native, integer_processors, random, spec

HEIGHTS = 0, 1, 2, 3, 4, 5, 6, 7, 8, 13


def slow_unless(quick, names):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.fixture(params=slow_unless(("host", "avx2"), integer_processors()))
def target(request):
    with compiling_for(integer_processors()[request.param]):
        yield


def coded(shape, bits, block, scales="float32", zeros=None, per_block=True, code=None):
    """Random weights, or one code throughout."""
    *window, depth, columns = shape
    blocks = int(np.prod(window)) * -(-depth // block)
    generator, table = np.random.default_rng(0), (columns, blocks if per_block else 1)
    words = generator.integers(0, 2**32, (columns, blocks * block * bits // 32), np.uint32)
    if code is not None:
        words[...] = code * (0xFFFFFFFF // (2**bits - 1))
    tables = [(generator.standard_normal(table) / 2**bits).astype(scales)]
    tables += [generator.uniform(0, 2**bits, table).astype(zeros)] if zeros else []
    return Weights(in_strips(words), tuple(map(in_strips, tables)), shape, bits, block)


def layer(weights, rounds, product=narrow_matmul, **geometry):
    form = {**weights.attributes, "rounds": rounds}
    return lambda x: product(x, weights.words, *weights.tables, **form, **geometry)


FORMS = {
    "nibbles by bytes": (lambda: coded((70, 33), 4, 32, BFLOAT16, BFLOAT16), True),
    "bytes by bytes": (lambda: coded((96, 15), 8, 48, per_block=False), True),
    "nibbles by floats": (lambda: coded((64, 65), 4, 32), False),
    "bfloat16": (lambda: rounded_weights(random(45, 47), 16), False),
}
RARER_FORMS = {
    "levels by floats": (lambda: coded((80, 70), 4, 16)._replace(levels=tuple(random(16).tolist())), False),
    "nibbles about 8 by bytes": (lambda: coded((16, 290), 4, 16, "float16"), True),
    "bytes with zeros by bytes": (lambda: coded((300, 31), 8, 256, zeros="uint8"), True),
    "nibbles with zeros by floats": (lambda: coded((33, 1), 4, 16, "float16", "uint8"), False),
    "bytes by floats": (lambda: coded((1100, 32), 8, 128, per_block=False), False),
    "bytes with zeros by floats": (lambda: coded((5, 64), 8, 32, zeros="float32", per_block=False), False),
}


@pytest.mark.parametrize("name", slow_unless(FORMS, FORMS | RARER_FORMS))
def test_every_height_is_right_and_gives_each_row_the_same_bits(target, name):
    make, rounds = (FORMS | RARER_FORMS)[name]
    weights = make()
    native, x = Native(layer(weights, rounds), spec("m", weights.shape[0])), random(197, weights.shape[0])
    (whole,) = native.check_between_guards(x, least_scale=1)
    for rows in HEIGHTS:
        (part,) = native.check_between_guards(x[:rows], least_scale=1)
        np.testing.assert_array_equal(part, whole[:rows])


@pytest.mark.parametrize(
    ("name", "code"), [("bytes by bytes", 0), ("bytes by bytes", 255), ("nibbles by bytes", 15)]
)
def test_the_largest_codes_do_not_saturate(target, name, code):
    like = FORMS[name][0]()
    dtypes = [table.dtype for table in like.tables]
    weights = coded(like.shape, like.bits, like.block, *dtypes, per_block=like.bits == 4, code=code)
    x = np.array([[3], [-3]], np.float32).repeat(like.shape[0], 1)
    (result,) = Native(layer(weights, True), spec("m", like.shape[0]))(x)
    np.testing.assert_allclose(result, x @ weights.widened().astype(float), 1e-5, 1e-4)


@pytest.mark.parametrize("name", FORMS)
def test_a_row_of_zeros_or_with_a_nan_affects_no_other(target, name):
    make, rounds = FORMS[name]
    weights = make()
    native, x = Native(layer(weights, rounds), spec("m", weights.shape[0])), random(7, weights.shape[0])
    (before,) = native(x)
    x[0], x[2, -1], x[3, 0], x[5] = 0, np.nan, -np.inf, 1e-42
    for result in (native(x)[0], native.reference(x)):
        assert not result[0].any() and np.isnan(result[2]).all() and not np.isfinite(result[3]).any()
        assert np.abs(result[5]).max() < 1e-38
    np.testing.assert_array_equal(native(x)[0][[1, 4, 6]], before[[1, 4, 6]])


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize(
    ("image", "shape", "geometry"),
    [
        ((2, 7, 5, 20), (3, 3, 20, 33), ((1, 2), (1, 1), ((1, 1), (2, 0)))),
        ((1, 19, 32), (3, 32, 40), ((2,), (3,), ((0, 0),))),
    ],
)
def test_convolution(bits, image, shape, geometry):
    geometry = dict(zip(("strides", "dilations", "padding"), geometry))
    function = layer(rounded_weights(random(*shape), bits), True, narrow_conv, **geometry)
    Native(function, spec("n", "h", *image[2:])).check_between_guards(random(*image), least_scale=10)


def test_rows_may_be_strided_views():
    function = layer(FORMS["bytes by bytes"][0](), True)
    native = Native(lambda x: (function(x[::2, 1:97]), function(x[:96].T)), spec(99, 99))
    native.check_between_guards(random(99, 99), least_scale=1)


def test_gains_are_applied_as_the_rows_are_rounded(target):
    function, gains, x = layer(FORMS["bytes by bytes"][0](), True), random(96), random(5, 96)
    native = Native(lambda x: function(x * gains), spec("m", 96))
    native.check_between_guards(x, least_scale=1)
    assert len(native.kernels) == 2
    Native(lambda x: (function(x * gains[:5, None]), function(x * x[0])), spec(5, 96)).check(x, least_scale=1)


def test_rounding_to_bfloat16_is_that_of_ml_dtypes(target):
    ties = (np.arange(0, 2**16, 37, dtype=np.uint32) << 16)[:, None] + np.uint32([0x7FFF, 0x8000, 0x8001])
    x = np.append(ties.view(np.float32), np.float32([np.inf, -np.inf, np.nan, 3.4e38, -0.0]))
    (result,) = Native(round_to_bfloat16, spec("n"))(x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(result, x.astype(BFLOAT16).astype(np.float32))


def rounded_product(a, b):
    return round_to_bfloat16(a) @ round_to_bfloat16(b)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_two_rounded_arrays(is_transposed):
    def function(a, b):
        return rounded_product(a, np.swapaxes(b, 1, 2) if is_transposed else b)

    native = Native(function, spec(2, "m", "k"), spec(2, "n", "k") if is_transposed else spec(2, "k", "n"))
    for rows, depth, columns in [(1, 7, 33), (2, 1, 2), (9, 67, 70), (17, 64, 31), (3, 2051, 35)]:
        a, b = (
            random(2, rows, depth),
            random(2, columns, depth) if is_transposed else random(2, depth, columns),
        )
        (whole,) = native.check_between_guards(a, b, least_scale=depth**0.5)
        np.testing.assert_array_equal(native(a[:, :1], b)[0], whole[:, :1])


def test_rounded_attention_is_one_pipeline():
    def attention(q, k, v):
        scores = np.exp(rounded_product(q, np.swapaxes(k, 1, 2)) / 8)
        return rounded_product(scores / scores.sum(-1, keepdims=True), v)

    native = Native(attention, *[spec(3, "n", 24)] * 3)
    # A last bit of a score may decide which way it is rounded.
    native.check_between_guards(*(random(3, 141, 24, seed=seed) for seed in range(3)), tolerance=1e-3)
    assert sum(line.startswith("pipeline") for line in native.kernels) == 1
