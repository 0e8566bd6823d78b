"""A trace fits only the arguments that it was made for, also after a save and a load."""

import copy
import enum
from collections import Counter, defaultdict, namedtuple

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.frontend.interface import Interface
from tests.frontend.numpy.comparing import assert_same, reloaded, traces_of

A, B, C = np.zeros(2), np.ones(2), np.full(2, 5.0)
GRID = np.arange(4.0).reshape(2, 2)
LatLon, LonLat = namedtuple("LatLon", "lat lon"), namedtuple("LonLat", "lon lat")


class Near(LatLon):
    def cost(self):
        return self.lat


class Far(LatLon):
    def cost(self):
        return self.lon


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


def first_of_ravel(x):
    y = x * 2
    y.ravel()[0] = 99
    return y


# A function, and two calls that it tells apart.
TOLD_APART = {
    "a named tuple as an index": (lambda x, at: x[at], [GRID, LatLon(0, 1)], [GRID, [0, 1]]),
    "a field that is there": (lambda p: getattr(p, "lon", p[0]), [LatLon(A, B)], [(A, B)]),
    "a field that is not": (lambda p: p[hasattr(p, "lon")], [(A, B)], [LatLon(A, B)]),
    "keys": (lambda d: np.stack([*d.values()]), [{"a": A, "b": B}], [{"b": B, "a": A}]),
    "the middle key": (lambda d: [*d.values()][1], [{"a": A, "b": B, "c": C}], [{"b": B, "a": A, "c": C}]),
    "nested keys": (lambda d: next(iter(d[0].values())), [[{"a": A, "b": B}]], [[{"b": B, "a": A}]]),
    "a tuple": (lambda x, at: x[at], [GRID, (0, 1)], [GRID, [0, 1]]),
    "a test of the kind": (lambda x: x[0] + isinstance(x, list), [(A,)], [[A]]),
    "one array twice": (lambda a, b: a + (a is b), [B, B], [B, B.copy()]),
    "fields": (lambda p: p.lat, [LatLon(1.0, 2.0)], [LonLat(1.0, 2.0)]),
    "methods": (lambda p: p.cost(), [Near(1.0, 2.0)], [Far(1.0, 2.0)]),
    "members": (
        lambda x, d: x + (d["level"] is Level.HIGH),
        [A, {"level": Level.HIGH}],
        [A, {"level": Level.LOW}],
    ),
}


@pytest.mark.parametrize("name", TOLD_APART)
def test_each_call_gets_its_own_answer_or_a_loaded_function_refuses(name, tmp_path):
    f, first, second = TOLD_APART[name]
    compiled = af.function(f, jit=False)
    compiled(*first)
    loaded = reloaded(compiled, tmp_path)
    assert_same(loaded(*first), f(*first))
    with pytest.raises(af.SignatureError, match="should"):
        loaded(*second)
    for function in (compiled, None):
        function = function or reloaded(compiled, tmp_path)
        for args in (second, first) * 2:
            assert_same(function(*args), f(*args))


def test_a_loaded_function_takes_the_items_of_a_named_tuple_by_place(tmp_path):
    compiled = af.function(lambda p: p.lat - p.lon, jit=False)
    compiled(LatLon(B, C))
    for given in ((B, C), [B, C]):
        assert_same(reloaded(compiled, tmp_path)(given), B - C)


def test_the_order_of_keywords_counts_where_the_code_sees_it(tmp_path):
    compiled = af.function(lambda **parts: np.concatenate([*parts.values()]), jit=False)
    assert_same([compiled(a=A, b=B), compiled(b=B, a=A)], [np.r_[A, B], np.r_[B, A]])
    loaded = reloaded(compiled, tmp_path)
    assert_same([loaded(a=A, b=B), loaded(b=B, a=A)], [np.r_[A, B], np.r_[B, A]])


def test_an_order_or_a_kind_that_the_code_cant_see_needs_no_trace(tmp_path):
    compiled = af.function(lambda d: d["a"] - d["b"][0], jit=False)
    for function in (compiled, compiled, None):
        function = function or reloaded(compiled, tmp_path)
        assert_same([function({"a": A, "b": [B]}), function({"b": (B,), "a": A})], [-B, -B])
    assert len(traces_of(compiled)) == 1


def test_results_keep_the_order_of_the_keys_and_a_loaded_function_takes_any(tmp_path):
    compiled = af.function(lambda d: {key: value * 2 for key, value in d.items()}, jit=False)
    compiled({"a": A, "b": B})
    assert_same(reloaded(compiled, tmp_path)({"b": B, "a": A})["b"], B * 2)
    assert_same(compiled({"b": B, "a": A}), {"b": B * 2, "a": A})


def test_a_server_calls_a_function_that_minds_its_arguments_looks():
    compiled = af.function(lambda p, d, level: p.cost() + [*d.values()][0] * (level is Level.HIGH))  # noqa: RUF015
    compiled.trace(Far(A, B), {"z": C, "a": A}, Level.HIGH)
    assert_same(Interface(compiled).call({"d.a": A, "d.z": C, "p.lat": A, "p.lon": B})["output"], B + C)


def test_a_member_of_an_enum_is_not_taken_for_its_value():
    compiled = af.function(lambda level: level is Level.HIGH).trace(af.Spec([], "int64"))
    assert [compiled(each) for each in (2, Level.HIGH, Level.LOW)] == [False, True, False]


