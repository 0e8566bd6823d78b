"""Errors as values. While a call runs, a failed value is the `af.Error` itself."""

import re
from collections.abc import Iterable
from typing import Any

from asyncflow.errors import Error, OpError
from asyncflow.ir import Op

# What asyncio and trio say when asyncio code runs under trio.
_WRONG_LOOP = re.compile("no (running|current) event loop|unrecognized yield message")


def display_name(op: Op) -> str:
    """What the user calls an op: their kernel's name, or that of the op that this one stands in for."""
    return str(op.attributes.get("kernel") or op.attributes.get("op") or op.name)


def op_failure(op: Op, cause: BaseException) -> OpError:
    reason = f"{type(cause).__name__}: {cause}" if str(cause) else type(cause).__name__
    if isinstance(cause, RuntimeError | TypeError) and _WRONG_LOOP.search(str(cause)):
        reason += '. A kernel that uses asyncio must be declared with @af.op(loop="asyncio")'
    error = OpError(display_name(op), op.location, reason)
    error.__cause__ = cause
    return error


def first_failure(values: Iterable[Any]) -> Any:
    for value in values:
        if isinstance(value, Error):
            return value
    return None
