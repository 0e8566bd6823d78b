"""Random programs, called while their surroundings and arguments change, give Python's answer or refuse."""

import copy
import enum
import os
import random
from collections import Counter, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import assert_same, reloaded

Pair, Swapped = namedtuple("Pair", "a b"), namedtuple("Swapped", "b a")


class Mode(enum.IntEnum):
    ONE = 1
    TWO = 2


NUMBERS = [
    "SCALE", "cell()", "config['rate']", "config.get('extra', 3)", "sum(config.values())", "model.bias",
    "model.inner.depth", "getattr(model, 'late', 1)", "items[0]", "len(items)", "SMALL[1]",
    "int(LARGE[0, 0])", "float(os.environ['AF_TEST_NUMBER'])", "table()[2]", "len(x)", "k", "2 ** (k - 1)",
    "2 ** (len(x) - 3)", "(mode is Mode.TWO)", "isinstance(pair, list)", "{'3': 5}.get(str(len(x)), 1)",
    "('extra' in config)",
]  # fmt: skip
STATEMENTS = [
    "y = y * 0.5 + {n}",
    "y = y + {n} * {m}",
    "y = y + SMALL.sum() + LARGE[1, : len(x)] + model.weights[: len(x)]",
    "y = -y if model.flag else y + {n}",
    "y = y * 2 if len(x) > 3 else y - {n}",
    "y = y + 1 if SCALE > 2 else y",
    "for _ in range(model.inner.depth): y = y + {n}",
    "y = y + parts['p'] - 2 * parts['q']",
    "y = y * 0.5 + [*parts.values()][0]",
    "y = y + np.arange(9.0).reshape(3, 3)[pair].sum()",
    "y = y + getattr(pair, 'a', 7)",
    "y = af.cond(y.sum() > 0, lambda: y + {n}, lambda: y - {m})",
    "y = y + helper(x)",
    "parts['q'] = parts['q'] + {n}",
    "log.append(len(x))",
    "model.calls += 1",
    "y = y + model.calls // 1000",
]
SOURCE = """
def cell_of(value):
    def get(): return value
    def put(new):
        nonlocal value
        value = new
    return get, put
cell, put_cell = cell_of(1.0)
def helper(x): return x * SCALE
def table():
    if model.table is None:
        model.table = np.arange(4.0) * config['rate']
    return model.table
def f(x, k, mode, pair, parts):
    y = x * 1.0
    {body}
    return y
"""
CHANGES = [
    "SCALE = n", "SCALE = n / 2", "put_cell(n)", "config['rate'] = n", "config['extra'] = n",
    "config.pop('extra', 0)", "config = dict(config, rate=n)", "model.bias = np.float32(n)", "model.late = n",
    "model.flag = not model.flag", "model.inner = SimpleNamespace(depth=n % 3)", "model = copy.copy(model)",
    "model.weights = model.weights + n", "model.weights[:] = n", "items[0] = n", "items.append(n)",
    "SMALL += n", "SMALL = SMALL * 2", "LARGE[:2] = n", "LARGE = LARGE.T + 1",
    "os.environ['AF_TEST_NUMBER'] = str(n)", "model.table = None",
    "log.clear()", "helper = lambda x, n=n: x + n",
]  # fmt: skip


def program(rng):
    lines = [rng.choice(STATEMENTS).format(n=rng.choice(NUMBERS), m=rng.choice(NUMBERS)) for _ in range(4)]
    model = SimpleNamespace(bias=1, inner=SimpleNamespace(depth=1), flag=False, calls=0, table=None)
    model.weights = np.ones(rng.choice([8, 4000]))
    scope = {
        **{"np": np, "af": af, "os": os, "copy": copy, "Mode": Mode, "SimpleNamespace": SimpleNamespace},
        **{"SCALE": 1, "config": {"rate": 2.0}, "model": model, "items": [1], "log": []},
        **{"SMALL": np.ones(3), "LARGE": np.ones((50, 50)), "__name__": "program"},
    }
    exec(SOURCE.format(body="\n    ".join(lines)), scope)
    return scope


def arguments(rng):
    x = np.arange(float(rng.choice([0, 1, 2, 3, 3, 4, 5, 6])))
    pair = rng.choice([(0, 1), (0, 1), [0, 1], Pair(0, 1), Swapped(0, 1)])
    parts = rng.choice([{"p": x + 1, "q": x * 3}, {"q": x * 3, "p": x + 1}])
    return x, rng.choice([-1, 1, 3]), rng.choice(list(Mode)), pair, parts


def compare(function, python, args, outcomes):
    own = copy.deepcopy(args)
    try:
        actual = function(*own)
    except (af.TraceError, af.SignatureError):
        outcomes["refused"] += 1
        return
    except af.OpError as error:
        # Python makes a float of such a power, and a loaded function can't trace again to do so.
        assert "negative integer powers" in str(error) and type(function) is af.Function
        outcomes["refused"] += 1
        return
    expected = python(*args)
    assert_same((actual.astype(float), own[-1]), (expected.astype(float), args[-1]), 1e-6)
    outcomes["answered"] += 1


def run(seed, folder, outcomes):
    rng = random.Random(seed)
    os.environ["AF_TEST_NUMBER"] = "1"
    scope = program(rng)
    compiled, called = af.function(scope["f"], jit=False), []
    for step in range(10):
        for _ in range(rng.randrange(3)):
            scope["n"] = rng.randrange(1, 6)
            exec(rng.choice(CHANGES), scope)
        called.append(rng.choice(called) if called and rng.random() < 0.5 else arguments(rng))
        compare(compiled, scope["f"], copy.deepcopy(called[-1]), outcomes)
        if step in (4, 9):
            try:
                loaded = reloaded(compiled, folder)
            except (af.TraceError, af.SignatureError):
                continue
            for args in (*called[-3:], arguments(rng)):
                compare(loaded, scope["f"], copy.deepcopy(args), outcomes)


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 1000), marks=pytest.mark.slow)])
def test_every_answer_is_pythons(seeds, tmp_path, monkeypatch):
    monkeypatch.setenv("AF_TEST_NUMBER", "1")
    outcomes = Counter()
    for seed in seeds:
        try:
            run(seed, tmp_path, outcomes)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert outcomes["answered"] > 3 * outcomes["refused"]
