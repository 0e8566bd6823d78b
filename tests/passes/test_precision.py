"""`precision=`: what is narrowed, how near the results stay, and what stays true of the function."""

import pickle

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ir.dtypes import BFLOAT16
from asyncflow.ir.graph import reachable
from asyncflow.passes.rounding import rounded_weights
from asyncflow.passes.rows import prove_rows
from tests.backends.cpu.native import random, spec

# The error of one product of random factors, over the size of its result.
ERRORS = {"bfloat16": (1e-3, 4e-3), "int8": (3e-3, 0.02), "int4": (0.03, 0.09)}
# What a weight takes in a file, with its share of the scales.
BYTES = {"bfloat16": 2, "int8": 1.04, "int4": 0.625}
WEIGHTS, X = random(128, 256), random(9, 128)
each_precision = pytest.mark.parametrize("precision", ERRORS)


def error(result, expected):
    assert result.dtype == expected.dtype and result.shape == expected.shape
    return np.linalg.norm(result.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def assert_narrowed(result, expected, precision):
    least, most = ERRORS[precision]
    assert least < error(result, expected) < most


def op_names(function):
    return {op.name for graph in reachable([signature_of(function).traces[0].graph]) for op in graph.ops}


def saved_size(function, tmp_path):
    af.save(tmp_path / "saved.afb", function)
    return (tmp_path / "saved.afb").stat().st_size


def rounded(x):
    return x.astype(BFLOAT16).astype(float)


@each_precision
@pytest.mark.parametrize("jit", [True, False])
def test_a_product_is_near_and_its_file_is_narrow(precision, jit, tmp_path):
    function = af.function(lambda x: x @ WEIGHTS, precision=precision, jit=jit)
    assert_narrowed(result := function(X), X @ WEIGHTS, precision)
    assert saved_size(function, tmp_path) < WEIGHTS.size * BYTES[precision] + 4 * len(WEIGHTS) + 1024
    for again in (af.load(tmp_path / "saved.afb", jit=jit)["main"], pickle.loads(pickle.dumps(function))):
        np.testing.assert_array_equal(again(X), result)


@each_precision
def test_loading_narrows_as_tracing_does(precision, tmp_path):
    af.save(tmp_path / "wide.afb", af.function(lambda x: x @ WEIGHTS).trace(spec("n", 128)))
    np.testing.assert_array_equal(
        af.load(tmp_path / "wide.afb", precision=precision)["main"](X),
        af.function(lambda x: x @ WEIGHTS, precision=precision)(X),
    )


@pytest.mark.parametrize("shape", [(128, 256), (3, 2), (50, 1)])
def test_bfloat16_rounds_both_factors_and_nothing_else(shape):
    x, weights = random(5, shape[0]), random(*shape)
    results = af.function(lambda x, y: (x @ weights, x @ y, x * 3), precision="bfloat16")(x, weights)
    for product in results[:2]:
        np.testing.assert_allclose(product, rounded(x) @ rounded(weights), atol=2e-5)
    np.testing.assert_array_equal(results[2], x * 3)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_results_keep_their_dtype(dtype):
    x, weights = X.astype(dtype), WEIGHTS.astype(dtype)
    assert_narrowed(af.function(lambda x: x @ weights, precision="int8")(x), x @ weights, "int8")


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: x[0] @ WEIGHTS,
        lambda x: WEIGHTS.T @ x.T,
        lambda x: WEIGHTS.T @ x[0],
        lambda x: x[None] @ WEIGHTS[None],
        lambda x: np.einsum("bi,io->bo", x, WEIGHTS),
        lambda x: np.dot(x.reshape(3, 3, 128), 2 * WEIGHTS),
    ],
)
def test_other_spellings_of_a_product_are_narrowed(layer):
    assert_narrowed(af.function(layer, precision="int8")(X), layer(X), "int8")


