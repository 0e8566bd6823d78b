"""Turns what a converter needs now, but the model gives only at run time, into a choice among cases."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import FormatError, TraceError, UnsupportedError
from asyncflow.frontend import control
from asyncflow.frontend.trace.tracer import type_of
from asyncflow.importers.common.operands import is_constant, is_unranked, vector
from asyncflow.importers.onnx.values import integers, runnable
from asyncflow.ir import Type
from asyncflow.ir.types import loosened
from asyncflow.ops.builder import RULE_ERRORS
from asyncflow.ops.rules import axes_of, require

# An array whose rank the model leaves open may have this many axes, at an op that depends on the rank.
MAX_OPEN_RANK = 6
# Enough for any choice among the axes of a rank-10 array.
MAX_CASES = 256

# What a converter raises about inputs that don't fit it.
MISFITS = (TraceError, ZeroDivisionError, *RULE_ERRORS)

Case = Callable[[], Sequence[Any]]


class _NoTypesYet(Exception):
    pass


def choose(index: Any, cases: Sequence[Case], otherwise: str | None = None) -> Sequence[Any]:
    """The results of `cases[index]`. An index past the end fails, with the message `otherwise`.

    A case that doesn't fit its inputs fails only if it is chosen.
    """
    types: list[Type] = []
    errors: dict[int, Exception] = {len(cases): ValueError(otherwise)}

    def branch(at: int) -> Any:
        try:
            if at not in errors:
                results = [runnable(result) for result in cases[at]()]
                types[:] = [loosened(type_of(result)) for result in results]
                return results
        except (*MISFITS, FormatError) as error:
            errors[at] = error
            if not types:
                raise _NoTypesYet from None
        return list(ops.fail(index, message=str(errors[at]), results=tuple(types), op="choice"))

    count = len(cases) + (otherwise is not None)
    # A failing case borrows its result types from one that fits, which has to be traced before it.
    for first in range(len(cases)):
        order = [*range(first, count), *range(first)]
        try:
            position = (np.minimum(index, count - 1) - first) % count if first else index
            results: Sequence[Any] = control.switch(position, [partial(branch, at) for at in order])
            return results
        except _NoTypesYet:
            continue
    raise errors[len(cases) - 1]


def at_any_rank(
    convert: Callable[[list[Any]], Sequence[Any]], inputs: list[Any], wanted: Sequence[bool]
) -> Sequence[Any]:
    """`convert(inputs)`. If that needs a rank that is unknown, there is a case for each that it may be."""
    try:
        return convert(inputs)
    except (*MISFITS, FormatError, UnsupportedError):
        at = next((at for at, value in enumerate(inputs) if is_unranked(value)), None)
        if at is None:
            raise

    def case(rank: int) -> list[Any]:
        ranked = [*inputs[:at], ops.ensure_shape(inputs[at], *[-1] * rank), *inputs[at + 1 :]]
        return list(itertools.compress(at_any_rank(convert, ranked, wanted), wanted))

    cases = [partial(case, rank) for rank in range(MAX_OPEN_RANK + 1)]
    remedy = (
        f"an array of undeclared rank may have at most {MAX_OPEN_RANK} axes; give the model's inputs shapes"
    )
    results = iter(choose(ops.dim(ops.shape(inputs[at]), axis=0), cases, remedy))
    return [next(results, None) if is_wanted else None for is_wanted in wanted]


def with_axes(axes: Any, rank: int, convert: Callable[[tuple[int, ...]], Any]) -> Any:
    """`convert(axes)`, with the axes static, counted from the front, and in ascending order."""
    given = integers(axes, "the axes")
    if is_constant(*given):
        return convert(tuple(sorted(axes_of(dict.fromkeys(given), rank))))
    require(len(given) <= rank, f"{len(given)} axes are too many for rank {rank}")
    if math.comb(rank, len(given)) > MAX_CASES:
        raise UnsupportedError(f"{len(given)} of {rank} axes can't be chosen at run time; make them constant")
    options = list(itertools.combinations(range(rank), len(given)))
    wanted = vector(given)
    wanted = ops.sort(np.where(wanted < 0, wanted + rank, wanted), axis=0)
    matches = ops.reduce_all(wanted == np.array(options), axes=(1,), keepdims=False)
    index = ops.argmax(ops.concatenate(matches, np.array([True]), axis=0), axis=0, keepdims=False)
    cases = [partial(lambda option: [convert(option)], option) for option in options]
    return choose(index, cases, f"the axes repeat, or are out of range for rank {rank}")[0]
