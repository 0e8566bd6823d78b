"""The function's lists and arrays in the hands of a package, which may write to them unseen."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from asyncflow.frontend.numpy.calls import Arguments
from asyncflow.frontend.outside import reads
from asyncflow.frontend.rebinding.session import SESSION
from asyncflow.frontend.trace import loans
from asyncflow.frontend.trace.aliasing import begin_write
from asyncflow.frontend.trace.forwarding import METHODS
from asyncflow.frontend.trace.locations import located, trace_error, traced_line
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import Array


@contextmanager
def lent(given: Iterable[Any], arguments: Arguments) -> Iterator[None]:
    """For a call that gets `arguments` in place of what was `given`. Its writes become the function's."""
    passed = [*arguments.args, *arguments.kwargs.values()]
    lists = [(own, copy, list(copy)) for own, copy in _copied_lists(given, passed)]
    arrays = [
        (x, x.array, x.array.copy()) for x in arguments.known if x.array is not None and _needs_claim(x)
    ]
    try:
        yield
    finally:
        items = {id(item): mine for own, _, before in lists for item, mine in zip(before, own)}
        for own, copy, before in lists:
            if list(map(id, copy)) != list(map(id, before)):
                own[:] = [items.get(id(item), item) for item in copy]
        # A branch or loop keeps an array's contents when it claims it, so those must be the old ones.
        written = [(x, array, array.copy(), old) for x, array, old in arrays if not _is_same(array, old)]
        for _, array, _, old in written:
            array[...] = old
        for x, *_ in written:
            begin_write(x, is_on_loan=True)
        for _, array, new, _ in written:
            array[...] = new


def _copied_lists(given: Iterable[Any], passed: Iterable[Any]) -> Iterator[tuple[list[Any], list[Any]]]:
    for own, copy in zip(given, passed):
        if type(own) in (list, tuple) and type(copy) is type(own):
            if type(own) is list:
                yield own, copy
            yield from _copied_lists(own, copy)


def _needs_claim(x: Tracer) -> bool:
    """Whether it is from outside the branch or loop in progress."""
    return x.root.refusal is None and x.root.home is not current_tracing()


def _is_same(a: Array, b: Array) -> bool:
    return reads.same(reads.contents(a, None), reads.contents(b, None))


def _as_array(x: Tracer, array: Array) -> Array:
    """For code that isn't wrapped, such as a method of an object that the function has made."""
    session = SESSION.get()
    if x.root.refusal is None and not _needs_claim(x):
        return loans.lend(x, array)
    if session is None:
        return np.array(array)
    if id(x) in session.lent:
        _, lent_copy, lent_from = session.lent[id(x)]
        if lent_from is array or _is_same(array, lent_from):
            return loans.lend(x, lent_copy)
    copy, before = np.array(array), np.array(array) if array.flags.writeable else array
    session.lent[id(x)] = x, copy, before
    location = traced_line()

    def check() -> None:
        if not _is_same(copy, before):
            with located(location):
                raise trace_error(
                    "a package writes to an array from outside this function, branch or loop. "
                    "Give it a .copy(), and use that"
                )

    session.at_end(check)
    return loans.lend(x, copy)


METHODS["<lend>"] = _as_array
