"""What traced code sees of `numpy`."""

import builtins
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from asyncflow.frontend.numpy import helper_classes, mapping
from asyncflow.frontend.numpy.calls import call, each_result
from asyncflow.frontend.numpy.creation import asarray
from asyncflow.frontend.numpy.dispatch import apply_function, astype, public_name
from asyncflow.frontend.numpy.ufuncs import apply_ufunc
from asyncflow.frontend.outside.unknown import Unknown
from asyncflow.frontend.rebinding import (
    libraries,
    proxies,
    python_builtins,
    python_math,
    randomness,
    rules,
    sources,
)
from asyncflow.frontend.rebinding.session import originals
from asyncflow.frontend.trace.aliasing import is_scalar, known
from asyncflow.frontend.trace.forwarding import FUNCTIONS
from asyncflow.frontend.trace.locations import trace_error
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir.dtypes import DTYPES

_NUMBER_TYPES = {dtype.type for dtype in DTYPES.values() if not dtype.hasobject}


def stand_in(x: Any) -> Any:
    """The stand-in for something of NumPy's or Python's that has one of its own, or None."""
    if id(x) in _FIXED:
        return _FIXED[id(x)]()
    if isinstance(x, np.ufunc):
        return Ufunc(x)
    if isinstance(x, np.vectorize):
        return mapping.vectorized(x, rules.rebound(x.pyfunc))
    if isinstance(x, type) and x in _NUMBER_TYPES:
        return proxies.class_stand_in(x, functools.partial(_scalar, x))
    return randomness.stand_in(x)


def numpy_function(function: Any) -> Callable[..., Any]:
    @functools.wraps(function, updated=())
    def traced(*args: Any, **kwargs: Any) -> Any:
        handed: list[Any] = []
        data = [_data(x, handed) for x in args]
        options = {name: _data(value, handed) for name, value in kwargs.items()}
        run = functools.partial(apply_function, function, *data, **options)
        if handed or function not in FUNCTIONS or sources.means_now(args):
            run = functools.partial(libraries.unwatched, public_name(function), run, handed, list(args))
        return each_result(run(), _writable)

    return traced


def _writable(result: Any) -> Any:
    """A result such as that of `np.zeros_like(x)` may need nothing traced, and must still take writes."""
    return known(np.array(result)) if type(result) is np.ndarray and current_tracing() else result


def _data(x: Any, handed: list[Any]) -> Any:
    """A callback stays rebound."""
    return x if callable(x) and not isinstance(x, type) else originals(x, handed)


class Ufunc:
    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return apply_ufunc(self._ufunc, "__call__", *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("reduce", "accumulate", "reduceat", "outer", "at"):
            return functools.partial(apply_ufunc, self._ufunc, name)
        return getattr(self._ufunc, name)


def _converted(x: Any, kind: type) -> Any:
    return astype(x, kind) if isinstance(x, Tracer) and is_scalar(x) else asarray(x, kind)


def _scalar(kind: type, /, *args: Any) -> Any:
    if args and type(args[0]) is Unknown:
        return args[0]
    return call(f"np.{kind.__name__}", kind, lambda x: _converted(x, kind), "view", args, {})


def _error_handling(native: Callable[..., Any], /, *args: Any, **modes: Any) -> Any:
    if {"raise", "call"} & {mode for mode in (*args, *modes.values()) if isinstance(mode, str)}:
        raise trace_error(
            "compiled arithmetic never raises FloatingPointError. Use 'ignore', and then np.where or "
            "af.check(np.isfinite(result), message)"
        )
    return native(*args, **modes)


def _array(
    shape: Any, dtype: Any = float, buffer: Any = None, *rest: Any, order: Any = None, **others: Any
) -> Any:
    """`np.ndarray(...)`."""
    if buffer is None and not rest and not others:
        return numpy_function(np.empty)(shape, dtype, order or "C")
    return call(
        "np.ndarray with a buffer", np.ndarray, None, "new", (shape, originals(dtype), buffer, *rest), others
    )


def _helper_class(real: type, traced: Callable[..., Any]) -> Any:
    def construct(*args: Any, **kwargs: Any) -> Any:
        if real is np.ndenumerate and args and isinstance(args[0], Tracer) and args[0].root.refusal is None:
            return traced(*args, **kwargs)  # The loop over it may write traced values to the array.
        return call(f"np.{real.__name__}", real, traced, "new", args, kwargs)

    return proxies.class_stand_in(real, construct)


# By the id of the real thing, a function that makes its stand-in.
_FIXED: dict[int, Callable[[], Any]] = {
    **{id(getattr(builtins, name)): make for name, make in python_builtins.BUILTINS.items()},
    **{id(native): functools.partial(python_math.stand_in, native) for native in python_math.FUNCTIONS},
    **{id(getattr(np, name)): functools.partial(mapping.Subscripted, name) for name in mapping.SUBSCRIPTED},
    **{id(real): functools.partial(_helper_class, real, own) for real, own in helper_classes.CLASSES.items()},
    id(np.errstate): lambda: proxies.class_stand_in(
        np.errstate, functools.partial(_error_handling, np.errstate)
    ),
    id(np.ndarray): lambda: proxies.class_stand_in(np.ndarray, _array),
    id(np.seterr): lambda: functools.partial(_error_handling, np.seterr),
    id(np.vectorize): lambda: proxies.class_stand_in(
        np.vectorize, lambda *args, **kwargs: rules.rebound(np.vectorize(*args, **kwargs))
    ),
}
