"""Every supported function gives NumPy's values, dtypes and shapes."""

import ast

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import asyncflow as af
from tests.frontend.numpy.cases import CASES
from tests.frontend.numpy.comparing import assert_same, plainly, tolerance_of
from tests.frontend.numpy.operands import NAMES, dtypes_of, make, operands

# What NumPy raises about operands that a case doesn't suit.
REFUSALS = (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError, np.linalg.LinAlgError)


def function_of(case):
    """The case as a function of the arguments that it uses, and their names."""
    *statements, result = case.source.split("; ")
    used = {node.id for node in ast.walk(ast.parse(case.source)) if isinstance(node, ast.Name)}
    names = [name for name in NAMES if name in used]
    scope = {"np": np}
    exec(f"def case({', '.join(names)}): {'; '.join([*statements, f'return {result}'])}", scope)
    return scope["case"], names


def compare(case, values, specs, folder, symbolic, jit):
    """Returns whether NumPy took the operands."""
    function, names = function_of(case)
    args = [values[name] for name in names]
    try:
        expected = plainly(function, *args)
    except REFUSALS:
        return False
    compiled = af.function(function, jit=False)
    if symbolic:
        compiled.trace(*(specs[name] for name in names))
    # A narrow operand leaves its rounding in a wider result.
    floats = [x.dtype for x in args if getattr(x, "dtype", np.dtype(int)).kind in "fc"]
    tolerance = np.max([tolerance_of(dtype) for dtype in (np.float64, *floats)], axis=0)
    assert_same(compiled(*args), expected, tolerance)
    if jit:
        af.save(folder / "case.afb", {"main": compiled})
        assert_same(af.load(folder / "case.afb", jit=True)["main"](*args), expected, tolerance)
    return True


def explore(case, folder, examples, jit):
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operands(case), st.booleans())
    def check(drawn, symbolic):
        compare(case, *drawn, folder, symbolic, jit)

    check()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.source[:60])
def test_a_case_agrees_with_numpy(case, tmp_path):
    sizes = {"n": 4, "h": 3, "j": 5}
    # One set of operands that NumPy takes, so that no case passes by being refused.
    assert any(
        compare(case, *make(seed, dtype, dtype, sizes, 2, extremes), tmp_path, symbolic=True, jit=True)
        for extremes in (case.extremes, False)
        for seed in range(3)
        for dtype in dtypes_of(case.kinds)[1:]
    )
    explore(case, tmp_path, examples=5, jit=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.source[:60])
def test_a_case_agrees_with_numpy_on_many_operands(case, tmp_path):
    explore(case, tmp_path, examples=30, jit=True)
