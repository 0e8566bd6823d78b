"""The stand-in for an array while a function is traced.

A tracer is mutable, as an array is: an in-place update points it at a new value of the graph. A *known*
tracer holds a real array instead, and NumPy itself computes with it until it meets a traced value.
"""

from __future__ import annotations

import enum
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from types import FrameType
from typing import Any, NamedTuple, Protocol

import numpy as np

from asyncflow.errors import TraceError
from asyncflow.frontend.trace.forwarding import METHODS, Forwarding
from asyncflow.frontend.trace.locations import (
    CLASS_OF,
    REBOUND,
    MissingAttribute,
    NeedsConversion,
    NeedsLooks,
    Unhashable,
    trace_error,
)
from asyncflow.frontend.trace.texts import described
from asyncflow.ir import STRING, Array, DType, Size, TensorType, Type, Value
from asyncflow.ir.dtypes import as_array, as_dtype
from asyncflow.ops.builder import Builder
from asyncflow.ops.registry import RECORDER, constant_value

_NO_VALUE = "has no value until the function runs"
_STATIC = "If it comes from an argument that is an option, name that in @af.function(static=...)"
_UNCONVERTED = (
    "Control flow is converted only in your own functions, and only if their source file is unchanged"
)


class Layout(enum.IntEnum):
    """How NumPy would have laid an array out, which decides whether reshaping it gives a view."""

    CONTIGUOUS = 0
    STRIDED = 1  # In C order, with gaps.
    UNKNOWN = 2


class Home(Protocol):
    """What a tracer needs of the `Tracing` that it belongs to."""

    builder: Builder
    finished: bool
    depth: int
    asked: set[str]
    mixed: set[type]

    def active(self) -> AbstractContextManager[Home]: ...
    def value_of(self, operand: Any) -> Value: ...
    def known_value(self, array: Array) -> Value: ...
    def size(self, size: Size) -> int | Tracer: ...
    def follows_from_sizes(self, value: Value) -> bool: ...
    def text_class(self, known: type | None) -> type: ...


class Alias(NamedTuple):
    """What makes a tracer a view. `root` owns the memory."""

    parent: Tracer
    root: Tracer
    # parent -> view
    read: Callable[[Any], Any]
    # (parent, the view's new contents) -> the parent's new contents; or why the view is read-only.
    write: Callable[[Any, Any], Any] | str
    # Where the view was taken, if that may be inside a branch or loop that its root is outside of.
    origin: Home | None = None


def _asks_for_kinds(frame: FrameType) -> bool:
    names = frame.f_code.co_names
    return bool(frame.f_globals.get(REBOUND)) and not {"kind", "char", "issubdtype"}.isdisjoint(names)


def _needs_value(
    convert: Callable[..., Any], problem: str, kind: type[TraceError] = NeedsConversion
) -> Callable[..., Any]:
    def method(self: Tracer, *args: Any, **kwargs: Any) -> Any:
        if self.known is None:
            raise trace_error(f"{self!r} {_NO_VALUE}, {problem}", kind)
        return convert(self.known, *args, **kwargs)

    return method


def _conversion(convert: type, dtype: str) -> Callable[..., Any]:
    return _needs_value(
        convert,
        f"so it can't become a real {convert.__name__} for this code. Keep it an array: use "
        f".astype({dtype}) and NumPy's functions. {_STATIC}",
    )


