"""NumPy's larger functions agree with finite differences."""

import numpy as np
import pytest
from scipy import special

from tests.frontend.gradients.differences import check_gradient, floats

SQUARE, TALL, SIGNAL = floats(3, 3) + 2 * np.eye(3), floats(3, 2), floats(2, 5)


def updated_in_place(x):
    y = x.copy()
    y[1:] *= y[:-1]
    y[y > 0.3] = 0
    np.add.at(y, ([0, 0], [1, 1]), x[0])
    return y


CASES = {
    "norm": (lambda x: np.linalg.norm(x, axis=1), TALL),
    "softmax": (lambda x: [special.softmax(x, 1), special.logsumexp(x, 0)], TALL),
    "einsum": (lambda a, b: np.einsum("ij,jk->ki", a, b), SQUARE, TALL),
    "statistics": (lambda x: [x.std(axis=1), np.median(x, axis=1), np.cov(x)], SIGNAL),
    "interp": (lambda x, y: np.interp(x, np.linspace(-1, 1, 4), y), floats(3), floats(4)),
    "boolean indexing": (lambda x: x[x > 0], SIGNAL),
    "updates in place": (updated_in_place, TALL),
}


@pytest.mark.parametrize("name", CASES)
def test_function(name):
    check_gradient(*CASES[name], symbolic=False)
