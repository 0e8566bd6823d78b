"""Seeded random Python, with control flow, writes to arguments and emitted values, checked against itself.

Run many with `python -m tests.runtime.random_python FIRST LAST`.
"""

import copy
import linecache
import random
import sys
from collections import Counter, deque
from contextlib import suppress
from unittest import mock

import numpy as np
import trio
import trio.testing

import asyncflow as af
from asyncflow import bytecode
from asyncflow.backends.cpu.clusters import NestCluster
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.ir import Program
from asyncflow.runtime import Options, executor
from tests.runtime.random_programs import ShuffledQueue

START = """\
def helper(v, a, b):
    for item in v:
        if item == a:
            return b
        elif item > 90 and not a % 2:
            v[b % 5] = a
            break
    return a if a < b else b

def main(x, grid, a, state, found):
    b, c, y, rest, kept = 1, x[0], np.arange(5), x[:3].copy(), []
"""
NUMBERS = [
    "({n} + {n}) % 97", "{n} * 3 % 97", "{v}[{n} % 5]", "grid[{n} % 4, {n} % 5]", "{v}.sum() % 97",
    "len(rest)", "({n} if {t} else {n})", "int({n})", "{v}.argmax()", "max({n}, {n})", "({n} and {n})",
    "({n} or {n})", "len(found)", "sum(kept) % 97", "(kept[-1] if kept else 3)", "state['n']",
    "{v}[: {n} % 6].sum() % 97", "{v} @ {v} % 97", "rest.sum() % 97", "sum(e for e in {v} if e > {n}) % 97",
    "look({n})", "look({n})",
]  # fmt: skip
VECTORS = [
    "({v} + {n}) % 97", "({v} * {v}) % 97", "{v}[::-1]", "grid[{n} % 4]", "np.where({v} > {n}, {v}, {n})",
    "grid.sum(axis=0) % 97", "{v}[{v} % 5]", "state['v']", "grid[{n} % 4 :].max(axis=0)",
    "grid[:, 0] @ grid % 97",
]  # fmt: skip
TESTS = [
    "{n} > {n}", "{n} % 2", "({t} and {t})", "({t} or {t})", "(not {t})", "10 < {n} <= 70",
    "({v} > 90).any()", "{n} in {v}", "any(e % 7 == 0 for e in rest)",
]  # fmt: skip
SIMPLE = [
    "a = {n}", "b = {n}", "c = {n}", "a, b = b, {n}", "y = {v} + 0", "x[{n} % 5] = {n}", "y[{n} % 5] = {n}",
    "x[{n} % 5 :] = {n}", "y[1:] = {v}[:-1]", "grid[{n} % 4] = {v}", "grid[{n} % 4][{n} % 5] = {n}",
    "grid[: {n} % 5, {n} % 5] //= 2", "x ^= {v} % 32", "y[{v} % 5] = {v} + 0", "rest = rest[rest != {n}]",
    "rest = np.append(rest[-6:], {n})", "rest = {v}[{v} > {n}]", "kept.append({n})", "found.append({n})",
    "state['n'] = {n}", "state['v'][{n} % 5] = {n}", "c = helper(x, {n}, {n})", "x, y = y, x",
    "assert {n} % 23, 'assertion {tag}'", "emit({n})", "emit(({v} + 0, {n}))",
]  # fmt: skip


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        # Without kernels or emitted values, whole loops are compiled.
        self.is_pure = self.rng.random() < 0.5
        self.names = ["a", "b", "c"]
        self.lines = []

    def filled(self, choices, depth=0):
        text = self.rng.choice([x for x in choices if not (self.is_pure and x.startswith(("look", "emit")))])
        first, *parts = text.replace("{tag}", str(len(self.lines))).split("{")
        return first + "".join(self.part(part[0], depth + 1) + part[2:] for part in parts)

    def part(self, kind, depth):
        if kind == "t":
            return self.filled(TESTS[: 2 if depth > 2 else None], depth)
        if depth > 2 or self.rng.random() < 0.6:
            return self.rng.choice([*self.names, "2"] if kind == "n" else ["x", "y"])
        return f"({self.filled(NUMBERS if kind == 'n' else VECTORS, depth)})"

    def line(self, depth, *choices):
        self.lines.append("    " * depth + self.filled(choices))

    def block(self, depth, in_loop, may_jump=True):
        for _ in range(self.rng.randint(1, 3) + 3 * (depth == 1)):
            if depth > 3 or self.rng.random() < 0.3 + 0.15 * depth:
                self.line(depth, *SIMPLE)
            else:
                self.rng.choice([self.branch, self.loop])(depth, in_loop)
        if may_jump and self.rng.random() < 0.35:
            jumps = ["return {n}, y + 0, kept", "raise ValueError('raise {tag}')"]
            self.line(depth, *jumps, *["break", "continue"] * 2 * in_loop)

    def branch(self, depth, in_loop):
        for head in ["if {t}:", *self.rng.choice([[], [], ["else:"], ["elif {t}:", "else:"]])]:
            self.line(depth, head)
            self.block(depth + 1, in_loop, may_jump=head != "else:")

    def loop(self, depth, in_loop):
        i = f"i{len(self.lines)}"
        heads = ["range({n} % 4)", "range(3)", "range({n} % 6, 0, -2)", "rest", "{v}[: {n} % 4]"]
        heads = [f"for {i} in {each}:" for each in heads + ["range(20)"] * (depth == 1)]
        if self.rng.random() < 0.3:
            self.line(depth, f"{i} = 0")
            self.line(depth, f"while {i} < 4 and {{t}}:", f"while {i} < {{n}} % 4:")
            self.line(depth + 1, f"{i} += 1")
        else:
            self.line(depth, *heads, f"for {i}, (b, c) in enumerate(zip(rest, {{v}})):")
        self.names.append(i)
        self.block(depth + 1, True, may_jump=False)
        self.names.pop()
        if self.rng.random() < 0.2:
            self.line(depth, "else:")
            self.block(depth + 1, in_loop)

    def source(self):
        self.block(1, False, may_jump=False)
        return START + "\n".join([*self.lines, "    return a + b + c + len(rest), y + 0, kept\n"])


