"""The execution rules hold on devices. These tests stall a stream to see what waits for it."""

import asyncio
import gc
import json
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.backends import driver, simulated
from asyncflow.backends.simulated import SimulatedDevice, SimulatedStream

X = np.arange(6.0).reshape(2, 3)
TABLE = np.arange(20.0).reshape(10, 2)
PATIENCE = 60


class Gate:
    """Holds back the work of `stream:0` until it is opened."""

    def __init__(self):
        self.reached, self.opened, self.passed = threading.Event(), threading.Event(), 0

    def __call__(self):
        self.reached.set()
        assert self.opened.wait(PATIENCE)
        self.passed += 1


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()
    monkeypatch.setattr(SimulatedDevice, "before_work", lambda self: self.index or gate())
    yield gate
    gate.opened.set()


def test_a_stream_device_shows_a_missing_event(delays, monkeypatch):
    f = af.function(lambda x: x + 1, device="stream:5")
    monkeypatch.setattr(SimulatedStream, "wait", lambda *args: None)
    monkeypatch.setattr(driver._Lane, "release", lambda self: None)
    assert not all(np.array_equal(f(X), X + 1) for _ in range(500))


def test_a_stream_device_shows_a_missing_reference(delays, monkeypatch):
    f = af.function(lambda x: x + 1, device="stream:5")
    monkeypatch.setattr(driver._Lane, "hold", lambda *args: None)
    with pytest.raises(af.OpError, match="after it was released"):
        for _ in range(500):
            f(X)


def test_ready_means_enqueued_and_the_host_works_meanwhile(gate):
    @af.op(returns=lambda x: x)
    def on_host(x):
        assert gate.passed == 0
        gate.opened.set()
        return x

    @af.function(device="stream:0")
    def f(x):
        return np.exp(x), on_host(af.after(x, np.exp(x)))

    np.testing.assert_array_equal(f(X), [np.exp(X), X])


def test_two_devices_work_at_the_same_time(monkeypatch):
    both = threading.Barrier(2, timeout=PATIENCE)
    compute = SimulatedDevice._queued

    def meeting(self, work, may_fail):
        return compute(self, lambda *operands: (both.wait(), work(*operands))[1], may_fail)

    monkeypatch.setattr(SimulatedDevice, "_queued", meeting)
    lookup = af.replicate(lambda ids: TABLE[ids] * 2, ["stream:0", "stream:1"])
    np.testing.assert_array_equal(lookup(np.arange(4)), TABLE[:4] * 2)
    assert not both.broken


async def test_waiting_for_a_device_leaves_the_loop_live(gate):
    f = af.function(lambda x: x + 1, device="stream:0")

    async def open_gate():
        await trio.to_thread.run_sync(gate.reached.wait)
        gate.opened.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(open_gate)
        np.testing.assert_array_equal(await f.acall(X), X + 1)


async def test_a_fast_result_can_be_read_while_a_device_is_busy(gate):
    @af.function
    def f(x):
        with af.device("stream:0"):
            slow = x * 2
        return slow, x + 1

    async with f.start(X) as call:
        np.testing.assert_array_equal(await call.results[1], X + 1)
        assert not call.results[0].ready
        gate.opened.set()
        np.testing.assert_array_equal(await call.results[0], X * 2)


def endless_on_stream():
    return af.function(
        lambda x, n: af.while_loop(lambda i, x: i < n, lambda i, x: (i + 1, x + 1), (0, x))[1],
        device="stream:0",
    )


async def test_a_cancelled_call_stops_enqueuing_and_waits_for_what_it_enqueued(gate):
    f = endless_on_stream()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(f.acall, X, 2**62)
        await trio.to_thread.run_sync(gate.reached.wait)
        nursery.cancel_scope.cancel()
        gate.opened.set()
    ended = gate.passed
    assert ended <= driver.MAX_IN_FLIGHT + 4
    np.testing.assert_array_equal(await f.acall(X, 3), X + 3)
    assert gate.passed == ended + 5  # An upload, three kernels and a download.


def test_a_call_cancelled_under_asyncio_waits_for_its_work(gate):
    @af.op(returns=lambda x: x, loop="asyncio")
    async def never(x):
        waiting.set()
        await asyncio.Future()

    f = af.function(lambda x: never(af.after(x, x + 1)), device="stream:0")
    waiting = asyncio.Event()

    async def main():
        call = asyncio.create_task(f.acall(X))
        await waiting.wait()
        for _ in range(2):
            call.cancel()
            assert not (await asyncio.wait([call], timeout=0.02))[0]
        gate.opened.set()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert gate.passed == 2

    asyncio.run(main())


