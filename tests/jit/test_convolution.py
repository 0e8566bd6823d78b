"""Convolution and pooling."""

import numpy as np
import pytest

from asyncflow import ops
from tests.jit.native import Native, check, random, spec, spec_of

CONVOLUTIONS = {
    "pointwise": ((2, 5, 6, 8), (1, 1, 8, 20), {}),
    "padded": ((2, 7, 6, 5), (3, 3, 5, 17), {"padding": ((1, 1), (1, 1))}),
    "strided": ((1, 11, 12, 3), (7, 5, 3, 9), {"padding": ((3, 2), (0, 1)), "strides": (2, 3)}),
    "dilated": ((1, 9, 9, 4), (3, 2, 4, 6), {"dilations": (2, 3)}),
    "grouped": ((2, 6, 6, 12), (3, 3, 4, 18), {"groups": 3, "padding": ((1, 1), (1, 1))}),
    "depthwise": ((2, 7, 8, 19), (3, 3, 1, 19), {"groups": 19, "padding": ((1, 1), (1, 1))}),
    "depthwise twice over": ((1, 9, 9, 4), (5, 5, 1, 8), {"groups": 4, "strides": (2, 2)}),
    "one channel": ((2, 6, 6, 1), (3, 3, 1, 1), {}),
    "one axis": ((2, 20, 6), (4, 6, 10), {"padding": ((3, 0),)}),
    "three axes": ((1, 4, 5, 6, 2), (2, 3, 2, 2, 5), {}),
    "no window fits": ((1, 2, 9, 4), (3, 3, 4, 6), {}),
    "many channels": ((2, 13, 10, 64), (3, 3, 64, 72), {"padding": ((1, 1), (1, 1))}),
}


def convolve(x, filters, options):
    ones = (1,) * (x.ndim - 2)
    defaults = {"strides": ones, "dilations": ones, "padding": ((0, 0),) * len(ones), "groups": 1}
    return ops.conv(x, filters, **defaults | options)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_with_free_image_sizes(target, name):
    image, shape, options = CONVOLUTIONS[name]
    filters, free = random(*shape), spec(*"bhwd"[: len(image) - 1], image[-1])
    native = Native(lambda x: np.maximum(convolve(x * 2, filters, options) + 1, 0), free)
    native.check_between_guards(random(*image))


@pytest.mark.parametrize("name", [name for name in CONVOLUTIONS if name != "no window fits"])
def test_convolution_with_fixed_sizes_and_run_time_filters(name):
    image, shape, options = CONVOLUTIONS[name]
    native = Native(lambda x, filters: convolve(x, filters, options), spec(*image), spec(*shape))
    native.check_between_guards(random(*image), random(*shape))


@pytest.mark.parametrize("name", ["pointwise", "padded", "grouped", "depthwise"])
def test_eight_bit_convolution_is_exact(name):
    image, shape, options = CONVOLUTIONS[name]
    filters, x = random(*shape, dtype="int32"), random(*image, dtype="int8")
    Native(lambda x: convolve(x.astype(np.int32) - 3, filters, options), spec_of(x)).check_between_guards(x)


@pytest.mark.parametrize(("reduce", "dtype"), [("max", "float32"), ("sum", "float32"), ("max", "int8")])
def test_pooling(reduce, dtype):
    geometry = {"window": (3, 4), "strides": (2, 1), "dilations": (1, 2), "padding": ((1, 1), (0, 2))}
    check(lambda x: ops.pool(x, reduce=reduce, **geometry), random(2, 9, 11, 19, dtype=dtype))


def test_transposes_between_convolutions_cost_nothing():
    filters, bias = random(1, 1, 16, 16), random(16, 1, 1)

    def layer(x):
        return np.maximum(convolve(x.transpose(0, 2, 3, 1), filters, {}).transpose(0, 3, 1, 2) + bias, 0)

    native = Native(lambda x: layer(layer(x.transpose(0, 3, 1, 2))).mean((2, 3)), spec("b", 5, 6, 16))
    native.check(random(2, 5, 6, 16))
    assert len(native.kernels) == 3
