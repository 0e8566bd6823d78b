"""Sees what a run does past the stand-ins, through Python's profiling hook.

The hook belongs to this thread and lasts for the run, so nothing is patched and no other code is affected.
"""

import functools
import gc
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np

from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.library_globals import LibraryGlobals
from asyncflow.frontend.outside.reads import MISSING, Reads
from asyncflow.frontend.outside.states import note_state
from asyncflow.frontend.trace import handlers, texts
from asyncflow.frontend.trace.hooks import HOOK
from asyncflow.frontend.trace.locations import (
    LIBRARY_FOLDERS,
    REBOUND,
    current_location,
    is_library_file,
    is_users_file,
)
from asyncflow.scopes import setting

FILE, CLOCK = "reads a file or a connection", "uses a clock"

_LOGS = {"logging", "warnings", "_py_warnings", "traceback"}
# What these read is no input of the function's. An open .npz file is as good as its arrays.
_MUTED = {*_LOGS, "importlib", "_frozen_importlib", "linecache"}
_NPZ = np.lib.npyio.NpzFile.__getitem__.__code__
_LOGGING_NAMES = {"print", "log", "debug", "info", "warn", "warning", "error", "write"}
_CLOCKS = {"time", "time_ns", "monotonic", "perf_counter", "now", "today", "utcnow"}
_READS = {"read", "readline", "readlines", "readinto", "recv", "recv_into", "fetchone", "fetchall", "execute"}
_WATCHED = {*_CLOCKS, *_READS, "open", "listdir", "scandir", "stat", "write", "locked"}
_TESTS_OF_KIND = {"exists", "isfile", "isdir", "is_file", "is_dir"}
_TESTS_OF_FILES = {*_TESTS_OF_KIND, "getmtime", "getsize", "stat"}


def is_for_reading(mode: Any) -> bool:
    return not isinstance(mode, str) or "r" in mode


def _file_state(path: Any, kind_alone: bool) -> Any:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return stat.S_IFMT(found.st_mode) if kind_alone else (found.st_mtime_ns, found.st_size)


def _on_collection(phase: str, _: Any) -> None:
    """The collector runs at any moment, and with it the finalisers of objects that the run never touched."""
    if (hook := HOOK.get()) is not None:
        hook.__self__.is_paused = phase == "start"


