"""Whose code a function, class or module is, which decides how it is rebound."""

import enum
import sys
from functools import lru_cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from asyncflow.frontend.outside.states import IS_HEAP_TYPE
from asyncflow.frontend.trace.locations import is_installed, is_standard


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()  # An installed package.
    NUMPY = enum.auto()
    SYSTEM = enum.auto()  # Python itself, and asyncflow.


def origin_of(x: Any, own_package: str) -> Origin:
    if isinstance(x, FunctionType):
        # Not `__module__`, which a decorator copies from the function that it wraps.
        name, file = x.__globals__.get("__name__"), x.__code__.co_filename
    elif isinstance(x, BuiltinFunctionType) and x.__module__ is None and not isinstance(x.__self__, type):
        # An extension such as OpenCV names no module for its functions; nor does any for its methods.
        return (
            Origin.LIBRARY
            if x.__self__ is None and "." not in x.__qualname__
            else origin_of(type(x.__self__), own_package)
        )
    else:
        name = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None)
        module = x if isinstance(x, ModuleType) else sys.modules.get(name or "builtins")
        file = getattr(module, "__file__", None) or ""
        if name == "builtins" and isinstance(x, type) and x.__flags__ & IS_HEAP_TYPE:
            return Origin.USER  # It was defined by `exec`.
    if str(name).startswith("numpy.polynomial"):
        return Origin.LIBRARY  # It is plain Python, over the rest of NumPy.
    return _origin(str(name or "builtins").partition(".")[0], file, own_package)


@lru_cache(maxsize=4096)
def _origin(package: str, file: str, own_package: str) -> Origin:
    if package == "numpy":
        return Origin.NUMPY
    if package in ("asyncflow", "ml_dtypes"):
        return Origin.SYSTEM
    if is_installed(file):
        return Origin.USER if package == own_package else Origin.LIBRARY
    standard = is_standard(file) if file else package in sys.stdlib_module_names
    return Origin.SYSTEM if standard else Origin.USER
