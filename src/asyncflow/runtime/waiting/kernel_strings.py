"""The strings that a kernel gets: `str` under `text=True`, and otherwise bytes that don't mislead.

`b"a" == "a"` is quietly False, so a kernel that passed its unit test on `str` would give other answers in a
function. These bytes equal the text that they spell. Python hashes ASCII text and its bytes alike, so sets
and dicts find those too. Other text can't share a hash with its bytes, so hashing it is refused if the
kernel holds that text as `str`.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import islice
from traceback import walk_stack
from types import FrameType
from typing import Any, ClassVar

import numpy as np

from asyncflow.ir import Array
from asyncflow.runtime.waiting.held_texts import texts_held

REMEDY = "A kernel gets strings as bytes. For str, declare it with @af.op(text=True)"
# How many attributes or items deep a table is looked for, as in `self.words["stop"]`.
_MAX_DEPTH = 3
# Each lookup searches these many of a container's items for tables.
_MAX_ITEMS = 16
_PANDAS_LOOKUPS = frozenset(["pandas.core", "pandas.core.indexes", "pandas.core.reshape"])


class MixedStrings(Exception):
    """Not a TypeError, which libraries take to mean that a key can't be hashed."""


class KernelBytes(bytes):
    __slots__ = ()
    # Each kernel has a subclass. Its texts are searched for once, as that may take long.
    kernel: ClassVar[Any]
    texts: ClassVar[set[bytes] | None] = None

    def __eq__(self, other: object) -> Any:
        return _text(self) == other if isinstance(other, str) else bytes.__eq__(self, other)

    def __ne__(self, other: object) -> Any:
        return _text(self) != other if isinstance(other, str) else bytes.__ne__(self, other)

    def __hash__(self) -> int:
        frame = sys._getframe(1)
        if frame.f_globals.get("__package__") in _PANDAS_LOOKUPS and _seeks_in_text(frame):
            if frame.f_code.co_name == "isin":  # It would swallow the error, and it does compare values.
                return hash(_text(self))
            raise MixedStrings(f"it has pandas look for bytes among str. {REMEDY}")
        if not self.isascii() and (bytes(self) in self._texts(frame) or _is_text_key(_text(self), frame)):
            raise MixedStrings(
                f"it holds this text as str, which a set or dict can't match with bytes. {REMEDY}"
            )
        return bytes.__hash__(self)

    @classmethod
    def _texts(cls, frame: FrameType) -> set[bytes]:
        if cls.texts is None:
            # Its frame has the value that it `needs`.
            code = getattr(cls.kernel, "__code__", None)
            own = (each.f_locals.values() for each, _ in walk_stack(frame) if each.f_code is code)
            cls.texts = texts_held(cls.kernel, next(own, ()))
        return cls.texts

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (bytes(self),)


def _keeping_kind(method: Callable[..., Any]) -> Callable[..., Any]:
    def derived(self: KernelBytes, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if isinstance(result, list | tuple):
            return type(result)(map(type(self), result))
        return type(self)(result) if type(result) is bytes else result

    return derived


_DERIVING = """__getitem__ capitalize lower lstrip partition removeprefix removesuffix replace rpartition
    rsplit rstrip split splitlines strip swapcase title upper zfill"""
for _method in _DERIVING.split():
    setattr(KernelBytes, _method, _keeping_kind(getattr(bytes, _method)))


def converter(kernel: Callable[..., Any], as_text: bool) -> Callable[[Array], Array]:
    members = {"__slots__": (), "kernel": staticmethod(kernel)}
    convert = _text if as_text else type(KernelBytes.__name__, (KernelBytes,), members)
    return lambda strings: np.fromiter(map(convert, strings.flat), object, strings.size).reshape(
        strings.shape
    )


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def _is_text_key(text: str, frame: FrameType) -> bool:
    """Whether the code that is running names a table with this key, and never decodes anything.

    This finds a table that has been loaded, or has grown, since the kernel's texts were searched for.
    """
    names = frame.f_code.co_names
    if "decode" in names or "str" in names:
        return False
    named = [*frame.f_code.co_consts, *frame.f_locals.values(), *map(frame.f_globals.get, names)]
    return any(text in table for table in _tables(named, names, _MAX_DEPTH))


def _tables(values: list[Any], names: tuple[str, ...], depth: int) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | set | frozenset):
            yield value
        if not depth:
            continue
        if isinstance(value, dict | list | tuple):
            items = [*islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)]
            yield from _tables([x for x in items if isinstance(x, dict | set | frozenset)], names, depth - 1)
        elif attributes := getattr(value, "__dict__", None):
            yield from _tables([*map(attributes.get, names)], names, depth - 1)


def _seeks_in_text(frame: FrameType) -> bool:
    """pandas compares types first, so it misses ASCII too. These are its names for what it searches."""
    kinds = np.ndarray, sys.modules["pandas"].Index
    tables = (frame.f_locals.get(name) for name in ("self", "values", "lk", "rk"))
    return any(isinstance(x, kinds) and x.ndim == 1 and len(x) and isinstance(x[0], str) for x in tables)
