import asyncio
import threading

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow.runtime.waiting.kernel_scope import PROCESS

PAIR = af.Spec([2], "float32")


def calling(kernel):
    return af.function(lambda x: kernel(x))


def test_a_kernels_error_keeps_its_name_line_and_cause_through_a_save(tmp_path):
    @af.op(returns=PAIR)
    async def fetch(x):
        raise KeyError("user 7")

    def f(x):
        return fetch(x) + 1

    af.save(tmp_path / "f.afb", af.function(f).trace(PAIR))
    with pytest.raises(af.OpError) as caught:
        af.load(tmp_path / "f.afb")["main"](np.ones(2, "f"))
    assert caught.value.op == "fetch"
    assert str(caught.value.location) == f"{__file__}:{f.__code__.co_firstlineno + 1}"
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (np.ones(2), r"returned float64\[2\], but declares float32\[2\]"),
        (np.ones(3, "f"), r"returned float32\[3\], but declares float32\[2\]"),
        (np.ones((2, 1), "f"), r"returned float32\[2, 1\]"),
        (None, "returned None"),
        (["a", "b"], r"returned string\[2\]"),
    ],
)
def test_results_are_checked(returned, message):
    kernel = af.op(returns=lambda x: af.Spec(x.shape, "float32"), name="wrong")(lambda x: returned)
    with pytest.raises(af.OpError, match=message):
        calling(kernel).trace(af.Spec([None], "int64"))(np.arange(2))


def test_results_may_be_nested_lists_strings_and_of_free_size():
    @af.op(returns={"ids": af.Spec(["k"], "int32"), "names": af.Spec(["k"], "string")})
    def search(count):
        return {"names": ["é"] * int(count), "ids": list(range(min(count, 2)))}

    f = calling(search)
    assert {name: value.tolist() for name, value in f(2).items()} == {
        "ids": [0, 1],
        "names": ["é".encode()] * 2,
    }
    assert f(0)["ids"].dtype == np.int32
    with pytest.raises(af.OpError, match=r"string\[3\], but declares string\[2\]"):
        f(3)


def test_an_op_with_effects_runs_though_unused_and_one_without_does_not():
    calls = []
    log = af.op(effects="log", name="log")(lambda x: calls.append(int(x)))
    unused = af.op(returns=PAIR, name="unused")(lambda x: calls.append("unused"))

    @af.function
    def f(x):
        log(x)
        unused(x)
        log(x + 1)

    assert f(1) is None
    assert calls == [1, 2]


async def test_a_timeout_is_an_error_that_can_be_recovered(autojump_clock):
    @af.op(returns=lambda x: x, timeout=0.05)
    async def slow(x):
        await trio.sleep(1)

    with pytest.raises(af.OpError, match=r"timeout of 0\.05 s") as caught:
        await calling(slow).acall(1)
    assert isinstance(caught.value.__cause__, TimeoutError)
    assert (await af.function(lambda x: af.recover(slow(x), 0)).acall(np.ones(2))).tolist() == [0, 0]
    assert trio.current_time() == pytest.approx(0.1)


async def test_a_limit_holds_across_calls_and_queueing_is_not_timed(autojump_clock):
    @af.op(returns=lambda x: x, limit=2, timeout=1.5)
    async def limited(x):
        await trio.sleep(1)
        return x

    f = af.function(lambda xs: af.map(limited, xs))
    with trio.move_on_after(0.5):
        await f.acall(np.arange(5))
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            nursery.start_soon(f.acall, np.arange(5))
    assert trio.current_time() == 5.5


def test_blocking_kernels_run_at_once_on_threads():
    barrier = threading.Barrier(3, timeout=30)
    meet = af.op(returns=af.Spec([], "int64"), blocking=True, name="meet")(lambda x: barrier.wait())
    assert sorted(af.function(lambda xs: af.map(meet, xs))(np.arange(3))) == [0, 1, 2]


