"""What traced code sees of Python's built-in functions."""

import builtins
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from types import MemberDescriptorType, UnionType
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.calls import call
from asyncflow.frontend.numpy.dispatch import (
    as_python_int,
    astype,
    check_digits_kept,
    is_too_long,
    promoted,
    result_type,
)
from asyncflow.frontend.outside import reads
from asyncflow.frontend.outside.unknown import Unknown
from asyncflow.frontend.rebinding import proxies, rules
from asyncflow.frontend.rebinding.session import (
    class_of,
    is_traced,
    note_class,
    original,
    originals,
    unknown_class,
)
from asyncflow.frontend.trace.aliasing import is_scalar
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.recording import FIELDS, current_tracing
from asyncflow.frontend.trace.tracer import Tracer, has_attribute, is_weak, possible_classes, weakened
from asyncflow.frontend.varying.choices import UNBOUND, Choice
from asyncflow.frontend.varying.lists import TracedList
from asyncflow.frontend.varying.ranges import TracedRange
from asyncflow.frontend.varying.reading import as_traced
from asyncflow.frontend.varying.sets import TracedSet
from asyncflow.ir import Leaf


def _classes(classes: Any) -> Any:
    if isinstance(classes, UnionType):
        classes = classes.__args__
    return tuple(map(_classes, classes)) if isinstance(classes, tuple) else original(classes)


def _isinstance(x: Any, classes: Any, /) -> bool:
    if type(x) is Unknown:
        return bool(x)
    if isinstance(x, Tracer):
        answer, *others = {issubclass(kind, _classes(classes)) for kind in possible_classes(x)}
        if others:
            raise unknown_class()
        return answer
    if isinstance(x, TracedRange | TracedList | TracedSet):
        return issubclass(class_of(x), _classes(classes))
    note_class(x)
    return isinstance(original(x), _classes(classes))


def _hasattr(x: Any, name: str, /) -> Any:
    if isinstance(x, Tracer):
        return has_attribute(x, name)
    _note_fields(x)
    value = getattr(x, name, UNBOUND)
    return value.is_assigned() if _may_be_absent(x, name, value) else value is not UNBOUND


def _note_fields(x: Any) -> None:
    """A saved function otherwise takes a plain tuple for a named one."""
    if isinstance(x, list | tuple) and (tracing := current_tracing()):
        tracing.asked.add(FIELDS)


def _may_be_absent(x: Any, name: str, value: Any) -> bool:
    """A traced branch may have assigned an attribute on one side only."""
    if type(value) is not Choice:
        return False
    inherited = getattr(type(original(x)), name, UNBOUND)
    return inherited is UNBOUND or type(inherited) is MemberDescriptorType


def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    if default and isinstance(x, Tracer):
        return getattr(x, name) if _hasattr(x, name) else default[0]
    if default:
        _note_fields(x)
    value = getattr(x, name, *default)
    if default and _may_be_absent(x, name, value):
        return replace(
            value, options=tuple(default[0] if each is UNBOUND else each for each in value.options)
        )
    return value


def _type(*args: Any) -> Any:
    return rules.rebound(class_of(args[0])) if len(args) == 1 else type(*originals(args))


def _build_class(body: Any, name: str, /, *bases: Any, **options: Any) -> Any:
    # A class's body goes straight to the built-ins, so nothing else sees that no global hides them.
    for each in vars(builtins).keys() & body.__code__.co_names:
        body.__globals__.get(each)
    return builtins.__build_class__(body, name, *map(original, bases), **options)


def _super(*args: Any) -> Any:
    if not args:
        frame = sys._getframe(2)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    kind, instance = map(original, args)
    # A method that writes to a container's copy must go on with that copy.
    return _Parent(super(kind, instance if issubclass(type(args[1]), proxies.STAND_INS) else args[1]))


class _Parent(proxies.Proxy):
    def __getattribute__(self, name: str) -> Any:
        parent = object.__getattribute__(self, "real")
        bases = parent.__self_class__.__mro__
        owner = next(
            (base for base in bases[bases.index(parent.__thisclass__) + 1 :] if name in vars(base)), object
        )
        if owner.__module__ != "builtins":
            rules.seen(reads.attribute, owner, name, getattr(owner, name))
        return rules.rebound(getattr(parent, name))


def _len(x: Any, /) -> Any:
    if type(x) is Unknown:
        return x
    if isinstance(x, Tracer):
        return x.shape[0] if x.ndim else len(x)
    if type(x := as_traced(x)) in (TracedList, TracedSet):
        return x.length
    # Python's own would insist on an int.
    return x.__len__() if issubclass(type(x), proxies.Proxy) and hasattr(x, "__len__") else len(x)


def _range(*bounds: Any) -> Any:
    return TracedRange(bounds) if is_traced(bounds) else range(*bounds)


