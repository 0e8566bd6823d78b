"""Calls of other packages' functions, which get real objects whenever they can."""

import functools
import pickle
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import GeneratorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from asyncflow.errors import Error, TraceError
from asyncflow.frontend.numpy import scipy_special
from asyncflow.frontend.numpy.calls import Arguments, call
from asyncflow.frontend.outside import reads, watch
from asyncflow.frontend.outside.library_globals import LibraryGlobals
from asyncflow.frontend.outside.states import MAX_OBJECTS, hides_state, note_state
from asyncflow.frontend.outside.unknown import Unknown
from asyncflow.frontend.rebinding import rules, sources
from asyncflow.frontend.rebinding.session import SESSION, Session, originals
from asyncflow.frontend.trace import texts
from asyncflow.frontend.trace.hooks import unhooked
from asyncflow.frontend.trace.locations import REBOUND, trace_error, uncatchable_errors
from asyncflow.frontend.trace.tracer import Tracer

# Other functions look at the clock too, to time themselves.
_ABOUT_TIME = re.compile(r"now|today|time|date|clock")
_GETTER = re.compile(r"get|is_|current_|.*_(count|enabled)$")
# From these, None is an answer. Any other function is called for its effect, which a call doesn't repeat.
_QUERY = re.compile(r"^(get|find|search|match|lookup|which|__getitem__)|_to_id$|^id_to_", re.IGNORECASE)
_UNSTEADY = "gives another answer each time"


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
            plain = functools.partial(real, *arguments.args, **arguments.kwargs)
            return unwatched(name, lambda: arguments.pass_to(real), handed, [*args, *kwargs.values()], plain)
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
    plain: Callable[[], Any] | None = None,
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
    with session.watch.collecting() as (used, own_globals):
        own_globals.expect(getattr(plain, "func", None))
        own_globals.expect_within(before or reads.Reads())
        result = _outcome(function)
    if not _ABOUT_TIME.search(name.rpartition(".")[2]):
        used.discard(watch.CLOCK)
    if sources.means_now(given):
        used.add(watch.CLOCK)
    if before is None:
        used.add(f"is given over {MAX_OBJECTS:,} objects, too many to check on each call")
    elif next(before.changed(), None) is not None:
        used.add("changes what it is given")
    elif not used and (_is_hidden(session, before) or _is_setting(name, given, handed, result)):
        used.update(unhooked(_ask_on_each_call, session, name, plain or function, result))
    elif not used:
        used.update(unhooked(_follow_globals, session, own_globals, name, plain or function, result))
    session.doubts += [f"calls {name}, which {what}" for what in sorted(used)]
    if result is None:
        texts.logged(given)
    elif not used:
        note_state(session.reads, handed)
    elif session.is_rehearsal:
        return Unknown()
    if type(result) is _Failure:
        raise result.error
    return result


class _Failure(NamedTuple):
    """It is an answer too, if the function catches it, or if it ends a loop over a sequence."""

    error: Exception


def _outcome(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except Error:
        raise
    except Exception as error:
        return _Failure(error)


def _ask_on_each_call(session: Session, name: str, function: Callable[[], Any], result: Any) -> list[str]:
    """Returns what stands in the way."""

    def ask() -> Any:
        now = _outcome(function)
        return _as_data([*islice(now, MAX_OBJECTS)] if isinstance(now, Iterator) else [now])

    if _is_effect(name, result):
        return ["may change what it is given"]
    # The function has yet to read an iterator, so a second one stands for it.
    if (answer := ask() if isinstance(result, Iterator) else _as_data([result])) is None:
        return ["gives an object that can't be compared with its next answer"]
    if not reads.same(ask(), answer):
        return [_UNSTEADY]
    session.reads.note(reads.called, ask, ask, answer)
    return []


def _follow_globals(
    session: Session, own: LibraryGlobals, name: str, function: Callable[[], Any], result: Any
) -> list[str]:
    """For a call that depends on its library's globals too. Returns what stands in the way."""
    if isinstance(result, GeneratorType) and result.gi_frame is not None:
        own.enter(result.gi_frame)  # None of it has run yet.
    is_costly, is_changed = own.are_costly(session.reads), own.are_changed()
    if (is_costly or is_changed) and _is_effect(name, result):
        return []
    if is_costly:
        if not (obstacles := _ask_on_each_call(session, name, function, result)) or _is_plain(result):
            return obstacles
    elif is_changed and _is_plain(result) and not reads.same(_as_data(_outcome(function)), _as_data(result)):
        return [_UNSTEADY]
    session.watch.library_globals.join(own)
    return []


def _is_hidden(session: Session, state: reads.Reads) -> bool:
    """What the function has made itself is the same on every run."""
    return session.made.keys().isdisjoint(state.walked) and any(map(hides_state, state.walked.values()))


def _is_setting(name: str, given: list[Any], handed: list[Any], result: Any) -> bool:
    """A getter that is given nothing and answers with plain data, as `sklearn.get_config` does."""
    has_nothing = not given and all(x is None or isinstance(x, ModuleType) for x in handed)
    is_getter = _GETTER.match(name.rpartition(".")[2]) and not isinstance(result, _Failure | np.ndarray)
    return bool(has_nothing and is_getter) and _is_plain(result)


def _is_plain(result: Any) -> bool:
    return _as_data(result, lambda _: None) is not None


def _is_effect(name: str, result: Any) -> bool:
    return result is None and not _QUERY.search(name.rpartition(".")[2])


def _pickled(result: Any) -> Any:
    try:
        return _as_data(np.asarray(result)) if hasattr(type(result), "__array__") else pickle.dumps(result)
    except Exception:
        return _fields(result)


def _fields(record: Any) -> Any:
    """For an object that is no more than its attributes, such as the description of a model's input."""
    try:
        names = vars(record) if getattr(record, "__dict__", None) else (x for x in dir(record) if x[0] != "_")
        return _as_data({name: getattr(record, name) for name in names}, lambda _: None) or None
    except Exception:
        return None


def _as_data(result: Any, for_objects: Callable[[Any], Any] = _pickled) -> Any:
    """A form that `reads.same` compares by value, or None if it has none."""
    result = result.known if isinstance(result, Tracer) else result
    if type(result) is _Failure:
        return type(result.error)
    if type(result) is np.ndarray:
        return reads.Snapshot((reads.array_type(result, None), reads.contents(result, None)))
    if isinstance(result, list | tuple | dict):
        parts = result.items() if isinstance(result, dict) else result
        items = [type(None) if each is None else _as_data(each, for_objects) for each in parts]
        return None if any(each is None for each in items) else reads.Snapshot(items)
    is_plain = isinstance(result, int | float | complex | str | bytes | np.generic)
    return result if is_plain else for_objects(result)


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
