"""Seeded random array programs and their gradients, with the JIT on and off and between guard pages.

Run many with `python -m tests.backends.cpu.random_graphs FIRST LAST`.
"""

import faulthandler
import math
import random
import sys
import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np

import asyncflow as af
from asyncflow.backends.cpu.clusters import Cluster
from asyncflow.backends.cpu.processor import compiling_for
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.loops.lowering import arrays
from asyncflow.ops.arrays.searching import top_indices
from asyncflow.runtime import Options
from tests.backends.cpu.native import check_fenced, runnable_processors
from tests.backends.cpu.rounding import assert_within_rounding

SIZES = [1, 2, 3, 5, 8, 9, 17, 24, 33, 41, 57, 130, 290]
MAX_ELEMENTS = 60_000
_MISFITS = (af.TraceError, ValueError, IndexError, TypeError)


def statement(rng, values, indices):
    """One step, which may not fit its operands."""
    x, y = rng.choice(values[-3:]), rng.choice(values)
    axis, keep = rng.randrange(max(x.ndim, 1)), rng.random() < 0.5
    cut = slice(
        rng.choice([None, 1, -1, -3, 2]), rng.choice([None, None, -1, 1, 4]), rng.choice([1, 1, 2, -1, -3])
    )
    before, columns = (slice(None),) * axis, rng.choice(SIZES)

    def constant(*shape):
        return np.sin(np.arange(math.prod(shape)) ** 2 + columns).reshape(shape).astype(x.dtype)

    def loop():
        steps = rng.randrange(4)
        return af.while_loop(lambda i, a: i < steps, lambda i, a: (i + 1, np.tanh(a + a.sum() / 99)), (0, x))[
            1
        ]

    def attend(scores):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(rng.choice([-1, -1, -2]), keepdims=True).clip(1)

    def updated():
        z = x.copy()
        z[(*before, cut)] = rng.choice([0.5, x[(*before, cut)] * 2])
        return z

    def scattered():
        z = x.copy()
        np.add.at(z, indices, x[indices] * 2)
        return z

    steps = [
        lambda: x + y,
        lambda: x * y - x,
        lambda: np.tanh(x) * np.exp(-x * x),
        lambda: np.sin(x) + np.log1p(x * x),
        lambda: np.where(np.arange(x.shape[-1]) % 3 == 0, x, y),
        lambda: np.maximum(x, 0.25),
        lambda: x + constant(*x.shape[axis:]),
        lambda: x.sum(axis, keepdims=keep) / 4,
        lambda: x - x.mean(axis, keepdims=True),
        lambda: x.max(axis, keepdims=keep),
        lambda: x + y.sum() / 99,
        lambda: np.cumsum(x, axis) / 4,
        # Of an argument, since results that differ in their last bits might be ranked differently.
        lambda: y + top_indices(values[0], 3, axis=axis, largest=keep).astype(y.dtype).sum(axis) / 99,
        lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
        lambda: x[(*before, cut)],
        lambda: x[(*before, rng.choice([0, -1, 2]))],
        lambda: x[(*before, None)],
        lambda: x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])),
        lambda: np.broadcast_to(x, (2, *x.shape)),
        lambda: np.concatenate([x, y, x[(*before, cut)]], axis),
        lambda: np.stack([x, -x], axis),
        lambda: np.pad(x, [(rng.randrange(2), rng.randrange(3)) for _ in x.shape]),
        lambda: np.take(x, indices, axis),
        lambda: x[indices, indices[::-1]],
        lambda: np.take_along_axis(x, indices.reshape(-1, *[1] * (x.ndim - 1)), 0),
        lambda: x @ y / 4,
        lambda: x @ np.swapaxes(y, -1, -2) / 4,
        lambda: np.swapaxes(x, -1, -2) @ y / 4,
        lambda: np.tanh(x @ constant(x.shape[-1], columns) / 4 + constant(columns)),
        lambda: constant(columns, x.shape[-2]) @ x / 4,
        lambda: attend(x @ np.swapaxes(y, -1, -2)) @ y,
        loop,
        updated,
        scattered,
    ]
    return rng.choice(steps)()


def _fitting(candidates, inputs, indices):
    """The seeds whose statements fit, and stay small, at these inputs' sizes."""
    seeds, values = [], list(inputs)
    for seed in candidates:
        draft = af.function(
            lambda values, picks, seed=seed: statement(random.Random(seed), values, picks), static=["seed"]
        )
        try:
            (result,) = signature_of(draft.trace(values, indices)).traces[0].graph.results
        except _MISFITS:
            continue
        if result.ndim <= 5 and math.prod(result.shape) <= MAX_ELEMENTS:
            seeds.append(seed)
            values.append(np.empty(result.shape, result.dtype))
    return seeds


