"""Holds a rewritten function to the reference evaluator's results for the original."""

from collections import Counter

import numpy as np

import asyncflow as af
from asyncflow.errors import OpError
from asyncflow.frontend.calling.compiled_function import signature_of
from asyncflow.ir.graph import reachable
from asyncflow.passes.inline import inlined
from asyncflow.passes.rewrite.rewriter import rewritten
from asyncflow.runtime.reference import Evaluator


def traced(function, *arrays, free=(), folds=True):
    """The inlined graph. The sizes in `free` are left to run time."""
    specs = [af.Spec([f"n{n}" if n in free else n for n in x.shape], x.dtype) for x in arrays]
    return inlined(signature_of(af.function(function).trace(*specs)).traces[0].graph, optimise=folds)


def evaluated(graph, arrays):
    return Evaluator(call_kernel=None).run(graph, arrays)


def check(rewrites, function, *arrays, free=(), tolerance=0, folds=True):
    """Returns how many of each op the rewritten function has."""
    before = traced(function, *arrays, free=free, folds=folds)
    after = rewritten(before, rewrites)
    assert [value.type for value in after.results] == [value.type for value in before.results]
    for got, wanted in zip(evaluated(after, arrays), evaluated(before, arrays), strict=True):
        if isinstance(wanted, OpError):
            assert isinstance(got, OpError) and got.op == wanted.op
        else:
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
    return Counter(op.name for graph in reachable([after]) for op in graph.ops)
