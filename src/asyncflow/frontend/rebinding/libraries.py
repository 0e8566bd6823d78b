"""Calls of other packages' functions, which get real objects whenever they can."""

import dis
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, GeneratorType, ModuleType
from typing import Any

import numpy as np

from asyncflow.errors import Error, TraceError
from asyncflow.frontend.numpy import scipy_special
from asyncflow.frontend.numpy.calls import Arguments, call
from asyncflow.frontend.outside import reads, watch
from asyncflow.frontend.outside.library_globals import LibraryGlobals
from asyncflow.frontend.outside.states import MAX_OBJECTS, hides_state, note_state
from asyncflow.frontend.outside.unknown import Unknown
from asyncflow.frontend.rebinding import rules, sources
from asyncflow.frontend.rebinding.lending import lent
from asyncflow.frontend.rebinding.questions import UNSTEADY, Failure, Question, is_plain, outcome
from asyncflow.frontend.rebinding.session import SESSION, Session, originals
from asyncflow.frontend.trace import texts
from asyncflow.frontend.trace.hooks import unhooked
from asyncflow.frontend.trace.locations import REBOUND, trace_error, uncatchable_errors
from asyncflow.frontend.trace.recording import current_tracing

# Other functions look at the clock too, to time themselves.
_ABOUT_TIME = re.compile(r"now|today|time|date|clock")
_GETTER = re.compile(r"get|is_|current_|.*_(count|enabled)$")

# Such an array holds whatever its memory held.
_EMPTY = re.compile(r"\.(new_)?empty\w*$")


