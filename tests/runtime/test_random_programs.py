import pytest

from asyncflow.passes import chains
from tests.runtime import random_python
from tests.runtime.random_programs import check_programs


def test_random_programs_agree_with_the_sequential_evaluator():
    check_programs(range(200), jit=False)


def test_random_programs_agree_with_the_jit_on():
    check_programs(range(200, 240), jit=True)


def test_the_check_notices_effects_out_of_order(monkeypatch):
    monkeypatch.setattr(
        chains, "replace", lambda op, waits=(), replace=chains.replace, **rest: replace(op, **rest)
    )
    with pytest.raises((AssertionError, ExceptionGroup)):
        check_programs(range(200), jit=False)


@pytest.mark.parametrize(
    ("seeds", "jit"),
    [
        (range(11, 16), False),
        (range(32, 36), True),
        pytest.param(range(220, 400), False, marks=pytest.mark.slow),
        pytest.param(range(100, 220), True, marks=pytest.mark.slow),
    ],
)
def test_random_python_agrees_with_itself(seeds, jit):
    assert random_python.check_programs(seeds, jit)["agreed"] > len(seeds) / 2
