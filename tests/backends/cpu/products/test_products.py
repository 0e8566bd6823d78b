"""Matrix products."""

import numpy as np
import pytest

from tests.backends.cpu.native import Native, check, random, spec, spec_of

# Either side of every tile's height and width.
HEIGHTS = [0, 1, 2, 3, 5, 6, 7, 8, 9, 13, 193]
WIDTHS = [1, 2, 7, 15, 16, 17, 31, 32, 33, 65, 257]


@pytest.mark.parametrize("columns", [3, 16, 33, 300])
def test_constant_weights_with_an_epilogue_at_every_height(target, columns):
    weights, bias = random(37, columns), random(columns)
    native = Native(
        lambda x, skip: np.maximum(x @ weights + bias, 0) + skip, spec("m", 37), spec("m", columns)
    )
    assert len(native.kernels) == 1
    for rows in HEIGHTS:
        native.check_between_guards(random(rows, 37), random(rows, columns))


@pytest.mark.parametrize("transposed", [False, True])
def test_two_run_time_operands_at_awkward_sizes(target, transposed):
    right = spec("n", "k") if transposed else spec("k", "n")
    native = Native(lambda a, b: a @ (b.T if transposed else b), spec("m", "k"), right)
    for rows, depth, columns in zip(
        HEIGHTS * 2, [1, 3, 4, 5, 8, 9, 17, 1025] * 3, [*WIDTHS, 0, *WIDTHS[::-1]]
    ):
        b = random(columns, depth) if transposed else random(depth, columns)
        native.check_between_guards(random(rows, depth), b)


@pytest.mark.parametrize(
    ("left", "right"),
    [((2, 3, 5, 7), (2, 3, 7, 9)), ((2, 1, 5, 7), (3, 7, 9)), ((5, 7), (2, 7, 9)), ((3, 5, 7), (7, 1))],
)
def test_stacks_broadcast(left, right):
    check(lambda a, b: a @ b, random(*left), random(*right))
    weights = random(*right)
    check(lambda x: x @ weights, random(*left))


@pytest.mark.parametrize("dtype", ["float64", "int32", "int64", "uint8"])
def test_other_dtypes(dtype):
    check(lambda a, b: a.T @ b + 1, random(19, 7, dtype=dtype), random(19, 21, dtype=dtype), tolerance=1e-12)


def test_float64_tasks_that_start_at_any_panel_stay_inside_their_columns(target):
    native = Native(lambda a, b: a @ b + 1, spec(5, 4, dtype="f8"), spec(4, "n", dtype="f8"))
    for columns in range(250, 330, 3):
        native.check_between_guards(random(5, 4, dtype="f8"), random(4, columns, dtype="f8"))


def test_bytes_less_their_zero_points_are_multiplied_exactly_as_int32(target):
    stored = np.random.default_rng(0).integers(0, 256, (71, 45)).astype(np.int32)
    weights = stored[1:] - stored[0]
    native = Native(
        lambda x, zero: (x.astype(np.int32) - zero.astype(np.int32)) @ weights,
        spec("m", 70, dtype="uint8"),
        spec(dtype="uint8"),
    )
    assert any("product" in kernel for kernel in native.kernels)
    for rows in (1, 2, 7):
        native.check_between_guards(random(rows, 70, dtype="uint8"), np.array(255, np.uint8))


def test_wide_integers_are_not_narrowed():
    weights = np.full((4, 9), 40000, np.int32)
    check(lambda x: x.astype(np.int32) @ weights, random(3, 4, dtype="int8"))
    check(lambda x: x @ (weights // 1000), np.full((3, 4), 70000, np.int32))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_deep_matrix_is_packed_in_parts(target, transposed):
    right = spec("n", "k") if transposed else spec("k", "n")
    native = Native(lambda a, b: a @ (b.T if transposed else b) + 1, spec("m", "k"), right)
    for rows, depth, columns in [
        (1, 2049, 70),
        (2, 1024, 3),
        (29, 2048, 33),
        (523, 1027, 17),
        (7, 3100, 130),
    ]:
        b = random(columns, depth) if transposed else random(depth, columns)
        native.check_between_guards(random(rows, depth), b)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads():
    weights, x = random(1100, 130), random(200, 1100)
    (whole,) = Native(lambda x: np.tanh(x @ weights), spec("m", 1100), threads=5)(x)
    alone = Native(lambda x, w: np.tanh(x @ w), spec("m", 1100), spec_of(weights), threads=1)
    for rows in (1, 2, 7, 200):
        np.testing.assert_array_equal(alone(x[:rows], weights)[0], whole[:rows])


def test_a_long_inner_sum_stays_accurate():
    a, b = np.full((2, 300_000), 0.1, np.float32), np.ones((300_000, 2), np.float32)
    (result,) = Native(lambda a, b: a @ b, spec_of(a), spec_of(b))(a, b)
    np.testing.assert_allclose(result, 30000, rtol=2e-5)


def test_attention_needs_no_copy_for_its_transposes():
    def attention(q, k, v, mask):
        q, k, v = (x.reshape(x.shape[0], x.shape[1], 3, 8).transpose(0, 2, 1, 3) for x in (q, k, v))
        scores = q @ k.transpose(0, 1, 3, 2) / 3 + mask[:, None, None, :]
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (powers / powers.sum(-1, keepdims=True)) @ v
        return mixed.transpose(0, 2, 1, 3).reshape(mask.shape[0], mask.shape[1], 24)

    native = Native(attention, *[spec("b", "s", 24)] * 3, spec("b", "s"))
    (kernel,) = native.kernels
    assert kernel.startswith("pipeline")
    for batch, length in [(1, 1), (0, 5), (2, 17), (3, 64), (1, 301), (1, 1031)]:
        native.check_between_guards(
            *(random(batch, length, 24, seed=n) for n in range(3)), random(batch, length)
        )


PIPELINES = {
    "two products": (True, lambda q, k, v: (q @ k.mT) @ v),
    "a gather that may fail": (True, lambda q, k, v: np.arange(9, dtype="f4")[(q @ k.mT > 0) * 8] @ v),
    "scores used again": (False, lambda q, k, v: (lambda s: (s @ v, s + 1))(q @ k.mT)),
    "scores transposed": (False, lambda q, k, v: (k @ q.mT).mT @ v),
    "columns reduced": (False, lambda q, k, v: (lambda s: (s - s.sum(1, keepdims=True)) @ v)(q @ k.mT)),
    "rows reversed": (False, lambda q, k, v: (q @ k.mT)[:, ::-1] @ v),
    "scores on both sides": (False, lambda q, k, v: (lambda s: s @ s.mT)(q @ k.mT)),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_products_form_a_pipeline_only_if_they_pass_on_whole_rows(name):
    is_pipeline, function = PIPELINES[name]
    native = Native(function, spec(2, "m", 5), spec(2, "n", 5), spec(2, "n", 19))
    assert any(line.startswith("pipeline") for line in native.kernels) == is_pipeline
    for rows, columns in [(1, 1), (7, 33), (700, 90)]:
        native.check_between_guards(random(2, rows, 5), random(2, columns, 5, seed=1), random(2, columns, 19))
