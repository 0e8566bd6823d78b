"""3×3 convolution by Winograd's method."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from tests.backends.cpu.native import Native, random, spec, spec_of
from tests.backends.cpu.windows.test_convolution import convolve

SAME = {"padding": ((1, 1), (1, 1))}


def layer(filters, *shape, options=SAME, **settings):
    image = spec(*shape, filters.shape[2], dtype=filters.dtype)
    return Native(lambda x: convolve(x, filters, options), image, **settings)


def is_winograd(native):
    return any("winograd" in kernel for kernel in native.kernels)


@pytest.mark.parametrize(("channels", "outputs"), [(17, 65), (32, 31)])
def test_every_size_of_image_with_an_epilogue(target, channels, outputs):
    filters, bias = random(3, 3, channels, outputs), random(outputs)
    native = Native(
        lambda x, skip: np.maximum(convolve(x, filters, SAME) + bias + skip, 0),
        *(spec("b", "h", "w", depth) for depth in (channels, outputs)),
    )
    assert is_winograd(native) and len(native.kernels) == 1
    # Either side of a patch, a tile of patches, and a block of them.
    for shape in [
        (0, 3, 3),
        (1, 0, 4),
        (1, 1, 1),
        (1, 2, 3),
        (1, 1, 13),
        (3, 5, 4),
        (1, 10, 10),
        (2, 11, 21),
    ]:
        native.check_between_guards(random(*shape, channels), random(*shape, outputs))


@pytest.mark.parametrize("padding", [((0, 0), (0, 0)), ((0, 3), (4, 1))])
@pytest.mark.parametrize(("outputs", "dtype"), [(16, "float64"), (63, "float32"), (192, "float32")])
def test_other_paddings_and_widths(padding, outputs, dtype):
    native = layer(random(3, 3, 16, outputs, dtype=dtype), 2, 11, 12, options={"padding": padding})
    assert is_winograd(native)
    native.check_between_guards(random(2, 11, 12, 16, dtype=dtype), tolerance=50 * np.finfo(dtype).eps)


def test_an_image_may_be_a_strided_view_and_the_result_may_be_padded_next():
    filters = random(3, 3, 16, 16)

    def network(x):
        y = convolve(x[:, ::-1, ::2, 3:19], filters, SAME)
        return convolve(y, filters, SAME | {"strides": (2, 2)})

    native = Native(network, spec("b", 9, 18, 20))
    assert is_winograd(native)
    native.check_between_guards(random(2, 9, 18, 20))


@pytest.mark.parametrize("offset", [0, 100])
def test_it_is_as_accurate_as_a_direct_sum(offset):
    filters, x = random(3, 3, 128, 64), np.maximum(random(1, 14, 14, 128), 0) + offset
    exact = ops.conv.kernel(
        x.astype(float), filters.astype(float), strides=(1, 1), dilations=(1, 1), groups=1, **SAME
    )
    native, direct = (
        layer(filters, 1, 14, 14),
        Native(lambda x, w: convolve(x, w, SAME), *map(spec_of, (x, filters))),
    )
    assert is_winograd(native) and not is_winograd(direct)
    error, direct_error = (np.std(result - exact) for (result,) in (native(x), direct(x, filters)))
    assert 0 < error <= direct_error


def test_an_image_has_the_same_bits_in_any_batch_and_on_any_number_of_threads():
    filters, x = random(3, 3, 32, 130), random(5, 9, 9, 32)
    (whole,), alone = layer(filters, "b", 9, 9, threads=5)(x), layer(filters, "b", 9, 9, threads=1)
    np.testing.assert_array_equal(alone(x[3:4])[0], whole[3:4])


@pytest.mark.parametrize("value", [np.inf, np.nan, 3e38])
def test_values_that_the_transforms_would_spoil_get_the_direct_answer(value):
    filters, x = random(3, 3, 16, 16) / 100, random(1, 8, 8, 16)
    x[0, 3:6, 4, 5] = value
    assert layer(filters, 1, 8, 8)(x) is None
    result, wanted = (af.function(lambda x: convolve(x, filters, SAME), jit=jit)(x) for jit in (True, False))
    np.testing.assert_array_equal(result, wanted)
    assert np.isfinite(result[0, 0]).all()


def test_whole_or_infinite_filters_are_applied_directly():
    filters = np.rint(random(3, 3, 16, 16) * 9)
    assert not is_winograd(layer(filters, 1, 8, 8))
    assert is_winograd(layer(filters + 0.5, 1, 8, 8))
    assert not is_winograd(layer(np.where(filters > 20, np.inf, filters + 0.5), 1, 8, 8))
