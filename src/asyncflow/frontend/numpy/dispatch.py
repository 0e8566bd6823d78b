"""How an implementation is registered, and how its arguments are promoted.

An implementation gets tracers, real arrays, numbers and lists of them. It never writes to them, and may
return one of them. It takes only the options that it honours, so any other is an error.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from asyncflow import ops
from asyncflow.frontend.numpy.calls import Memory, call
from asyncflow.frontend.trace.forwarding import FUNCTIONS, METHODS
from asyncflow.frontend.trace.tracer import Tracer, as_operand, is_size, is_weak, weakened
from asyncflow.ir import STRING, DType, Size, dims
from asyncflow.ir.dtypes import as_dtype, dtype_name, is_float

F = TypeVar("F", bound=Callable[..., Any])


def public_name(function: Any) -> str:
    package = (getattr(function, "__module__", None) or "numpy").split("._")[0]
    return f"{package.replace('numpy', 'np', 1)}.{function.__name__}"


def implements(
    *functions: Any, method: str | None = None, memory: Memory = "new", native: Any = None
) -> Callable[[F], F]:
    """Registers the traced form of some NumPy functions, and of an `ndarray` method.

    If nothing is traced, NumPy's own is called; or `native`.
    """

    def register(implementation: F) -> F:
        def entry(name: str, own: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: call(name, native or own, implementation, memory, args, kwargs)

        for function in functions:
            FUNCTIONS[function] = entry(public_name(function), function)
        if method is not None:
            name = "indexing" if method.endswith("item__") else f".{method}"
            METHODS[method] = entry(name, getattr(np.ndarray, method))
        return implementation

    return register


def hook(name: str) -> Callable[[F], F]:
    """Registers something that `Tracer` or `calls` needs from a module that imports them."""

    def register(implementation: F) -> F:
        METHODS[f"<{name}>"] = implementation
        return implementation

    return register


@hook("function")
def apply_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in FUNCTIONS:
        return FUNCTIONS[function](*args, **kwargs)
    return call(public_name(function), function, None, "new", args, kwargs)


def astype(x: Any, dtype: Any) -> Any:
    """`x` as an array of `dtype`. As in NumPy, it is an error if a Python int doesn't fit."""
    dtype = as_dtype(dtype)
    if not isinstance(x, Tracer):
        with np.errstate(all="ignore"):
            x = np.asarray(x, dtype) if is_weak(x) and dtype != STRING else as_operand(x)
            if not isinstance(x, Tracer) and (x.dtype == STRING) == (dtype == STRING):
                return x.astype(dtype, copy=False)
    value = x.value if isinstance(x, Tracer) else x
    if value.dtype == dtype:
        return Tracer(x.tracing, value)
    if is_weak(x) and x.dtype.kind == "i" and dtype.kind in "iu":
        _check_range(x, dtype)
    return ops.cast(x, dtype=dtype)


def _check_range(number: Tracer, dtype: DType) -> None:
    if is_size(number) and dtype.itemsize >= 4 and dtype.kind == "i":
        return  # Sizes pass through int32 all the time in imported models.
    limits = np.iinfo(dtype)
    message = f"a Python integer is out of bounds for {dtype_name(dtype)}"
    check((number >= limits.min) & (number <= min(limits.max, 2**63 - 1)), message)


def check_digits_kept(x: Any, dtype: DType, is_unchosen: Any = False) -> None:
    """For an integer that a branch, `min` or `max` chose over a float. Python would keep it as it is."""
    if isinstance(x, Tracer) and x.dtype in (np.int64, np.uint64) and dtype == np.float64 and not is_size(x):
        if x.ndim:  # A list may be filled with a round number, such as 10**18, until floats replace it.
            rounded = astype(x, dtype)
            fits = (rounded < float(np.iinfo(x.dtype).max)) & (astype(rounded, x.dtype) == x)
        else:
            fits = (x <= 2**53) if x.dtype.kind == "u" else (x >= -(2**53)) & (x <= 2**53)
    elif dtype == np.float64 and is_too_long(x):
        fits = False
    else:
        return
    ops.check(
        fits if is_unchosen is False else fits | is_unchosen,
        message="an integer over 2**53 would lose digits, as its alternative is a float. "
        "Make both integers, or use float() on it",
    )


def as_common(x: Any, dtype: DType) -> Any:
    """`astype`, for a value that Python would keep as it is beside the others."""
    check_digits_kept(x, dtype)
    return astype(x, dtype)


def is_too_long(x: Any) -> bool:
    """Whether it is a constant with an integer in it that a float can't hold."""
    if not isinstance(x, int | np.integer | np.ndarray) or (array := np.asarray(x)).dtype.kind not in "iu":
        return False
    return any(float(each) != each for each in array[(array > 2**53) | (array < -(2**53))].tolist())


