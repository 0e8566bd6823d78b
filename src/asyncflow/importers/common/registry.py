"""What the formats' tables of converters share."""

import importlib
import pkgutil
import struct
from collections.abc import Callable
from typing import Any

from asyncflow.errors import TraceError

# What converters, type rules and kernels raise about a node whose operands or attributes make no sense.
NODE_ERRORS = (
    TraceError, ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError,
    StopIteration, struct.error,
)  # fmt: skip


class Unsupported(Exception):
    """A converter can't handle this use of its op. The message completes "Op: ..."."""


def import_converters(package: str) -> None:
    """Imports every module of a package, each of which registers its own."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def keywords_of(function: Callable[..., Any]) -> tuple[str, ...]:
    code = function.__code__
    return code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
