"""`af.emit`, and `call.emitted`."""

import asyncio
import pickle
from collections import namedtuple

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.runtime.outlet import CAPACITY
from asyncflow.runtime.waiting.shares import COMPUTE_THREADS
from tests.bytecode.programs import HOME

Pair = namedtuple("Pair", "left right")


@pytest.fixture(params=["trio", "asyncio"])
def run(request):
    async def patiently(main):
        with trio.fail_after(60):
            await main(trio.sleep)

    if request.param == "trio":
        return lambda main: trio.run(patiently, main)
    return lambda main: asyncio.run(asyncio.wait_for(main(asyncio.sleep), 60))


def counting(steps=None, **options):
    def count(n):
        def step(i):
            af.emit(i * i)
            if steps is not None:
                steps.assign_add(1)
            return i + 1

        return af.while_loop(lambda i: i < n, step, (np.int64(0),))[0]

    return af.function(count, **options).trace(af.Spec([], "int64"))


def nested(x):
    af.emit(x)
    af.emit({"sum": x.sum(), "both": [x[:1], (x * 2, None)], 3: Pair("text", 1.5)})
    af.cond(x[0] > 0, lambda: af.emit(()), lambda: af.emit(-x))
    return x + 1


async def everything(f, *args):
    async with f.start(*args) as call:
        return [value async for value in call.emitted], await call.results


def assert_nested(f):
    (first, second, third), result = trio.run(everything, f, np.array([1, 2]))
    assert (first.tolist(), third, result.tolist()) == ([1, 2], (), [2, 3])
    assert list(second) == ["sum", "both", 3]
    assert (second["sum"], second["both"][0].tolist(), second["both"][1][1]) == (3, [1], None)
    assert (second[3].left.item(), second[3].right) == (b"text", 1.5)


@pytest.mark.parametrize("jit", [True, False])
def test_values_arrive_in_order_and_a_plain_call_drops_them(run, jit):
    f = counting(jit=jit)

    async def main(sleep):
        assert await everything(f, 30) == ([i * i for i in range(30)], 30)
        assert await everything(f, 0) == ([], 0)
        assert await f.acall(30) == 30

    run(main)
    assert f(30) == 30


@pytest.mark.parametrize("suffix", [".afb", ".aft"])
def test_nests_keep_their_form_through_a_file(tmp_path, suffix):
    f = af.function(nested).trace(af.Spec(["n"], "int64"))
    af.save(tmp_path / f"f{suffix}", {"f": f})
    loaded = af.load(tmp_path / f"f{suffix}")["f"]
    for each in (f, loaded, pickle.loads(pickle.dumps(loaded))):
        assert_nested(each)


def test_the_frozen_file_emits():
    assert_nested(af.load(HOME / "v1" / "emit.afb")["f"])


@pytest.mark.parametrize("form", ['"tree"', '("set", (), ())', '("dict", (), ("array"))', "none", "1"])
def test_a_form_that_does_not_fit_is_refused(tmp_path, form):
    af.save(path := tmp_path / "f.aft", af.function(lambda x: [af.emit(x), x][1]).trace(af.Spec([], "int64")))
    path.write_text(path.read_text().replace('form = "array"', f"form = {form}"))
    with pytest.raises(af.FormatError, match=r"nest|form|key"):
        af.load(path)


def test_a_slow_reader_holds_the_function_back_and_raising_cancels_it(run):
    f = counting(steps := af.Variable(np.int64(0)))

    async def main(sleep):
        with pytest.raises(KeyError):
            async with f.start(2**62) as call:
                async for square in call.emitted:
                    await sleep(0.005)
                    assert steps.read() <= square**0.5 + CAPACITY + 2
                    if square == 400:
                        raise KeyError

    run(main)


def test_more_streams_may_wait_than_a_model_has_threads(run):
    f = counting()

    async def within(depth):
        async with f.start(20) as call:
            assert await anext(call.emitted) == 0
            if depth:
                await within(depth - 1)
            assert len([value async for value in call.emitted]) == 19

    run(lambda sleep: within(COMPUTE_THREADS + 1))


def test_waiting_for_a_result_in_place_of_reading_loses_nothing(run):
    f, double = counting(), af.function(lambda x: x * 2)

    async def main(sleep):
        async with f.start(50) as call:
            async for _ in call.emitted:
                break
            assert await double.acall(call.results) == 100
            assert len([value async for value in call.emitted]) == 49
        async with f.start(50) as call:
            assert await call.results == 50
        assert len([value async for value in call.emitted]) == 50

    run(main)


def test_leaving_the_block_lets_the_call_end_and_a_late_reader_is_told(run):
    async def main(sleep):
        async with counting().start(50) as call:
            pass
        assert await call.results == 50
        with pytest.raises(af.Error, match="dropped"):
            [value async for value in call.emitted]

    run(main)


def test_a_failure_ends_the_values_and_the_block_raises_it(run):
    @af.function
    def f(x):
        af.emit(x)
        af.check(x > 0, "not positive")
        af.emit(x + 1)

    async def main(sleep):
        with pytest.raises(af.OpError, match="not positive"):
            async with f.start(np.int64(-1)) as call:
                seen.extend([value async for value in call.emitted])

    seen = []
    run(main)
    assert seen == [-1]


def test_a_value_is_sent_before_the_work_that_follows_it(run):
    @af.function
    def f(x):
        af.emit(y := np.tanh(x) + 1)
        return af.while_loop(lambda z: z.sum() > 0, lambda z: z * 1, (y,))[0]

    async def main(sleep):
        with pytest.raises(KeyError):
            async with f.start(np.zeros(3)) as call:
                raise KeyError((await anext(call.emitted)).tolist())

    run(main)


def test_a_loop_with_kernels_emits_in_order_and_their_own_calls_stay_private(run):
    inner = counting()

    @af.op(returns=lambda i: af.Spec([], "int64"))
    async def late(i):
        await trio.sleep(0.002 * (3 - int(i) % 3))
        return await inner.acall(i + 10)

    @af.function
    def f(xs):
        return af.map(lambda x: af.after(x, af.emit(late(x))), xs)

    async def main(sleep):
        assert (await everything(f, np.arange(12)))[0] == list(range(10, 22))

    run(main)


def test_an_emitted_array_is_the_readers_own(run):
    @af.function
    def f(x):
        af.emit(y := x + 1)
        return y

    async def main(sleep):
        async with f.start(np.zeros(2)) as call:
            (await anext(call.emitted))[:] = 7
            assert (await call.results).tolist() == [1, 1]

    run(main)


def test_a_gradient_emits_once():
    def loss(x):
        def step(i, y):
            af.emit(y)
            return i + 1, y * x

        return af.while_loop(lambda i, y: i < 2, step, (0, x))[1]

    assert trio.run(everything, af.function(af.grad(loss)), np.float64(2)) == ([2, 4], 12)
