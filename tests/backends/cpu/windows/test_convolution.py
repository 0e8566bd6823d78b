"""Convolution and pooling."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from tests.backends.cpu.native import Native, check, random, spec, spec_of

CONVOLUTIONS = {
    "pointwise": ((2, 5, 6, 8), (1, 1, 8, 20), {}),
    "padded": ((2, 7, 6, 5), (3, 3, 5, 17), {"padding": ((1, 1), (1, 1))}),
    "strided": ((1, 11, 12, 3), (7, 5, 3, 9), {"padding": ((3, 2), (0, 1)), "strides": (2, 3)}),
    "dilated": ((1, 9, 9, 4), (3, 2, 4, 6), {"dilations": (2, 3)}),
    "grouped": ((2, 6, 6, 12), (3, 3, 4, 18), {"groups": 3, "padding": ((1, 1), (1, 1))}),
    "narrow groups": ((2, 5, 6, 24), (3, 3, 2, 36), {"groups": 12, "strides": (2, 1)}),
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


def test_an_infinity_stays_in_its_group():
    image, shape, options = CONVOLUTIONS["narrow groups"]
    filters, x = random(*shape), random(*image)
    x[..., 0] = np.inf
    result = af.function(lambda x: convolve(x, filters, options))(x)
    assert np.isfinite(result[..., 3:]).all() and not np.isfinite(result[..., :3]).any()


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


# The filters' shape, then the strides, dilations and groups.
TRANSPOSED = {
    "twice the size": ((2, 2, 5, 17), (2, 2), (1, 1), 1),
    "overlapping": ((3, 4, 5, 6), (2, 1), (1, 2), 1),
    "with gaps": ((2, 5, 6), (4,), (1,), 1),
    "shorter than a stride": ((1, 5, 6), (3,), (1,), 1),
    "dilated": ((5, 2, 9), (4,), (6,), 3),
    "depthwise": ((4, 1, 9), (2,), (3,), 9),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_transposed_convolution(name):
    shape, strides, dilations, groups = TRANSPOSED[name]
    filters, channels, rank = random(*shape), shape[-2] * groups, len(strides)

    def layer(x, filters):
        return ops.conv_transpose(x, filters, strides=strides, dilations=dilations, groups=groups)

    native = Native(lambda x: layer(x, filters), spec(*"bhw"[: rank + 1], channels))
    for sizes in [(0, 2, 2), (1, 1, 1), (2, 7, 5)]:
        native.check_between_guards(random(*sizes[: rank + 1], channels))
    for size in (1, 4):
        x = random(2, *[size] * rank, channels)
        Native(layer, spec_of(x), spec_of(filters)).check_between_guards(x, filters)


def test_a_whole_network_is_one_native_call():
    stem, inner, each, up = (
        random(*shape) / 9 for shape in [(3, 3, 3, 16), (3, 3, 16, 16), (3, 3, 1, 16), (2, 2, 16, 4)]
    )
    same, halving = {"padding": ((1, 1), (1, 1))}, {"strides": (2, 2), "dilations": (1, 1)}

    def network(x):
        x = ops.pad(x.transpose(0, 2, 3, 1), np.float32(0), 0, 0, 1, 1, 1, 1, 0, 0, mode="reflect")
        x = ops.pool(np.maximum(convolve(x, stem, {}), 0), reduce="max", window=(3, 3), **halving, **same)
        x = x + convolve(convolve(x, inner, same), each, same | {"groups": 16})
        x = x * np.tanh(x.mean((1, 2), keepdims=True))
        return ops.conv_transpose(x, up, groups=1, **halving).max((1, 2))

    native = Native(network, spec("b", 3, "h", "w"))
    assert len(native.clusters) == 1 and native.steps[-1] in native.clusters
    native.check_between_guards(random(2, 3, 13, 18))