def test_dicts_with_defaults_keep_them():
    f = lambda d: d["a"] + d["missing"]  # noqa: E731
    compiled = af.function(f, jit=False)
    for make in (lambda: Counter(a=2), lambda: defaultdict(int, a=2), lambda: defaultdict(lambda: 7, a=2)):
        assert compiled(make()) == f(make())


def test_a_string_is_a_str_and_bytes_are_bytes():
    def f(name):
        one = name[0] if isinstance(name, np.ndarray) else name
        return isinstance(one, str), isinstance(one, bytes), hasattr(name, "dtype") and name.dtype.kind == "U"

    compiled = af.function(f, jit=False)
    for name in ("a", b"a", np.array(["a"]), np.array([b"a"]), np.array(["a"], object), "b"):
        assert_same(compiled(name), f(name))


def test_a_ravel_that_numpy_would_copy_is_never_taken_for_a_view(tmp_path):
    compiled = af.function(first_of_ravel, jit=False)
    for x in (GRID, GRID, np.ones((2, 4))[:, ::2]):
        assert_same(compiled(x), first_of_ravel(x))
    loaded = reloaded(compiled, tmp_path)
    assert_same([loaded(GRID), loaded(GRID)], [first_of_ravel(GRID)] * 2)
    with pytest.raises(af.TraceError, match=r"\.copy\(\)"):
        compiled(GRID.T)
    with pytest.raises(af.SignatureError, match="ascontiguousarray"):
        loaded(GRID.T)


def step(state, history, x):
    state["w"] = state["w"] - x
    state["steps"] += 1
    state["last"], state["note"] = x.sum(), {"names": ["a", None]}
    del state["old"]
    state["old"] = history.pop(0)
    history.append(x)
    return state["w"] * 2


@pytest.mark.parametrize("nested", [False, True])
def test_writes_to_lists_and_dicts_reach_the_caller(nested):
    inner = af.function(step, jit=False)
    compiled = af.function(lambda *args: inner(*args), jit=False) if nested else inner
    own = {"w": C, "steps": 0, "old": A}, [A, B]
    plain = copy.deepcopy(own)
    for x in (B, C, A, B):
        for each in (own, plain):
            each[0].pop("note", None)
        assert_same(compiled(*own, x), step(*plain, x))
        assert repr(own) == repr(plain) and own[1][-1] is x


def test_a_write_that_cant_reach_the_caller_is_refused():
    def f(a, b):
        af.check(b[0] > 0, "positive")
        a.append(b[0])
        return len(b)

    compiled, items = af.function(f), [1.0]
    with pytest.raises(af.OpError, match="positive"):
        compiled(items, [-1.0])
    with pytest.raises(af.TraceError, match="only once"):
        compiled(items, items)
    assert items == [1.0]


async def test_a_started_call_reads_no_buffer_of_the_callers():
    refilled = trio.Event()

    @af.op(returns=lambda x: x)
    async def once_refilled(x):
        await refilled.wait()
        return x

    buffer = np.ones(4)
    view = buffer[:2]
    view.flags.writeable = False
    async with af.function(lambda x, d: once_refilled(x) + x + d["v"].sum()).start(
        buffer, {"v": view}
    ) as call:
        buffer[:] = 7
        refilled.set()
        assert_same(await call.results, np.full(4, 4.0))


def pairs(x):
    try:
        return x.reshape(-1, 2)
    except ValueError:
        return x[:-1].reshape(-1, 2)


def padded(x):
    try:
        return x + np.ones(4)
    except ValueError:
        return x


@pytest.mark.parametrize(
    "f",
    [pairs, padded, lambda x: np.cov(np.outer(x, [1, 2])), lambda x: x * 2 ** (len(x) - 4)],
)
def test_a_call_that_works_first_works_after_other_sizes_and_after_a_load(f, tmp_path):
    compiled, sizes = af.function(f, jit=False), (4, 6, 8, 5, 1, 3, 2, 5)
    for function in (compiled, None):
        function = function or reloaded(compiled, tmp_path)
        for size in sizes:
            assert_same(function(np.arange(float(size))), f(np.arange(float(size))))


def test_keys_that_are_equal_but_of_another_class_get_their_own_trace(tmp_path):
    def weighted(terms):
        return [np.asarray(weight) * x for weight, x in terms.items()]

    compiled, flags = af.function(weighted, jit=False), np.array([True, False])
    compiled({1: flags})
    with pytest.raises(af.SignatureError, match=r"should have the keys \[1\], not \[1.0\]"):
        reloaded(compiled, tmp_path)({1.0: flags})
    for key in [1, 1.0, True, (1, 1), (1.0, 1)] * 2:
        assert_same(compiled({key: flags}), weighted({key: flags}))
    assert len(traces_of(compiled)) == 5


@pytest.mark.parametrize("base", [float, str])
def test_an_argument_of_a_subclass_keeps_its_class_and_refuses_its_attributes(base):
    class Length(base):
        pass

    length = Length(2)
    length.scale = 3
    is_length = af.function(lambda x: isinstance(x, Length), jit=False)
    assert [bool(is_length(x)) for x in (np.array(base(2))[()], length, base(2))] == [False, True, False]
    with pytest.raises(af.TraceError, match=r"no \.scale.*static"):
        af.function(lambda x: getattr(x, "scale", 1), jit=False)(length)
