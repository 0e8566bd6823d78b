"""Seeded random programs, and a check of one against the sequential evaluator.

Run many with `python -m tests.runtime.random_programs FIRST LAST`.
"""

import gc
import random
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from unittest import mock

import numpy as np
import trio
import trio.testing

import asyncflow as af
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.runtime import Options, executor
from asyncflow.runtime.failures import display_name
from asyncflow.runtime.reference import Evaluator
from asyncflow.runtime.segments import costs

VECTOR = af.Spec(["n"], "int64")
# Most indices are in range, so that `take` fails only now and then.
TABLE = np.arange(93)[::-1].copy()


class World:
    """One program's kernels and state. What a kernel does depends on its arguments alone."""

    def __init__(self, seed):
        self.schedule = random.Random(seed)
        self.fail_one_in = self.schedule.choice([4, 15, 1000])
        self.variables = [af.Variable(0), af.Variable(0)]
        self.logs = {"a": [], "b": []}
        self.running = 0
        self.arrays = []
        declare = {"returns": lambda x, tag: x}
        self.kernels = [
            af.op(name="lookup", **declare)(self.waiting("lookup")),
            af.op(name="limited", limit=1, **declare)(self.waiting("limited")),
            af.op(name="a", effects="a", **declare)(self.waiting("a")),
            af.op(name="b", effects="b", **declare)(self.waiting("b")),
            af.op(name="ab", effects=["a", "b"], **declare)(self.waiting("ab")),
            af.op(name="inline", **declare)(lambda x, tag: self.answer("inline", x, tag)),
            af.op(name="blocking", blocking=True, **declare)(lambda x, tag: self.answer("blocking", x, tag)),
        ]
        if self.schedule.random() < 0.15:  # Such a function needs no event loop.
            self.kernels = self.kernels[5:6]

    def answer(self, name, x, tag):
        if (x.sum() + tag) % self.fail_one_in == 0:
            raise LookupError(f"{name} {tag} {x.tolist()}")
        for log in name if name in ("a", "b", "ab") else ():
            self.logs[log].append((int(tag), x.tolist()))
        return (x * 3 + tag) % 97

    def waiting(self, name):
        async def kernel(x, tag):
            if x.base is not None and x.base.flags.writeable:
                self.arrays.append(weakref.ref(x.base))
            self.running += 1
            try:
                await trio.sleep(self.schedule.choice([0, 0, 1, 2, 5]))
                return self.answer(name, x, tag)
            finally:
                self.running -= 1

        return kernel

    def reset(self):
        self.logs = {"a": [], "b": []}
        for variable in self.variables:
            variable.assign(0)

    def state(self):
        return self.logs, [int(variable.read()) for variable in self.variables]


def block(world, seed, values, depth, count):
    """Traces random statements over `values`, and returns `count` of the results."""
    rng, values = random.Random(seed), list(values)
    for _ in range(rng.randint(1, 10 - 3 * depth)):
        values += statement(world, rng, values, depth)
    return tuple(rng.choice(values[-6:]) for _ in range(count))


def statement(world, rng, values, depth):
    x, y, tag, variable = (
        rng.choice(values),
        rng.choice(values),
        rng.randrange(50),
        rng.choice(world.variables),
    )
    seeds, window = [rng.random() for _ in range(3)], rng.choice([1, 2, 10])
    visible = rng.sample(values, min(len(values), 3))

    def nested(seed, count=2):
        return lambda *args: block(world, seed, [*visible, *args], depth + 1, count)

    def loop():
        trips = y.sum() % 4 if tag % 2 else tag % 4
        step = nested(seeds[0])
        return af.while_loop(
            lambda i, a, b: i < trips, lambda i, a, b: (i + 1, *step(a + i, b)), (0, x, y), window
        )[1:]

    def check():
        passed = af.check((x.sum() + tag) % world.fail_one_in != 0, f"check {tag}")
        return [af.after(y, passed)] if tag % 2 else []

    simple = [
        lambda: [(x + y * tag) % 97],
        lambda: [np.where(x > y, x - y, np.maximum(x, tag))],
        lambda: [(x + y.sum()) % 97],
        lambda: [(x.astype("float32") * 0.5 + y).astype("int64") % 97],
        lambda: [np.take(af.constant(TABLE), x)],
        lambda: [(x + variable.read()) % 97],
        lambda: [(y + variable.assign_add(x.sum())) % 97],
        lambda: [variable.assign(x.sum())][:0],
        lambda: [af.recover(x, y)],
        lambda: [af.recover(x, np.full_like(y, tag))],
        lambda: [af.after(x, y)],
        check,
        *[lambda: [rng.choice(world.kernels)(x, tag)]] * 5,
    ]
    compound = [
        lambda: af.cond(x.sum() % 2 == 0, nested(seeds[0]), nested(seeds[1]), y),
        lambda: af.switch(x.sum() % 5 - 1, [nested(seed) for seed in seeds]),
        lambda: af.function(nested(seeds[0]))(x, y),
        lambda: [af.map(lambda item: nested(seeds[0], 1)(y + item)[0].sum() % 97, x, window)],
        loop,
    ]
    return list(rng.choice(simple + compound * (depth < 2))())


