"""The values that one run of a function read from outside, each with the way to read it again."""

import datetime
import math
import mmap
import numbers
import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from types import BuiltinFunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np

from asyncflow.ir import Array, Value

# Names a place across runs, by how it was reached: a root's id, then keys.
Path: TypeAlias = tuple[Hashable, ...]
# (owner, key) -> the value now.
Fetch: TypeAlias = Callable[[Any, Any], Any]

MISSING = object()
# Up to this size, comparing an array's bytes on each call costs less than passing it as an argument.
MAX_COMPARED_BYTES = 16 * 1024
# A longer container is compared in one sweep, so its items can't become run-time values.
MAX_SEPARATE_ITEMS = 64

_VALUES = (
    numbers.Number,
    str,
    bytes,
    range,
    np.dtype,
    datetime.date,
    PurePath,
    MethodType,
    BuiltinFunctionType,
)


class Snapshot(tuple[Any, ...]):
    """What a container held. Unlike a tuple that was itself read, it is compared item by item."""


def item(owner: Any, key: Any) -> Any:
    # Not `owner[key]`, which would add to a defaultdict.
    return dict.get(owner, key, MISSING) if isinstance(owner, dict) else owner[key]


def attribute(owner: Any, name: str) -> Any:
    return getattr(owner, name, MISSING)


def method(owner: Any, name: str) -> Any:
    return getattr(owner, name).__func__


def length(owner: Any, _: None) -> int:
    return len(owner)


def members(owner: Any, _: None) -> Snapshot:
    """A dict's keys, or another container's items."""
    return Snapshot(owner)


def dict_values(owner: Any, _: None) -> Snapshot:
    return Snapshot(dict.values(owner))


def has_attributes(x: Any) -> bool:
    """Whether it is a number or text of a subclass that lets it hold more than its value."""
    is_value = issubclass(type(x), int | float | complex | str | bytes | np.generic)
    return is_value and bool(type(x).__dictoffset__ or getattr(x, "__slots__", ()))


def attributes(owner: Any, _: None = None) -> Snapshot:
    """Names alternate with values."""
    state: Any = object.__getstate__(owner)
    parts = state if type(state) is tuple else [state]  # With slots, it is a pair of dicts.
    return Snapshot(each for part in parts if part for pair in part.items() for each in pair)


def called(_: Any, function: Callable[[], Any]) -> Any:
    return function()


def static_argument(statics: Any, name: str) -> Any:
    return statics[name]


def array_type(array: Array, _: None) -> Snapshot:
    return Snapshot((array.shape, array.dtype))


def contents(array: Array, _: None) -> Any:
    return Snapshot(array.ravel().tolist()) if array.dtype.hasobject else array.tobytes()


def _memory(array: Any) -> Any:
    while isinstance(array, np.ndarray) and array.base is not None:
        array = array.base
    return array


