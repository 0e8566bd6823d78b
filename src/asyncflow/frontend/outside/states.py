"""Notes the whole state of an object that goes to code whose reads can't be watched, such as a library's."""

import datetime
import enum
import functools
import gc
import io
import logging
import math
import numbers
import os
import random
import re
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.reads import Reads, Snapshot
from asyncflow.frontend.trace.locations import is_users_file

CACHED_FUNCTION: Any = type(functools.cache(len))
# A framework's object, such as pytest's configuration, can lead to the whole heap.
MAX_OBJECTS = 20_000
# These have no state that a result could depend on, or it is watched in another way.
_STATELESS = (
    type(None), int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc, enum.Enum, type, ModuleType,
    CodeType, FrameType, weakref.ref, logging.Filterer, logging.LoggerAdapter, io.IOBase, type(os.environ),
    np.lib.npyio.NpzFile, os.PathLike, CACHED_FUNCTION, numbers.Number, re.Pattern, range, slice,
    datetime.date, datetime.timedelta, type(...), type(threading.Lock()), type(threading.RLock()),
)  # fmt: skip
# These packages' native objects show all that they hold, or never change.
_TRANSPARENT = {
    "builtins", "types", "collections", "functools", "operator", "array", "datetime", "zoneinfo", "re",
    "_struct", "_thread", "numpy",
}  # fmt: skip
IS_HEAP_TYPE = 1 << 9
# Cython's and nanobind's, which have no class that can be imported.
_NATIVE_FUNCTIONS = {"cython_function_or_method", "fused_cython_function", "nb_func", "nb_bound_method"}


def _module_of(x: Any) -> str:
    return str(type(x).__module__)  # Cython's own classes have a descriptor there.


def is_random(x: Any) -> bool:
    return issubclass(type(x), random.Random) or _module_of(x).startswith("numpy.random")


def is_native_function(x: Any) -> bool:
    return type(x) is BuiltinFunctionType or type(x).__name__ in _NATIVE_FUNCTIONS


def is_stateless(x: Any) -> bool:
    return issubclass(type(x), _STATELESS) or _module_of(x).startswith(("asyncflow.", "typing"))


def note_state(
    noted: Reads,
    objects: Iterable[Any],
    most_objects: float = math.inf,
    follows: Callable[[Any], bool] = lambda _: True,
) -> None:
    waiting = list(objects)
    while waiting and len(noted.walked) <= most_objects:
        x = waiting.pop()
        # A member of an enum may hold a list, and a record is a view of its array.
        holds_more = issubclass(type(x), enum.Enum | np.void) or reads.has_attributes(x)
        if (holds_more or not is_stateless(x)) and id(x) not in noted.walked and follows(x):
            noted.pinned.add(id(x))
            noted.walked[id(x)] = x
            waiting += _note_own_state(noted, x)


def hides_state(x: Any) -> bool:
    """Whether it is an extension's object, or a pointer to one, whose own memory `note_state` can't see."""
    package = _module_of(x).partition(".")[0]
    if package == "ctypes":
        return True
    native = next(kind for kind in type(x).__mro__ if is_native(kind))
    shows_it = hasattr(type(x), "__array__") or _is_hash(x)
    return not (shows_it or str(native.__module__).partition(".")[0] in _TRANSPARENT)


def _is_hash(x: Any) -> bool:
    return hasattr(type(x), "hexdigest") and _module_of(x) in sys.stdlib_module_names


def _digest(owner: Any, _: None) -> Any:
    return owner.digest() if owner.digest_size else owner.digest(32)  # SHAKE has no size of its own.


def _arrow_buffers(data: Any, _: None) -> Snapshot:
    """They may share a NumPy array's memory. Converting a column of text to compare it would take seconds."""
    arrays = (
        array for column in getattr(data, "columns", [data]) for array in getattr(column, "chunks", [column])
    )
    return Snapshot(bytes(buffer) for array in arrays for buffer in array.buffers() if buffer is not None)


def _settings(context: Any, _: None) -> Snapshot:
    """Without the flags, which arithmetic sets."""
    return Snapshot(getattr(context, name, None) for name in ("prec", "rounding", "Emin", "Emax", "clamp"))


def is_native(kind: type) -> bool:
    """A class that Python code defines has a size that its base and its slots account for."""
    if kind.__base__ is None or not kind.__flags__ & IS_HEAP_TYPE:
        return True
    slots = sum(type(member) is MemberDescriptorType for member in vars(kind).values())
    extras = {"__dict__", "__weakref__"} & vars(kind).keys()
    return kind.__basicsize__ - kind.__base__.__basicsize__ > struct.calcsize("P") * (slots + len(extras))


def _referents(owner: Any, _: None) -> Snapshot:
    return Snapshot(gc.get_referents(owner))


def _exported(owner: Any, _: None) -> Any:
    return reads.contents(np.asarray(owner), None)


def _note_own_state(noted: Reads, x: Any) -> Iterator[Any]:
    """Yields what `x` holds."""
    if isinstance(x, np.ndarray):
        noted.note_array(x)
    elif isinstance(x, np.void):
        noted.note(reads.called, x, x.tobytes, x.tobytes())
    elif isinstance(x, enum.Enum):
        yield x.value
        for name in [name for name in vars(x) if not name.startswith("_")]:
            yield noted.note(reads.attribute, x, name, getattr(x, name)).value
    elif reads.has_attributes(x):
        yield from noted.note_whole(reads.attributes, x)
    elif isinstance(x, FunctionType):
        for cell in (x.__closure__ or ()) if is_users_file(x.__code__.co_filename) else ():
            with suppress(ValueError):  # It is empty.
                yield noted.note(reads.attribute, cell, "cell_contents", cell.cell_contents).value
    elif isinstance(x, MethodType | BuiltinFunctionType | MethodWrapperType):
        yield from (x.__self__, getattr(x, "__func__", None))
    elif isinstance(x, dict):
        noted.note_whole(reads.members, x)
        yield from noted.note_whole(reads.dict_values, x)
    elif isinstance(x, tuple | frozenset):
        yield from x
    elif isinstance(x, list | set | deque):
        yield from noted.note_whole(reads.members, x)
    elif _is_hash(x):
        noted.note_whole(_digest, x)
    elif _module_of(x) == "pyarrow.lib" and hasattr(type(x), "__array__") and hasattr(x, "nbytes"):
        noted.note_whole(_arrow_buffers, x)
    elif _module_of(x) == "decimal":
        noted.note_whole(_settings, x)
    elif _module_of(x).startswith("pandas") and hasattr(x, "equals"):
        # Its insides change whenever a view of it is taken.
        noted.note(reads.called, x, functools.partial(x.equals, x.copy()), True)
    else:
        if hasattr(type(x), "__array__") or _has_buffer(x):
            with suppress(Exception):  # It may be on a device, or ragged.
                noted.note_whole(_exported, x)
        getattr(x, "__dict__", None)  # Python may make it only now, which changes the referents.
        yield from noted.note_whole(_referents, x)


def _has_buffer(x: Any) -> bool:
    try:
        return not memoryview(x).readonly
    except (TypeError, ValueError):
        return False
