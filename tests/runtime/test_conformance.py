import json
import math
import weakref
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
import trio

import asyncflow as af

FOLDER = Path(__file__).parents[2] / "bytecode" / "conformance"
PROGRAMS = sorted(FOLDER.glob("[0-9]*.aft"))


def register_kernels():
    seen = defaultdict(list)

    def register(name):
        async def kernel(x, seconds):
            seen["calls"].append(name)
            await trio.sleep(int(seconds))
            if name == "fail":
                raise LookupError
            seen[name].append(weakref.ref(x.base) if name == "watch" else str(x))
            return sum(ref() is not None for ref in seen["watch"]) if name == "count_watched" else x

        af.op(name=name, returns=af.Spec([], "int64"), effects={name} & {"log", "audit"})(kernel)

    for name in ("sleep", "fail", "log", "audit", "watch", "count_watched"):
        register(name)
    return seen


def expectations(text):
    lines = defaultdict(list)
    for line in text.splitlines():
        if line.startswith("//= "):
            keyword, *words = line.split()[1:]
            lines[keyword].append(words)
    return lines


async def run_started(main, expected):
    """Each result as the words of its `result` line, and the locations of the errors."""
    results, locations, start = {}, [], trio.current_time()

    @af.op(returns=af.Spec([], "int64"))
    async def arrive(x, seconds):
        await trio.sleep(int(seconds))
        return x

    async def collect(position, result):
        try:
            words = [json.dumps((await result).tolist(), separators=(",", ":"))]
        except af.OpError as error:
            words = ["error", error.op]
            locations.append([str(error.location)])
        results[position] = [*words, "at", f"{trio.current_time() - start:g}"]

    with suppress(af.OpError):
        async with AsyncExitStack() as stack:
            late = af.function(lambda x, seconds: arrive(x, seconds))
            arguments = [
                (await stack.enter_async_context(late.start(int(value), int(time)))).results
                for value, _, time in expected["argument"]
            ]
            call = await stack.enter_async_context(main.start(*arguments))
            async with trio.open_nursery() as nursery:
                for item in enumerate(call.results if isinstance(call.results, tuple) else [call.results]):
                    nursery.start_soon(collect, *item)
    assert [results[position] for position in sorted(results)] == expected["result"]
    assert not expected["location"] or locations == expected["location"]


async def run_awaited(main, expected):
    failed = [words[1] for words in expected["result"] if words[0] == "error"]
    wanted = expected["raises"][0] if expected["raises"] else failed[:1]
    try:
        await main.acall(*(np.array(int(words[0])) for words in expected["argument"]))
    except af.OpError as error:
        assert [error.op] == wanted
    else:
        assert not wanted


@pytest.mark.parametrize("run", [run_started, run_awaited])
@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
async def test_program_does_what_it_says(path, jit, run, tmp_path, autojump_clock):
    text, seen = path.read_text(), register_kernels()
    expected = expectations(text)
    (tmp_path / "program.aft").write_text(text + (FOLDER / "kernels.aft").read_text())
    if expected["load"]:
        with pytest.raises(af.OpError, match=expected["load"][0][1]):
            af.load(tmp_path / "program.aft")
        return
    af.save(tmp_path / "program.afb", af.load(tmp_path / "program.aft"))
    main = af.load(tmp_path / "program.afb", jit=jit)["main"]

    start = trio.current_time()
    with trio.move_on_after(float(expected["cancel"][0][1]) if expected["cancel"] else math.inf):
        async with trio.open_nursery() as nursery:
            for _ in range(int(expected["copies"][0][0]) if expected["copies"] else 1):
                nursery.start_soon(run, main, expected)

    if run is run_started or not expected["argument"]:
        assert trio.current_time() - start == float(expected["ends"][0][1])
    for resource in ("log", "audit"):
        assert [seen[resource]] == (expected[resource] or [[]])
    assert not expected["calls"] or sorted(seen["calls"]) == sorted(expected["calls"][0])


def test_every_rule_has_a_program():
    assert {int(path.name[:2]) for path in PROGRAMS} == set(range(1, 16)) - {14}
