"""What no guard can follow is refused if it reaches a result, and left alone if it doesn't."""

import datetime
import functools
import gc
import io
import itertools
import json
import logging
import multiprocessing
import os
import queue
import sqlite3
import threading
import time
import uuid
import zlib
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pandas as pd
import pytest

import asyncflow as af
from tests.frontend.numpy.comparing import assert_same

X = np.arange(1.0, 4.0)
LOG = logging.getLogger(__name__)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scale.json").write_text("2")
    Path("scale.csv").write_text("scale\n2\n")
    np.save("scale.npy", 2.0)
    np.savez("scale.npz", scale=2.0)


def read_with_open():
    with open("scale.json") as file:
        return json.load(file)


def load_or_default():
    try:
        return np.load("absent.npy")
    except FileNotFoundError:
        return 1


UNSTEADY = {
    "a coarse clock": lambda: time.time() // 10**9,
    "a test of the clock": lambda: 1 if time.monotonic() > 0 else 2,
    "the year": lambda: datetime.datetime.now().year,
    "the day": lambda: datetime.date.today().weekday() < 9,
    "the hour as a key": lambda: {"25": 1}.get(time.strftime("%H"), 2),
    "the hour in a key": lambda: {"h25": 1}.get(f"h{time.localtime().tm_hour}", 2),
    "pandas's date": lambda: pd.Timestamp.now().year,
    "pandas's word for it": lambda: pd.to_datetime("today").year,
    "NumPy's date": lambda: np.datetime64("today").astype(int),
    "a new id": lambda: uuid.uuid4().version,
    "open": read_with_open,
    "a path": lambda: float(Path("scale.json").read_text()),
    "np.load": lambda: np.load("scale.npy"),
    "np.loadtxt": lambda: np.loadtxt("scale.json"),
    "pd.read_csv": lambda: pd.read_csv("scale.csv")["scale"].sum(),
    "a folder": lambda: len(os.listdir()),
    "a database": lambda: sqlite3.connect(":memory:").execute("select 1").fetchone()[0],
    "an iterator": functools.partial(next, itertools.repeat(1)),
    "an iterator's method": itertools.repeat(1).__next__,
    "a loop over a generator": lambda numbers=(1 for _ in range(9)): sum(numbers),
    "a queue": lambda waiting=queue.Queue(): waiting.qsize(),  # noqa: B008
    "a file in memory": lambda file=io.StringIO(): len(file.getvalue()),  # noqa: B008
    "a compressor": lambda stream=zlib.compressobj(): len(stream.copy().flush()),  # noqa: B008
    "a lock": lambda lock=threading.Lock(): lock.locked(),  # noqa: B008
    "another process's flag": lambda flag=multiprocessing.Event(): flag.is_set(),  # noqa: B008
    "a file that may come": load_or_default,
}


@pytest.mark.parametrize("name", UNSTEADY)
def test_a_clock_a_file_or_an_iterator_in_a_result_is_refused(name):
    read = UNSTEADY[name]
    with pytest.raises(af.TraceError, match=r"test_refusals.py:\d+: .*next call.*as an argument"):
        af.function(lambda x: x * read())(X)


def warming_up(state, x):
    state.steps += 1
    return x if state.steps < 10**6 else -x