class Tracer(Forwarding):
    """A value in the graph being traced. A `weak` one stands for a Python number."""

    array: Array | None = None
    alias: Alias | None = None
    layout = Layout.CONTIGUOUS
    # Without axes, a tracer is an immutable scalar unless this is set.
    is_array = False
    # The class of what it stands for, where its dtype doesn't tell.
    stands_for: type | None = None
    # Of a pandas object or a matrix; see `frontend/labelled`.
    labels: Any = None
    # Of an outside array that each call passes in: gives its contents as a constant instead.
    fold: Callable[[], Any] | None = None
    # Of a loop's index that starts small, so that its small steps can't overflow.
    is_index = False
    # Names the last write to a root. A view has the one after which it last read its parent.
    version = 0
    # Of a root: why it can't be written; why it can't be read; the roots that may share its memory.
    refusal: str | None = None
    spoiled: str | None = None
    rivals: Sequence[Tracer] = ()
    # Of a root that is an argument, its number; of one that may be an argument, a traced number or -1.
    which_argument: Any = None
    # Of a root: those that have been written since, and are this very array if their numbers are the same.
    behind: tuple[Tracer, ...] = ()
    # Of a root: whether a view of it would have been a copy, had its elements not been in C order.
    is_taken_as_contiguous = False
    # Of a root: what keeps its memory, weakly, by where that was made and its id.
    keepers: Mapping[tuple[Any, int], Any] = {}
    # Of a root: the array whose memory it has, if an object may have that too; and where it took it.
    borrowed: tuple[Array, Any] | None = None

    def __init__(self, tracing: Home, value: Value | None, weak: bool = False) -> None:
        self.home = tracing
        self.held = value
        self.weak = weak

    @property
    def root(self) -> Tracer:
        return self if self.alias is None else self.alias.root

    @property
    def known(self) -> Array | None:
        """The contents, if nothing traced has gone into them."""
        if self.array is None:
            return None
        root = self.root
        return self.array if root.held is None and root.spoiled is None else None

    @property
    def tracing(self) -> Home:
        if self.root.behind:
            METHODS["<catch up>"](self.root)
        if self.array is None:
            if self.alias is not None and self.version != self.alias.root.version:
                self._read_again(self.alias)
            return self.home
        return self.root.home if self.known is None else RECORDER.get() or self.home  # type: ignore[return-value]

    @property
    def value(self) -> Value:
        root = self.root
        if root.spoiled is not None:
            raise trace_error(root.spoiled, NeedsLooks)
        if root.behind:
            METHODS["<catch up>"](root)
        if self.held is not None and self.version == root.version:
            return self.held
        if self.known is not None:
            return self.tracing.known_value(self.known)
        assert self.alias is not None
        return self._read_again(self.alias)

    def _read_again(self, alias: Alias) -> Value:
        # Not in the trace in progress, which may be a branch that this view outlives.
        home = max(alias.origin or alias.root.home, alias.root.home, key=lambda each: each.depth)
        with home.active():
            self.held = home.value_of(alias.read(snapshot(alias.parent)))
        self.home, self.version = home, alias.root.version
        return self.held

    @property
    def type(self) -> Type:
        if self.array is not None:
            return TensorType(self.array.shape, as_dtype(self.array.dtype))
        return self.value.type

    @property
    def dtype(self) -> DType:
        if self.array is not None:
            return np.dtype(self.array.dtype)
        dtype: DType = self.value.dtype
        # Code that sorts dtypes into kinds must find strings among the strings.
        if dtype is STRING and _asks_for_kinds(sys._getframe(1)):
            kind = self.tracing.text_class(self.stands_for)
            dtype = np.dtype(kind) if issubclass(kind, np.generic) else dtype
        return dtype

    @property
    def ndim(self) -> int:
        if self.array is not None:
            return self.array.ndim
        if not self.value.ranked:
            raise trace_error("the rank of this value is unknown; give its input a shape")
        return self.value.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints where the sizes are static, and traced numbers elsewhere."""
        if self.array is not None:
            return tuple(self.array.shape)
        return tuple(self.home.size(self.value.shape[axis]) for axis in range(self.ndim))

    @property
    def size(self) -> Any:
        return reduce(operator.mul, self.shape or (1,))

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`match` and `singledispatchmethod` go by this, so they are told what it stands for."""
        caller = sys._getframe(1)
        scope = caller.f_globals
        if REBOUND in scope and "__class__" in caller.f_code.co_names:
            return scope["__builtins__"][CLASS_OF](self)
        return python_class(self) if REBOUND in scope or scope.get("__name__") == "functools" else Tracer

    def _reassign(self, value: Any) -> None:
        raise trace_error("a traced array keeps its shape and dtype. Use `x = x.reshape(...)` or .view(...)")

    shape, dtype = shape.setter(_reassign), dtype.setter(_reassign)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return METHODS[name].__get__(self)
        if not name.startswith("_") and self.dtype.hasobject and hasattr(str, name):
            raise trace_error(f"a traced string has no .{name}; use np.strings", MissingAttribute)
        if name.startswith("_") or not (hasattr(np.ndarray, name) or has_attribute(self, name)):
            raise AttributeError(f"a traced array has no attribute '{name}'")
        if self.known is not None:
            return getattr(self.__array__() if name in ("data", "ctypes") else self.known, name)
        raise trace_error(f".{name} can't be traced; do that step in an @af.op", MissingAttribute)

    def __repr__(self) -> str:
        return described(self.type, sys._getframe(1), self) if self.known is None else repr(self.known)

    def __str__(self) -> str:
        return described(self.type, sys._getframe(1), self) if self.known is None else str(self.known)

    def __format__(self, format_spec: str) -> str:
        if self.known is not None:
            return format(self.known, format_spec)
        return described(self.type, sys._getframe(1), self, format_spec)

    def __len__(self) -> int:
        if not self.ndim and self.dtype.hasobject and not self.is_array:
            raise trace_error("Python can't count or go through a traced string's characters; use np.strings")
        if not self.ndim:
            raise TypeError("len() of unsized object")
        if isinstance(self.shape[0], Tracer):
            raise trace_error(
                f"the length of {self!r} isn't known until the function runs, and Python needs it here. "
                f"Go through it with `for`, or use NumPy's functions. {_UNCONVERTED}",
                NeedsConversion,
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __hash__(self) -> int:
        raise trace_error(
            f"{self!r} can't be a key of a dict or in a set. Use af.Table. {_STATIC}", Unhashable
        )

    def __bool__(self) -> bool:
        answer: bool | None = METHODS["<decide>"](self) if self.known is None else bool(self.known)
        if answer is None:
            raise trace_error(
                f"{self!r} {_NO_VALUE}, so it can't be tested here, as in a generator. "
                f"Use `if`, np.where, np.sort or af.cond. {_UNCONVERTED}. {_STATIC}",
                NeedsConversion,
            )
        return answer

    def __copy__(self, memo: Any = None) -> Any:
        return self if self.weak else self.copy("K")

    __deepcopy__ = __copy__
    __index__ = _needs_value(
        np.ndarray.__index__,
        f"but a real int is needed here. Index an array, or loop with `for`. {_UNCONVERTED}. {_STATIC}",
    )
    _as_copy = _needs_value(
        np.array,
        "but it has reached NumPy code that the tracer can't see into. If it indexes an array or is stored "
        "in one, wrap that array in af.constant(...). If it is passed to a library, call that in an @af.op. "
        "If this is a method of an enum, make it a plain function",
        TraceError,
    )
    __int__, __float__ = _conversion(int, "int"), _conversion(float, "float")
    __complex__ = _conversion(complex, "complex")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = self.known
        if array is None or copy or (dtype is not None and dtype != array.dtype):
            return self._as_copy(dtype)
        return METHODS["<lend>"](self, array)


def python_class(x: Tracer) -> type:
    """The class of what a tracer stands for."""
    if x.labels is None and (x.array is not None or x.is_array or rank_of(x) != 0):
        return np.ndarray
    if x.labels is None and x.dtype.hasobject:
        return x.tracing.text_class(x.stands_for)
    return x.stands_for or (type(x.dtype.type(0).item()) if x.weak else x.dtype.type)


def has_attribute(x: Tracer, name: str) -> bool:
    kind = python_class(x)
    if x.labels is None and kind.__dictoffset__ and not hasattr(kind, name):
        raise trace_error(
            f"a traced {kind.__name__} has only its value, and no .{name}. Pass that as another argument, "
            "or name this one in @af.function(static=...)"
        )
    return hasattr(kind, name)


def possible_classes(x: Tracer) -> set[type]:
    """Once control flow has made one scalar of numbers of several classes, a later scalar may be any."""
    own = python_class(x)
    if own is np.ndarray or x.labels is not None or x.dtype.hasobject or not x.home.mixed:
        return {own}
    return {own} if x.home.depth == 0 and x.held in x.home.builder.parameters else {own, *x.home.mixed}


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, which takes on the dtype of the arrays that it meets."""
    return x.weak if isinstance(x, Tracer) else type(x) in (bool, int, float, complex)


def is_size(x: Any) -> bool:
    """Whether `x` is traced, but follows from the sizes of arrays alone."""
    return isinstance(x, Tracer) and x.array is None and x.value.sizes is not None


def weakened(x: Any) -> Any:
    """A scalar as a Python number, traced or not."""
    return Tracer(x.tracing, x.value, weak=True) if isinstance(x, Tracer) else x.item()


def snapshot(x: Any) -> Any:
    """What `x` holds now, in a form that later writes to `x` don't change."""
    if not isinstance(x, Tracer):
        return x
    return Tracer(x.tracing, x.value, x.weak) if x.known is None else x.known.copy()


def holds_tracer(x: Any) -> bool:
    return isinstance(x, Tracer) or (isinstance(x, list | tuple) and any(map(holds_tracer, x)))


def as_operand(x: Any) -> Any:
    """A tracer as it is, and anything else as an array."""
    if isinstance(x, Tracer):
        return x
    if isinstance(x, np.ndarray) and type(x).__name__ in ("MaskedArray", "matrix"):
        raise trace_error(
            f"a {type(x).__name__} can't be traced, as its arithmetic isn't an array's. "
            "Use np.asarray(...) of it, and np.where for a mask"
        )
    return METHODS["<nested>"](x) if holds_tracer(x) else as_array(x)


def type_of(x: Any) -> Type:
    """The type of a tracer, an array or a number. Its sizes are ints and `Dim`s."""
    return x.type if isinstance(x, Tracer) else constant_value(x).type


def rank_of(x: Any) -> int | None:
    """`x.ndim`, or None if that is unknown or `x` is no array."""
    type = type_of(x)
    return len(type.shape) if isinstance(type, TensorType) and type.shape is not None else None
