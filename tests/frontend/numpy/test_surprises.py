"""What can't be compiled is an error that says where and what to write, never another answer."""

import math
import random
import time

import numpy as np
import pytest
from scipy import stats

import asyncflow as af
from tests.frontend.numpy.comparing import assert_as_numpy

X = np.arange(6.0).reshape(2, 3)
GENERATOR, LEGACY, DRAW = np.random.default_rng(0), np.random.RandomState(0), np.random.rand
MASKED = np.ma.masked_less(X, 2)

REFUSED = [
    (lambda x: math.gamma(x[0, 0]), "NumPy's functions"),
    (lambda x: [1.0] * x.argmax(), "a real int is needed"),
    (lambda x: {x.argmax(): 1}, "af.Table"),
    (lambda x: tuple(x[x > 0]), "with `for`"),
    (lambda x: x[x > 0].squeeze(), "pass squeeze an axis"),
    (lambda x: x + np.random.normal(size=3), "af.random"),
    (lambda x: x + np.random.default_rng().random(), "af.random"),
    (lambda x: x + np.random.Generator(np.random.PCG64()).random(), "af.random"),
    (lambda x: x + np.random.default_rng(x.argmax()).random(), "af.random"),
    (lambda x: x + GENERATOR.random(3), "af.random"),
    (lambda x: x + LEGACY.rand(3), "af.random"),
    (lambda x: x + DRAW(3), "af.random"),
    (lambda x: x + random.random(), "af.random"),
    (lambda x: x + MASKED, "np.where for a mask"),
    (lambda x: np.ma.masked_less(x, 2).mean(), "af.op"),
    (lambda x: np.roots(x[0]), r"np\.roots can't be traced.*af\.op"),
    (lambda x: x.flags, r"\.flags can't be traced"),
    (lambda x: x.T.strides, "sliding_window_view"),
    (lambda x: setattr(x + 1, "shape", 6), "reshape"),
    (lambda x: x.astype(str)[0, 0].upper(), "np.strings"),
    (lambda x: {f"over {x.min()}": x}, "static="),
    (lambda x: np.strings.add("<", str(x[0, 0])), r"\.astype\(str\)"),
    (lambda x: x.dtype.type is np.float64, "Use =="),
    (lambda x: np.errstate(divide="raise"), "af.check"),
    (lambda x: stats.rankdata(x), r"scipy\.stats\.rankdata can't be traced.*af\.op"),
    (lambda x: x + stats.norm.rvs(), "draws random numbers.*af.random"),
    (lambda x: x + time.perf_counter_ns(), "uses time"),
    (lambda x: np.random.default_rng(0).shuffle(x + 1), "af.random"),
    (lambda x: np.sort(x, order="a"), "'order' can't be traced"),
    (lambda x: np.quantile(x, 0.5, method="inverted_cdf", weights=x), "only for a vector"),
    (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), "reflect_type"),
    (lambda x: np.histogram(x, "stone"), "give a number of bins"),
    (lambda x: x.T.ravel("K"), "order='K'"),
    (lambda x: x.astype("datetime64[s]"), "not supported"),
    (lambda x: x.astype(np.uint8) + 300, "out of bounds for uint8"),
    (lambda x: x + np.ones(2), "don't broadcast"),
    (lambda x: x[0, 0, 0], "too many indices"),
    (lambda x: x[np.ones(3, bool)], "boolean index"),
    (lambda x: np.stack([x, x[:1]]), "must be equal"),
    (lambda x: np.repeat(x, x[0], axis=1), "expected integers"),
    (lambda x: np.insert(x, 1.5, 0), "expected integers"),
    (lambda x: np.unravel_index(x, (3, 3)), "expected integers"),
    (lambda x: np.ravel_multi_index((x[0], x[0]), (3, 3)), "expected integers"),
    (lambda x: np.roll(x, (1, 2), (0, 1, 0)), "2 shifts don't fit 3 axes"),
    (lambda x: np.vsplit(x[0], 3), "at least 2 axes"),
    (lambda x: np.fill_diagonal(x[None] + 1, 0), "one size"),
    (lambda x: np.diag_indices_from(x), "one size"),
    (lambda x: np.linalg.matrix_power(x, 1), "square"),
    (lambda x: np.polyder(x[0], -1), "negative"),
    (lambda x: np.polyint(x[0], -1), "negative"),
    (lambda x: np.trim_zeros(x[0], "x"), "trim='x'"),
    (lambda x: np.average(x, 0, x[:, :1]), "the array's sizes"),
    (lambda x: np.quantile(x[0], 0.5, 1, method="inverted_cdf", weights=x[0]), "out of bounds"),
    (lambda x: af.cond(x.any(), x, -x), "lambda: x.*np.where"),
    (lambda x: af.switch(x.argmax(), [x, -x]), "lambda: x.*np.where"),
    (lambda x: x + {1}, "set is not an array"),
]


