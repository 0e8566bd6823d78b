"""Writes to arguments reach the caller when the call succeeds, and at no other time."""

import copy
import pickle

import numpy as np
import pytest
import trio

import asyncflow as af
from asyncflow import batch
from asyncflow.frontend.interface import Interface
from tests.bytecode.programs import HOME

SHARED = np.zeros(3)


def step(x, state, log):
    x[1:] += state["velocity"][1:]
    state["velocity"] *= 0.5
    state["count"] += 1
    state["best"], state["name"], state["last"] = x.max(), "done", x
    log.extend(value for value in x if value > 1)
    return x.sum()


def arguments():
    return np.arange(4.0), {"velocity": np.ones(4), "count": 0}, [np.float64(0.5)]


def loaded(suffix):
    def through_a_file(function, folder):
        af.save(folder / f"f{suffix}", function)
        return af.load(folder / f"f{suffix}")["main"]

    return through_a_file


@pytest.mark.parametrize(
    "stored",
    [lambda f, _: f, loaded(".afb"), loaded(".aft"), lambda f, _: pickle.loads(pickle.dumps(f))],
    ids=["traced", "afb", "aft", "pickled"],
)
def test_arrays_and_items_are_written_as_python_would(stored, tmp_path):
    compiled = stored(af.function(lambda *args: step(*args), jit=False).trace(*arguments()), tmp_path)
    own, plain = arguments(), arguments()
    velocity = own[1]["velocity"]
    assert compiled(*own) == step(*plain)
    assert repr(own) == repr(plain) and own[1]["velocity"] is velocity and own[1]["last"] is own[0]


def first_above(x, limit):
    for value in x:
        if value > limit:
            return value


def test_the_frozen_file_writes_to_its_arguments_and_returns_lists_and_choices():
    module, own, plain = af.load(HOME / "v1" / "writes.afb", jit=False), arguments(), arguments()
    assert module["step"](*own) == step(*plain) and repr(own) == repr(plain)
    assert [module["first_above"](np.arange(4.0), limit) for limit in (1.5, 9.0)] == [2, None]


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ('fixed("x"), fixed(false), _', 'fixed("x"), _'),
        ('argument(fixed("x"))', "argument(fixed(0))"),
        ("rows(_)", "rows(rows(_))"),
        ("scalar(_)", "text(_)"),
        ("scalar(_)", "choice(_, fixed(1))"),
        ("-> writes(_", "-> writes(scalar(_)"),
    ],
)
def test_a_file_whose_writes_are_malformed_is_refused(right, wrong, tmp_path):
    af.save(path := tmp_path / "f.aft", af.load(HOME / "v1" / "writes.afb")["step"])
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    with pytest.raises(af.FormatError):
        af.load(path)


def test_a_loaded_function_writes_to_the_arrays_of_a_traced_caller(tmp_path):
    inner = loaded(".afb")(af.function(lambda x: x.fill(7)).trace(np.zeros(2)), tmp_path)
    x = np.zeros(4)
    assert af.function(lambda x: (inner(x[1:3]), x.sum())[1], jit=False)(x) == 14
    assert x.tolist() == [0, 7, 7, 0]


def double_then_check(x, items):
    x *= 2
    items[0] = x[0]
    assert x[0] < 10, "too large"


async def test_a_failed_or_cancelled_call_writes_nothing(autojump_clock):
    @af.op(returns=lambda x: x)
    async def slowly(x):
        await trio.sleep(5)
        return x

    compiled = af.function(lambda x, items: (double_then_check(x, items), slowly(x))[1], jit=False)
    x, items = np.full(2, 6.0), [0.0]
    with pytest.raises(af.OpError, match="too large"):
        await compiled.acall(x, items)
    with pytest.raises(af.OpError, match="too large"):
        async with compiled.start(x, items):
            pass
    x[:] = 1
    with trio.move_on_after(1):
        await compiled.acall(x, items)
    with trio.move_on_after(1):
        async with compiled.start(x, items):
            pass
    assert (x.tolist(), items) == ([1, 1], [0])
    async with compiled.start(x, items) as call:
        assert (await call.results).tolist() == [2, 2]
    assert (x.tolist(), items) == ([2, 2], [2])