def main_of(seed, source, **names):
    file = f"<random program {seed}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope := {"np": np, "__name__": "random_program", **names})
    return scope["main"]


def arguments_for(rng):
    def numbers(*shape):
        return np.array([rng.randrange(97) for _ in range(np.prod(shape))]).reshape(shape)

    return [numbers(5), numbers(4, 5), rng.randrange(97), {"n": np.int64(7), "v": numbers(5)}, [np.int64(1)]]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else np.asarray(value).tolist()


async def awaited(results):
    return [await awaited(each) for each in results] if isinstance(results, list | tuple) else await results


def check_program(seed, jit):
    """Says how it went. A refusal is allowed only for arrays that may or may not be one."""
    source, rng, emitted = Writer(seed).source(), random.Random(-seed), []

    async def look(key):
        await trio.sleep(rng.choice([0, 0, 1, 2, 5]))
        return key * 5 % 97

    python = main_of(
        seed, source, look=lambda key: np.int64(key * 5 % 97), emit=lambda x: emitted.append(plain(x))
    )
    kernel = af.op(returns=lambda key: af.Spec([], "int64"))(look)
    traced = af.function(main_of(seed, source, look=kernel, emit=af.emit))
    try:
        signature = signature_of(traced.trace(*arguments_for(rng)))
    except af.TraceError as error:
        assert "may or may not share memory" in str(error)
        return "refused"
    except (ValueError, AssertionError):
        signature = None  # Its `raise` depends on nothing.
    if signature is not None and rng.random() < 0.3:
        signature = bytecode.decode(bytecode.encode(Program({"main": signature}))).signatures["main"]
    function = signature and Function("random", signature, Options(jit=jit, optimise=rng.random() < 0.8))

    async def compare(given):
        theirs, failure = copy.deepcopy(given), None
        emitted.clear()
        try:
            wanted = plain(python(*theirs))
        except (ValueError, AssertionError) as error:
            failure, wanted, theirs = str(error), None, given
        assert function is not None or failure
        for patience in [rng.choice([0, 0.5, 2.5, 6]), 10**6] if function else ():
            own, got, result, is_started = copy.deepcopy(given), [], None, rng.random() < 0.6
            with trio.move_on_after(patience) as scope:
                try:
                    if is_started:
                        async with function.start(*own) as call:
                            with suppress(af.OpError):
                                async for value in call.emitted:
                                    got.append(plain(value))
                        result = plain(await awaited(call.results))
                    else:
                        result = plain(await function.acall(*own))
                except af.OpError as error:
                    assert failure is not None and failure in str(error), error
            if scope.cancelled_caught and result is None:
                assert got == emitted[: len(got)] and plain(own) in (
                    plain(given),
                    *[plain(theirs)] * is_started,
                )
            else:
                assert (result, plain(own), got) == (wanted, plain(theirs), emitted * is_started)
        return failure is None

    async def main():
        for _ in range(4):
            declined.clear()
            assert not (await compare(arguments_for(rng)) and declined), "a nest gave up for no reason"

    def run_nest(cluster, *args, run=NestCluster.run):
        results = run(cluster, *args)
        declined.extend([cluster] * (results is None))
        return results

    declined = []
    ShuffledQueue.schedule.seed(seed)
    with (
        mock.patch.object(executor, "deque", rng.choice([deque, ShuffledQueue])),
        mock.patch.object(NestCluster, "run", run_nest),
    ):
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    return "agreed" if function else "always raised"


def check_programs(seeds, jit):
    outcomes = Counter()
    for seed in seeds:
        try:
            outcomes[check_program(seed, jit)] += 1
        except BaseException as error:
            error.add_note(f"in the random Python with seed {seed}:\n{Writer(seed).source()}")
            raise
    return outcomes


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    for start in range(first, last, 50):
        print(start, dict(check_programs(range(start, min(start + 50, last)), start % 100 > 0)), flush=True)
