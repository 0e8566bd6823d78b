import pickle

import numpy as np
import pytest

import asyncflow as af

X = np.arange(12, dtype=np.float32).reshape(3, 4)
SEARCH = af.op(returns=af.Spec([None], "int64"), name="control.search")(np.flatnonzero)


def collatz(x):
    def step(n, steps):
        return af.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), steps + 1

    return af.while_loop(lambda n, steps: n > 1, step, (x.shape[0] + 24, 0))[1]


def nested_state(x):
    def step(i, state):
        return i + 1, {"b": state["b"] * 2, "a": state["a"] + x[i]}

    return af.while_loop(lambda i, state: i < x.shape[0], step, (0, {"a": x[0], "b": 0.5}))[1]["a"]


# Each with what it gives for X.
PROGRAMS = {
    "cond": (lambda x: af.cond(x.sum() > 0, lambda y: y + 1, lambda y: -y, x), X + 1),
    "cond of a number": (lambda x: af.cond(x.sum() < 0, lambda: x.sum(), lambda: 2), np.float32(2)),
    "cond of two sizes": (lambda x: af.cond(x.sum() > 0, lambda: x[1:], lambda: x), X[1:]),
    "switch": (lambda x: af.switch(x.shape[0] - 2, [np.negative, np.square, np.sqrt], x), X**2),
    "switch below range": (lambda x: af.switch(-x.shape[0], [np.negative, np.square], x), X**2),
    "branch in a loop": (collatz, np.int64(111)),
    "nested state": (nested_state, X[0] + X.sum(0)),
    "number to float32": (
        lambda x: af.while_loop(lambda s: s < 9, lambda s: s + x[1, 0], (0,))[0],
        np.float32(12),
    ),
    "number to vector": (
        lambda x: af.while_loop(lambda i, s: i < 3, lambda i, s: (i + 1, s + x[i]), (0, 0.0))[1],
        X.sum(0),
    ),
    "growing state": (
        lambda x: af.while_loop(lambda y: y.shape[0] < 9, lambda y: (np.concatenate([y, x]),), (x,))[0],
        np.tile(X, (3, 1)),
    ),
    "no iterations": (lambda x: af.while_loop(lambda y: y.sum() < 0, lambda y: (y + 1,), (x,))[0], X),
    "map of a pair": (lambda x: af.map(lambda pair: pair[0] * pair[1], (x, x[:, 0])), X * X[:, :1]),
    "map in a map": (lambda x: af.map(lambda a: af.map(lambda b: (a * b).sum(), x), x), X @ X.T),
    "after": (lambda x: af.after(x, af.check(x >= 0, "negative")), X),
}


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_control_flow_gives_the_same_traced_saved_and_untraced(name, jit, tmp_path):
    program, wanted = PROGRAMS[name]
    traced = af.function(program, jit=jit).trace(af.Spec(["n", 4], "float32"))
    af.save(tmp_path / "f.aft", traced)
    for f in (traced, af.load(tmp_path / "f.aft", jit=jit)["main"]):
        np.testing.assert_array_equal(f(X), wanted, strict=True)
    np.testing.assert_array_equal(program(X), wanted)


def test_mapping_no_rows_keeps_the_other_sizes():
    f = af.function(lambda x: af.map(lambda row: row * 2, x)).trace(af.Spec(["n", "m"], "float32"))
    assert f(X[:0]).shape == (0, 4)


def test_a_branch_that_cannot_work_fails_only_if_taken():
    def f(x, first):
        return af.cond(first, lambda: x.sum(), lambda: x.reshape(5, -1).sum())

    inner = af.function(f).trace(af.Spec([None, 4], "float32"), af.Spec([], "bool"))
    loaded = pickle.loads(pickle.dumps(inner))
    outer = af.function(lambda x, first: loaded(x, first))
    assert outer(X, np.array(True)) == X.sum()
    with pytest.raises(af.OpError, match="reshape"):
        outer(X, np.array(False))


def test_a_failed_check_fails_the_call_with_its_message():
    @af.function
    def f(x):
        af.check(x > 0, "prices must be positive")
        return x

    assert f(X + 1).shape == X.shape
    with pytest.raises(af.OpError, match=r"check failed at .*test_control.py.*prices must be positive"):
        f(X)


def test_recover_broadcasts_its_default():
    f = af.function(lambda x, i: af.recover(x[:, i], -1)).trace(af.Spec(["n", 4], "float32"), 0)
    np.testing.assert_array_equal(f(X, 1), X[:, 1], strict=True)
    np.testing.assert_array_equal(f(X, 9), np.full(3, -1, np.float32), strict=True)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: af.cond(x.sum() > 0, lambda: x, lambda: (x, x)), "should be a tuple of 2"),
        (lambda x: af.cond(x.sum() > 0, lambda: x, lambda: x.astype(int)), "convert one with .astype"),
        (lambda x: af.cond(x > 0, lambda: x, lambda: x), "must be one value"),
        (lambda x: af.switch(x.sum(), [lambda: x]), "integer index"),
        (lambda x: af.while_loop(lambda y: y.sum() > 0, lambda y: y, x), "must be a tuple"),
        (lambda x: af.while_loop(lambda y: y.sum() > 0, lambda y: (y > 0,), (x,)), "state is both"),
        (lambda x: af.while_loop(lambda y: y.sum() > 0, lambda y: (y,), (x,), 0), "at least 1"),
        (lambda x: af.map(lambda pair: pair[0], (x, x[1:])), "must be equal"),
        (lambda x: af.recover(x.astype(int), 0.5), "default is float64"),
        (lambda x: af.recover(SEARCH(x)[1:], 0), "give a whole default"),
    ],
)
def test_misuse_is_a_trace_error_at_the_users_line(program, message):
    with pytest.raises(af.TraceError, match=rf"test_control.py:\d+: .*{message}"):
        af.function(program)(X)


def test_a_value_cannot_escape_its_branch():
    leaked = []

    def f(x):
        af.cond(x.sum() > 0, lambda: leaked.append(x + 1), lambda: None)
        return leaked[0]

    with pytest.raises(af.TraceError, match="escaped"):
        af.function(f)(X)