@pytest.mark.parametrize(("function", "remedy"), REFUSED)
def test_the_error_has_the_line_and_the_remedy(function, remedy):
    with pytest.raises(af.TraceError, match=remedy) as raised:
        af.function(function)(X)
    assert f"test_surprises.py:{function.__code__.co_firstlineno}:" in str(raised.value)


def test_an_except_clause_cant_hide_the_error():
    def number_or_zero(x):
        try:
            return math.gamma(x)
        except Exception:
            return 0.0

    def recovering(x):
        try:
            return af.function(lambda x: math.gamma(x))(x)
        except Exception:
            return 0.0

    for function in (number_or_zero, recovering):
        with pytest.raises(af.TraceError, match="real float"):
            af.function(function)(X[0, 1])


def test_a_flag_that_is_tested_by_identity_has_to_be_static():
    def f(x, negate=True):
        return -x if negate is True else x

    assert_as_numpy(f, X)
    assert_as_numpy(f, X, True, static="negate")
    with pytest.raises(af.TraceError, match=rf"py:{f.__code__.co_firstlineno + 1}: `is`.*static="):
        af.function(f)(X, True)


def test_a_masked_argument_is_refused():
    with pytest.raises(af.SignatureError, match="mask"):
        af.function(np.sum)(MASKED)


def test_a_generator_that_the_function_seeds_itself_gives_numpys_numbers():
    assert_as_numpy(lambda x: x @ np.random.default_rng(3).normal(size=(3, 2)), X)


def test_a_value_that_escaped_its_trace_is_an_error():
    kept = []
    af.function(lambda x: kept.append(x + 1))(X)
    with pytest.raises(af.TraceError, match="escaped"):
        af.function(lambda x: x + kept[0])(X)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda a, b: (a + b, -a, a & b, a * 2.5), (True, True)),
        (lambda a: (a**-2, a / 2, a // -2, round(a / 2), max(a, 9), min([a, 2, 3])), (5,)),
        (lambda a: (math.sqrt(a), math.floor(a), math.log(a, 2), np.float32(1) * math.exp(a)), (2.5,)),
        (lambda a: (np.uint8([0, 255]) < a, np.uint8([0, 255]) > -a, np.uint8([9]).clip(-a, a)), (300,)),
        (lambda a: np.float32([1]) * (a * 2 + 1), (0.1,)),
        (lambda a: (2**a, np.ones(2) * 10**a), (-1,)),
        (lambda a: a**0.5, (-1.0,)),
        (lambda a, b: (a + b) % 7, (2**62, 2**62)),
        (lambda a: ((a + 1) / 2, (a - -1) % 10), (2**63 - 1,)),
        (lambda a: (-a / 2, abs(a) / 2), (-(2**63),)),
        (lambda a, b: a * b + a, (2**31, 2**31)),
        (lambda a: (math.floor(a), math.ceil(a), math.trunc(a), round(a)), (2**60 + 1,)),
        (lambda a: (math.floor(a), math.ceil(a), math.trunc(a), round(a)), (-2.5,)),
        (lambda a: (int(a), np.float32(2) * float(int(a)), math.isclose(a, -2.5), math.fmod(a, 2)), (-2.5,)),
    ],
)
def test_python_numbers_follow_python(function, args):
    assert_as_numpy(function, *args, jit=False)


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (lambda a: np.uint8([1]) + a, (300,), "out of bounds for uint8"),
        (lambda a: np.uint64([1]) + a, (-1,), "out of bounds for uint64"),
        (lambda a, b: a * b, (2**40, 2**40), "overflows 64 bits"),
        (lambda a, b: a + b + b + b, (2**62, 2**62), "overflows 64 bits"),
        (lambda a: 10**a, (30,), "overflows 64 bits"),
        (lambda a: 1 << a, (70,), "overflows 64 bits"),
        (lambda a: int(a), (math.nan,), "NaN"),
        (lambda a: math.floor(a), (math.inf,), "64-bit integer"),
        (lambda a: round(a), (math.nan,), "NaN"),
        (lambda a: round(a[0]), (np.float32([1e30]),), "64-bit integer"),
        (lambda a: round(a[0]), (np.uint64([2**63]),), "64-bit integer"),
        (lambda a: 1 << a, (-1,), "negative count"),
        (lambda a: 8 >> a, (-1,), "negative count"),
        (lambda a: a**-1, (0,), "negative power"),
        (lambda a: 1 // a, (0,), "by zero"),
        (lambda a: math.log(a), (-1.0,), "undefined"),
        (lambda a: np.linalg.eigvals(a), (np.array([[0.0, -1], [1, 0]]),), "complex matrix"),
    ],
)
def test_an_answer_that_the_dtype_cant_hold_fails_the_call(function, args, message):
    with pytest.raises(af.OpError, match=message):
        af.function(function)(*args)
