"""Padding with an array's own elements."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow import ops
from tests.backends.cpu.native import Native, random, spec

MODES = ["edge", "reflect", "symmetric", "wrap"]


def padding(mode, *widths):
    return lambda x: ops.pad(x * 2, np.float32(0), *widths, mode=mode)


@pytest.mark.parametrize("mode", MODES)
def test_margins_up_to_the_whole_axis(mode):
    native = Native(padding(mode, 0, 0, 2, 3, 0, 2, 0, 0), spec("b", "h", "w", 9))
    least = {"edge": (1, 1), "reflect": (4, 3)}.get(mode, (3, 2))
    for shape in [(1, *least), (2, 5, 17), (0, 4, 4)]:
        native.check_between_guards(random(*shape, 9), tolerance=0)
    assert native(random(1, least[0] - 1, 5, 9)) is None


@pytest.mark.parametrize("mode", MODES)
def test_margins_wider_than_the_axis_still_give_numpys_answer(mode):
    x = random(3)
    for size in (3, "n"):
        function = af.function(padding(mode, 7, 20)).trace(spec(size))
        np.testing.assert_array_equal(function(x), np.pad(x * 2, (7, 20), mode))


def test_a_transposed_image_is_padded_where_it_lies():
    pad = padding("reflect", 0, 0, 0, 0, 1, 1, 1, 1)
    native = Native(lambda x: pad(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1), spec("b", 4, 5, 8))
    native.check_between_guards(random(2, 4, 5, 8), tolerance=0)
    assert len(native.kernels) == 10  # The product, and a copy for each of nine parts.
