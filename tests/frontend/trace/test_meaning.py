"""Nothing that the Python means is dropped: a `try`, the text of a value, or what a check holds back."""

import contextlib
import decimal
import json
import logging
import re
import statistics
import warnings

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import assert_as_numpy, assert_same, reloaded, traces_of

X = np.arange(1.0, 4.0)
TIERS = {"tier3": 2.0}


def by_except(x):
    try:
        with np.errstate(all="ignore"):
            np.linalg.cholesky(x)
        return True
    except np.linalg.LinAlgError:
        return False


def in_a_helper(x):
    try:
        (lambda: np.linalg.cholesky(x))()
    except:  # noqa: E722
        return False
    return True


def by_suppress(x):
    with contextlib.suppress(np.linalg.LinAlgError):
        np.linalg.cholesky(x)
        return True
    return False


@pytest.mark.parametrize("f", [by_except, in_a_helper, by_suppress])
def test_an_op_that_is_run_to_see_whether_it_raises_is_run(f, tmp_path):
    compiled = assert_as_numpy(f, np.eye(2))
    with pytest.raises(af.TraceError, match=r"test_meaning.py:\d+: .*af\.recover") as raised:
        compiled(-np.eye(2))
    assert isinstance(raised.value, af.OpError)
    with pytest.raises(af.OpError, match="positive definite"):
        reloaded(compiled, tmp_path)(-np.eye(2))


def test_an_unused_op_under_finally_is_still_dropped():
    def f(x):
        try:
            np.linalg.cholesky(x)
        finally:
            x = x + 1
        return x

    assert_same(af.function(f)(-np.eye(2)), 1 - np.eye(2))


REJECTING = [
    statistics.mean,
    lambda x: json.dumps(x[0]),
    lambda x: decimal.Decimal(x[0]),
    lambda x: re.compile(x[0]),
]


@pytest.mark.parametrize("reject", REJECTING)
def test_code_that_rejects_a_traced_value_is_an_error_even_under_except(reject):
    def hiding(x):
        try:
            reject(x)
        except:  # noqa: E722
            return 0.0
        return 1.0

    for f in (hiding, lambda x: reject(x)):
        with pytest.raises(af.TraceError, match=r"test_meaning.py:\d+: .*af\.(op|Table)"):
            af.function(f)(X)


def test_an_except_still_catches_what_numpy_and_python_would_raise():
    def f(x):
        for attempt in (
            lambda x: x.to_numpy(),
            lambda x: TIERS[0],
            lambda x: x[5],
            lambda x: json.loads("{"),
        ):
            try:
                return attempt(x)
            except (AttributeError, KeyError, IndexError, ValueError):
                x = x + 1
        return x

    assert_as_numpy(f, X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: x * TIERS.get(f"tier{k}", 1.0),
        lambda x, k: x * {"tier3": 2.0}.get("tier" + str(k), 1.0),
        lambda x, k: x * TIERS["tier%s" % k],  # noqa: UP031
        lambda x, k: x * ("{}".format(k) == "3"),  # noqa: UP032
        lambda x, k: x * len(repr([k])),
    ],
)
@pytest.mark.parametrize("k", [1, 3])
def test_the_text_of_a_traced_value_is_only_for_logs(f, k):
    with pytest.raises(af.TraceError, match=rf"py:{f.__code__.co_firstlineno}: .*static="):
        af.function(f)(X, k)


def test_the_text_of_a_size_is_right_as_a_key():
    f = lambda x: x.sum() * {"(2,)": 10, "(4,)": 100}.get(str(x.shape), 0)  # noqa: E731
    compiled = af.function(f, jit=False)
    for size in (2, 3, 4, 2):
        assert_same(compiled(np.ones(size)), f(np.ones(size)))


def test_text_for_logs_leaves_sizes_free():
    notes, verbose = [], False

    def say(message):
        if verbose:
            print(message)

    def f(x):
        message = f"{len(x)} rows, the largest {x.max():.2f}"
        logging.getLogger(__name__).debug(message)
        print(x.shape, f"{x}")
        say(f"{x.shape}")
        notes.append(f"{x.min()}")
        warnings.warn(f"{len(x)} rows", stacklevel=1)
        af.check(x > 0, f"not all of {x} is positive")
        return x

    compiled = af.function(f, jit=False)
    with pytest.warns(UserWarning, match="rows"):
        for size in range(2, 9):
            compiled(np.ones(size))
    assert len(traces_of(compiled)) == 2


def positive(x):
    af.check(x > 0, "it must be positive")
    return x


def in_loop(x):
    af.while_loop(lambda n: n < 2, lambda n: (positive(x), n + 1)[1], (0,))


CHECKS = {
    "plainly": positive,
    "in a callee": af.function(positive),
    "in a branch": lambda x: af.cond(x < 9, lambda: positive(x), lambda: x),
    "in a loop": in_loop,
    "in Python's arithmetic": lambda x: 1 / (x + 1),
}


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("effect", ["assign", "kernel", "branch", "loop", "loaded"])
def test_a_failed_check_holds_back_the_effects_that_follow_it(check, effect, tmp_path):
    done = []

    @af.op(effects="marks")
    def mark_done():
        done.append("after")

    @af.op(effects="other marks")
    def mark_begun():
        done.append("before")

    count = af.Variable(0)
    loaded = reloaded(af.function(lambda: [mark_done()][:0]).trace(), tmp_path)
    effects = {
        "assign": lambda x: count.assign_add(1),
        "kernel": lambda x: mark_done(),
        "branch": lambda x: af.cond(x < 9, lambda: (mark_done(), x)[1], lambda: x),
        "loop": lambda x: af.while_loop(lambda n: n < 1, lambda n: (mark_done(), n + 1)[1], (0,)),
        "loaded": lambda x: loaded(),
    }

    def f(x):
        mark_begun()
        CHECKS[check](x)
        effects[effect](x)

    compiled = af.function(f, jit=False)
    compiled(1.0)
    assert len(done) + count.read() == 2
    for function in (compiled, reloaded(compiled, tmp_path)):
        done.clear()
        count.assign(0)
        with pytest.raises(af.OpError, match=r"positive|zero"):
            function(-1.0)
        assert (done, count.read()) == (["before"], 0)


def test_a_failed_check_holds_back_later_iterations():
    total = af.Variable(0)

    def body(n):
        total.assign_add(1)
        af.check(n != 2, "the third")
        return n + 1

    with pytest.raises(af.OpError, match="the third"):
        af.function(lambda: af.while_loop(lambda n: n < 9, body, (0,)))()
    assert total.read() == 3


def test_the_constructor_of_arrays_is_traced():
    def f(x):
        out = np.ndarray(x.shape, dtype=x.dtype)
        out[:] = x
        return out, isinstance(out, np.ndarray), type(out) is np.ndarray

    assert_same(af.function(f).trace(af.Spec(["n"], "float64"))(X), f(X))
