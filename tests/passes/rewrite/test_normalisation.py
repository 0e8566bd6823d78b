import numpy as np
import pytest

import asyncflow as af
from asyncflow.passes.rewrite.normalisation import NORMALISATION, log_sum_exp_from_peak
from asyncflow.passes.rewrite.rewriter import rewritten
from tests.passes.rewrite.checking import check, evaluated, traced

ROWS = np.array([[0, -20, -30], [5, 5, 1], [-np.inf, 1, 2], [np.nan, 1, 2], [np.inf, 1, 2], [-np.inf] * 3])


def log_softmax(x, axis=-1, peak_axis=-1, keepdims=True):
    shifted = x - x.max(axis=peak_axis, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=axis, keepdims=keepdims))


@pytest.mark.parametrize("keepdims", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("float32", 1e-6), ("float64", 1e-14)])
def test_ties_infinities_and_nan_give_the_same_results(dtype, tolerance, keepdims):
    counts = check(
        NORMALISATION, lambda x: log_softmax(x, keepdims=keepdims), ROWS.astype(dtype), tolerance=tolerance
    )
    assert counts["log1p"] == 1


def test_a_dominant_term_leaves_the_others_their_digits():
    x = ROWS[:1].astype(np.float32)
    (result,) = evaluated(rewritten(traced(log_softmax, x), NORMALISATION), [x])
    np.testing.assert_allclose(result, np.exp(-20) + np.exp(-30), rtol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.log(np.exp(x - 100).sum(axis=-1)),
        lambda x: log_softmax(x, peak_axis=0),
        lambda x: np.log(np.exp(x - (x + 100).max(axis=-1, keepdims=True)).sum(axis=-1)),
    ],
)
def test_a_sum_that_may_have_no_term_of_one_is_right_too(function):
    # Without AVX-512, NumPy's own log1p(2) and log(3) differ in the last bit.
    assert check(NORMALISATION, function, ROWS[:2], tolerance=np.finfo(float).eps)["log1p"] == 1


def test_a_term_of_one_keeps_its_gradient():
    x = np.array([0.0, -1.0, 2.0])
    gradient = af.function(af.grad(lambda x: log_sum_exp_from_peak(x, None, keepdims=False)), jit=False)
    np.testing.assert_allclose(gradient(x), np.exp(x) / np.exp(x).sum())
