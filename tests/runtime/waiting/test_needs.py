"""`needs=`: when a value is entered, who shares it, and when it is left."""

import asyncio
import contextlib
import contextvars
import subprocess
import sys
import threading

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.runtime import KernelScope
from asyncflow.runtime.waiting.event_loops import run_blocking


def same(x):
    return x


class Store:
    """Factories that keep a diary."""

    def __init__(self):
        self.events, self.failures, self.seconds = [], 0, 0

    def _open(self):
        if self.failures:
            self.failures -= 1
            raise ConnectionError("refused")
        self.events.append("open")

    @contextlib.contextmanager
    def plain(self):
        self._open()
        yield 10
        self.events.append("close")

    @contextlib.asynccontextmanager
    async def on_trio(self):
        await trio.sleep(self.seconds)
        self._open()
        async with trio.open_nursery():
            yield 10
        await trio.sleep(0)
        self.events.append("close")

    @contextlib.asynccontextmanager
    async def on_asyncio(self):
        self._open()
        loop = asyncio.get_running_loop()
        yield 10
        await asyncio.sleep(0)
        self.events.append("close" if loop is asyncio.get_running_loop() else "closed elsewhere")


def adding(needs, kind="trio", **options):
    def add(value, x):
        return x + value

    async def add_later(value, x):
        return x + value

    if kind in ("plain", "blocking"):
        return af.op(add, returns=same, needs=needs, blocking=kind == "blocking", **options)
    return af.op(add_later, returns=same, needs=needs, loop=kind, **options)


def calling(kernel):
    return af.function(lambda x: kernel(x))


def test_kernels_of_every_kind_share_a_plain_value_across_loops():
    store = Store()
    with (scope := KernelScope()).active():
        functions = [calling(adding(store.plain, kind)) for kind in ("asyncio", "trio", "plain", "blocking")]
    for f in functions:
        assert f(1) == trio.run(f.acall, 1) == asyncio.run(f.acall(1)) == 11
    assert store.events == ["open"]
    run_blocking(scope.close)
    assert store.events == ["open", "close"]


@pytest.mark.parametrize("kind", ["trio", "asyncio"])
def test_an_async_value_lives_as_long_as_each_loop(kind):
    store = Store()
    one, other = (adding(getattr(store, f"on_{kind}"), kind) for _ in range(2))
    f = af.function(lambda x: one(x) + other(x))

    async def main():
        assert await f.acall(1) == await f.acall(1) == 22
        assert store.events[-1] == "open"

    for _ in range(2):
        trio.run(main) if kind == "trio" else asyncio.run(main())
    assert store.events == ["open", "close"] * 2


def test_callers_and_returns_do_not_see_the_value_and_a_file_works(tmp_path):
    @af.op(returns=lambda x, y: y, needs=lambda: contextlib.nullcontext(5))
    def scaled(factor, x, y):
        return y * factor + x

    af.save(tmp_path / "f.afb", af.function(lambda x: scaled(1, y=x)).trace(af.Spec([2], "int64")))
    assert af.load(tmp_path / "f.afb")["main"]([1, 2]).tolist() == [6, 11]
    assert scaled(2, 1, 3) == 7


async def test_a_value_stays_until_the_last_scope_that_uses_it_closes():
    store, scopes = Store(), [KernelScope(), KernelScope()]
    kernel = adding(store.on_trio)
    for scope in scopes:
        with scope.active():
            af.function(lambda x: kernel(x)).trace(af.Spec([], "int64"))._compiled[0].executable.prepare()
        await scope.open()
        assert store.events == ["open"]
    await scopes[0].close()
    assert store.events == ["open"]
    await scopes[1].close()
    assert store.events == ["open", "close"]


async def test_a_failed_opening_is_the_kernels_failure_and_is_tried_again():
    store = Store()
    store.failures = 2
    with (scope := KernelScope()).active():
        f = calling(adding(store.on_trio))
    with pytest.raises(af.OpError, match="ConnectionError: refused"):
        await f.acall(1)
    with pytest.raises(af.Error, match="what kernel 'add_later' needs can't be opened"):
        await scope.open()
    assert await f.acall(1) == 11


async def test_a_slow_first_opening_does_not_count_against_the_timeout(autojump_clock):
    store = Store()
    store.seconds = 1
    assert await calling(adding(store.on_trio, timeout=0.05)).acall(1) == 11


async def test_an_opening_that_hangs_holds_up_only_the_first_calls(autojump_clock):
    store = Store()
    store.seconds = 60
    kernel = adding(store.on_trio, timeout=0.05)
    f = af.function(lambda x: af.recover(kernel(x), -1))
    assert [await f.acall(1), await f.acall(1)] == [-1, -1]
    assert trio.current_time() == pytest.approx(2.05)
    await trio.sleep(60)
    assert await f.acall(1) == 11
    assert store.events == ["open"]


async def test_concurrent_first_calls_open_it_once_and_a_cancelled_one_does_not_stop_that(autojump_clock):
    store = Store()
    store.seconds = 1
    kernel = adding(store.on_trio)
    f = af.function(lambda xs: af.map(kernel, xs))
    with trio.move_on_after(0.5):
        await f.acall(np.arange(3))
    assert (await f.acall(np.arange(3))).tolist() == [10, 11, 12]
    assert (store.events, trio.current_time()) == (["open"], 1)


async def test_a_value_whose_background_task_dies_is_opened_again(autojump_clock, caplog):
    openings = []

    async def crash():
        await trio.sleep(1)
        raise ConnectionError("lost")

    @contextlib.asynccontextmanager
    async def client():
        async with trio.open_nursery() as nursery:
            openings.append(1)
            if len(openings) == 1:
                nursery.start_soon(crash)
            yield len(openings)

    f = calling(adding(client))
    assert await f.acall(0) == 1
    await trio.sleep(2)
    assert await f.acall(0) == 2
    assert "lost" in caplog.text


async def test_a_factory_sees_no_callers_context_and_a_plain_one_stays_off_the_loop():
    tenant, seen = contextvars.ContextVar("tenant", default=None), []

    @contextlib.contextmanager
    def client():
        seen.append((tenant.get(), threading.current_thread() is threading.main_thread()))
        yield 1

    tenant.set("a")
    await calling(adding(client)).acall(1)
    assert seen == [(None, False)]


def test_factories_that_cannot_work_say_why():
    with pytest.raises(af.Error, match="the factory itself"):
        adding(Store().plain())
    with pytest.raises(af.OpError, match="must be `async def`"):
        calling(adding(Store().on_trio, "blocking"))(1)
    with pytest.raises(af.OpError, match="must give a context manager, not a dict"):
        calling(adding(dict))(1)


def test_values_are_left_when_the_process_exits_and_a_forked_child_opens_its_own():
    code = """
import os, asyncflow as af
from tests.runtime.waiting.test_needs import Store, adding, calling
store = Store()
store.events = type("Printed", (), {"append": lambda _, event: print(event, flush=True)})()
kinds = {"plain": store.plain, "trio": store.on_trio, "asyncio": store.on_asyncio}
functions = [calling(adding(needs, kind)) for kind, needs in kinds.items()]
assert [f(1) for f in functions] == [11] * 3
if not os.fork():
    functions[0](1)
    os._exit(0)
os.wait()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout.split()) == (0, ["open"] * 4 + ["close"] * 3), done.stderr