def is_number(x: Any) -> bool:
    return is_scalar(x) if isinstance(x, Tracer) else isinstance(x, int | float | np.number)


def _number(kind: type, *args: Any, **kwargs: Any) -> Any:
    """`int` or `float` of a traced value is a traced Python number."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if type(x) is Unknown:
        return x
    if not (isinstance(x, Tracer) and x.known is None and x.ndim == 0 and x.dtype.kind in "biufV"):
        return kind(*args, **kwargs)
    return as_python_int(x, "int()") if kind is int else weakened(astype(x, kind))


def _is_long_vector(x: Any) -> bool:
    """Whether going through `x` in Python would fix its size, or make a great many ops."""
    return is_traced(x) and isinstance(x, Tracer) and x.ndim == 1 and x.dtype.kind in "biuf"


def _widened(x: Any, dtype: Any, beats: np.ufunc) -> Any:
    """A Python number that overflows `dtype` gets its own, unless it is a float's start that can't win."""
    if type(x) not in (int, float) or dtype.kind not in "iuf" or abs(x) == np.inf:
        return x
    if dtype.kind == "f":
        return np.float64(x) if abs(x) > float(np.finfo(dtype).max) and beats(float(x), 0) else x
    is_outside = type(x) is int and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max
    return np.int64(x) if is_outside and dtype.itemsize < 8 else x


def _extreme(native: Callable[..., Any], beats: np.ufunc, reduce: np.ufunc) -> Callable[..., Any]:
    def of_numbers(*items: Any) -> Any:
        dtype = result_type(*(x for x in items if isinstance(x, Tracer) or not is_weak(x)))
        best, *others = converted = promoted(*(_widened(x, dtype, beats) for x in items))
        for other in others:
            if best.dtype.kind in "iu":
                best = reduce(best, other)
            else:
                best = ops.where(beats(other, best), other, best)  # Python keeps the first beside a NaN.
        for item, rounded in zip(items, converted):
            if (
                is_too_long(item) or (isinstance(item, Tracer) and item.dtype.kind in "iu")
            ) and best.dtype.kind == "f":
                check_digits_kept(item, best.dtype, rounded != best)
        return weakened(best) if all(map(is_weak, items)) else best

    def extreme(*args: Any, **kwargs: Any) -> Any:
        if any(type(x) is Unknown for x in args):
            return Unknown()
        if len(args) == 1 and not kwargs and _is_long_vector(args[0]):
            x = args[0]
            return reduce.reduce(np.where(np.isnan(x), x[0], x) if x.dtype.kind == "f" else x)
        items = tuple(args[0]) if len(args) == 1 else args
        if kwargs or not is_traced(items) or not all(map(is_number, items)):
            return native(items, **kwargs)
        return call(native.__name__, native, of_numbers, "new", items, {})

    return extreme


def _sum(items: Any, /, start: Any = 0) -> Any:
    if type(items) is Unknown:
        return items
    if type(items := as_traced(items)) is TracedList:
        if isinstance(start, list | tuple | TracedList):
            raise trace_error("sum can't join a traced number of lists. Use a comprehension with two `for`s")
        return start + items.total()
    if _is_long_vector(items) and is_number(start) and result_type(start, items).kind != "b":
        return start + items.sum(dtype=result_type(start, items))
    return sum(items, start)


def _logical(native: Callable[[Any], bool], traced: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def logical(items: Any) -> Any:
        if type(items := as_traced(items)) is TracedList and type(items.rows.tree) is Leaf:
            items = items.as_array()
        return weakened(traced(items)) if _is_long_vector(items) else native(map(as_traced, items))

    return logical


# By name, a function that makes the stand-in.
BUILTINS: dict[str, Callable[[], Any]] = {
    "__build_class__": lambda: _build_class,
    "__import__": lambda: lambda *args, **kwargs: rules.rebound(__import__(*args, **kwargs)),
    "all": lambda: _logical(all, np.all),
    "any": lambda: _logical(any, np.any),
    "float": lambda: proxies.class_stand_in(float, functools.partial(_number, float)),
    "getattr": lambda: _getattr,
    "hasattr": lambda: _hasattr,
    "int": lambda: proxies.class_stand_in(int, functools.partial(_number, int)),
    "isinstance": lambda: _isinstance,
    "issubclass": lambda: lambda kind, classes: issubclass(original(kind), _classes(classes)),
    "len": lambda: _len,
    "max": lambda: _extreme(max, np.greater, np.maximum),
    "min": lambda: _extreme(min, np.less, np.minimum),
    "range": lambda: proxies.class_stand_in(range, _range),
    "sum": lambda: _sum,
    "super": lambda: proxies.class_stand_in(super, _super),
    "type": lambda: proxies.class_stand_in(type, _type),
}
