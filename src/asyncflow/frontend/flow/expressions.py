"""What converted expressions call. Converted code reaches this module by one global name."""

import operator
import re
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncflow.frontend.flow.branches import Block, branch, by_option, is_one_of_numbers
from asyncflow.frontend.flow.containers import container, contains
from asyncflow.frontend.flow.functions import callee, spread
from asyncflow.frontend.flow.iterables import iterating
from asyncflow.frontend.flow.statements import (
    Frame,
    collected,
    exists,
    first,
    for_each_option,
    returned,
    truth,
)
from asyncflow.frontend.flow.tables import Table
from asyncflow.frontend.nests import has_rows
from asyncflow.frontend.numpy.dispatch import check
from asyncflow.frontend.rebinding import original
from asyncflow.frontend.trace import texts
from asyncflow.frontend.trace.aliasing import is_scalar, sharing
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, weakened
from asyncflow.frontend.varying.choices import Choice
from asyncflow.frontend.varying.lists import TracedList
from asyncflow.frontend.varying.reading import held, is_traced, read, without_rows
from asyncflow.frontend.varying.sets import TracedSet

__all__ = [
    "Frame", "Table", "Updated", "and_", "assigned", "both", "callee", "collected", "compare", "conditional",
    "container", "either", "exists", "extended", "first", "formatted", "held", "iterating", "negation", "or_",
    "read", "returned", "searched", "spread", "taken", "truth", "without_rows",
]  # fmt: skip

_SPECIFIER = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)([a-zA-Z%])")


def conditional(flag: Any, yes: Block, no: Block) -> Any:
    return branch(flag, yes, no) if isinstance(flag, Tracer) else yes() if flag else no()


def negation(flag: Any) -> Any:
    return weakened(np.logical_not(flag)) if isinstance(flag, Tracer) else not flag


def both(flag: Any, *others: Block) -> Any:
    return conditional(flag, lambda: both(others[0](), *others[1:]), lambda: False) if others else flag


def either(flag: Any, *others: Block) -> Any:
    return conditional(flag, lambda: True, lambda: either(others[0](), *others[1:])) if others else flag


def and_(value: Any, *others: Block) -> Any:
    return (
        conditional(truth(value), lambda: and_(others[0](), *others[1:]), lambda: value) if others else value
    )


def or_(value: Any, *others: Block) -> Any:
    return (
        conditional(truth(value), lambda: value, lambda: or_(others[0](), *others[1:])) if others else value
    )


def assigned(closure: Any, value: Any) -> Any:
    """`:=`, to the variable that a function closes over."""
    closure.__closure__[0].cell_contents = held(value)
    return value


def extended(receiver: Any, fill: Callable[[Callable[[Any], list[Any]]], Any]) -> Any:
    """`receiver.extend(generator)`. The generator may look at the items that it has given so far."""
    items = held(receiver) if type(receiver) in (list, TracedList, deque) else []
    fill(lambda item: read(items).append(item) or [])
    return None if items is held(receiver) else receiver.extend(read(items))


