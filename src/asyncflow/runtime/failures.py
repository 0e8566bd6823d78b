"""Errors as values. While a call runs, a failed value is the `af.Error` itself."""

import re
from collections.abc import Iterable
from typing import Any

from asyncflow.errors import Error, OpError
from asyncflow.ir import Op
from asyncflow.ops.registry import Trait, has_trait
from asyncflow.runtime.waiting.kernel_strings import REMEDY

# What asyncio and trio say when asyncio code runs under trio.
_WRONG_LOOP = re.compile("no (running|current) event loop|unrecognized yield message")
# What Python says when bytes are used as text.
_BYTES_FOR_TEXT = re.compile(
    r"(TypeError|AttributeError): .*([Bb]ytes\b.*\b(str|string)\b|\b(str|string)\b.*[Bb]ytes\b|KernelBytes)"
)
# A check that stands for a `raise`, or for one of Python's own errors.
_NAMES_ITS_ERROR = re.compile(r"\w*(Error|Exception): ")


def display_name(op: Op) -> str:
    """What the user calls an op: their kernel's name, or that of the op that this one stands in for."""
    return str(op.attributes.get("kernel") or op.attributes.get("op") or op.name)


def op_failure(op: Op, cause: BaseException) -> OpError:
    reason = f"{type(cause).__name__}: {cause}" if str(cause) else type(cause).__name__
    if has_trait(op, Trait.CHECK) and _NAMES_ITS_ERROR.match(str(cause)):
        reason = str(cause)
    if isinstance(cause, RuntimeError | TypeError) and _WRONG_LOOP.search(str(cause)):
        reason += '. A kernel that uses asyncio must be declared with @af.op(loop="asyncio")'
    if "kernel" in op.attributes and _BYTES_FOR_TEXT.search(reason) and REMEDY not in reason:
        reason += f". {REMEDY}"
    error = OpError(display_name(op), op.location, reason)
    error.__cause__ = cause
    return error


def first_failure(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, Error):
            return value
    return None
