"""A call sees a change to what an installed package's own code reads, with no storm of traces."""

import contextlib
import decimal
import importlib
import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pandas as pd
import pytest
import scipy.linalg.blas
import scipy.sparse
import sklearn
from PIL import _imaging
from sklearn.preprocessing import StandardScaler

import asyncflow as af
from tests.frontend.outside.test_guards import counted

X = np.arange(3.0)
PRICING = """
import contextvars, ctypes, decimal, functools, importlib, os, sys, types, weakref
import numpy as np
from PIL import _imaging
from pricing import config

SCALE = 3.0
RATES = {"EUR": 2.0}
LARGE = dict.fromkeys(range(50_000), 2.0)
TABLE = np.ones((1000, 100))
OPTIONS = types.SimpleNamespace(taxes={"EUR": [1.5]})
FEE = contextvars.ContextVar("fee", default=1.0)
CROWD = [types.SimpleNamespace(rate=2.0) for _ in range(1000)]
LAZY = None
CACHE = {}
ISSUED = 0
EVENTS = []

class NotSetUp:
    @property
    def __class__(self):
        raise RuntimeError("not set up")

UNSET = NotSetUp()

def scaled(x): return x * SCALE
def rate(name): return RATES[name]
def discount(name): return RATES.get(name)
def nested(name): return rate(name) + 1
def large(key): return LARGE[key]
def cell(row): return TABLE[row, 0]
def tax(name): return OPTIONS.taxes[name][0]
def with_fee(x): return x + FEE.get()
def with_margin(x): return x + config.MARGIN
def record(name): return types.SimpleNamespace(rate=RATES[name])
def beside_unset(x): return UNSET if x is None else x * SCALE
def log(event): EVENTS.append(event)
def by_name(name): return globals()[name.upper()]
def of_module(name): return getattr(sys.modules[__name__], name)
def of_config(name): return getattr(config, name)
def of_class(name): return vars(Base)[name]
def by_default(name, rates=RATES): return rates[name]
def by_method(name): return look_up(name)
def by_strategy(x): return STRATEGY(x)
def by_attribute(x): return x * by_attribute.rate
def by_closure(x): return current(x)
def of_instance(x): return x * USUAL.factor

look_up = RATES.get
STRATEGY = scaled
by_attribute.rate = 2.0

def closures():
    rate = 2.0
    def current(x): return x * rate
    def change(to):
        nonlocal rate
        rate = to
    class Meter:
        @property
        def reading(self): return rate
        def __call__(self, x): return x * rate
    return current, change, Meter()

current, change, METER = closures()
REGISTRY = {"usual": current}

class Pipeline:
    def __init__(self, step): self.step = step
    def run(self, x): return self.step(x)

PIPELINE = Pipeline(current)

def by_property(x): return x * METER.reading
def by_special_method(x): return METER(x)
def by_registry(x): return REGISTRY["usual"](x)

HELD = weakref.ref(current)
def by_reference(x): return HELD()(x)
def of_another(name): return getattr(importlib.import_module("rates"), name)
def of_module_given(module, name): return getattr(module, name)
def from_crowd(places): return CROWD[next(places)].rate + CROWD[-1].rate

def aligned(x): return x * _imaging.get_alignment()
def digits(x): return x * decimal.getcontext().prec
def depth(x): return x * len(os.getcwd())
def from_c(name): return LIBC.getenv(name) != 0
def noise(n): return Noise(os.urandom(n))

class Noise:
    def __init__(self, data): self.data = data
    def __array__(self, *_, **__): return np.frombuffer(self.data, np.uint8)

def pop(items): return items.pop() * LARGE[1]
def pop_inside(rows): return pop(rows[0])
def total(items): return sum(items) * LARGE[1]
def bump(target, key): target[key] += LARGE[1]; return 1.0
def line(stream): return len(stream.readline()) * LARGE[1]
def line_of(box): return line(box.stream)
def draw(source): return source.random() * LARGE[1]
class Filler:
    def fill(self, target): np.asarray(target)[0] = 9

def add(a, out): out += a * LARGE[1]; return 1
def scale_all(arrays): return [each * LARGE[1] for each in arrays.values()]
def empty(n): return noise(n)
def fill(target): target[0] = LARGE[1]
def wind(box): box.left = LARGE[1]
def take(box): box.left -= 1; return LARGE[1]
def peek(box): return box.left * LARGE[1]
def apply(function): return function(LARGE[1])

def with_fees(fees):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(name): return function(name) + fees[name]
        wrapper.fees = fees
        return wrapper
    return decorate

@with_fees({"EUR": 0.25})
def charged(name): return 1.0

def imported_late(x):
    from .config import MARGIN
    return x + MARGIN

def multiples(n):
    for at in range(n):
        yield at * SCALE

@functools.cache
def settings(): return {"rate": config.MARGIN}
def from_settings(name): return settings()[name]

def lazily(name):
    global LAZY
    LAZY = LAZY or {"EUR": 2.0}
    return LAZY[name]

def cached(key): return CACHE.setdefault(key, key * 2.0)

def ticket(step):
    global ISSUED
    ISSUED += step
    return ISSUED

class Base:
    factor = 2.0
    def named(self, name): return getattr(self, name)

USUAL = Base()

class Quote(Base):
    made = 0
    def __init__(self, name):
        Quote.made += 1
        self.rate = RATES[name]
    def total(self, x): return x * self.factor
    @classmethod
    def setting(cls, name): return getattr(cls, name)
"""
CHANGES = {
    "scaled(2.0)": "p.SCALE = 7.0",
    "rate('EUR')": "p.RATES['EUR'] = 5.0",
    "nested('EUR')": "p.RATES = {'EUR': 5.0}",
    "discount('GBP') or 1": "p.RATES['GBP'] = 5.0",
    "large(7)": "p.LARGE[7] = 5.0",
    "cell(7)": "p.TABLE[7] = 5.0",
    "tax('EUR')": "p.OPTIONS.taxes['EUR'][0] = 5.0",
    "with_fee(1)": "p.FEE.set(5.0)",
    "with_margin(1)": "p.config.MARGIN = 5.0",
    "imported_late(1)": "p.config.MARGIN = 5.0",
    "record('EUR').rate": "p.RATES['EUR'] = 5.0",
    "beside_unset(2)": "p.SCALE = 7.0",
    "config.MARGIN * sum(p.multiples(3))": "p.SCALE = 7.0",
    "from_settings('rate')": "p.config.MARGIN = 5.0; p.settings.cache_clear()",
    "lazily('EUR')": "p.LAZY['EUR'] = 5.0",
    "Quote('EUR').rate": "p.RATES['EUR'] = 5.0",
    "Quote('EUR').total(2)": "p.Base.factor = 5.0",
    "Quote.setting('factor')": "p.Quote.factor = 5.0",
    "by_name('scale')": "p.SCALE = 7.0",
    "of_module('SCALE')": "p.SCALE = 7.0",
    "of_config('MARGIN')": "p.config.MARGIN = 5.0",
    "of_class('factor')": "p.Base.factor = 5.0",
    "of_instance(2)": "p.Base.factor = 5.0",
    "USUAL.named('factor')": "p.Base.factor = 5.0",
    "by_default('EUR')": "p.RATES['EUR'] = 5.0",
    "by_method('EUR')": "p.RATES['EUR'] = 5.0",
    "by_strategy(2)": "p.STRATEGY = p.with_fee",
    "nested('EUR') + 1": "p.rate = len",
    "by_attribute(2)": "p.by_attribute.rate = 5.0",
    "by_closure(2)": "p.change(5.0)",
    "by_property(2)": "p.change(5.0)",
    "by_special_method(2)": "p.change(5.0)",
    "by_registry(2)": "p.change(5.0)",
    "METER.reading": "p.change(5.0)",
    "PIPELINE.run(2)": "p.change(5.0)",
    "by_reference(2)": "p.change(5.0)",
    "of_another('USD')": "p.sys.modules['rates'].USD = 5.0",
    "of_module_given(p.config, 'MARGIN')": "p.config.MARGIN = 5.0",
    "from_crowd(iter([0]))": "p.CROWD[0].rate = 5.0",
    "charged('EUR')": "p.charged.fees['EUR'] = 5.0",
}