async def test_a_blocking_kernel_that_timed_out_keeps_its_place_until_it_ends():
    release, entered = threading.Event(), []

    @af.op(returns=lambda x: x, blocking=True, timeout=0.2, limit=1)
    def stuck(x):
        entered.append(int(x))
        release.wait(30)
        return x

    f = calling(stuck)
    with pytest.raises(af.OpError, match="timeout"):
        await f.acall(1)
    with pytest.raises(af.OpError, match="calls before it have timed out"):
        await f.acall(2)
    release.set()
    while (result := await af.function(lambda x: af.recover(stuck(x), 0)).acall(3)) == 0:
        await trio.sleep(0.01)
    assert result == 3
    assert entered == [1, 3]


def test_an_asyncio_kernel_times_out():
    @af.op(returns=lambda x: x, loop="asyncio", timeout=0.01)
    async def slow(x):
        await asyncio.sleep(1000)

    with pytest.raises(af.OpError, match="timeout"):
        calling(slow)(1)


def test_an_asyncio_call_in_a_trio_kernel_says_what_to_declare():
    @af.op(returns=lambda x: x)
    async def confused(x):
        await asyncio.sleep(0.01)

    with pytest.raises(af.OpError, match='loop="asyncio"'):
        calling(confused)(1)


def test_a_file_names_every_kernel_that_is_missing(tmp_path):
    one, two = (af.op(returns=PAIR, name=name)(lambda x: x) for name in ("one", "two"))
    af.save(tmp_path / "f.afb", af.function(lambda x: one(two(x))).trace(PAIR))
    del PROCESS.defined["one"], PROCESS.defined["two"]
    f = af.load(tmp_path / "f.afb")["main"]
    with pytest.raises(af.UnsupportedError, match=r"'one', 'two'.*@af\.op\(name='one'.*--ops"):
        f([1, 2])
    af.op(returns=PAIR, name="one")(lambda x: x + 1)
    af.op(returns=PAIR, name="two", effects="log")(lambda x: x * 2)
    with pytest.raises(af.UnsupportedError, match="traced with kernel 'two' declared effects"):
        f([1, 2])
    af.op(returns=PAIR, name="two")(lambda x: x * 2)
    assert f([1, 2]).tolist() == [3, 5]


def test_kernels_that_share_a_name_stay_distinct_and_cannot_be_saved(tmp_path):
    plus, times = (af.op(returns=PAIR, name="same")(f) for f in (lambda x: x + 1, lambda x: x * 3))
    f = af.function(lambda x: (plus(x), times(x)))
    assert np.array(f(np.ones(2, "f"))).tolist() == [[2, 2], [3, 3]]
    with pytest.raises(af.Error, match="two different kernels are named 'same'"):
        af.save(tmp_path / "f.afb", f)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeout": 1}, "can't be interrupted"),
        ({"loop": "asyncio"}, "async def"),
        ({"loop": "curio"}, "'trio' or 'asyncio'"),
        ({"limit": 0}, "positive"),
        ({"returns": None}, "never run"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(options, message):
    with pytest.raises(af.Error, match=message):
        af.op(**{"returns": PAIR, **options})(lambda x: x)


def test_outside_a_function_a_kernel_is_the_plain_function():
    assert af.op(returns=PAIR, name="plain")(lambda x: x + 1)(1) == 2


def test_a_function_whose_kernel_has_lost_its_name_cannot_be_saved(tmp_path):
    def times(factor):
        kernel = af.op(lambda x: x * factor, returns=lambda x: x, name="times")
        return af.function(lambda x: kernel(x)).trace(af.Spec([], "float64"))

    double, triple = times(2), times(3)
    with pytest.raises(af.Error, match="another kernel has since been named 'times'"):
        af.save(tmp_path / "f.afb", double)
    af.save(tmp_path / "f.afb", triple)
    assert (double(1.0), af.load(tmp_path / "f.afb")["main"](1.0)) == (2, 3)


def test_a_kernel_that_emits_fails():
    def report(x):
        af.emit(x)
        return x

    @af.op(returns=lambda x: x)
    async def reporting(x):
        return report(x)

    assert report(1) == 1
    with pytest.raises(af.OpError, match="'reporting' can't call"):
        af.function(lambda x: reporting(x))(np.ones(1))
