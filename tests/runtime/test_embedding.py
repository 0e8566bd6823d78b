"""Calls from plain code, threads, asyncio and child processes."""

import asyncio
import contextvars
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import asyncflow as af

REQUEST = contextvars.ContextVar("request", default=0)


@af.op(returns=lambda x: x, name="embedding.trio")
async def on_trio(x):
    await trio.sleep(0.001)
    return x + REQUEST.get()


@af.op(returns=lambda x: x, name="embedding.asyncio", loop="asyncio")
async def on_asyncio(x):
    await asyncio.sleep(0.001)
    return x + REQUEST.get()


@af.function
def both(x):
    return on_trio(x) + on_asyncio(x)


async def started(x):
    async with both.start(x) as call:
        return await call.results


async def blocking_in_a_running_loop(x):
    return both(x)


CALLERS = {
    "plain": both,
    "trio": lambda x: trio.run(both.acall, x),
    "asyncio": lambda x: asyncio.run(both.acall(x)),
    "start under trio": lambda x: trio.run(started, x),
    "start under asyncio": lambda x: asyncio.run(started(x)),
    "a notebook's loop": lambda x: asyncio.run(blocking_in_a_running_loop(x)),
    "plain inside trio": lambda x: trio.run(blocking_in_a_running_loop, x),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_kernels_of_both_kinds_run_from_anywhere_and_see_the_callers_context(caller):
    def call():
        REQUEST.set(100)
        return CALLERS[caller](1)

    assert contextvars.copy_context().run(call) == 202


def test_trio_run_inside_an_asyncio_loop_does_not_wait_for_that_loop():
    async def main():
        return trio.run(both.acall, 1)

    assert asyncio.run(main()) == 2


def test_an_asyncio_kernel_runs_on_its_callers_loop():
    loops = []

    @af.op(returns=lambda x: x, loop="asyncio")
    async def note_loop(x):
        loops.append(asyncio.get_running_loop())
        return x

    async def main():
        await af.function(lambda x: note_loop(x)).acall(1)
        return asyncio.get_running_loop()

    assert [asyncio.run(main())] == loops


@pytest.mark.parametrize("loop", ["trio", "asyncio"])
@pytest.mark.parametrize("how", ["acall", "start"])
def test_cancelling_under_asyncio_waits_for_the_kernel_to_stop(loop, how):
    entered, events = threading.Event(), []
    library = {"trio": trio, "asyncio": asyncio}[loop]

    @af.op(returns=lambda x: x, loop=loop)
    async def forever(x):
        try:
            entered.set()
            await library.sleep(1000)
        finally:
            events.append("stopped")

    f = af.function(lambda x: forever(x))

    async def start():
        async with f.start(1) as call:
            await call.results

    async def main():
        task = asyncio.create_task(f.acall(1) if how == "acall" else start())
        await asyncio.to_thread(entered.wait)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert events == ["stopped"]

    asyncio.run(main())


def test_many_threads_share_a_function_its_variable_and_its_limit():
    count, inside, most = af.Variable(0), [], []

    @af.op(returns=lambda x: x, limit=2)
    async def limited(x):
        inside.append(x)
        most.append(len(inside))
        await trio.sleep(0.001)
        inside.pop()
        return x

    f = af.function(lambda x: count.assign_add(limited(x).sum()))
    calls = [lambda n: f(np.ones(n, int)), lambda n: trio.run(f.acall, np.ones(n, int))]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: calls[n % 2](n), range(100)))
    assert (count.read(), max(most)) == (sum(range(100)), 2)


def test_a_kernel_that_would_block_its_own_loop_gets_an_error():
    @af.op(returns=lambda x: x)
    async def nested(x):
        return both(x)

    with pytest.raises(af.OpError, match=r"await f\.acall"):
        af.function(lambda x: nested(x))(1)


def test_modules_and_functions_pickle_with_their_state(tmp_path):
    total = af.Variable(np.float32(1))
    add = af.function(lambda x: total.assign_add(x)).trace(af.Spec([], "float32"))
    af.save(tmp_path / "m.afb", {"add": add, "read": af.function(lambda: total.read()).trace()})
    module = af.load(tmp_path / "m.afb", jit=False)
    module["add"](2)
    copy = pickle.loads(pickle.dumps(module))
    assert copy.fingerprint == module.fingerprint
    assert (copy["add"](4), copy["read"](), module["read"]()) == (7, 7, 3)
    assert pickle.loads(pickle.dumps(add))(np.float32(1)) == 2


PRELUDE = """
import os, sys, threading, numpy as np, trio, asyncflow as af

@af.op(returns=lambda x, seconds: x)
async def sleep(x, seconds):
    try:
        if seconds:
            print("waiting", flush=True)
        await trio.sleep(float(seconds))
    finally:
        if seconds:
            print("cleaned up", flush=True)
    return x

w = np.ones((300, 300), np.float32)
f = af.function(lambda x, seconds: (sleep(x, seconds) @ w).sum(), threads=2)
count = af.function(lambda n: af.while_loop(lambda i: i < n, lambda i: (i + 1,), (0,)))
assert np.isclose(f(w, 0), 300**3, rtol=1e-3) and count(3) == (3,)
"""


def python(code):
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", PRELUDE + textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def ending(process):
    try:
        return *process.communicate(timeout=60), process.returncode
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("f(w, 1000)", "cleaned up\n"),
        ("trio.run(f.acall, w, 1000)", "cleaned up\n"),
        ("threading.Timer(0.2, print, ['waiting'], {'flush': True}).start(); count(2**62)", ""),
    ],
)
def test_ctrl_c_stops_a_call_and_the_next_one_works(call, said):
    process = python(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            {call}
        except KeyboardInterrupt:
            print(f(w, 0) > 0)
    """)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert ending(process) == (said + "True\n", "", 0)


def test_the_interpreter_exits_cleanly_with_a_call_in_flight():
    process = python("""
        def call():
            try:
                f(w, 1000)
            except af.Error:
                pass
        threading.Thread(target=call, daemon=True).start()
        import time; time.sleep(0.3)
    """)
    assert ending(process) == ("waiting\ncleaned up\n", "", 0)


def test_a_forked_child_can_call():
    process = python("""
        before = f(w, 0)
        if os.fork() == 0:
            print(f(w, 0) == before, flush=True)
            sys.exit()
        print(os.wait()[1], f(w, 0) == before)
    """)
    assert ending(process) == ("True\n0 True\n", "", 0)


def test_importing_asyncflow_loads_nothing_heavy():
    heavy = {"llvmlite", "onnx", "google", "flatbuffers", "uvicorn", "grpc", "pyarrow", "cupy", "trio"}
    code = "import sys, asyncflow; print(*{name.split('.')[0] for name in sys.modules})"
    assert not heavy & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
