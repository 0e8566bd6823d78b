"""How converted code reads a variable, an item or a result, any of which may have a traced form."""

from collections import deque
from collections.abc import ValuesView
from dataclasses import fields, is_dataclass
from typing import Any

from asyncflow.frontend import nests
from asyncflow.frontend.holders import contents_of
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.frontend.varying.choices import UNBOUND, Choice, Conflict
from asyncflow.frontend.varying.columns import FROZEN
from asyncflow.frontend.varying.lists import TracedList
from asyncflow.frontend.varying.sets import TracedSet, has_traced_members


def held(x: Any) -> Any:
    """A value that is only passed on."""
    kind = type(x)
    if kind is Choice:
        return x.without({at for at, option in enumerate(x.options) if option is UNBOUND} | x.unlikely)
    if kind is Conflict:
        raise x.refusal()
    if kind is nests.Rows:
        raise nests.escaped_rows()
    return x.items if kind in (TracedList, TracedSet) else x


def read(x: Any) -> Any:
    """A value that is used."""
    if type(x) in (Choice, Conflict, nests.Rows):
        x = held(x)
        x = x.resolved() if type(x) is Choice else x
    return as_traced(x)


def as_traced(x: Any) -> Any:
    """The stand-in for a list or a set that holds `Rows`, and anything else as it is."""
    if nests.has_rows(x) and FROZEN.get() is not None:
        return TracedList(x)
    return TracedSet(x) if has_traced_members(x) else x


def without_rows(x: Any) -> Any:
    """For Python's own code that looks deep into `x`, and would take `Rows` for one item."""
    waiting, met = [x], {}
    while waiting:
        if (kind := type(each := waiting.pop())) in (nests.Rows, TracedList, TracedSet):
            raise nests.escaped_rows()
        if id(each) not in met and issubclass(kind, list | tuple | dict | set | deque | ValuesView):
            waiting += contents_of(each)
        elif id(each) not in met and is_dataclass(kind) and kind is not Choice:
            waiting += [getattr(each, field.name) for field in fields(kind) if field.compare]
        met[id(each)] = each
    return x


def is_traced(x: Any) -> bool:
    """Whether it is, or holds, a value that Python can't compare."""
    if type(x) is slice:
        return is_traced((x.start, x.stop, x.step))
    if isinstance(x, tuple | list):
        return any(map(is_traced, x))
    return type(x) in (TracedList, nests.Rows, Choice) or (isinstance(x, Tracer) and x.known is None)
