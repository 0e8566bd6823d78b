"""Python's operators. Between Python numbers they follow Python, not NumPy."""

import operator
import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from asyncflow.frontend.numpy.calls import call
from asyncflow.frontend.numpy.dispatch import (
    apply_function,
    as_python_int,
    astype,
    check,
    dtype_of,
    hook,
    is_nonnegative,
)
from asyncflow.frontend.numpy.ufuncs import COMPOSED, apply_ufunc, elementwise
from asyncflow.frontend.trace.aliasing import is_scalar
from asyncflow.frontend.trace.forwarding import METHODS, Forwarding
from asyncflow.frontend.trace.locations import REBOUND, trace_error
from asyncflow.frontend.trace.recording import AXISLESS
from asyncflow.frontend.trace.tracer import Tracer, is_size, is_weak, weakened
from asyncflow.ir import BOOL, INT64
from asyncflow.ops.arrays.elementwise import COMPARISONS

_UFUNCS: dict[str, np.ufunc] = {
    "neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide,
    "floordiv": np.floor_divide, "mod": np.remainder, "divmod": np.divmod, "pow": np.power,
    "matmul": np.matmul, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "lshift": np.left_shift, "rshift": np.right_shift,
}  # fmt: skip
_KEEP_BOOLEANS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, *COMPARISONS)
# No loop runs long enough to count past 64 bits in steps this small.
SMALL_STEP = 2**20
# The powers of ten that a float holds exactly.
_EXACT_POWERS = range(23)
_OVERFLOW = "a Python integer overflows 64 bits; use floats"


@hook("operator")
def apply_operator(name: str, *operands: Any) -> Any:
    ufunc = _UFUNCS[name]
    if name in ("eq", "ne") and any(x is None or x is ... for x in operands):
        x = next(x for x in operands if isinstance(x, Tracer))
        return NotImplemented if is_scalar(x) else apply_function(np.full_like, x, name == "ne", bool)
    if len(operands) > 2:
        raise trace_error("pow with a modulus can't be traced; use ** and %")
    if any(isinstance(x, list | tuple | deque) or type(x) is METHODS["<list>"] for x in operands):
        items, number = sorted(operands, key=lambda x: isinstance(x, Tracer))
        if name == "mul" and is_scalar(number) and number.dtype.kind in "iu":
            return items * operator.index(number)
        if name in ("eq", "ne") and number.weak:
            return NotImplemented  # Only NumPy's numbers are compared with each item.
    traced: Callable[..., Any]
    if all(map(is_weak, operands)):
        traced = partial(_between_numbers, ufunc, _is_users_own())
    else:
        traced = _power if name == "pow" else COMPOSED.get(ufunc) or partial(elementwise, ufunc)
    native = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return call(f"np.{ufunc.__name__}", native, traced, "ordered", operands, {})


@hook("in place")
def apply_in_place(name: str, target: Tracer, operand: Any) -> Any:
    if is_scalar(target):
        if not target.weak and target.held in target.home.builder.parameters:
            target.home.asked.add(AXISLESS)
        return apply_operator(name, target, operand)
    return apply_ufunc(_UFUNCS[name], "__call__", target, operand, out=(target,))


def _power(base: Any, exponent: Any) -> Any:
    if type(exponent) is int and exponent == 2 and dtype_of(base) == BOOL:
        return elementwise(np.square, base)
    return elementwise(np.power, base, exponent)


def _is_users_own() -> bool:
    """Whether the user's code wrote the operator. The numbers in our own are sizes and positions."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, Forwarding.__module__):
        frame = frame.f_back
    return REBOUND in frame.f_globals


def _between_numbers(ufunc: np.ufunc, is_users: bool, *numbers: Any) -> Any:
    if ufunc not in _KEEP_BOOLEANS:
        numbers = tuple(weakened(astype(x, INT64)) if _is_boolean(x) else x for x in numbers)
    if ufunc is np.power and _is_negative_integer(numbers[1]):
        numbers = numbers[0], weakened(astype(numbers[1], np.float64))
    result = elementwise(ufunc, *numbers)
    if len(numbers) == 2 and not all(is_size(x) or not isinstance(x, Tracer) for x in numbers):
        _check_as_python(ufunc, is_users, *numbers, result)
    elif (
        is_users and ufunc in (np.negative, np.absolute) and result.dtype == INT64 and not is_size(numbers[0])
    ):
        check(numbers[0] != -(2**63), _OVERFLOW)
    return tuple(map(weakened, result)) if isinstance(result, tuple) else weakened(result)


def _is_negative_integer(x: Any) -> bool:
    """False too if that isn't known until the function runs."""
    if not isinstance(x, Tracer):
        return type(x) is int and x < 0
    return x.dtype == INT64 and not is_nonnegative(x) and bool(METHODS["<decide>"](x < 0))