@pytest.fixture
def pricing(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages" / "pricing"
    folder.mkdir(parents=True)
    (folder / "__init__.py").write_text(PRICING)
    (folder / "config.py").write_text("MARGIN = 0.5")
    (folder.parent / "rates.py").write_text("USD = 2.0")
    monkeypatch.syspath_prepend(folder.parent)
    yield importlib.import_module("pricing")
    del sys.modules["pricing"], sys.modules["pricing.config"]
    sys.modules.pop("rates", None)


@pytest.mark.parametrize("call", CHANGES)
def test_a_call_sees_what_a_package_reads_of_its_own(pricing, call):
    scope = {"p": pricing}
    f = eval(f"lambda x: x * (p.{call})", scope)
    compiled, runs = counted(f)
    before, traced = compiled(X), len(runs)
    np.testing.assert_array_equal(compiled(X), before)
    assert len(runs) == traced
    np.testing.assert_array_equal(before, f(X))
    exec(CHANGES[call], scope)
    after = compiled(X)
    np.testing.assert_array_equal(after, f(X))
    assert not np.array_equal(after, before)


@contextlib.contextmanager
def changed(change, undo):
    change()
    try:
        yield
    finally:
        undo()


def registered_schema():
    schema = onnx.defs.OpSchema("Price", "shop", 1)
    return changed(
        lambda: onnx.defs.register_schema(schema), lambda: onnx.defs.deregister_schema("Price", 1, "shop")
    )


SETTINGS = {
    "p.aligned(2)": lambda: changed(lambda: _imaging.set_alignment(4), lambda: _imaging.set_alignment(1)),
    "p.digits(2)": lambda: decimal.localcontext(prec=5),
    "p.depth(2)": lambda: contextlib.chdir(os.sep),
    "p.from_c(b'PRICING')": lambda: changed(
        lambda: os.putenv("PRICING", "1"), lambda: os.unsetenv("PRICING")
    ),
    "onnx.defs.has('Price', 'shop')": registered_schema,
}


@pytest.mark.parametrize("call", SETTINGS)
def test_a_call_sees_a_setting_that_native_code_keeps(pricing, call):
    pricing.LIBC = pricing.ctypes.CDLL(None)
    f = eval(f"lambda x: x * (1 + {call})", {"p": pricing, "onnx": onnx})
    compiled, runs = counted(f)
    before, traced = compiled(X), len(runs)
    np.testing.assert_array_equal(compiled(X), f(X))
    assert len(runs) == traced
    with SETTINGS[call]():
        assert not np.array_equal(f(X), before)
        np.testing.assert_array_equal(compiled(X), f(X))


def test_a_packages_own_random_array_isnt_frozen(pricing):
    with pytest.raises(af.TraceError, match=r"pricing\.noise, which gives another answer each time"):
        af.function(lambda x: x + np.asarray(pricing.noise(16))[:3])(X)


@pytest.mark.parametrize("size", [2, 50_000])
@pytest.mark.parametrize(
    "body",
    [
        "q = [1.0, 2.0, 3.0]; r = p.pop(q) + 10 * len(q)",
        "q = [np.ones(3), np.zeros(3)]; p.pop(items=q); q[0] += x; r = sum(q)",
        "q = ([1.0, 2.0], [3.0]); r = p.pop_inside(q) + 10 * len(q[0])",
        "r = p.total(at for at in range(4))",
        "v = np.ones(3); p.bump(v, 0); r = v",
        "v = np.ones(3); r = p.total(v); v[0] = 5",
        "v = np.ones(3); p.fill(v); r = v",
        "box = p.Base(); p.wind(box); r = box.left",
        "s = io.StringIO('a\\nbb\\ncccc'); r = p.line(s) + 10 * len(s.readline())",
        "box = p.Base(); box.stream = io.StringIO('a\\nbb'); r = p.line_of(box) + 10 * p.line_of(box)",
        "source = np.random.default_rng(0); r = p.draw(source) + 10 * p.draw(source)",
        "v = np.ones(3); p.add(v, out=v); r = v",
        "r = p.scale_all({'a': x})[0]",
        "r = np.asarray(p.empty(16))[:3] * 0",
        "d = {'n': 1}; d['all'] = [d]; p.bump(d, 'n'); r = d['n']",
        "d = {'n': 1}; p.bump(d, 'n'); r = d['n']",
        "box = p.Base(); box.left = 5; p.take(box); r = box.left",
        "box = p.Base(); box.left = 5; r = p.peek(box); box.left = 1",
        "seen = []; p.apply(lambda rate: seen.append(rate) or 1); r = len(seen)",
    ],
)
def test_what_a_package_does_to_its_arguments_is_done_once(pricing, body, size):
    pricing.LARGE, scope = dict.fromkeys(range(size), 2.0), {"p": pricing, "np": np, "io": io}
    exec(f"def f(x): {body}; return x * r", scope)
    compiled, runs = counted(scope["f"])
    np.testing.assert_array_equal(compiled(X), scope["f"](X))
    runs.clear()
    np.testing.assert_array_equal(compiled(X), scope["f"](X))
    assert not runs
    pricing.LARGE[1] = 7.0
    np.testing.assert_array_equal(compiled(X), scope["f"](X))


@pytest.mark.parametrize(
    "body",
    [
        "scipy.linalg.blas.dscal(2.0, v)",
        "StandardScaler(copy=False).fit_transform(v[:, None])",
        "scipy.sparse.eye(1, 3).toarray(out=v[None])",
        "s = pd.Series(v, copy=False); v[0] = 4; v = s.to_numpy()",
        "if x[1] > 0: p.fill(v)",
        "if x[1] > 0: p.fill(v[1:])\n    else: p.bump(v, 2)",
        "total = x[0]\n    while total < 5 + x[1]: total = total + v[0]; p.bump(v, 0)",
    ],
)
def test_a_package_writes_to_the_functions_own_array(pricing, body, tmp_path):
    scope = {"p": pricing, "np": np, "pd": pd, "scipy": scipy, "StandardScaler": StandardScaler}
    source = tmp_path / "own.py"
    source.write_text(f"def f(x):\n    v = np.arange(3.0)\n    {body}\n    return (x + 1) * v")
    exec(compile(source.read_text(), source, "exec"), scope)
    compiled = af.function(scope["f"], jit=False)
    for x in X, -X:
        np.testing.assert_array_equal(compiled(x), scope["f"](x))


def test_a_write_by_a_packages_object_that_cant_be_followed_is_refused(pricing):
    outside = np.ones(3)

    def to_outside(x):
        pricing.Filler().fill(outside)
        return x * outside

    def in_branch(x):
        own = np.ones(3)
        if x[1] > 0:
            pricing.Filler().fill(own)
        return x * own

    for f in to_outside, in_branch:
        with pytest.raises(af.TraceError, match=r"test_library_globals\.py:\d+: a package writes to"):
            af.function(f, jit=False)(X)
    assert outside.tolist() == [1, 1, 1]


def test_none_is_an_answer_wherever_it_is_used(pricing):
    pricing.RATES.update(dict.fromkeys(range(50_000)))

    def handed_on():
        return pricing.discount("GBP")

    compiled = af.function(lambda x: x * (handed_on() or 1), jit=False)
    np.testing.assert_array_equal(compiled(X), X)
    pricing.RATES["GBP"] = 5.0
    np.testing.assert_array_equal(compiled(X), X * 5)


def test_a_call_for_its_effect_isnt_repeated(pricing):
    pricing.EVENTS.extend(range(50_000))

    def f(x):
        pricing.log("seen")
        return x + 1

    compiled = af.function(f, jit=False)
    compiled(X), compiled(X)
    assert pricing.EVENTS.count("seen") == 1


def test_a_package_that_counts_is_refused_only_if_the_count_reaches_a_result(pricing):
    with pytest.raises(af.TraceError, match=r"pricing\.ticket, which gives another answer each time"):
        af.function(lambda x: x + pricing.ticket(1))(X)
    logged = af.function(lambda x: (print(pricing.ticket(1)), x + 1)[1])
    np.testing.assert_array_equal(logged(X), X + 1)


@pytest.mark.parametrize("call", ["cached(1)", "log('seen') or 2", "Quote('EUR').rate"])
def test_a_cache_a_log_or_a_tally_that_others_add_to_makes_no_storm_of_traces(pricing, call):
    compiled, runs = counted(eval(f"lambda x: x * (p.{call})", {"p": pricing}))
    for turn in range(12):
        if turn == 4:
            runs.clear()
        np.testing.assert_array_equal(compiled(X), X * 2)
        pricing.cached(turn + 2), pricing.log(turn), pricing.Quote("EUR")
    assert not runs


def test_an_option_of_pandas_is_seen():
    def f(x):
        return x * len(pd.Series([1 / 3]).to_string())

    compiled, before = af.function(f, jit=False), f(X)
    np.testing.assert_array_equal(compiled(X), before)
    with pd.option_context("display.precision", 2):
        assert not np.array_equal(f(X), before)
        np.testing.assert_array_equal(compiled(X), f(X))


def test_a_setting_of_one_thread_is_seen_and_new_threads_share_a_trace():
    def f(x):
        return x * (2 if isinstance(StandardScaler().fit_transform(np.eye(2)), np.ndarray) else 3)

    compiled, runs = counted(f)
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(compiled(X), X * 3)
    for turn in range(8):
        if turn == 2:
            runs.clear()
        with ThreadPoolExecutor() as new_thread:
            np.testing.assert_array_equal(new_thread.submit(compiled, X).result(), X * 2)
    assert not runs
    with sklearn.config_context(transform_output="pandas"):
        np.testing.assert_array_equal(compiled(X), X * 3)
    np.testing.assert_array_equal(compiled(X), X * 2)