class Updated:
    """The `x` of `x.a += y` or `x[i] += y`, whose part is read as a variable would be."""

    def __init__(self, real: Any) -> None:
        object.__setattr__(self, "real", real)

    def __getattribute__(self, name: str) -> Any:
        return read(getattr(object.__getattribute__(self, "real"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "real"), name, held(value))

    def __getitem__(self, key: Any) -> Any:
        return read(object.__getattribute__(self, "real")[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        object.__getattribute__(self, "real")[key] = held(value)


def searched(function: Any, found: Any) -> Any:
    """The answer of `any` or `all`, given whether an item was found that settles it."""
    if original(function) not in (any, all):
        raise trace_error("this module has its own `any` or `all`; give it a list, not a generator")
    return found if original(function) is any else negation(found)


def taken(function: Any, found: list[Any], *default: Any) -> Any:
    """The answer of `next`, given a list of the generator's first item, if it has one."""
    if original(function) is not next:
        raise trace_error("this module has its own `next`; give it a generator that has a name")
    if isinstance(has_one := truth(found), Tracer) and not default:
        check(has_one, "StopIteration: the generator has no items. Give next() a default")
        return read(found)[0]
    return conditional(has_one, lambda: read(found)[0], lambda: next(iter(()), *default))


def compare(names: str, left: Any, right: Any, *others: Block) -> Any:
    """`names` are those of the operators, with spaces between."""
    name, _, rest = names.partition(" ")
    answer = _COMPARISONS[name](left, right)
    if not others:
        return answer
    return and_(answer, lambda: compare(rest, right, others[0](), *others[1:]))


def _of_options(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compared(a: Any, b: Any) -> Any:
        if type(a) is Choice:
            return for_each_option(a, lambda option: compared(option, b))
        return for_each_option(b, lambda option: compared(a, option)) if type(b) is Choice else test(a, b)

    return compared


@_of_options
def _is(a: Any, b: Any) -> Any:
    x, other = (a, b) if isinstance(a, Tracer) else (b, a)
    if not isinstance(x, Tracer) or x is other:
        return a is b
    if type(other) is bool and is_scalar(x) and x.dtype == bool:
        if not x.weak:
            raise trace_error("`is` can't tell that a traced value is True or False. Use == or `not`")
        return x == other
    if isinstance(other, Tracer) and any(root is other.root for root in sharing(x)[1:]):
        raise trace_error("whether these are one array depends on a traced value, which `is` can't follow")
    return False


def _is_equal(a: Any, b: Any) -> Any:
    if has_rows(a) or has_rows(b):
        items, other = (a, b) if has_rows(a) else (b, a)
        if type(other) is list and not other:
            return TracedList(items).length == 0
    elif type(a) is type(b) and type(a) in (tuple, list) and is_traced((a, b)):
        pairs = (lambda x=x, y=y: truth(x is y or _EQUAL(x, y)) for x, y in zip(a, b))
        return both(len(a) == len(b), *pairs)
    return _comparing(operator.eq)(a, b)


def _is_unequal(a: Any, b: Any) -> Any:
    are_lists = all(type(x) in (tuple, list) for x in (a, b))
    return negation(_is_equal(a, b)) if are_lists else _comparing(operator.ne)(a, b)


def _comparing(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def compared(a: Any, b: Any) -> Any:
        if is_one_of_numbers(a):
            return by_option(a, compared, b)
        if is_one_of_numbers(b):
            return by_option(b, partial(compared, a))
        a, b = read(a), read(b)
        # An object's order is its own converted code, and an array takes a list as an array.
        is_deep = test in (operator.eq, operator.ne) or isinstance(a, list | tuple)
        if is_deep and not any(isinstance(x, Tracer | np.ndarray | TracedList | TracedSet) for x in (a, b)):
            without_rows((a, b))
        return test(a, b)

    return compared


_EQUAL, _IN = _of_options(_is_equal), _of_options(lambda x, items: contains(read(items), x))
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Is": _is,
    "IsNot": lambda a, b: negation(_is(a, b)),
    "Eq": _EQUAL,
    "NotEq": _of_options(_is_unequal),
    "In": _IN,
    "NotIn": lambda a, b: negation(_IN(a, b)),
    "Lt": _comparing(operator.lt),
    "LtE": _comparing(operator.le),
    "Gt": _comparing(operator.gt),
    "GtE": _comparing(operator.ge),
}


def formatted(text: str, values: Any) -> Any:
    """`text % values`, in which `%d` of a traced value gives its description, as `%s` does."""
    given = list(values) if type(values) is tuple else [values]
    if "%(" in text or "*" in text or not any(isinstance(x, Tracer) and x.known is None for x in given):
        return text % values
    rest, caller = iter(given), sys._getframe(1)

    def spelt(match: re.Match[str]) -> str:
        value = None if match[2] == "%" else next(rest)
        if isinstance(value, Tracer) and value.known is None:
            return texts.described(value.type, caller, value, match[1] + match[2])
        return "%" if match[2] == "%" else match[0] % (value,)

    return _SPECIFIER.sub(spelt, text)
