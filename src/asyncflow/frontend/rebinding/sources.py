"""What traced code sees of clocks, files and iterators, which give something else each time; and of logs."""

import builtins
import datetime
import functools
import io
import logging
import queue
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from asyncflow.frontend.outside import reads, watch
from asyncflow.frontend.outside.unknown import Unknown
from asyncflow.frontend.rebinding import proxies, rules
from asyncflow.frontend.rebinding.session import SESSION, Session, originals
from asyncflow.frontend.trace import texts
from asyncflow.frontend.trace.hooks import unhooked
from asyncflow.frontend.trace.recording import current_tracing

_NOW = ("now", "today", "utcnow")
# Given this many arguments, these convert a time and don't read one.
_CONVERSIONS = {"asctime": 1, "ctime": 1, "gmtime": 1, "localtime": 1, "strftime": 2}
_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_DRAWS = {
    "send", "read", "readline", "readlines", "readinto", "getvalue", "getbuffer", "tell", "get", "get_nowait",
    "qsize", "empty", "full", "is_set", "compress", "decompress", "copy",
}  # fmt: skip
# Their objects are streams, whose state nothing shows.
_COMPRESSORS = ("zlib", "_bz2", "_lzma")
_SETTINGS = ("getcwd", "getpid", "cpu_count", "getcontext", "getlocale", "getrecursionlimit")
_LOGS = {"debug", "info", "warning", "error", "exception", "critical", "log"}
_SILENT = logging.Logger("rehearsal", logging.CRITICAL + 1)


def stand_in(x: Any, is_users: bool, session: Session) -> Any:
    """The stand-in for a source or a log, and None for anything else."""
    if not callable(x):
        # Every weak proxy has `__next__`, so this goes by the class that it claims.
        is_stream = issubclass(x.__class__, Iterator | queue.Queue | queue.SimpleQueue)
        is_shared_flag = type(x).__module__ == "multiprocessing.synchronize" and hasattr(x, "is_set")
        if is_stream or is_shared_flag or type(x).__module__ in _COMPRESSORS:
            is_own = id(x) in session.made or (isinstance(x, io.IOBase) and not x.closed and not x.readable())
            return None if is_users or is_own else _Drawn(x)
        if isinstance(x, ContextVar):
            return _Variable(x)
        return _Log(x) if isinstance(x, logging.Logger | logging.LoggerAdapter) else None
    if isinstance(x, type):
        is_date = x is np.datetime64 or (issubclass(x, datetime.date) and not is_users)
        return proxies.class_stand_in(x, functools.partial(_date, x)) if is_date else None
    if id(x) in FUNCTIONS:
        return FUNCTIONS[id(x)]
    module, name, owner = (getattr(x, each, None) for each in ("__module__", "__name__", "__self__"))
    if not isinstance(name, str):
        return None
    if owner is time and name in _CONVERSIONS:
        return lambda *args: (
            x(*args)
            if len(args) == _CONVERSIONS[name] and args[-1] is not None
            else _drawn(f"uses time.{name}", x, *args)
        )
    if (owner is time and name.removesuffix("_ns") in _CLOCKS) or module == "secrets":
        return functools.partial(_drawn, f"uses {module}.{name}", x)
    if module == "uuid" and name in ("uuid1", "uuid4", "uuid6", "uuid7"):
        return functools.partial(_drawn, f"uses uuid.{name}", x)
    if name in _NOW and isinstance(owner, type) and issubclass(owner, datetime.date):
        return functools.partial(_drawn, f"uses {owner.__name__}.{name}", x)
    if name in _SETTINGS and module in sys.stdlib_module_names:
        return functools.partial(_setting, x)
    if x is logging.getLogger:
        return lambda name=None: rules.rebound(x(name))
    if module == "logging" and name in _LOGS and session.is_rehearsal:
        return getattr(_SILENT, name)
    if module == "logging" and name in _LOGS and session.converter is not None:
        return functools.partial(_log, x, name)
    return None


def _setting(getter: Callable[..., Any], /, *args: Any) -> Any:
    ask = functools.partial(getter, *args)
    return rules.seen(reads.called, getter, ask, ask(), (id(getter), *args))


def _is_silent() -> bool:
    """In a rehearsal; and in a traced branch, which the call may not take."""
    session, tracing = SESSION.get(), current_tracing()
    return session is not None and (session.is_rehearsal or (tracing is not None and tracing.is_conditional))


def _log(real: Callable[..., None], name: str, /, *args: Any, stacklevel: int = 1, **options: Any) -> None:
    (getattr(_SILENT, name) if _is_silent() else real)(*args, stacklevel=stacklevel + 1, **options)


def _drawn(what: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    session = SESSION.get()
    if session is None:
        return function(*args, **kwargs)
    session.doubts.append(what)
    if session.is_rehearsal:
        return Unknown()
    result = unhooked(function, *originals(args), **kwargs)
    return rules.rebound(result, made=True) if type(result) is np.ndarray else result


def means_now(arguments: Any) -> bool:
    return any(type(x) is str and x in _NOW for x in arguments)


def _date(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    return _drawn("uses the date", kind, *args, **kwargs) if means_now(args) else kind(*args, **kwargs)


class _Drawn:
    """An iterator, a queue or an open file from outside."""

    def __init__(self, real: Any) -> None:
        self._real = real
        self._what = f"reads from a {type(real).__name__} outside itself"

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        return functools.partial(_drawn, self._what, found) if name in _DRAWS else found

    def __iter__(self) -> Any:
        session = SESSION.get()
        return iter(Unknown()) if session is not None and session.is_rehearsal else self

    def __next__(self) -> Any:
        return _drawn(self._what, next, self._real)


class _Variable:
    """A context variable."""

    def __init__(self, real: ContextVar[Any]) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def get(self, *default: Any) -> Any:
        read = functools.partial(self._real.get, *default)
        return rules.seen(reads.called, self._real, read, read(), (id(self._real),))


class _Log:
    """A logger. Its level is a setting, and a rehearsal logs nothing."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._real, name)
        if name in _LOGS and _is_silent():
            return getattr(_SILENT, name)
        if name not in ("isEnabledFor", "getEffectiveLevel"):
            return rules.seen(reads.attribute, self._real, name, found) if name == "level" else found

        def level(*args: Any) -> Any:
            ask = functools.partial(found, *args)
            return rules.seen(reads.called, self._real, ask, ask(), (id(self._real), name, *args))

        return level


def _open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if (session := SESSION.get()) is not None and watch.is_for_reading(mode):
        session.watch.saw(watch.FILE)
    return open(file, mode, *args, **kwargs)


def _print(*values: Any, **options: Any) -> None:
    texts.logged(values)
    if not _is_silent():
        print(*values, **options)


def _warn(message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
    texts.logged([str(message)])
    if not _is_silent():
        warnings.warn(message, category, stacklevel + 1, **options)


FUNCTIONS: dict[int, Callable[..., Any]] = {
    id(builtins.open): _open,
    id(print): _print,
    id(warnings.warn): _warn,
}