class Watch:
    def __init__(self, noted: Reads) -> None:
        self._noted = noted
        # What the run took from a source that can't be guarded, with no stand-in that could follow it.
        self.unsteady: list[str] = []
        # Whether a library has looked at the clock, which it may do only to show progress.
        self.saw_clock = False
        self.is_paused = False
        self.library_globals = LibraryGlobals()
        self._collected: list[tuple[set[str], LibraryGlobals]] = []
        self._muted_by: Any = None
        self._actions: dict[int, tuple[CodeType, Callable[[FrameType], None] | None]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        if _on_collection not in gc.callbacks:
            gc.callbacks.append(_on_collection)
        before: Any = sys.getprofile()
        sys.setprofile(hook := self._on_event)
        try:
            with setting(HOOK, hook):
                yield
        finally:
            # cProfile's hook is in C, and only it can put that back.
            before.enable() if hasattr(before, "enable") else sys.setprofile(before)

    @contextmanager
    def collecting(self) -> Iterator[tuple[set[str], LibraryGlobals]]:
        """For a call whose result can be followed: the sources and the globals that it uses."""
        self._collected.append((set(), LibraryGlobals()))
        try:
            yield self._collected[-1]
        finally:
            self._collected.pop()

    def saw(self, source: str) -> None:
        if self._collected:
            self._collected[-1][0].add(source)
        else:
            self.unsteady.append(f"{source} at {current_location()}")

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._muted_by is not None:
            if frame is self._muted_by and event == "return":
                self._muted_by = None
        elif self.is_paused:
            return
        elif event == "c_call":
            if argument.__name__ in _WATCHED:
                self._on_builtin(frame, argument)
        elif event == "call":
            code = frame.f_code
            known = self._actions.get(id(code))
            if known is None:
                known = self._actions[id(code)] = code, self._action_for(frame)
            if known[1] is not None:
                known[1](frame)

    def _action_for(self, frame: FrameType) -> Callable[[FrameType], None] | None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        # A monitor that times the collector may come before or after `_on_collection`.
        is_collectors = any(getattr(each, "__code__", None) is code for each in gc.callbacks)
        if code is _NPZ or package in _MUTED or is_collectors:
            return self._mute
        # The methods that `namedtuple` and `dataclass` generate have no file, and read nothing of the user's.
        is_generated = module.startswith("namedtuple_") or code.co_qualname.startswith("__create_fn__")
        if _is_users(frame) and not is_generated:
            return self._on_users_call
        if code.co_qualname in ("_Environ.__getitem__", "_Environ.__iter__"):
            return self._on_environment
        if package in ("genericpath", "pathlib") and code.co_name in _TESTS_OF_FILES:
            return self._on_test_of_file
        return self._on_library_call if is_library_file(code.co_filename) else None

    def _on_library_call(self, frame: FrameType) -> None:
        if self._collected:
            self._collected[-1][1].enter(frame)
        elif _is_for_user(frame):
            self.library_globals.enter(frame)

    def _mute(self, frame: FrameType) -> None:
        self._muted_by = frame
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _LOGS:
            texts.logged(frame.f_locals.values())

    def _on_environment(self, frame: FrameType) -> None:
        # The dict behind it, as `os.environ` itself takes most of a microsecond.
        environment = frame.f_locals["self"]
        if frame.f_code.co_name == "__iter__":
            self._noted.note_whole(reads.members, environment._data)
        elif isinstance(frame.f_locals["key"], str | bytes):
            key = environment.encodekey(frame.f_locals["key"])
            self._noted.note(reads.item, environment._data, key, reads.item(environment._data, key))

    def _on_test_of_file(self, frame: FrameType) -> None:
        path = frame.f_locals[frame.f_code.co_varnames[0]]
        if frame.f_back and _is_users(frame.f_back) and isinstance(path, str | bytes | os.PathLike):
            state = functools.partial(_file_state, path, frame.f_code.co_name in _TESTS_OF_KIND)
            self._noted.note(reads.called, None, state, state(), (os.fspath(path),))

    def _on_users_call(self, frame: FrameType) -> None:
        code, scope = frame.f_code, frame.f_globals
        if not _LOGGING_NAMES.isdisjoint(code.co_names):
            texts.logged(frame.f_locals.get(name) for name in code.co_varnames)
        if REBOUND in scope:
            handlers.enter(frame)
            return
        # It runs as it is, as a method of an enum does, so all that it could read counts as read.
        found = [frame.f_locals.get(name) for name in code.co_freevars]
        found += [x for x in map(frame.f_locals.get, code.co_varnames[:1]) if isinstance(x, type)]
        for name in code.co_names:
            value = scope.get(name, MISSING)
            if value is not MISSING and not name.startswith("__"):
                found.append(self._noted.note(reads.item, scope, name, value).value)
        for holder in [x for x in found if isinstance(x, ModuleType | type) and _is_users_holder(x)]:
            names = [name for name in code.co_names if name in vars(holder)]
            found += [self._noted.note(reads.attribute, holder, x, getattr(holder, x)).value for x in names]
        note_state(self._noted, found)

    def _on_builtin(self, frame: FrameType, function: Any) -> None:
        if frame.f_code.co_filename.startswith(LIBRARY_FOLDERS[0]):
            return
        name, owner = function.__name__, function.__self__
        module = owner.__name__ if isinstance(owner, ModuleType) else type(owner).__module__
        if name == "write":
            texts.logged_by(frame)
        elif name in _CLOCKS:
            if (
                module == "time"
                or isinstance(owner, date)
                or (type(owner) is type and issubclass(owner, date))
            ):
                self.saw_clock = True
                if (self._collected or _is_users(frame)) and (name != "time" or module == "time"):
                    self.saw(CLOCK)
        elif name == "locked":
            if _is_users(frame):
                self.saw("tests a lock")
        elif name == "open":
            if function is open and is_for_reading(frame.f_locals.get("mode")):
                self.saw(FILE)
        elif name in _READS:
            is_in_memory = isinstance(owner, io.BytesIO | io.StringIO)
            if module in ("_io", "socket", "_ssl", "sqlite3") and not is_in_memory:
                self.saw(FILE)
        elif module == os.stat.__module__ and (name != "stat" or _is_users(frame)):
            self.saw(FILE)


def _is_users(frame: FrameType) -> bool:
    return bool(frame.f_globals.get(REBOUND)) or is_users_file(frame.f_code.co_filename)


def _is_for_user(frame: FrameType) -> bool:
    """Whether the user's code has led to this frame, and not the tracer's."""
    while (
        frame.f_back and not _is_users(frame) and not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS[0])
    ):
        frame = frame.f_back
    return _is_users(frame)


def _is_users_holder(x: ModuleType | type) -> bool:
    module = x if isinstance(x, ModuleType) else sys.modules.get(x.__module__)
    file = getattr(module, "__file__", None)
    return is_users_file(file) if file else getattr(module, "__name__", "__main__") == "__main__"
