"""Depthwise convolution and pooling."""

import numpy as np
import pytest

from asyncflow import ops
from tests.backends.cpu.native import Native, random, spec
from tests.backends.cpu.windows.test_convolution import convolve

# Either side of a group of pixels, with and without its margins, and of a strip.
IMAGES = [
    (0, 3, 3),
    (1, 0, 5),
    (1, 1, 1),
    (1, 2, 4),
    (2, 3, 5),
    (1, 4, 6),
    (1, 7, 7),
    (3, 2, 128),
    (1, 2, 129),
]
GEOMETRIES = {
    "strided": ((3, 3), (2, 2), (1, 1), ((0, 1), (0, 1))),
    "wide": ((5, 7), (1, 1), (1, 1), ((2, 2), (3, 3))),
    "dilated": ((2, 3), (1, 3), (3, 2), ((4, 1), (3, 2))),
    "windows wholly in the padding": ((2, 2), (1, 1), (1, 1), ((3, 3), (7, 7))),
    "one axis": ((4,), (1,), (2,), ((6, 0),)),
}


def depthwise(function, rank, channels, dtype="float32"):
    native = Native(function, spec(*"bhw"[: rank + 1], channels, dtype=dtype))
    assert len(native.kernels) == 1 and "depthwise" in native.kernels[0]
    return native


@pytest.mark.parametrize("channels", [9, 64])
def test_every_size_of_image_with_an_epilogue(target, channels):
    filters, bias = random(3, 3, 1, channels), random(channels)
    options = {"groups": channels, "padding": ((1, 1), (1, 1))}
    native = depthwise(lambda x: np.clip(convolve(x, filters, options) + bias, 0, 6), 2, channels)
    for shape in IMAGES:
        native.check_between_guards(random(*shape, channels))


@pytest.mark.parametrize(("name", "channels"), list(zip(GEOMETRIES, [15, 17, 8, 31, 33])))
def test_convolution_and_pooling_in_other_geometries(name, channels):
    window, strides, dilations, padding = GEOMETRIES[name]
    steps, filters = (
        {"strides": strides, "dilations": dilations, "padding": padding},
        random(*window, 1, channels),
    )
    for function in (
        lambda x: ops.conv(x, filters, groups=channels, **steps),
        lambda x: ops.pool(x, reduce="max", window=window, **steps),
    ):
        native = depthwise(function, len(window), channels)
        for batch, *sizes in [*IMAGES, (1, 9, 31), (1, 3, 400)]:
            native.check_between_guards(random(batch, *sizes[-len(window) :], channels))


@pytest.mark.parametrize(("reduce", "dtype"), [("max", "uint8"), ("sum", "int16"), ("sum", "float64")])
def test_pooling_other_dtypes(reduce, dtype):
    steps = dict(zip(["window", "strides", "dilations", "padding"], GEOMETRIES["strided"]))
    native = depthwise(lambda x: ops.pool(x, reduce=reduce, **steps), 2, 70, dtype)
    native.check_between_guards(random(2, 5, 14, 70, dtype=dtype), tolerance=0)


def test_nan_wins_a_maximum():
    steps = dict(zip(["window", "strides", "dilations", "padding"], GEOMETRIES["strided"]))
    x = random(1, 5, 14, 8)
    x[0, 2, ::5, 3] = np.nan
    (result,) = depthwise(lambda x: ops.pool(x, reduce="max", **steps), 2, 8).check(x, tolerance=0)
    assert np.isnan(result).any()


def test_an_infinite_filter_meets_the_padding():
    filters = random(3, 1, 8)
    filters[0] = np.inf
    native = Native(lambda x: convolve(x, filters, {"groups": 8, "padding": ((1, 1),)}), spec(1, 5, 8))
    (result,) = native.check(random(1, 5, 8))
    assert np.isnan(result[0, 0]).all()


def test_steps_that_would_overflow_are_declined():
    steps = {"window": (2,), "strides": (2**62,), "dilations": (1,), "padding": ((2**62, 2**62),)}
    assert Native(lambda x: ops.pool(x, reduce="max", **steps), spec(1, 5, 8))(random(1, 5, 8)) is None
