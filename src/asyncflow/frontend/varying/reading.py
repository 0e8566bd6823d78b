"""How converted code reads a variable, an item or a result, any of which may have a traced form."""

from typing import Any

from asyncflow.errors import TraceError
from asyncflow.frontend import nests
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.varying.choices import UNBOUND, Choice, Conflict
from asyncflow.frontend.varying.lists import TracedList, as_traced_list
from asyncflow.frontend.varying.sets import TracedSet, has_traced_members


def held(x: Any) -> Any:
    """A value that is only passed on."""
    kind = type(x)
    if kind is Choice:
        return x.without({at for at, option in enumerate(x.options) if option is UNBOUND} | x.unlikely)
    if kind is Conflict:
        raise x.refusal()
    if kind is nests.Rows:
        raise _escaped_rows()
    return x.items if kind in (TracedList, TracedSet) else x


def _escaped_rows() -> TraceError:
    return trace_error(
        "a list whose length is traced has gone through code that can't follow it. Make it an array first"
    )


def read(x: Any) -> Any:
    """A value that is used."""
    if type(x) in (Choice, Conflict, nests.Rows):
        x = held(x)
        x = x.resolved() if type(x) is Choice else x
    return as_traced_list(x) if type(x) is list else TracedSet(x) if has_traced_members(x) else x
