"""What traced code sees of `numpy`, `math`, `random` and Python's built-in functions."""

import builtins
import functools
import math
import random
import sys
from collections.abc import Callable
from types import UnionType
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.aliasing import is_scalar, known
from asyncflow.frontend.locations import trace_error
from asyncflow.frontend.numpy import mapping
from asyncflow.frontend.numpy.calls import Arguments, call, each_result
from asyncflow.frontend.numpy.dispatch import apply_function, as_strong, astype, check, promoted
from asyncflow.frontend.numpy.ufuncs import apply_ufunc
from asyncflow.frontend.rebinding import proxies, rules
from asyncflow.frontend.rebinding.session import is_traced, original, originals
from asyncflow.frontend.tracer import Tracer, is_weak, weakened
from asyncflow.frontend.tracing import current_tracing
from asyncflow.ir import INT64
from asyncflow.ir.dtypes import DTYPES

BUILTINS = ("__import__", "float", "int", "isinstance", "issubclass", "len", "max", "min", "super", "type")

_NUMBER_TYPES = {dtype.type for dtype in DTYPES.values() if not dtype.hasobject}
_SEEDED = {"default_rng", "Generator", "RandomState", "SeedSequence", "Random"}
_SEEDED |= {"MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"}


def stand_in(x: Any) -> Any:
    """The stand-in for one of the things in this module, or None."""
    if id(x) in _FIXED:
        return _FIXED[id(x)]()
    if isinstance(x, np.ufunc):
        return Ufunc(x)
    if isinstance(x, np.vectorize):
        return mapping.vectorized(x, rules.rebound(x.pyfunc))
    if isinstance(x, type) and x in _NUMBER_TYPES:
        return proxies.class_stand_in(x, functools.partial(_scalar, x))
    return _randomness(x)


def numpy_function(function: Any) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        options = {name: _data(value) for name, value in kwargs.items()}
        return each_result(apply_function(function, *map(_data, args), **options), _writable)

    return traced


def _writable(result: Any) -> Any:
    """A result such as that of `np.zeros_like(x)` may need nothing traced, and must still take writes."""
    return known(np.array(result)) if type(result) is np.ndarray and current_tracing() else result


def _data(x: Any) -> Any:
    """A callback stays rebound."""
    return x if callable(x) and not isinstance(x, type) else originals(x)


