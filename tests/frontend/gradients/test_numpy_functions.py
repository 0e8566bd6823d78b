"""NumPy's larger functions, and the ops beneath them, agree with finite differences."""

import numpy as np
import pytest

from tests.frontend.gradients.differences import check_gradient, floats

SQUARE, TALL, SIGNAL = floats(3, 3) + 2 * np.eye(3), floats(3, 2), floats(2, 5)


def positive_definite(x):
    return x @ x.T + np.eye(3)


def rebuilt_from_svd(x):
    u, s, vh = np.linalg.svd(x, full_matrices=False)
    return s, (u * np.sqrt(s)) @ vh


def rebuilt_from_eigh(x):
    values, vectors = np.linalg.eigh(positive_definite(x))
    return values, (vectors * np.log(values)) @ vectors.T


def updated_in_place(x):
    y = x.copy()
    y[1:] *= y[:-1]
    y[y > 0.3] = 0
    np.add.at(y, ([0, 0], [1, 1]), x[0])
    return y


CASES = {
    "inv": (np.linalg.inv, SQUARE),
    "solve": (np.linalg.solve, SQUARE, TALL),
    "det": (np.linalg.det, SQUARE),
    "slogdet": (lambda x: np.linalg.slogdet(x)[1], SQUARE),
    "cholesky": (lambda x: np.linalg.cholesky(positive_definite(x)), SQUARE),
    "eigh": (rebuilt_from_eigh, SQUARE),
    "eigvalsh": (np.linalg.eigvalsh, SQUARE),
    "svd tall": (rebuilt_from_svd, TALL),
    "svd wide": (rebuilt_from_svd, TALL.T.copy()),
    "svdvals": (np.linalg.svdvals, TALL),
    "qr": (lambda x: tuple(np.linalg.qr(x)), TALL),
    "norm": (lambda x: np.linalg.norm(x, axis=1), TALL),
    "fft": (lambda x: [np.fft.fft(x), np.fft.ifft(x * 1j + x[0], n=4)], SIGNAL),
    "rfft": (lambda x: [np.fft.rfft(x), np.abs(np.fft.rfft(x, n=4))], SIGNAL),
    "irfft": (lambda x: [np.fft.irfft(x[0] + 1j * x[1]), np.fft.irfft(x[0] + 1j * x[1], n=5)], SIGNAL),
    "convolve": (lambda a, b: [np.convolve(a, b), np.correlate(a, b, "same")], floats(5), floats(3)),
    "accumulate": (lambda x: np.maximum.accumulate(x, axis=1), SIGNAL),
    "einsum": (lambda a, b: np.einsum("ij,jk->ki", a, b), SQUARE, TALL),
    "statistics": (lambda x: [x.std(axis=1), np.median(x, axis=1), np.cov(x)], SIGNAL),
    "interp": (lambda x, y: np.interp(x, np.linspace(-1, 1, 4), y), floats(3), floats(4)),
    "boolean indexing": (lambda x: x[x > 0], SIGNAL),
    "updates in place": (updated_in_place, TALL),
}


@pytest.mark.parametrize("name", CASES)
def test_function(name):
    check_gradient(*CASES[name], symbolic=False)