def decaying(state, x):
    state.counts["steps"] += 1
    return x / (1 + state.counts["steps"] // 10**6)


def halving_now_and_then(state, x):
    state.steps += 1
    if state.steps % 10**6 == 0:
        state.scale /= 2
    return x * state.scale


def remembering(state, x):
    state.seen.append(1)
    return x * (len(state.seen) > 10**6)


def expiring(state, x):
    if time.time() - state.loaded > 3600:
        state.scale, state.loaded = float(np.load("scale.npy")), time.time()
    return x * state.scale


def new_state():
    return SimpleNamespace(steps=0, counts={"steps": 0, "scale": 2}, scale=1.0, seen=[], loaded=0)


@pytest.mark.parametrize("f", [warming_up, decaying, halving_now_and_then, remembering, expiring])
def test_state_that_changes_an_answer_however_slowly_is_refused_and_put_back(f):
    state = new_state()
    with pytest.raises(af.TraceError, match="next call"):
        af.function(functools.partial(f, state))(X)
    assert state == new_state()


def test_a_mutable_default_is_state_too():
    def f(x, seen=[]):  # noqa: B006
        seen.append(1)
        return x * (len(seen) > 10**6)

    with pytest.raises(af.TraceError, match="next call"):
        af.function(f)(X)
    assert f.__defaults__ == ([],)


def test_counters_clocks_and_files_for_logs_are_fine_and_run_once_for_a_trace(capsys, caplog):
    state = new_state()

    def f(x):
        start = time.perf_counter()
        state.steps += 1
        state.counts["steps"] += 1
        y = x * state.counts["scale"]
        state.seen.append(time.perf_counter() - start)
        if state.steps % 100 == 1 or state.seen[-1] > 1:
            LOG.warning("call %d took %.3f s", state.steps, np.mean(state.seen))
        print(f"{datetime.datetime.now():%H:%M} {uuid.uuid4()} {x.shape}")
        with open("log", "a") as file:
            file.write(f"{x.sum()}\n")
        return y

    compiled = af.function(f)
    for scale in (2, 2, 2):
        state.seen.clear()
        assert_same(compiled(X), X * scale)
    assert (state.steps, state.counts["steps"]) == (1, 1)
    assert len(caplog.records) == len(capsys.readouterr().out.splitlines()) == 1
    state.counts["scale"] = 3
    assert_same(compiled(X), X * 3)


def test_a_cached_loader_is_fine():
    holder, cache, archive = SimpleNamespace(table=None), {}, np.load("scale.npz")
    np.save("table.npy", np.ones((70, 70)))

    class Lazy:
        @functools.cached_property
        def scale(self):
            return np.load("scale.npy")

    lazy, cached = Lazy(), functools.cache(read_with_open)

    def f(x, memo={}):  # noqa: B006
        if holder.table is None:
            holder.table = np.load("table.npy")
        for place in (cache, memo):
            if "scale" not in place:
                place["scale"] = read_with_open()
        return (
            x
            * holder.table[0, :3]
            * cache["scale"]
            * memo["scale"]
            * lazy.scale
            * cached()
            * archive["scale"]
        )

    compiled = af.function(f)
    assert_same(compiled(X), X * 32)
    holder.table *= 2
    cache["scale"] = 1
    assert_same(compiled(X), X * 32)
    holder.table = None
    assert_same(compiled(X), X * 16)


def test_a_file_that_is_loaded_again_when_it_changes_is_followed():
    state = SimpleNamespace(size=None)

    def f(x):
        if os.path.getsize("scale.json") != state.size:
            state.size, state.scale = os.path.getsize("scale.json"), read_with_open()
        return x * state.scale + Path("flag").exists()

    compiled = af.function(f)
    assert_same(compiled(X), X * 2)
    Path("scale.json").write_text("30")
    assert_same(compiled(X), X * 30)
    Path("flag").touch()
    assert_same(compiled(X), X * 30 + 1)


def test_an_object_too_vast_to_check_is_refused_only_if_it_reaches_a_result():
    vast = SimpleNamespace(rows=[[key] for key in range(21_000)])

    def logged(x):
        LOG.debug("%s", cloudpickle.dumps(vast))
        return x * 2

    assert_same(af.function(logged)(X), X * 2)
    with pytest.raises(af.TraceError, match="too many to check"):
        af.function(lambda x: x * len(cloudpickle.dumps(vast)))(X)


@pytest.mark.parametrize(
    "empty", [lambda: np.empty(64), lambda: np.empty_like(X, shape=64), lambda: np.ndarray(64)]
)
def test_what_the_heap_held_is_not_kept_in_a_trace(empty):
    def start_of(x):
        LOG.debug("at %s", time.time())  # So that it is rehearsed.
        np.full(64, 7.0)
        out = empty()
        out[:3] = x
        return out

    assert_same(af.function(start_of)(X), np.pad(X, (0, 61)))


def test_a_monitor_that_times_the_collector_is_no_clock_of_the_functions():
    def collects(x):
        gc.collect(0)
        return x * 2

    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        assert_same(af.function(collects)(X), X * 2)
    finally:
        gc.callbacks.pop()