def check(condition: Any, message: str) -> None:
    """Raises ValueError if the condition is known to be false; fails the call if it turns out to be."""
    if isinstance(condition, Tracer):
        ops.check(condition, message=message)
    elif not np.all(condition):
        raise ValueError(message)


def dtype_of(x: Any) -> DType:
    return as_dtype(as_operand(x).dtype)


def result_type(*operands: Any) -> DType:
    kinds = [x if type(x) is int else _number_like(x) if is_weak(x) else dtype_of(x) for x in operands]
    if any(kind is STRING for kind in kinds) and not all(kind is STRING for kind in kinds):
        raise TypeError("strings and numbers don't mix; convert one with .astype()")
    return np.result_type(*kinds)


def _number_like(x: Any) -> Any:
    return dtype_of(x).type(0).item()


def promoted(*operands: Any) -> list[Any]:
    dtype = result_type(*operands)
    return [astype(x, dtype) for x in operands]


def as_strong(x: Any) -> Any:
    """`np.asarray`: a Python number gets a dtype of its own."""
    x = as_operand(x)
    return Tracer(x.tracing, x.value) if is_weak(x) else x


def as_inexact(x: Any) -> Any:
    """Integers and booleans as float64, and anything else as it is."""
    x = as_strong(x)
    return astype(x, np.float64) if x.dtype.kind in "biu" else x


def conjugated(x: Any) -> Any:
    """With no op for real numbers."""
    x = as_strong(x)
    return np.conjugate(x) if x.dtype.kind == "c" else x


def squared_magnitude(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def sample(x: Any) -> Any:
    """A stand-in with the dtype and rank of `x`, to ask NumPy what dtype it would return."""
    if is_weak(x):
        return dtype_of(x).type(1).item()
    x = as_operand(x)
    return np.ones((1,) * x.ndim, x.dtype)


def as_tuple(items: Any) -> tuple[Any, ...]:
    """An axis or a size, or several of them, as a tuple."""
    return tuple(items) if isinstance(items, tuple | list | range) or as_operand(items).ndim else (items,)


def axis_in(x: Any, axis: Any) -> int:
    """An axis of `x`, counted from the front."""
    return int(normalize_axis_index(operator.index(axis), x.ndim))


def axes_in(x: Any, axis: Any) -> tuple[int, ...]:
    """Some axes of `x`, counted from the front. None means all."""
    if axis is None:
        return tuple(range(x.ndim))
    return tuple(normalize_axis_tuple(tuple(map(operator.index, as_tuple(axis))), x.ndim))


def sizes_of(x: Any) -> tuple[Size, ...]:
    """The shape in a form that can be compared while tracing."""
    x = as_operand(x)
    return x.value.shape if isinstance(x, Tracer) and x.array is None else tuple(x.shape)


def is_static(size: Any, number: int) -> bool:
    return not isinstance(size, Tracer) and bool(size == number)


def is_nonnegative(number: Any) -> bool:
    """Whether an integer scalar, traced or not, is sure to be at least zero."""
    if not isinstance(number, Tracer):
        return bool(number >= 0)
    sizes = number.value.sizes
    return sizes is not None and dims.is_nonnegative(sizes.item())


def as_number(x: Any) -> Any:
    """An integer scalar as a Python int, traced or not."""
    if not isinstance(x, Tracer):
        return operator.index(x)
    if x.dtype.kind not in "iu" or x.ndim:
        raise TypeError(f"expected an integer, not {x.type}")
    return weakened(astype(x, np.int64))


def as_python_int(x: Any, function: str) -> Any:
    """A traced scalar as a Python int, with any fraction cut off. The call fails if it doesn't fit."""
    if (is_float(x.dtype) or x.dtype == np.uint64) and not x.tracing.follows_from_sizes(x.value):
        wide = astype(x, np.float64) if is_float(x.dtype) else x
        check(abs(wide) < 2**63, f"{function} of a number that is NaN, or doesn't fit in a 64-bit integer")
    return weakened(astype(x, np.int64))


def as_integers(x: Any) -> Any:
    """Positions or counts as int64. Floats are refused, not cut off."""
    array = as_strong(x)
    if array.dtype.kind not in "biu" and not (isinstance(x, list | tuple) and not x):
        raise TypeError(f"expected integers, not {dtype_name(dtype_of(array))}; use .astype(int)")
    return astype(array, np.int64)


def larger(a: Any, b: Any) -> Any:
    return weakened(np.maximum(a, b))


def smaller(a: Any, b: Any) -> Any:
    return weakened(np.minimum(a, b))


def product(sizes: Any) -> Any:
    return reduce(operator.mul, sizes or (1,))


def one_of(name: str, value: Any, *allowed: Any) -> None:
    if isinstance(value, Tracer) or value not in allowed:
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"{name}={value!r} can't be traced; use {choices}, or an @af.op")
