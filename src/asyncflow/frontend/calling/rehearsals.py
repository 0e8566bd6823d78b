"""Runs a function as often as it takes to get a graph that is right for the calls to come.

The first run is real: its assignments stay. If it only read, that is all. If it assigned outside itself, or
used a clock, a file or an iterator, it is *rehearsed*: run again, with the assignments undone afterwards. A
cached loader then has nothing left to do. State that still changes, and each clock, file or iterator, becomes
an `Unknown`. Every rehearsal must give the first run's graph, or the function is refused.

A number or an array from outside is tried as an input first. If Python needs its value, the run fails; then
all are folded, and rehearsals find by bisection which can be inputs after all.

A run that unrolls a long loop is stopped, and made again with its source converted. If Python then needs a
value that such a loop has made traced, as to index a list of functions, that loop is unrolled after all.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from asyncflow.errors import Location
from asyncflow.frontend.calling.lengths import MAX_OPS, TooLong
from asyncflow.frontend.calling.runs import Request, Run
from asyncflow.frontend.outside.reads import Path, Treatment
from asyncflow.frontend.outside.unknown import SCRIPT, Reached, Script
from asyncflow.frontend.trace.locations import NeedsConversion, NeedsLooks, located, trace_error
from asyncflow.scopes import setting

# Each test of an unknown value can double their number.
MAX_REHEARSALS = 64
MAX_BISECTIONS = 16
MAX_DOUBTS_SHOWN = 5
# Loops that are given up one by one, before all are.
MAX_SUSPECTS = 4


def traced(request: Request, treatment: Treatment) -> Run:
    if request.converts:
        return _with_loops(request, treatment, may_unroll_all=True)
    if request.max_ops is None and request.unrolled is not None:
        with suppress(TooLong):
            run = _traced(replace(request, max_ops=MAX_OPS), treatment, [])
            run.request = replace(run.request, max_ops=None)
            return run
        with suppress(Exception):
            return _with_loops(replace(request, converts=True), treatment, may_unroll_all=False)
    return _traced(request, treatment, [])


def _with_loops(request: Request, treatment: Treatment, may_unroll_all: bool) -> Run:
    while True:
        rolled: list[Location | None] = []
        try:
            return _traced(request, treatment, rolled)
        except Exception:
            if not rolled or request.unrolled is None:
                raise
            is_last = len(request.unrolled) == MAX_SUSPECTS
            if is_last and not may_unroll_all:
                raise
            request = replace(request, unrolled=None if is_last else request.unrolled | {rolled[-1]})


def _traced(request: Request, treatment: Treatment, rolled: list[Location | None]) -> Run:
    """If it fails, `rolled` has the loops that it needn't have rolled."""
    first = Run(request, treatment)
    try:
        run = _steady(first)
    except Exception as error:
        rolled[:] = [] if first.converter is None else first.converter.rolled
        lacks_looks = isinstance(error, NeedsLooks) and not request.trusts_looks
        if lacks_looks or first.passed or request.converts or isinstance(error, NeedsConversion):
            first.session.undo.close()
        if isinstance(error, TooLong) or not (lacks_looks or first.passed):
            raise
        if lacks_looks:
            return _traced(replace(request, trusts_looks=True), treatment, rolled)
        run = None
    if run is None:
        run = _traced(request, replace(treatment, inputs=frozenset()), rolled)
    return run if treatment.inputs is not None else _with_more_inputs(run)


def rehearsed(
    request: Request,
    treatment: Treatment,
    script: Script | None = None,
    rearranged: Callable[[Any], Any] = lambda value: value,
) -> Run:
    script = script or Script()
    with setting(SCRIPT, script):
        run = Run(request, treatment, is_rehearsal=True).go(rearranged)
    if script.misused or run.session.watch.unsteady:
        raise Reached(*run.session.watch.unsteady)
    return run


def _steady(first: Run) -> Run:
    if not first.go().session.doubts:
        return first
    treatment = replace(first.session.reads.treatment, inputs=first.passed)
    scripts: list[tuple[bool, ...]] = [()]
    cause = None
    try:
        for _ in range(MAX_REHEARSALS):
            script = Script(scripts.pop())
            again = rehearsed(first.request, treatment, script)
            if again.outline != first.outline:
                break
            scripts += script.alternatives()
            if not again.session.carried <= treatment.carried:
                treatment, scripts = (
                    replace(treatment, carried=treatment.carried | again.session.carried),
                    [()],
                )
            elif not scripts:
                return again
    except Exception as error:
        cause = None if isinstance(error, Reached) else error
    first.session.undo.close()
    doubts = " and ".join(list(dict.fromkeys(first.session.doubts))[:MAX_DOUBTS_SHOWN])
    with located(first.request.definition):
        raise trace_error(
            f"'{first.request.name}' {doubts}, and so may do something else on its next call; but Python "
            "runs only while tracing. Keep state in an af.Variable, pass the value in as an argument, load "
            "a file once (as with functools.cache), or use af.random"
        ) from cause


def _with_more_inputs(run: Run) -> Run:
    noted = run.session.reads
    wanted = noted.candidates.keys() - run.passed - noted.treatment.needed
    groups: list[list[Path]] = [sorted(wanted, key=noted.candidates.__getitem__, reverse=True)] * bool(wanted)
    for _ in range(MAX_BISECTIONS):
        if not groups:
            break
        group = groups.pop(0)
        try:
            run = rehearsed(run.request, replace(noted.treatment, inputs=run.passed.union(group)))
        except Exception:
            groups += [group[: len(group) // 2], group[len(group) // 2 :]] * (len(group) > 1)
    return run
