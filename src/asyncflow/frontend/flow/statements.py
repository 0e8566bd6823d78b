"""What converted statements and comprehensions call."""

import sys
from collections.abc import Callable, Collection
from functools import reduce
from types import FrameType
from typing import Any

from asyncflow.frontend import control
from asyncflow.frontend.flow.branches import Block
from asyncflow.frontend.flow.exits import Way
from asyncflow.frontend.flow.frames import Variables
from asyncflow.frontend.flow.iterables import indexed
from asyncflow.frontend.flow.loop_kinds import Counted, Iterated, While
from asyncflow.frontend.flow.syntax.expressions import FLOW
from asyncflow.frontend.nests import has_rows
from asyncflow.frontend.numpy import indexing
from asyncflow.frontend.trace import size_guards
from asyncflow.frontend.trace.locations import REBOUND
from asyncflow.frontend.trace.tracer import Tracer, weakened
from asyncflow.frontend.varying.choices import Choice
from asyncflow.frontend.varying.reading import held, read
from asyncflow.frontend.varying.sets import has_traced_members


class Frame(Variables):
    def repeat(self, test: Block | None, body: Block, orelse: Block | None, live: Collection[str]) -> None:
        While(self, live, test, body).run(orelse)

    def each(
        self, items: Any, body: Callable[[Any], Any], orelse: Block | None, live: Collection[str]
    ) -> None:
        counted = indexed(items)
        loop = Iterated(self, live, items, body) if counted is None else Counted(self, live, counted, body)
        loop.run(orelse)

    def finish(self) -> Any:
        return returned(self.result.cell_contents, sys._getframe(2))


def returned(value: Any, caller: FrameType | None = None) -> Any:
    """A function's result. Only converted code, and the tracer, know what to do with some."""
    caller, value = caller or sys._getframe(2), held(value)
    if REBOUND not in caller.f_globals or FLOW in caller.f_code.co_names:
        return value
    if type(value) is Choice:
        raise value.refusal()
    return read(value)


def truth(x: Any) -> Any:
    """`bool(x)`, which may be traced."""
    x = held(x)
    if type(x) is Choice:
        return for_each_option(x, truth)
    if has_rows(x) or has_traced_members(x):
        x = read(x).length > 0
    if not isinstance(x, Tracer) or x.known is not None or x.labels is not None:
        return bool(x)
    flag = weakened(control.as_scalar(indexing.truth(x), bool))
    decided = size_guards.decide(x)
    return flag if decided is None else decided


def for_each_option(choice: Choice, test: Callable[[Any], Any]) -> Any:
    """The answer for the option that was chosen."""
    answers = [truth(test(option)) for option in choice.options]
    if all(answer is answers[0] for answer in answers):
        return answers[0]
    parts = [(choice.index == at) & answer for at, answer in enumerate(answers) if answer is not False]
    return reduce(lambda a, b: a | b, parts)


def collected(items: Any, part: Callable[[Any], list[Any]]) -> list[Any]:
    """A comprehension: the lists that `part` gives for the items, joined."""
    whole: list[Any] = []

    def add(item: Any) -> None:
        read(whole).extend(part(held(item)))

    Frame(lambda: (whole, part)).each(items, add, None, ())
    return whole


def first(items: Any, part: Callable[[Any], Any], empty: type = list) -> Any:
    """The first true thing that `part` gives: a list of one item for `next`, or a flag for `any`."""
    found = empty()

    def search(item: Any) -> None:
        nonlocal found
        found = held(part(held(item)))
        frame.branch(truth(found), lambda: frame.leave(Way.BREAK), None, ())

    frame = Frame(lambda: (found, part))
    frame.each(items, search, None, ())
    return found


def exists(items: Any, test: Callable[[Any], Any]) -> Any:
    return first(items, test, bool)
