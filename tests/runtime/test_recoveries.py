"""`af.recover` hides nothing."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow.runtime import observing_recoveries

ERRORS = [KeyError, ConnectionError, NameError, UnboundLocalError, ModuleNotFoundError]


def deep_helper(x):
    if x >= 0:
        raise ERRORS[x]("no good")
    return x, x


async def later(x):
    return deep_helper(x)


@pytest.fixture(params=[deep_helper, later])
def f(request):
    kernel = af.op(request.param, returns=lambda x: (x, x), name="store")
    return af.function(lambda x: sum(af.recover(kernel(x), (5, 5))))


def test_each_failure_is_counted_once_and_the_first_of_its_kind_is_logged(f, caplog):
    outer, inner = [], []
    with observing_recoveries(outer.append):
        assert [f(x) for x in (0, 0, -1)] == [10, 10, -2]
        with observing_recoveries(inner.append):
            assert f(1) == 10
    assert [(error.op, type(error.__cause__)) for error in outer] == [
        ("store", ERRORS[at]) for at in (0, 0, 1)
    ]
    assert inner == outer[2:]
    assert [record.levelname for record in caplog.records] == ["WARNING"] * 2
    assert all("in deep_helper" in message for message in caplog.messages)


@pytest.mark.parametrize("mistake", [2, 3, 4])
def test_a_typo_or_a_missing_module_is_not_recovered(f, mistake):
    outer = af.op(lambda x: f(x), returns=lambda x: x, name="outer", blocking=True)
    for function in (f, af.function(lambda x: af.recover(outer(x), 0))):
        with pytest.raises(af.OpError, match=ERRORS[mistake].__name__):
            function(mistake)


async def test_a_built_in_ops_failure_is_counted_too_on_a_thread():
    table, seen = np.arange(5), []
    f = af.function(lambda at: af.recover(table[at], 0).sum())
    with observing_recoveries(seen.append):
        assert await f.acall(np.full(500_000, 9)) == 0
    assert [type(error.__cause__) for error in seen] == [IndexError]