class ShuffledQueue(deque):
    schedule = random.Random()

    def popleft(self):
        self.rotate(self.schedule.randrange(len(self)))
        return super().popleft()


class TaskCount(trio.abc.Instrument):
    alive = 0

    def task_spawned(self, task):
        self.alive += 1

    def task_exited(self, task):
        self.alive -= 1


def summary(outcome):
    """What must agree: a value, or which op failed and why."""
    if isinstance(outcome, af.OpError):
        return outcome.op, str(outcome.__cause__)
    return np.asarray(outcome).tolist()


async def outcome_of(awaitable):
    try:
        return await awaitable
    except af.OpError as error:
        return error


def check_program(seed, jit=None, device="cpu"):
    world, rng = World(seed), random.Random(-seed)
    traced = af.function(lambda x, y: block(world, seed, [x, y], 0, 3)).trace(VECTOR, VECTOR)
    signature, size = signature_of(traced), rng.choice([0, 1, 3, 3])
    arguments = [np.array([rng.randrange(97) for _ in range(size)], np.int64) for _ in range(2)]

    oracle = Evaluator(lambda op, operands: [world.answer(display_name(op), *operands)])
    results = oracle.run(signature.traces[0].graph, arguments)
    wanted, state = list(map(summary, results)), world.state()
    failures = [summary(result) for result in results if isinstance(result, af.OpError)]
    # A call raises its first failed result, else any failed effect.
    raisable = failures[:1] or list(map(summary, oracle.failed_effects()))
    jit = rng.random() < 0.5 if jit is None else jit
    function = Function("random", signature, Options(device, jit=jit, optimise=rng.random() < 0.5))

    def check_whole(outcome):
        if raisable:
            assert isinstance(outcome, af.OpError) and summary(outcome) in raisable, (outcome, raisable)
        else:
            assert list(map(summary, outcome)) == wanted
        assert world.state() == state

    async def started():
        world.reset()
        with suppress(af.OpError):
            async with function.start(*arguments) as call:
                got = [summary(await outcome_of(result)) for result in call.results]
        assert (got, world.state()) == (wanted, state)

    async def cancelled():
        world.reset()
        with trio.move_on_after(rng.choice([0, 0.5, 1, 2.5, 6])):
            await outcome_of(function.acall(*arguments))
        assert all(log == state[0][name][: len(log)] for name, log in world.logs.items())

    async def awaited():
        world.reset()
        check_whole(await outcome_of(function.acall(*arguments)))

    async def main():
        before = tasks.alive
        for run in rng.choice([(cancelled, awaited), (cancelled, started), (awaited, awaited)]):
            await run()
            assert (world.running, tasks.alive) == (0, before)
            assert not [thread for thread in threading.enumerate() if thread.name == "asyncflow compute"]

    tasks = TaskCount()
    ShuffledQueue.schedule.seed(seed)
    with (
        mock.patch.object(executor, "deque", rng.choice([deque, ShuffledQueue])),
        mock.patch.object(costs, "THREAD_THRESHOLD", rng.choice([0] + [costs.THREAD_THRESHOLD] * 7)),
    ):
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0), instruments=[tasks])
    if len(world.kernels) == 1:
        world.reset()
        try:
            outcome = function(*arguments)
        except af.OpError as error:
            outcome = error
        check_whole(outcome)
    return [ref for ref in world.arrays if not any(ref() is argument for argument in arguments)], function


def check_programs(seeds, **options):
    kept = []
    for seed in seeds:
        try:
            kept.append(check_program(seed, **options))
        except BaseException as error:
            error.add_note(f"in the random program with seed {seed}")
            raise
    # The functions are still alive here, so a value that one of them held on to would be too.
    gc.collect()
    assert not [ref for refs, _ in kept for ref in refs if ref() is not None]


if __name__ == "__main__":
    first, last = map(int, sys.argv[1:])
    for start in range(first, last, 100):
        check_programs(range(start, min(start + 100, last)))
        print(f"seeds {first} to {min(start + 100, last) - 1} agree", flush=True)
