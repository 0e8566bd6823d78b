"""Long and dilated convolutions by Winograd's method along one axis, and those with few outputs."""

import numpy as np
import pytest

import asyncflow as af
from tests.backends.cpu.native import Native, random, spec, spec_of
from tests.backends.cpu.windows.test_convolution import convolve


def has_lines(native):
    return any("winograd_lines" in kernel for kernel in native.kernels)


@pytest.mark.parametrize(("taps", "dilation", "channels", "outputs"), [(3, 1, 33, 65), (7, 3, 32, 47)])
def test_every_length_with_an_epilogue(target, taps, dilation, channels, outputs):
    filters, reach = random(taps, channels, outputs), (taps - 1) * dilation
    options = {"dilations": (dilation,), "padding": ((reach - 1, 1),)}
    native = Native(
        lambda x, skip: np.maximum(convolve(x, filters, options) + skip, 0),
        *(spec("b", "t", depth) for depth in (channels, outputs)),
    )
    assert has_lines(native) and len(native.kernels) == 1
    for shape in [(0, 3), (1, 1), (1, 2), (2, 4), (1, 5), (3, 13), (1, 12), (2, 211)]:
        native.check_between_guards(random(*shape, channels), random(*shape, outputs))


@pytest.mark.parametrize("taps", [3, 4, 5, 6, 9, 11])
def test_the_error_is_near_that_of_a_direct_sum(taps):
    filters, x = random(taps, 64, 64), random(1, 200, 64)
    native = Native(lambda x: convolve(x, filters, {}), spec_of(x))
    exact = convolve(x.astype(float), filters.astype(float), {})
    assert has_lines(native)
    assert np.abs(native(x)[0] - exact).max() < 4e-6 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("image", "window", "options"),
    [
        ((2, 7, 23), (3, 3), {"dilations": (2, 2), "padding": ((2, 2), (2, 3))}),
        ((1, 9, 24), (2, 5), {"strides": (2, 1), "padding": ((3, 0), (0, 0))}),
        ((2, 80, 1), (5, 1), {"dilations": (2, 1)}),
        ((1, 1, 90), (1, 3), {}),
    ],
)
def test_windows_of_images(image, window, options):
    filters, x = random(*window, 32, 32, dtype="float64"), random(*image, 32, dtype="float64")
    native = Native(lambda x: convolve(x, filters, options), spec_of(x))
    assert has_lines(native)
    native.check_between_guards(x, tolerance=1e-13)


def test_an_infinity_reaches_only_the_windows_that_hold_it():
    filters, x = random(7, 32, 32), random(1, 100, 32)
    x[0, 50, 3] = np.inf
    result = af.function(lambda x: convolve(x, af.constant(filters), {}))(x)
    assert np.flatnonzero(~np.isfinite(result).all(-1)).tolist() == list(range(44, 51))


@pytest.mark.parametrize(("image", "shape"), [((2, 19, 37), (7, 37, 1)), ((1, 4, 5, 16), (2, 3, 16, 3))])
def test_few_outputs_are_dot_products(target, image, shape):
    filters, x = random(*shape), random(*image)
    options = {"padding": ((1, 2),) * (len(image) - 2), "dilations": (2,) * (len(image) - 2)}
    native = Native(lambda x: np.tanh(convolve(x, filters, options)), spec("b", *image[1:]))
    native.check_between_guards(x)
    assert any("reduce_add" in kernel for kernel in native.kernels) == (shape[-1] * 20 <= target.vector_bytes)
