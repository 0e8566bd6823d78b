"""The table in the docs is current, and everything in it is compared with the real thing."""

import ast
import math
import operator

import numpy as np
import pytest
from scipy import special

from asyncflow.frontend.numpy import scipy_special
from asyncflow.frontend.rebinding import python_math
from tests.frontend.numpy import supported
from tests.frontend.numpy.cases import CASES
from tests.frontend.numpy.comparing import assert_as_numpy


def test_the_table_is_current():
    assert supported.PAGE.read_text("utf-8") == supported.page(), (
        "run python -m tests.frontend.numpy.supported"
    )


def used_by(case):
    for node in ast.walk(ast.parse(case.source)):
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node)
            if path.startswith("np.") and path.replace(".", "").isidentifier():
                yield operator.attrgetter(path[3:])(np)
            else:
                yield getattr(np.ndarray, node.attr, None)


def test_at_least_250_are_listed_and_each_has_a_case():
    used = {id(thing) for case in CASES for thing in used_by(case)}
    listed = [(where, *item) for where, names in supported.numpy_names().items() for item in names.items()]
    assert len(listed) >= 250
    assert [(where, name) for where, name, thing in listed if id(thing) not in used] == []


@pytest.mark.parametrize("function", python_math.FUNCTIONS, ids=lambda function: function.__name__)
def test_math(function):
    count = 2 if function.__name__ in "atan2 copysign fmod hypot isclose log pow".split() else 1  # noqa: SIM905
    args = (
        [(1.0, 2.0), (4.0, -2.0)] if function is math.dist else [1.5 if function is math.acosh else 0.75, 2.5]
    )
    assert_as_numpy(lambda *given: function(*given), *args[: count + (function is math.dist)], jit=False)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scipy_special(dtype):
    x = np.array([[0, 0.25, 1, 30], [-1, -2.5, 0.75, 3], [np.nan, np.inf, -np.inf, 0]], dtype)
    for ufunc in (getattr(special, name) for name in scipy_special.UFUNCS):
        assert_as_numpy(lambda *given, ufunc=ufunc: ufunc(*given), *[x, x[::-1]][: ufunc.nin], jit=False)
    for function in (getattr(special, name.rpartition(".")[2]) for name in scipy_special.FUNCTIONS):
        assert_as_numpy(lambda x, f=function: (f(x), f(x * 99, axis=1)), x[:2], jit=False)