@each_precision
@pytest.mark.parametrize(
    ("product", "groups"), [(ops.conv, 1), (ops.conv, 2), (ops.conv, 16), (ops.conv_transpose, 1)]
)
def test_convolutions(precision, product, groups, tmp_path):
    filters, image = random(3, 3, 64 // groups, 128), random(2, 6, 5, 64)
    geometry = {"strides": (1, 1), "dilations": (1, 1), "groups": groups}
    geometry |= {"padding": ((1, 1), (1, 1))} if product is ops.conv else {}
    function = af.function(lambda x: product(x, filters, **geometry), precision=precision)
    kept = "int8" if precision == "int4" and (product is not ops.conv or groups == 16) else precision
    assert_narrowed(function(image), product(image, filters, **geometry), kept)
    assert saved_size(function, tmp_path) < filters.size * BYTES[kept] + 2000


@each_precision
def test_a_tied_table_is_stored_once(precision, tmp_path):
    table, ids = np.ascontiguousarray(WEIGHTS.T[:250]), np.array([[0, 249, -1], [33, 7, -250]])
    function = af.function(lambda ids, x: (table[ids], x @ table.T), precision=precision)
    kept = "int8" if precision == "int4" else precision
    for result, expected in zip(function(ids, X), (table[ids], X @ table.T)):
        assert_narrowed(result, expected, kept)
    assert saved_size(function, tmp_path) < WEIGHTS.size * BYTES[kept] + 6000
    with pytest.raises(af.OpError, match="250"):
        function(ids + 1, X)


def test_a_table_that_no_product_reads_is_left_alone():
    np.testing.assert_array_equal(
        af.function(lambda at: WEIGHTS[at], precision="int4")(np.arange(3)), WEIGHTS[:3]
    )


def test_weights_inside_loops_and_branches_are_narrowed(tmp_path):
    weights = af.constant(WEIGHTS[:, :128] / 12)

    def model(x, steps):
        x = af.while_loop(lambda n, x: n < steps, lambda n, x: (n + 1, x @ weights), (0, x))[1]
        return af.cond(steps > 1, lambda: x @ weights, lambda: x)

    function = af.function(model, precision="int8")
    assert 0.005 < error(function(X, np.array(2)), af.function(model)(X, np.array(2))) < 0.04
    assert saved_size(function, tmp_path) < 128 * 128 * 1.3


def test_a_function_keeps_its_precision_inside_another():
    inner = af.function(lambda x: x @ WEIGHTS, precision="int8")
    other = random(256, 128)
    narrow, exact = af.function(lambda x: (inner(x), x @ other.T))(X)
    np.testing.assert_array_equal(narrow, inner(X))
    assert error(exact, X @ other.T) < 1e-6


def test_weights_that_change_are_noticed():
    weights = WEIGHTS.copy()
    function = af.function(lambda x: x @ weights, precision="int8")
    function(X)
    weights *= -2
    assert error(function(X), X @ weights) < ERRORS["int8"][1]


@each_precision
def test_rows_stay_independent(precision):
    table, filters = random(64, 32), random(3, 32, 32)

    def model(ids):
        x = ops.conv(table[ids], filters, strides=(1,), dilations=(1,), padding=((1, 1),), groups=1)
        return np.tanh(x @ np.swapaxes(x, 1, 2) / 100) @ x @ table.T

    function = af.function(model, precision=precision).trace(spec("n", "length", dtype="int64"))
    assert {"narrow_conv", "narrow_matmul"} <= op_names(function)
    assert prove_rows(signature_of(function).traces[0]).independent
    ids = random(5, 7, dtype="int64") % 64
    np.testing.assert_array_equal(function(ids)[3:4], function(ids[3:4]))


@each_precision
def test_gradients_go_through_narrow_weights(precision):
    layer = af.function(lambda x: x @ WEIGHTS, precision=precision)
    outer = random(9, 256)
    slope = af.function(af.grad(lambda x: (layer(x) * outer).sum()))(X)
    assert_narrowed(slope, outer @ WEIGHTS.T, precision)


def test_gradients_go_through_convolutions_and_roundings():
    filters, image = random(3, 32, 32), random(2, 5, 32)

    def model(x):
        return ops.conv(x, filters, strides=(2,), dilations=(1,), padding=((1, 0),), groups=1) @ x[0].T

    def slope(layer):
        return af.function(af.grad(lambda x: (layer(x) * random(2, 2, 5)).sum()))(image)

    assert_narrowed(slope(af.function(model, precision="bfloat16")), slope(model), "bfloat16")


def test_a_stopped_gradient_stays_stopped():
    def model(x):
        return af.stop_gradient(3 * x) @ WEIGHTS + x @ af.stop_gradient(WEIGHTS)

    layer, outer = af.function(model, precision="int8"), random(9, 256)
    assert_narrowed(af.function(af.grad(lambda x: (layer(x) * outer).sum()))(X), outer @ WEIGHTS.T, "int8")


@each_precision
def test_a_device_gives_the_hosts_answers(precision):
    def model(x):
        return x[:, :100] @ WEIGHTS[:100]

    on_host, on_device = (
        af.function(model, precision=precision, device=name)(X) for name in ("cpu", "stream:0")
    )
    assert error(on_device, on_host) < 1e-6


@pytest.mark.parametrize("odd_one", [np.inf, np.nan, 1e300])
def test_weights_that_integers_cannot_stand_for_stay_floats(odd_one):
    weights = WEIGHTS.astype(float)
    weights[3, 4] = odd_one
    x = X.astype(float)
    np.testing.assert_allclose(af.function(lambda x: x @ weights, precision="int8")(x), x @ weights)


@each_precision
def test_whole_numbers_and_outer_products_stay_exact(precision):
    weights, x = random(128, 64, dtype="int8").astype(np.float32), random(3, 128, dtype="uint8")
    positions = np.arange(1000, dtype=np.float32)[:, None]

    def model(x, positions):
        return (x.astype(np.float32) - 3) @ weights, positions @ WEIGHTS[:1]

    for result, expected in zip(af.function(model, precision=precision)(x, positions), model(x, positions)):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_columns_of_zeros_of_one_number_and_of_tiny_numbers(bits):
    weights = random(64, 32)
    weights[:, 0], weights[:, 1], weights[:, 2] = 0, -5, weights[:, 2] * 1e-30
    weights[:, 3], weights[:, 4] = weights[:, 3] * 1e34, 1e-45
    near = rounded_weights(weights, bits).widened()
    assert (np.abs(near - weights) <= np.abs(weights).max(0) / 2 ** (bits - 2) + 1e-44).all()


def test_small_weights_for_large_inputs_keep_their_digits_in_int4():
    sizes = np.where(np.arange(128) % 19 == 0, 50, 1).astype(np.float32)
    weights, x = WEIGHTS / sizes[:, None], X * sizes
    weights[5], weights[:, 7] = 0, 0
    assert_narrowed(af.function(lambda x: x @ weights, precision="int4")(x), x @ weights, "int4")


def test_nibbles_are_nearer_than_plain_rounding():
    blocks = np.random.default_rng(0).standard_t(4, (8, 32, 64)).astype(np.float32)
    low, high = blocks.min(1, keepdims=True), blocks.max(1, keepdims=True)
    plain = np.rint((blocks - low) / (high - low) * 15) * (high - low) / 15 + low
    assert error(rounded_weights(blocks.reshape(256, 64), 4).widened().reshape(blocks.shape), blocks) < error(
        plain, blocks
    )


@pytest.mark.parametrize("precision", ["float16", "INT8", 8, ["int8"]])
def test_an_unknown_precision_is_refused(precision):
    with pytest.raises(af.Error, match="precision must be None or one of 'bfloat16', 'int8', 'int4'"):
        af.function(lambda x: x, precision=precision)