class Ufunc:
    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return apply_ufunc(self._ufunc, "__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("reduce", "accumulate", "reduceat", "outer", "at"):
            return functools.partial(apply_ufunc, self._ufunc, name)
        return getattr(self._ufunc, name)


def _scalar(kind: type, /, *args: Any) -> Any:
    return call(f"np.{kind.__name__}", kind, lambda x: astype(x, kind), "ordered", args, {})


def _randomness(x: Any) -> Any:
    """A generator that the function seeds itself draws the same numbers on every call, so it may stay."""
    owner = getattr(x, "__self__", x)
    if isinstance(owner, random.Random) or type(owner).__module__.startswith("numpy.random"):
        return _refuse_to_draw if callable(x) else _Generator()
    module = str(getattr(x, "__module__", "")) if callable(x) else ""
    if not (module.startswith("numpy.random") or x is random.Random):
        return None
    if x.__name__ not in _SEEDED:
        return x if isinstance(x, type) else _refuse_to_draw

    def seeded(*args: Any, **kwargs: Any) -> Any:
        seeds = (*args, *kwargs.values())
        if not seeds or seeds[0] is None or isinstance(seeds[0], _Generator) or Arguments(seeds, {}).traced:
            _refuse_to_draw()
        return Arguments(args, kwargs).pass_to(x)

    return proxies.class_stand_in(x, seeded) if isinstance(x, type) else seeded


def _refuse_to_draw(*args: Any, **kwargs: Any) -> Any:
    raise trace_error(
        "random numbers drawn while tracing would be the same on every call. Pass a seed as an argument "
        "and use af.random.uniform(seed, shape), af.random.normal and so on; or pass the numbers in"
    )


class _Generator:
    """A source of random numbers from outside the function."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _refuse_to_draw


def _class_of(x: Any) -> type:
    """The class that a value would have if the function weren't being traced."""
    if not isinstance(x, Tracer):
        return type(original(x))
    if not is_scalar(x):
        return np.ndarray
    return type(x.dtype.type(0).item()) if x.weak else bytes if x.dtype.hasobject else x.dtype.type


def _classes(classes: Any) -> Any:
    if isinstance(classes, UnionType):
        classes = classes.__args__
    return tuple(map(_classes, classes)) if isinstance(classes, tuple) else original(classes)


def _isinstance(x: Any, classes: Any, /) -> bool:
    if isinstance(x, Tracer):
        return issubclass(_class_of(x), _classes(classes)) or isinstance(x, _classes(classes))
    return isinstance(original(x), _classes(classes))


def _type(*args: Any) -> Any:
    return rules.rebound(_class_of(args[0])) if len(args) == 1 else type(*originals(args))


def _super(*args: Any) -> Any:
    if not args:
        frame = sys._getframe(2)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return _Parent(super(*map(original, args)))


class _Parent(proxies.Proxy):
    def __getattribute__(self, name: str) -> Any:
        return rules.rebound(getattr(object.__getattribute__(self, "real"), name))


def _len(x: Any, /) -> Any:
    return x.shape[0] if isinstance(x, Tracer) and x.ndim else len(x)


def _is_number(x: Any) -> bool:
    return is_scalar(x) if isinstance(x, Tracer) else isinstance(x, int | float | np.number)


def _number(kind: type, *args: Any, **kwargs: Any) -> Any:
    """`int(0.8 * len(x))` stays traced, so that it doesn't fix the size."""
    x = args[0] if len(args) == 1 and not kwargs else None
    if isinstance(x, Tracer) and is_scalar(x) and x.tracing.follows_from_sizes(x.value):
        return weakened(astype(x, kind))
    return kind(*args, **kwargs)


def _extreme(native: Callable[..., Any], beats: np.ufunc) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = tuple(args[0]) if len(args) == 1 else args
        if kwargs or not is_traced(items) or not all(map(_is_number, items)):
            return native(items, **kwargs)
        best, *others = promoted(*items)
        for other in others:
            if best.dtype.kind in "iu":
                best = (np.maximum if native is max else np.minimum)(best, other)
            else:
                best = ops.where(beats(other, best), other, best)  # Python keeps the first beside a NaN.
        return weakened(best) if all(map(is_weak, items)) else best

    return extreme


def _math_function(native: Callable[..., Any], traced: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any) -> Any:
        if not is_traced(args) or not all(map(_is_number, args)):
            return native(*args)
        numbers = [astype(as_strong(x), np.float64) for x in args]
        result = traced(*numbers)
        if result.dtype.kind == "f":
            sound = np.isfinite(result) | ~np.isfinite(sum(numbers))
            check(sound, f"math.{native.__name__} is undefined or overflows here")
        return weakened(astype(result, INT64) if native in (math.floor, math.ceil, math.trunc) else result)

    return function


_AS_IN_NUMPY = """
    acos asin atan atan2 ceil cos cosh degrees exp expm1 fabs floor isfinite isinf isnan log10 log1p log2 pow
    radians sin sinh sqrt tan tanh trunc
"""
_MATH: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): getattr(np, name) for name in _AS_IN_NUMPY.split()},
    math.log: lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    math.hypot: lambda *sides: functools.reduce(np.hypot, sides, 0.0),
    math.erf: ops.erf,
    math.erfc: ops.erfc,
}

# By the id of the real thing, a function that makes its stand-in.
_FIXED: dict[int, Callable[[], Any]] = {
    id(builtins.__import__): lambda: lambda *args, **kwargs: rules.rebound(__import__(*args, **kwargs)),
    id(float): lambda: proxies.class_stand_in(float, functools.partial(_number, float)),
    id(int): lambda: proxies.class_stand_in(int, functools.partial(_number, int)),
    id(isinstance): lambda: _isinstance,
    id(issubclass): lambda: lambda kind, classes: issubclass(original(kind), _classes(classes)),
    id(len): lambda: _len,
    id(max): lambda: _extreme(max, np.greater),
    id(min): lambda: _extreme(min, np.less),
    id(super): lambda: proxies.class_stand_in(super, _super),
    id(type): lambda: proxies.class_stand_in(type, _type),
    id(np.vectorize): lambda: proxies.class_stand_in(
        np.vectorize, lambda *args, **kwargs: rules.rebound(np.vectorize(*args, **kwargs))
    ),
    **{id(getattr(np, name)): functools.partial(mapping.Subscripted, name) for name in mapping.SUBSCRIPTED},
    **{id(native): functools.partial(_math_function, native, traced) for native, traced in _MATH.items()},
}