@pytest.mark.parametrize("jit", [True, False])
def test_an_index_out_of_range_fails_only_what_depends_on_it(device, jit):
    count = af.Variable(0.0)

    @af.function(device=device, jit=jit)
    def f(ids, x):
        rows = TABLE[ids] + 1
        count.assign_add(x.sum())
        return af.recover(rows, -1.0), x * 2

    for ids, wanted in (
        ([1, -1], TABLE[[1, -1]] + 1),
        ([1, 10], -1),
        ([-11, 0], -1),
        ([0, 0], TABLE[[0, 0]] + 1),
    ):
        rows, doubled = f(np.array(ids), X)
        np.testing.assert_array_equal(rows, np.broadcast_to(wanted, (2, 2)))
        np.testing.assert_array_equal(doubled, X * 2)
    assert count.read() == 4 * X.sum()
    with pytest.raises(af.OpError, match=r"take failed at .*test_execution.py:\d+: IndexError: index 10"):
        af.function(lambda ids: TABLE[ids] + 1, device=device, jit=jit)(np.array([10]))


def test_running_out_of_memory_is_an_op_error_and_the_next_call_works(device):
    f = af.function(lambda x, n: np.broadcast_to(x, (n, 3)) + 1, device=device, keep_on_device=True)
    with pytest.raises(af.OpError) as failure:
        # More than the host can address, or than a GPU has.
        f(X[0], 2**36 if device.startswith("cuda") else 2**45)
    assert isinstance(failure.value.__cause__, MemoryError)
    np.testing.assert_array_equal(f(X[0], 2), X[[0, 0]] + 1)


@pytest.mark.parametrize("keep", [False, True])
def test_a_failure_of_the_device_itself_is_an_op_error(keep, monkeypatch):
    def broken(*operands):
        raise OSError("the device fell over")

    queued = SimulatedDevice._queued
    with monkeypatch.context() as patch:
        patch.setattr(
            SimulatedDevice, "_queued", lambda self, compute, may_fail: queued(self, broken, may_fail)
        )
        with pytest.raises(af.OpError, match="fell over"):
            af.function(lambda x: x + 1, device="stream:0", keep_on_device=keep)(X)
    np.testing.assert_array_equal(af.function(lambda x: x + 1, device="stream:0")(X), X + 1)


def test_no_buffer_outlives_its_call(monkeypatch):
    buffers, construct = weakref.WeakSet(), simulated.SimulatedBuffer.__init__
    monkeypatch.setattr(
        simulated.SimulatedBuffer, "__init__", lambda self, x: (construct(self, x), buffers.add(self))[0]
    )
    f = af.function(lambda x: np.sort(x + x) * x, device="stream:0")
    gc.disable()
    try:
        f(X)
        assert not buffers
    finally:
        gc.enable()


def test_many_threads_get_the_same_bits(device):
    weights = np.random.default_rng(0).standard_normal((40, 40), np.float32)
    f = af.function(lambda x: np.tanh(x @ weights).sum(axis=1), device=device).trace(
        af.Spec(["n", 40], "float32")
    )
    inputs = [weights[: 1 + at % 3] * (at % 2) for at in range(24)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(f, inputs))
    assert [result.tobytes() for result in results] == [f(x).tobytes() for x in inputs]


def test_a_profile_has_a_lane_for_each_stream(device, tmp_path):
    f = af.function(lambda x: np.exp(x) + 1, device=device)
    with af.profile() as profile:
        f(X)
    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    lanes = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    work = {
        (lanes[event["tid"]], event["name"]) for event in events if event["ph"] == "X" and event["dur"] >= 0
    }
    wanted = {"uploads": "upload", "compute": "exp, add", "downloads": "download"}
    assert {(f"{device} {lane}", name) for lane, name in wanted.items()} <= work


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_streams_of_its_own():
    f = af.function(lambda x: x + 1, device="stream:0")
    f(X)
    if (child := os.fork()) == 0:
        threading.Timer(PATIENCE, os._exit, [2]).start()
        os._exit(int(not np.array_equal(f(X), X + 1)))
    assert os.waitpid(child, 0)[1] == 0