def _is_boolean(x: Any) -> bool:
    return x.dtype == BOOL if isinstance(x, Tracer) else type(x) is bool


def _check_step(ufunc: np.ufunc, x: Tracer, step: int) -> None:
    """Loops are full of these, so it is one comparison."""
    step = step if ufunc is np.add else -step
    check(x <= 2**63 - 1 - step if step > 0 else x >= -(2**63) - step, _OVERFLOW)


def _check_as_python(ufunc: np.ufunc, is_users: bool, a: Any, b: Any, result: Any) -> None:
    """Fails the call where Python would raise, or would answer with a number that the dtype can't hold."""
    if ufunc in (np.left_shift, np.right_shift):
        check(b >= 0, "a Python integer is shifted by a negative count")
    if ufunc is np.power and (isinstance(a, Tracer) or a == 0) and (isinstance(b, Tracer) or b < 0):
        check((a != 0) | ~np.less(b, 0), "zero is raised to a negative power")
    if ufunc in (np.divide, np.floor_divide, np.remainder, np.divmod):
        check(b != 0, "ZeroDivisionError: division of a Python number by zero")
    elif result.dtype == INT64 and ufunc in (np.add, np.subtract, np.multiply, np.power, np.left_shift):
        step, x = (a, b) if type(a) is int else (b, a)
        if ufunc in (np.add, np.subtract) and type(step) is int and abs(step) < SMALL_STEP:
            if not is_users or x.is_index:
                return
            if ufunc is np.add or x is a:
                return _check_step(ufunc, x, step)
        a, b = astype(a, np.float64), astype(b, np.float64)
        check_unwrapped(result, a * np.exp2(b) if ufunc is np.left_shift else ufunc(a, b))
    elif ufunc is np.power and result.dtype.kind == "f" and dtype_of(b).kind == "f":
        check((a >= 0) | (a != a) | (np.floor(b) == b), "a negative Python number has a complex power")


def check_unwrapped(result: Any, in_floats: Any) -> None:
    """A wrapped result is off by a multiple of 2**64, far more than rounding explains."""
    check(abs(in_floats - result) < 2.0**62, _OVERFLOW)


@hook("round")
def python_round(x: Tracer, digits: int | None) -> Any:
    is_float = x.weak and x.dtype.kind == "f" and digits is not None
    if not is_scalar(x) or (x.weak and digits is not None and operator.index(digits) not in _EXACT_POWERS):
        raise trace_error("Python's round can't be traced here; use np.round")
    if digits is None:
        return as_python_int(x if x.dtype.kind in "biu" else np.rint(x), "round()")
    if is_float:
        return weakened(_round_as_python(astype(x, np.float64), 10.0**digits))
    return weakened(astype(x, INT64)) if x.weak else np.round(x, digits)


def _round_as_python(x: Any, scale: float) -> Any:
    """Python rounds the exact product, so a tie that only the multiplication made is broken by its error."""

    def halves(a: Any) -> tuple[Any, Any]:
        spread = a * (2.0**27 + 1)
        high = spread - (spread - a)
        return high, a - high

    scaled, (a, b), (c, d) = x * scale, halves(x), halves(scale)
    error, whole = ((a * c - scaled) + a * d + b * c) + b * d, np.rint(scaled)
    whole = np.where((abs(scaled - whole) == 0.5) & (error != 0), scaled + np.sign(error) / 2, whole)
    return np.where(abs(scaled) < 2.0**53, np.copysign(whole / scale, x), x)
