"""Notices a change to an object that a branch can't put back, such as an iterator, a buffer or a class."""

import gc
import io
import operator
import pickle
import warnings
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, GeneratorType
from typing import Any

import numpy as np

from asyncflow.frontend.nests import is_pandas
from asyncflow.frontend.outside.states import is_random, is_stateless

ATOMS = {bool, int, float, complex, str, bytes, type(None)}
# How the standard library's native objects tell what they hold.
_QUESTIONS = ("digest", "getvalue", "qsize")
_OF_ARRAY_LIKES = ("__array__", "__setitem__")


def is_local_class(x: Any) -> bool:
    return issubclass(type(x), type) and "<locals>" in x.__qualname__


def is_drawn_from(x: Any) -> bool:
    """Whether mere use changes it, or it is memory; so that it is watched even if it is from outside."""
    is_native_iterator = issubclass(type(x), Iterator) and not type(x).__dictoffset__
    return is_native_iterator or _is_generator(x) or issubclass(type(x), np.ndarray | bytearray)


def is_array_like(x: Any) -> bool:
    """Such as a DataFrame or a tensor, whose elements aren't among its attributes."""
    return not issubclass(type(x), np.ndarray) and all(hasattr(type(x), name) for name in _OF_ARRAY_LIKES)


def _elements(x: Any) -> list[Any]:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        arrays = map(np.asarray, [x, *(x.axes if is_pandas(x) else ())])
        return [hash(repr(each.tolist()) if each.dtype.hasobject else each.tobytes()) for each in arrays]
    return []


def may_change(x: Any) -> bool:
    return is_local_class(x) or issubclass(type(x), io.StringIO | io.BytesIO) or not is_stateless(x)


def _is_generator(x: Any) -> bool:
    return is_random(x) and not callable(x)


def held_inside(x: Any) -> list[Any]:
    attributes = list(getattr(x, "__dict__", {}).values())  # First, as Python may make that dict only now.
    return attributes if issubclass(type(x), type | list | dict | set) else attributes + gc.get_referents(x)


def hidden_state(x: Any) -> list[Any]:
    """Something that differs once the object has changed."""
    if _is_generator(x):
        return [pickle.dumps(x)]
    if issubclass(type(x), np.ndarray):
        return [x.flags.writeable and hash(np.ndarray.tobytes(x))]
    if is_array_like(x):
        return _elements(x)
    state = [each if type(each) in ATOMS else id(each) for each in held_inside(x)]
    if type(x) is GeneratorType:
        return [*state, x.gi_frame and x.gi_frame.f_lasti]
    # Python's methods may be the user's, and keep their state in attributes anyway.
    if any(type(member) is FunctionType for member in vars(type(x)).values()) or issubclass(type(x), type):
        return state
    questions: list[Any] = [_buffer, _position, *map(operator.methodcaller, _QUESTIONS)]
    for ask in questions:
        with (
            suppress(TypeError, AttributeError, ValueError, BufferError),
            warnings.catch_warnings(action="ignore"),
        ):
            state.append(ask(x))
    return state


def _buffer(x: Any) -> int:
    with memoryview(x) as memory:
        return hash(memory.tobytes())


def _position(x: Any, depth: int = 0) -> list[Any]:
    """The numbers from which `pickle` would rebuild an iterator."""
    if not issubclass(type(x), Iterator) or depth > 1:
        return [x] if type(x) is int else []
    found = [operator.length_hint(x, -1), getattr(x, "iterindex", None)]
    with suppress(TypeError):
        parts: Any = x.__reduce__()
        found += [
            _position(each, depth + 1) for part in parts for each in (part if type(part) is tuple else [part])
        ]
    return found
