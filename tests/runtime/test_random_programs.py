import pytest

from asyncflow.passes import chains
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
