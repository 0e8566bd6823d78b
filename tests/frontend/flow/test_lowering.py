"""Converted control flow is the ordinary branch and loop ops, with all that those can do."""

import logging
import warnings

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.frontend.flow.syntax import conversion
from asyncflow.frontend.interface import Interface
from asyncflow.ir.graph import reachable
from tests.frontend.flow.comparing import assert_as_python
from tests.frontend.numpy.comparing import traces_of

SETTINGS = {"limit": 2.0, "mode": "add"}
WEIGHTS = np.ones(4000)


def op_names(function):
    return [op.name for graph in reachable([traces_of(function)[0].graph]) for op in graph.ops]


def test_code_that_traces_as_it_is_is_not_converted(monkeypatch):
    def f(x, scale=True):
        for _ in range(5):
            x = x * 2 if scale else x
        return x

    monkeypatch.setattr(conversion, "converted", None)
    assert af.function(f, jit=False)(np.ones(2)).tolist() == [32, 32]


def test_a_long_loop_is_one_op_with_slices_that_depend_on_its_index():
    def solve(lower, b):
        x = np.zeros_like(b)
        for i in range(len(b)):
            x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
        return x

    compiled = af.function(solve, jit=False)
    assert_as_python(compiled, solve, np.tril(np.ones((200, 200))) + np.eye(200), np.arange(200.0))
    assert op_names(compiled).count("loop") == 1 and len(op_names(compiled)) < 50


@pytest.mark.parametrize("form", [list, np.stack])
def test_a_loop_over_a_models_layers_stays_unrolled(form):
    layers = form([np.eye(128) * 0.5] * 20)

    def forward(x):
        for at in range(20):
            for _ in range(14):
                x = np.tanh(x) + 1
            x = x @ layers[at]
        return x

    compiled = af.function(forward, jit=False)
    assert_as_python(compiled, forward, np.ones((2, 128)))
    assert op_names(compiled).count("matmul") == 20 and "loop" not in op_names(compiled)


def test_a_list_that_gains_an_item_in_each_iteration_has_a_known_length():
    compiled = af.function(lambda x: np.array([x[i : i + 3].max() for i in range(len(x) - 2)]), jit=False)
    assert compiled(np.arange(400.0)).tolist() == list(range(2, 400))
    assert "loop" in op_names(compiled) and traces_of(compiled)[0].graph.results[0].shape == (398,)


def test_a_long_loop_whose_integers_outgrow_64_bits_is_unrolled_after_all():
    def series(x):
        total, factorial = x * 0, 1
        for n in range(1, 140):
            factorial *= n
            total = total + x**n / float(factorial)
        return total

    assert_as_python(af.function(series, jit=False), series, np.array([0.5, 2.0]))


async def test_lookups_in_a_loop_overlap(autojump_clock):
    @af.op(returns=lambda key: af.Spec([], "int64"))
    async def lookup(key):
        await trio.sleep(1)
        return key * 10

    @af.function(jit=False)
    def positives(keys):
        found = []
        for key in keys[keys != 0]:
            value = lookup(key)
            assert value < 1000, "too large"
            if value > 0:
                found.append(value)
        return found

    start = trio.current_time()
    assert await positives.acall(np.arange(-5, 20)) == list(range(10, 200, 10))
    assert trio.current_time() - start == 1


def test_gradients_pass_through_branches_loops_and_lists():
    def f(x):
        terms, y = [], x.copy()
        for i in range(len(x[x > -9])):
            if y[i] < 0:
                continue
            y[i] = y[i] ** 2
            terms.append(y[: i + 1].sum())
        total = sum(terms)
        while total > 10:
            total = total / 2
            if total < 12:
                return total * 3
        return total

    x, steps = np.array([1.5, -1.0, 2.0, 3.0]), 1e-6 * np.eye(4)
    expected = [(f(x + step) - f(x - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(af.grad(af.function(f, jit=False))(x), expected, rtol=1e-6)


def test_what_a_branch_reads_from_outside_is_checked_on_each_call(monkeypatch):
    def f(x):
        while x.sum() < SETTINGS["limit"]:
            x = x + WEIGHTS[:2] if SETTINGS["mode"] == "add" else x * 3
        return x

    compiled = af.function(f, jit=False)
    for name, value in [("limit", 2.0), ("limit", 9.0), ("limit", 30.0), ("mode", "times")]:
        monkeypatch.setitem(SETTINGS, name, value)
        assert_as_python(compiled, f, np.full(2, 0.25))
        monkeypatch.setitem(globals(), "WEIGHTS", WEIGHTS * 2)
        assert_as_python(compiled, f, np.full(2, 0.25))


def test_a_server_sees_a_list_as_columns_and_refuses_results_of_no_fixed_form():
    spec = af.Spec(["n"], "float64")
    found = af.function(lambda x: [{"at": i, "v": v} for i, v in enumerate(x) if v > 0], jit=False).trace(
        spec
    )
    outputs = Interface(found).call({"x": np.array([1.0, -1.0, 3.0])})
    assert {name: array.tolist() for name, array in outputs.items()} == {"at": [0, 2], "v": [1, 3]}
    with pytest.raises(af.SignatureError, match="no fixed outputs"):
        Interface(af.function(lambda x: x if x.sum() > 0 else None).trace(spec))


def test_a_branch_that_is_only_traced_prints_and_warns_of_nothing(capsys, caplog):
    def f(x):
        if x > 0:
            print("positive", x)
            logging.warning(f"positive: {x}")
            logging.getLogger("f").warning("positive: %s", x)
            warnings.warn("positive", stacklevel=1)
        return x

    assert af.function(f, jit=False)(-1.0) == -1
    assert (capsys.readouterr().out, caplog.text) == ("", "")


@pytest.mark.parametrize("jit", [False, True])
def test_round_gives_pythons_digits(jit):
    def cents(amounts):
        return [round(amount, 2) for amount in amounts.tolist()]

    amounts = np.concatenate([np.arange(-2000, 2000) / 1000, [2.675, 1e15 + 0.125, 1e300, np.inf, 0.125]])
    assert af.function(cents, jit=jit)(amounts) == cents(amounts)


def test_a_series_keeps_its_meaning_through_a_branch():
    def f(series):
        if series.max() > 2:
            series = series / series.max()
        return series.sum()

    pandas, compiled = pytest.importorskip("pandas"), af.function(f, jit=False)
    assert [compiled(pandas.Series([1.0, np.nan, top])) for top in (4.0, 2.0)] == [1.25, 3]


def test_a_raise_on_any_bad_element_leaves_the_rows_independent():
    def f(x):
        if not np.isfinite(x).all():
            raise ValueError("not finite")
        if (x < 0).any():
            raise ValueError("negative")
        assert np.all(x < 100)
        return np.sqrt(x)

    interface = Interface(af.function(f, jit=False).trace(af.Spec(["n", 2], "float64")))
    assert interface.why_not_per_row is None
    with pytest.raises(af.OpError, match="ValueError: negative"):
        interface.call({"x": np.array([[1.0, 4.0], [9.0, -1.0]])})


async def test_a_started_call_gives_a_list_as_one_result():
    compiled = af.function(lambda x: ([v for v in x if v > 0], x.sum()), jit=False)
    async with compiled.start(np.array([1.0, -1.0, 3.0])) as call:
        assert (await call.results[0], await call.results[1]) == ([1, 3], 3)
