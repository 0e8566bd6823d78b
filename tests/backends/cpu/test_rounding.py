"""The native tests' own bounds."""

import numpy as np
import pytest

from tests.backends.cpu.native import Native, random, spec
from tests.backends.cpu.rounding import assert_within_rounding


def test_a_wrong_small_element_fails_beside_large_ones():
    x, weights = random(3, 40) * np.float32([[1e4], [1], [1e-4]]), random(40, 5)
    native = Native(lambda x: x @ weights, spec(3, 40))
    (result,) = native.check(x)
    result[2, 0] *= 1.01
    with pytest.raises(AssertionError, match="further from NumPy's than rounding explains"):
        assert_within_rounding([result], [x @ weights], native.graph, [x], tolerance=1e-5)
