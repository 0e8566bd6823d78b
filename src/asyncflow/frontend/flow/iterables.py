"""What a `for` goes through, as a count and a function from a position to its item. Either may be traced."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from asyncflow.frontend.nests import has_rows
from asyncflow.frontend.numpy.dispatch import as_number, check, dtype_of, is_static, larger, smaller
from asyncflow.frontend.numpy.operators import SMALL_STEP
from asyncflow.frontend.rebinding import original
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.tracer import Tracer, is_size, is_weak, rank_of
from asyncflow.frontend.varying.columns import is_data
from asyncflow.frontend.varying.lists import TracedList
from asyncflow.frontend.varying.ranges import TracedRange
from asyncflow.frontend.varying.reading import read, without_rows

# More steps than any loop will take.
ENDLESS = 2**62


@dataclass(frozen=True)
class Indexed:
    # A list may grow meanwhile. A negative count means none.
    count: Callable[[], Any]
    at: Callable[[Any], Any]
    # Whether a traced position is likely to work.
    is_uniform: bool = True
    is_fixed: bool = True

    def __iter__(self) -> Iterator[Any]:
        return map(
            self.at, itertools.takewhile(lambda at: at < operator.index(self.count()), itertools.count())
        )


def indexed(x: Any) -> Indexed | None:
    if type(x) is Indexed:
        return x
    if type(x) is range and max(map(abs, (x.start, x.stop))) < ENDLESS:
        return _steps(x.start, x.step, len(x))
    if type(x) is TracedRange:
        start, stop, step = x.parts()
        span = stop if is_static(start, 0) else stop - start
        return _steps(
            start, step, span if is_static(step, 1) else -span if is_static(step, -1) else -(-span // step)
        )
    if isinstance(x, Tracer) and x.labels is None and x.ndim:
        count = x.shape[0]
        return Indexed(lambda: count, x.__getitem__)
    if type(x) in (list, tuple, TracedList):
        items = x.items if type(x) is TracedList else x
        is_uniform = has_rows(items) or _are_like_scalars(items)
        return Indexed(partial(_length, items), partial(_item, items), is_uniform, is_fixed=type(x) is tuple)
    return None


def _are_like_scalars(items: Any) -> bool:
    """As one array, ints among floats would become floats."""
    if not all(is_data(x) and not rank_of(x) for x in items):
        return False
    return len({(is_weak(x), dtype_of(x)) for x in items}) < 2


def _length(items: Any) -> Any:
    return TracedList(items).length if has_rows(items) else len(items)


def _item(items: Any, at: Any) -> Any:
    if isinstance(at, Tracer) or has_rows(items):
        return TracedList(list(items))[at]
    return items[at]


def _is_small(x: Any) -> bool:
    return (x.is_index or is_size(x)) if isinstance(x, Tracer) else abs(x) < SMALL_STEP


def _steps(start: Any, step: Any, count: Any) -> Indexed:
    def at(position: Any) -> Any:
        distance = position if is_static(step, 1) else position * step
        number = distance if is_static(start, 0) else start + distance
        if isinstance(number, Tracer) and type(step) is int and _is_small(step) and _is_small(start):
            number.is_index = True
        return number

    return Indexed(lambda: count, at)


def _least(counts: list[Any]) -> Any:
    return reduce(lambda a, b: smaller(a, b) if Tracer in (type(a), type(b)) else min(a, b), counts)


def _count_of(items: Indexed) -> Any:
    count = items.count()
    return larger(count, 0) if isinstance(count, Tracer) else max(count, 0)


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if (items := indexed(iterable)) is None:
        return enumerate(iterable, start)
    numbers = _steps(as_number(start), 1, ENDLESS)
    return replace(items, at=lambda at: (numbers.at(at), items.at(at)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    parts = [each for each in map(indexed, iterables) if each is not None]
    if not parts or len(parts) < len(iterables):
        return zip(*iterables, strict=strict)
    for part in parts[1:] if strict else ():
        check(_count_of(part) == _count_of(parts[0]), "the arguments of zip() differ in length")
    return Indexed(
        lambda: _least([part.count() for part in parts]),
        lambda at: tuple(part.at(at) for part in parts),
        all(part.is_uniform for part in parts),
        all(part.is_fixed for part in parts),
    )


def _reversed(iterable: Any) -> Any:
    if (items := indexed(iterable)) is None:
        return reversed(iterable)
    count = items.count()
    return Indexed(lambda: count, lambda at: items.at(count - 1 - at), items.is_uniform)


def _product(*iterables: Any, repeat: int = 1) -> Any:
    parts = [each for each in map(indexed, iterables * repeat) if each is not None]
    # Python copies the items first, so only those that can't change are read late.
    if not parts or not all(type(each) in (range, TracedRange, tuple) for each in iterables):
        return itertools.product(*iterables, repeat=repeat)
    counts = list(map(_count_of, parts))
    total = math.prod(counts)

    def at(position: Any) -> tuple[Any, ...]:
        places = []
        for count in counts[:0:-1]:
            position, place = position // count, position % count
            places.append(place)
        return tuple(part.at(place) for part, place in zip(parts, [position, *places[::-1]]))

    return Indexed(lambda: total, at, all(part.is_uniform for part in parts))


def _ndindex(*shape: Any) -> Any:
    sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return _product(*(TracedRange((size,)) for size in sizes))


def _count(start: Any = 0, step: Any = 1) -> Any:
    are_whole = all(type(x) is int or (isinstance(x, Tracer) and x.dtype.kind == "i") for x in (start, step))
    return _steps(start, step, ENDLESS) if are_whole else itertools.count(start, step)


def grouped(iterable: Any, key: Any = None) -> Any:
    """Python compares the keys itself, and would take `Rows` for one item."""
    return itertools.groupby(iterable, lambda x: without_rows(x if key is None else key(read(x))))


def _groupby(iterable: Any, key: Any = None, *, rereads: bool = False) -> Any:
    x = iterable.as_array() if type(iterable) is TracedList else iterable
    if key is not None or not isinstance(x, Tracer) or x.known is not None or x.ndim != 1:
        return grouped(iterable, key)
    if rereads:
        raise trace_error(
            "a group of itertools.groupby can be read only once, and only in its own iteration. Write "
            "`for key, group in groupby(x)`, and use nothing but `list(group)`"
        )
    starts = np.flatnonzero(np.concatenate([np.ones_like(x[:1], bool), x[1:] != x[:-1]]))
    ends, count = np.append(starts[1:], x.shape[0]), starts.shape[0]
    return Indexed(lambda: count, lambda at: (iterable[starts[at]], iterable[starts[at] : ends[at]]))


_FORMS: dict[int, Callable[..., Any]] = {
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(reversed): _reversed,
    id(itertools.product): _product,
    id(itertools.count): _count,
    id(itertools.groupby): _groupby,
    id(np.ndindex): _ndindex,
}


def iterating(function: Any, rereads: bool) -> Any:
    """What a `for` calls in place of `enumerate` and its kin. For `rereads`, see `syntax/groups.py`."""
    if (form := _FORMS.get(id(original(function)))) is not None:
        return partial(_groupby, rereads=rereads) if form is _groupby else form
    return lambda *args, **kwargs: read(
        function(*(iter(x) if type(x) is Indexed else x for x in args), **kwargs)
    )
