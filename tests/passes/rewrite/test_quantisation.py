import numpy as np
import pytest

from asyncflow import ops
from asyncflow.ops.registry import all_definitions, lookup
from asyncflow.passes.rewrite.quantisation import QUANTISATION
from tests.passes.rewrite.checking import check

RNG = np.random.default_rng(0)
BYTES = RNG.integers(0, 256, (8, 8)).astype(np.uint8)
WEIGHTS = RNG.integers(-128, 128, (8, 5)).astype(np.float32)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("centred", "keeps_bytes"),
    [
        (lambda x: x, True),
        (lambda x: x - 3, True),
        (lambda x: (x - 3).T[::-1], True),
        (lambda x: np.broadcast_to(x[:1] - 3, (2, 4, 8)), True),
        (lambda x: (x - 3)[np.array([5, 0, 5])], True),
        (lambda x: x - 3 - 4, False),
        (lambda x: 3 - x, False),
        (lambda x: x - x[0], False),
        (lambda x: x + x, False),
    ],
)
def test_a_product_of_whole_numbers_is_found(centred, keeps_bytes, dtype):
    counts = check(QUANTISATION, lambda x: centred(x.astype(np.float32)) @ WEIGHTS, BYTES.astype(dtype))
    assert (counts["matmul"], counts["integer_matmul"], counts["cast"]) == (0, 1, not keeps_bytes)


def test_a_convolution_is_padded_with_a_zero_point_that_comes_at_run_time():
    filters = RNG.integers(-128, 128, (3, 8, 2)).astype(np.float32)

    def layer(x, zero):
        image = x.astype(np.float32) - zero.astype(np.float32)
        return ops.conv(image, filters, strides=(1,), dilations=(1,), padding=((2, 1),), groups=1)

    assert check(QUANTISATION, layer, BYTES[None], np.array([77], np.uint8))["integer_conv"] == 1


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
    assert check(QUANTISATION, lambda x: layer(x.astype(np.float32)), BYTES)["matmul"] == 1


def test_a_file_cant_name_an_integer_product():
    assert lookup("integer_matmul") is None and "integer_conv" not in all_definitions()