@contextmanager
def _fencing():
    """Every cluster that runs is run again, as a twin, between guard pages."""
    run, twins = Cluster.run, {}

    def fenced(cluster, inputs, poll):
        results = run(cluster, inputs, poll)
        if results is not None and cluster not in twins.values():
            twin = twins.setdefault(cluster, Cluster(cluster.ops, cluster.outputs, cluster.threads))
            given, made = len(arrays(cluster.inputs)), len(arrays(cluster.outputs))
            check_fenced(twin, inputs[:given], results[:made])
        return results

    with mock.patch.object(Cluster, "run", fenced):
        yield


def _outcome(function, arguments):
    try:
        return function(*arguments)
    except af.OpError as error:
        return str(error)


def _assert_agree(results, wanted, tolerance):
    for result, expected in zip(results, wanted, strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(result, expected, tolerance, tolerance * scale, strict=True)


def _is_ill_conditioned(on_numpy, arguments, wanted, tolerance):
    """Whether NumPy's own answer is that far from float64's, as the slope of a saturated tanh may be."""
    exact = on_numpy(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arguments))
    try:
        _assert_agree([x.astype(np.float64) for x in wanted], exact, tolerance)
    except AssertionError:
        return True
    return False


def check_program(seed, device="cpu"):
    """Returns how many calls gave values to compare."""
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype, with_gradient = rng.choice(["float32", "float64"]), rng.random() < 0.5
    sizes = {name: rng.choice(SIZES[: 5 if name == "c" else None]) for name in "abc"}
    layouts = [rng.choice(["ab", "ba", "cab", "b", "a1", "1b", "cbb", "c1b", ""]) for _ in range(2)]
    free = [name for name in sizes if rng.random() < 0.5]

    def arguments(sizes, reach):
        shapes = [[sizes.get(name, 1) for name in layout] for layout in ["ab", *layouts]]
        picks = numbers.integers(-reach, reach, sizes["c"])
        return [*(np.asarray(numbers.standard_normal(shape), dtype) for shape in shapes), picks]

    *inputs, indices = arguments(sizes, 1)
    seeds = _fitting([rng.random() for _ in range(rng.randint(3, 16))], inputs, indices)

    def forward(x, y, z, indices):
        values = [x, y, z]
        for own in seeds:
            values.append(statement(random.Random(own), values, indices))
        return values[-3:]

    def loss(*values):
        return sum(np.tanh(result).sum() for result in forward(*values))

    shapes = [[name if name in free else sizes.get(name, 1) for name in own] for own in ["ab", *layouts, "c"]]
    specs = [af.Spec(shape, array.dtype) for shape, array in zip(shapes, [*inputs, indices])]
    on_numpy = af.function(af.grad(loss, (0, 1, 2)) if with_gradient else forward, jit=False)
    try:
        reference = on_numpy.trace(*specs)
    except _MISFITS:
        return 0  # A statement needs a size that is now free.
    native = Function("random", signature_of(reference), Options(device, threads=rng.choice([1, 2, 3])))

    graph = signature_of(reference).traces[0].graph
    compared, tolerance = 0, 2e-3 if dtype == "float32" else 1e-9
    with (
        compiling_for(rng.choice(list(runnable_processors().values()))),
        _fencing(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        for turn in range(5):
            smaller = {name: rng.choice([0, 1, rng.randint(1, sizes[name])]) for name in free if turn}
            given = arguments(sizes | smaller, rng.choice([1, 1, 3, 2**62]) if turn else 1)
            wanted, got = _outcome(reference, given), _outcome(native, given)
            if isinstance(wanted, str):
                assert got == wanted
                continue
            try:
                assert_within_rounding(got, wanted, graph, given, tolerance, least_scale=1)
            except AssertionError:
                if not _is_ill_conditioned(on_numpy, given, wanted, tolerance):
                    raise
                continue
            compared += 1
    return compared


def check_programs(seeds, device="cpu"):
    compared = 0
    for seed in seeds:
        try:
            compared += check_program(seed, device)
        except BaseException as error:
            error.add_note(f"in the random program with seed {seed}")
            raise
    return compared


if __name__ == "__main__":
    faulthandler.enable()
    for number in range(*map(int, sys.argv[1:])):
        print(f"seed {number}: {check_programs([number])} calls agree", flush=True)