def mutable(array: Array, _: None = None) -> bool:
    """Whether the memory can be written, through this array or one that it is a view of, or its file."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        if owner.flags.writeable:
            return True
        owner = owner.base
    if owner is None:
        return False
    try:
        with memoryview(owner) as memory:
            return not memory.readonly or isinstance(memory.obj, mmap.mmap)
    except TypeError:
        return True


def same(now: Any, before: Any) -> bool:
    """Whether a function would do the same with either. Objects with state are the same only if identical."""
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is Snapshot or type(now) is tuple:
        return len(now) == len(before) and (
            all(map(operator.is_, now, before))
            or (all(map(same, now, before)) and (type(now) is Snapshot or _is_flat(now)))
        )
    if type(now) is float:
        return math.copysign(1, now) == math.copysign(1, before) and (now == before or now != now != before)
    if has_attributes(now) and not same(attributes(now), attributes(before)):
        return False
    if isinstance(now, np.generic | complex):
        return repr(now) == repr(before)
    return isinstance(now, _VALUES) and bool(now == before) and _zone(now) == _zone(before)


def _is_flat(items: tuple[Any, ...]) -> bool:
    return all(isinstance(each, (*_VALUES, float)) for each in items)


def _zone(value: Any) -> Any:
    return getattr(value, "tzinfo", None)


@dataclass(eq=False, slots=True)
class Read:
    fetch: Fetch
    owner: Any
    key: Any
    value: Any
    path: Path


@dataclass(eq=False, slots=True)
class Input:
    """A number or an array from outside that each call passes to the graph."""

    parameter: Value
    path: Path
    # The read of a number, or the array itself.
    source: Any
    # An array in Fortran order is passed as its transpose, which needs no copy.
    transposed: bool = False


@dataclass(frozen=True)
class Treatment:
    """How a run treats each place."""

    # Places that have changed between calls.
    volatile: frozenset[Path] = frozenset()
    # Places whose values Python needs, so that they can't be inputs.
    needed: frozenset[Path] = frozenset()
    # If given, exactly these are inputs.
    inputs: frozenset[Path] | None = None
    # State that the function itself changes on every run.
    carried: frozenset[Path] = frozenset()
    # Not for a function on a device, which would be sent them on each call, nor for one that narrows them.
    passes_large_arrays: bool = True


@dataclass
class Reads:
    treatment: Treatment = field(default_factory=Treatment)
    all: list[Read] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    # The places that could be inputs, with what folding each would cost a call.
    candidates: dict[Path, float] = field(default_factory=dict)
    # By id: objects whose every use is among the reads, so that another may take their place; and those
    # that went to code which can't be watched.
    replaceable: set[int] = field(default_factory=set)
    pinned: set[int] = field(default_factory=set)
    # The objects whose whole state has been noted.
    walked: dict[int, Any] = field(default_factory=dict)
    _paths: dict[int, Path] = field(default_factory=dict)
    _places: dict[Hashable, Read] = field(default_factory=dict)

    def path_of(self, owner: Any) -> Path:
        return self._paths.get(id(owner)) or (id(owner),)

    def place(self, owner: Any, key: Any) -> Path:
        return (*self.path_of(owner), key)

    def has(self, fetch: Fetch, owner: Any, key: Any) -> bool:
        return (fetch, id(owner), key) in self._places

    def note(self, fetch: Fetch, owner: Any, key: Any, value: Any, path: Path | None = None) -> Read:
        """Only the first read of a place counts: later ones may see the function's own writes."""
        read = self._places.get((fetch, id(owner), key))
        if read is None:
            read = Read(fetch, owner, key, value, path or self.place(owner, key))
            self._places[fetch, id(owner), key] = read
            self.all.append(read)
            self._paths.setdefault(id(value), read.path)
        return read

    def note_whole(self, fetch: Fetch, owner: Any) -> Any:
        """Notes something about `owner` as a whole, such as its length, and returns that."""
        return self.note(fetch, owner, None, fetch(owner, None), self.path_of(owner)).value

    def note_array(self, array: Array) -> Any:
        """Notes an array that is folded into the graph. Returns its bytes, if they are compared."""
        self.note_whole(array_type, array)
        if type(_memory(array)) is bytes:
            return None
        if array.nbytes <= MAX_COMPARED_BYTES or mutable(array):
            return self.note_whole(contents, array)
        self.pinned.add(id(array))
        self.note_whole(mutable, array)
        return None

    @contextmanager
    def folding_arrays(self) -> Iterator[None]:
        """Large arrays that are first read inside this block are constants."""
        passes = self.treatment.passes_large_arrays
        self.treatment = replace(self.treatment, passes_large_arrays=False)
        try:
            yield
        finally:
            self.treatment = replace(self.treatment, passes_large_arrays=passes)

    def is_input(self, path: Path, size: int = 0) -> bool:
        """Whether a number, or a writeable array of `size` bytes, is passed on each call and not folded."""
        treatment = self.treatment
        if path not in treatment.volatile and size <= MAX_COMPARED_BYTES:
            return False
        self.candidates[path] = math.inf if path in treatment.volatile else size
        return path not in treatment.needed if treatment.inputs is None else path in treatment.inputs

    def changed(self, statics: Any = None) -> Iterator[Read]:
        """The reads that would now give something else, also below an object that has been replaced."""
        successors: dict[int, Any] = {}
        for read in self.all:
            owner = successors.get(id(read.owner), read.owner)
            try:
                now = read.fetch(statics if statics and read.fetch is static_argument else owner, read.key)
            except Exception:
                now = MISSING
            if not same(now, read.value):
                if type(now) is type(read.value):
                    successors[id(read.value)] = now
                yield read