def library_function(real: Any, traced: Callable[..., Any]) -> Callable[..., Any]:
    """`traced` is called if an argument is traced."""
    package = str(getattr(real, "__module__", None) or "").split("._")[0]
    name = f"{package}.{getattr(real, '__qualname__', real)}".lstrip(".")

    @functools.wraps(real, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        handed = [getattr(real, "__self__", None)]
        arguments = Arguments(originals(args, handed), {k: originals(x, handed) for k, x in kwargs.items()})
        if not arguments.traced:
            if hasattr(real, "cache_info"):
                return _cached(functools.partial(real, *arguments.args, **arguments.kwargs), handed)
            arguments.lend()
            plain = functools.partial(real, *arguments.args, **arguments.kwargs)
            given = [*args, *kwargs.values()]
            with lent(given, arguments):
                return unwatched(name, lambda: arguments.pass_to(real), handed, given, plain)
        if name in scipy_special.FUNCTIONS:
            return call(name, real, scipy_special.FUNCTIONS[name], "new", args, kwargs)
        with _blaming(name):
            return traced(*args, **kwargs)

    function.__dict__.update({name: getattr(real, name) for name in dir(real) if not name.startswith("_")})
    return function


def unwatched(
    name: str,
    function: Callable[[], Any],
    handed: list[Any],
    given: list[Any],
    plain: functools.partial[Any] | None = None,
) -> Any:
    """Calls code whose reads can't be seen. Its result depends on the whole state of what it is `handed`.

    Where an extension hides some of that, each call asks again. `plain` is `function` for use after tracing.
    """
    session = SESSION.get()
    if session is None:
        return function()
    if any(type(x) is Unknown for x in given):
        return Unknown()
    before = _state_of(session, handed)
    outside = [x for x in handed if id(x) not in session.made]
    question = unhooked(Question, plain or functools.partial(function), outside)
    recorded = _ops_recorded()
    with session.watch.collecting() as (used, own_globals):
        own_globals.expect_call(plain.func if plain else None)
        own_globals.expect_within(before or reads.Reads())
        result = outcome(function)
    is_effect = result is None and unhooked(lambda: _is_for_effect(name) and not question.has_written())
    if not _ABOUT_TIME.search(name.rpartition(".")[2]):
        used.discard(watch.CLOCK)
    if sources.means_now(given):
        used.add(watch.CLOCK)
    if before is None:
        used.add(f"is given over {MAX_OBJECTS:,} objects, too many to check on each call")
    elif next(before.changed(), None) is not None:
        used.add("changes what it is given")
    elif not used and (_is_hidden(session, before) or _is_setting(name, given, handed, result)):
        used.update(["may change what it is given"] if is_effect else unhooked(question.try_out, result))
        if not used:
            question.note(session.reads)
    elif not used and is_effect:
        unhooked(_follow_effect, session, own_globals)
    elif not used and (plain is None or _ops_recorded() != recorded):
        session.watch.library_globals.join(own_globals)  # It handles tracers, so can't run after tracing.
    elif not used:
        used.update(unhooked(_follow_globals, session, own_globals, question, name, result))
    question.let_go()
    session.doubts += [f"calls {name}, which {what}" for what in sorted(used)]
    if result is None:
        texts.logged(given)
    elif not used:
        note_state(session.reads, handed)
    elif session.is_rehearsal:
        return Unknown()
    if type(result) is Failure:
        raise result.error
    return result


def _ops_recorded() -> int:
    tracing = current_tracing()
    return 0 if tracing is None else len(tracing.builder.ops)


def _follow_effect(session: Session, own: LibraryGlobals) -> None:
    """Not for a log, which keeps changing."""
    if not (own.are_costly(session.reads) or own.are_changed()):
        session.watch.library_globals.join(own)


def _follow_globals(
    session: Session, own: LibraryGlobals, question: Question, name: str, result: Any
) -> list[str]:
    """For a call that depends on its library's globals too. Returns what stands in the way."""
    if isinstance(result, GeneratorType) and result.gi_frame is not None:
        own.enter(result.gi_frame)  # None of it has run yet.
    prefers_asking = own.is_opaque or own.are_costly(session.reads)
    compare_globals = functools.partial(session.watch.library_globals.join, own)
    is_unfilled = _EMPTY.search(name) and hasattr(type(result), "__array__")
    can_ask = not (is_unfilled or question.shares_native_objects())
    if can_ask and (prefers_asking or (own.are_changed() and is_plain(result))):
        obstacles = question.try_out(result)
        if UNSTEADY in obstacles and is_plain(result):
            return obstacles
        if prefers_asking and not obstacles:
            # The function may yet change an object that it gave.
            session.at_end(
                lambda: compare_globals() if question.is_spoilt() else question.note(session.reads)
            )
            return []
    compare_globals()
    return []


def _is_hidden(session: Session, state: reads.Reads) -> bool:
    """What the function has made itself is the same on every run."""
    return session.made.keys().isdisjoint(state.walked) and any(map(hides_state, state.walked.values()))


def _is_setting(name: str, given: list[Any], handed: list[Any], result: Any) -> bool:
    """A getter that is given nothing and answers with plain data, as `sklearn.get_config` does."""
    has_nothing = not given and all(x is None or isinstance(x, ModuleType) for x in handed)
    is_getter = _GETTER.match(name.rpartition(".")[2]) and not isinstance(result, Failure | np.ndarray)
    return bool(has_nothing and is_getter) and result is not None and is_plain(result)


def _is_for_effect(name: str) -> bool:
    """Whether the user's code drops the result of the call that is being made. If not, None is an answer."""
    if name.startswith("__") and name not in ("__call__", "__getitem__"):
        return True
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if REBOUND in frame.f_globals and (then := _next_step(frame.f_code, frame.f_lasti)) != "RETURN_VALUE":
            return then == "POP_TOP"
    return True


@functools.lru_cache(maxsize=1024)
def _next_step(code: CodeType, offset: int) -> str:
    return next((step.opname for step in dis.get_instructions(code) if step.offset > offset), "")


def _state_of(session: Session, handed: list[Any]) -> reads.Reads | None:
    """None if there is too much of it."""
    state = reads.Reads()
    for x in handed:
        if id(x) not in session.vast:
            unhooked(note_state, state, [x], MAX_OBJECTS)
        if id(x) in session.vast or len(state.walked) > MAX_OBJECTS:
            session.vast[id(x)] = x
            return None
    return state


def _cached(load: functools.partial[Any], handed: list[Any]) -> Any:
    """Each call asks the cache again, as it may have been cleared."""
    session = SESSION.get()
    if session is None:
        return load()
    session.reads.pinned.update(map(id, handed))
    result = unhooked(load)
    return rules.seen(
        reads.called, load.func, load, result, (id(load.func), load.args, *load.keywords.items())
    )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """The remedy for a line of a library is no use to its caller."""
    try:
        with uncatchable_errors():
            yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_globals.get(REBOUND) for frame, _ in frames):
            raise  # It came from a function of the user's that the library called.
        if isinstance(error, Error) and not isinstance(error, TraceError):
            raise
        raise trace_error(
            f"{name} can't be traced. Use NumPy's own functions, or call it in an @af.op"
        ) from error
