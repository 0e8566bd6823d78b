"""A graph with its small variables joined gives the same results, call after call."""

import numpy as np

import asyncflow as af
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.importers.tflite.joined_state import with_joined_state
from asyncflow.ops.registry import graph_effects
from asyncflow.runtime.executable import Executable
from asyncflow.runtime.options import Options


def stream():
    pasts = [af.Variable(np.full((length, 2), length, np.float32)) for length in (1, 2, 3)]
    counted, in_branch, large = (af.Variable(np.zeros(size, np.float32)) for size in (2, 2, 5000))

    def step(x):
        for past in pasts * 2:
            window = np.concatenate([past.read(), x[None]])
            past.assign(window[1:])
            x = window.mean(0) - past.read()[0] / 2
        counted.assign_add(x)
        large.assign(large.read() + x[0])
        in_branch.assign(in_branch.read() / 2)
        af.cond(x[0] > 0, lambda: in_branch.assign(x), lambda: x)
        return x + counted.read() + in_branch.read() + large.read()[:2], pasts[0].read()

    return signature_of(af.function(step).trace(af.Spec([2], "float32"))).traces[0].graph


def test_only_those_that_are_small_and_plainly_read_and_set_are_joined():
    graph = with_joined_state(stream())
    assert sorted(each.state[0].size for each in graph_effects(graph).writes) == [2, 2, 12, 5000]
    joined, apart = (Executable(each, Options(jit=False)) for each in (graph, stream()))
    for x in np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32):
        np.testing.assert_array_equal(*(np.vstack(each.call([x])) for each in (joined, apart)))
