"""A branch on a traced value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.flow.merging import Merge
from asyncflow.frontend.flow.regions import Region, Side
from asyncflow.frontend.numpy.dispatch import astype
from asyncflow.frontend.rebinding.python_builtins import is_number
from asyncflow.frontend.trace.hooks import hooked, unhooked
from asyncflow.frontend.trace.locations import located
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.frontend.varying.choices import Choice
from asyncflow.ops.registry import NO_EFFECTS, effects_of

Block = Callable[[], Any]


def branch(
    condition: Tracer,
    yes: Block,
    no: Block,
    dead: frozenset[int] = frozenset(),
    unused: Callable[[Side], set[int]] = lambda side: set(),
    is_likely: bool = False,
) -> Any:
    """The value of the block that runs. `dead` and `unused` give the ids of cells that needn't be merged."""
    return unhooked(_branch, condition, yes, no, dead, unused, is_likely)


def _branch(
    condition: Tracer,
    yes: Block,
    no: Block,
    dead: frozenset[int],
    unused: Callable[[Side], set[int]],
    is_likely: bool,
) -> Any:
    region = Region(yes, no, dead=dead)
    sides = []
    for block, other in ((yes, no), (no, yes)):
        sides.append(region.run("branch", block))
        if sides[-1].failure is not None:
            # A call that gets past this has taken the other side.
            _fail_if(condition if len(sides) == 1 else np.logical_not(condition), sides[-1], region.outer)
            sides[0].tracing.finished = True
            return hooked(other)
    merge = Merge(region, sides, list(map(unused, sides)), sides[1] if is_likely else None)
    graphs = []
    for at, side in enumerate(sides):
        with side.tracing.active():
            graphs.append(side.tracing.finish([slot.value_on(at, region.outer) for slot in merge.slots]))
    tracings = [side.tracing for side in sides]
    merge.apply(control.record_switch(astype(condition, np.int64), tracings[::-1], graphs[::-1]))
    return region.value.cell_contents


def _everywhere_false(condition: Any, tracing: Tracing) -> Any:
    """`if not ok.all()` and `if bad.any()` become a check of each row, which lets a server batch calls."""
    value = tracing.value_of(condition)
    op = next((op for op in tracing.builder.ops[-8:] if value in op.results), None)
    if op is None or op.name not in ("logical_not", "reduce_any") or op.operands[0].dtype != bool:
        return np.logical_not(condition)
    operand = Tracer(tracing, op.operands[0])
    return operand if op.name == "logical_not" else np.logical_not(operand)


def _fail_if(condition: Any, side: Side, outer: Tracing) -> None:
    assert side.failure is not None
    (location, message), graph = side.failure, side.tracing.finish([])
    with located(location):
        if message is not None and sum(effects_of(op) != NO_EFFECTS for op in graph.ops) == 1:
            ops.check(_everywhere_false(condition, outer), message=message)
        else:
            other = Tracing(side.tracing.builder.name, outer)
            control.record_switch(
                astype(condition, np.int64), [other, side.tracing], [other.finish([]), graph]
            )


def is_one_of_numbers(x: Any) -> bool:
    """As `best` is after `best = sys.maxsize` and floats, or after `best = -np.inf` and integers."""
    options = [each for each in x.options if each is not None] if type(x) is Choice else []
    return len(options) > 1 and all(map(is_number, options))


def by_option(x: Choice, use: Callable[..., Any], *rest: Any) -> Any:
    """For a comparison, which needs no common dtype."""
    x = x.without({at for at, option in enumerate(x.options) if option is None})
    return branch(x.index == 0, lambda: use(x.options[0], *rest), lambda: use(x.without({0}), *rest))