def shift(target, source):
    target[...] = source + 1
    return source.sum() + SHARED.sum()


def test_arguments_that_overlap_or_cant_be_written_are_refused_before_the_call():
    compiled, memory = af.function(shift, jit=False), np.arange(6.0)
    assert compiled(memory[::2], memory[1::2]) == 9 and memory.tolist() == [2, 1, 4, 3, 6, 5]
    before, fixed = memory.copy(), np.zeros(3)
    fixed.flags.writeable = False
    for target, source, problem in [
        (memory[:3], memory[2:5], "share memory with 'source'"),
        (fixed, fixed, "read-only"),
        (*[memory[:3]] * 2, "share memory"),
        (SHARED, memory[:3], "reads from outside"),
        (np.lib.stride_tricks.as_strided(np.zeros(1), (3,), (0,)), fixed, "own elements"),
    ]:
        with pytest.raises(af.SignatureError, match=problem):
            compiled(target, source)
    assert np.array_equal(memory, before) and not SHARED.any()


def test_a_converted_argument_is_refused_as_its_copy_would_take_the_write():
    compiled = af.function(shift, jit=False).trace(*[af.Spec(["n"], "float32")] * 2)
    with pytest.raises(af.SignatureError, match="NumPy array of float32"):
        compiled([1.0, 2.0], np.ones(2, np.float32))


def test_a_write_through_ravel_needs_the_array_to_be_contiguous():
    def f(x):
        x.ravel()[0] = 9

    compiled, grid = af.function(f, jit=False), np.zeros((2, 4))
    with pytest.raises(af.SignatureError, match="contiguous"):
        compiled(grid[:, :2])
    compiled(grid)
    assert grid.sum() == grid[0, 0] == 9


def test_an_array_without_axes_is_written_and_a_scalar_is_not():
    def bump(x):
        x += 1
        return x

    compiled = af.function(bump, jit=False)
    for x in (np.float64(1), np.array(1.0), np.float64(1)):
        assert compiled(x) == 2 and x == (2 if isinstance(x, np.ndarray) else 1)


def centre(x, offsets):
    offsets += 1
    x -= offsets
    return x


def test_no_request_or_row_sees_anothers_write():
    compiled = af.function(centre, jit=False).trace(af.Spec(["n"], "float64"), af.Spec(["n"], "float64"))
    inputs = {"x": np.full(3, 5.0), "offsets": np.zeros(3)}
    before, interface = copy.deepcopy(inputs), Interface(compiled)
    for _ in range(2):
        assert interface.call(inputs)["output"].tolist() == [4, 4, 4]
    assert list(interface.outputs) == ["output"] and interface.why_not_per_row is None
    assert repr(inputs) == repr(before)

    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"x": np.arange(50.0), "offsets": 0.0})
    assert batch.apply(compiled, table, batch_size=8)["output"].tolist() == list(range(-1, 49))
    assert table["x"].tolist() == list(range(50)) and not table["offsets"].any()


@pytest.mark.parametrize("dtype", ["float32", "complex128", "bool"])
@pytest.mark.parametrize("stride", [1, 2])
def test_calls_in_flight_keep_each_others_writes(dtype, stride):
    @af.function
    def fill(at, out, value=1):
        out[at] = value

    out = np.zeros(4 * stride, dtype)[::stride]

    async def main():
        async with fill.start(0, out), fill.start(2, out):
            out[3] = 1

    trio.run(main)
    assert out.tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("counts", [np.zeros(2), [0.0, 0.0], {0: 0.0, 1: 0.0}], ids=type)
def test_a_call_that_would_undo_a_write_fails_and_writes_nothing(counts):
    @af.function
    def count(seen, counts):
        seen[0] += 1
        counts[0] += 1

    seen = np.zeros(1)

    async def main():
        async with count.start(seen, counts):
            count(np.zeros(1), counts)

    with pytest.raises(af.SignatureError, match=r"'counts'.*another thread or call"):
        trio.run(main)
    assert (seen[0], counts[0]) == (0, 1)
