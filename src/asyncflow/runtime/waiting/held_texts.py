"""Finds the text that a kernel holds only as `str`, wherever it keeps it."""

import dis
import functools
import gc
import sys
from collections.abc import Collection, Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

# Enough for a vocabulary inside a pipeline of estimators. A client may lead to the whole process.
_MAX_DEPTH = 10
_MAX_OBJECTS = 2_000_000
# Of Python's own objects, the others are machinery, such as loggers and event loops.
_HOLDERS = (
    Collection, SimpleNamespace, CellType, MethodType, BuiltinFunctionType, functools.partial,
    type(functools.cache(len)),
)  # fmt: skip
_MACHINERY = {*sys.stdlib_module_names, "asyncflow", "trio", "anyio", "uvloop"}


def texts_held(kernel: Any, others: Iterable[Any]) -> set[bytes]:
    """Those beyond ASCII, encoded. None count if the kernel's own code converts between text and bytes."""
    package = str(getattr(kernel, "__module__", "")).partition(".")[0]
    texts, raw, names = set[bytes](), set[bytes](), {"__call__"}
    level, seen = [kernel, *others], dict[int, Any]()
    for _ in range(_MAX_DEPTH):
        below: list[Any] = []
        for x in level:
            if issubclass(type(x), str):
                texts.update(() if x.isascii() else [x.encode("utf-8", "replace")])
            elif type(x) is bytes:
                raw.add(x)
            elif type(x) not in (int, float) and id(x) not in seen and len(seen) + len(below) < _MAX_OBJECTS:
                seen[id(x)] = x
                below += _held_by(x, package, names)
        level = below
    return set() if names & {"decode", "encode", "str"} else texts - raw


def _held_by(x: Any, package: str, names: set[str]) -> Iterable[Any]:
    """Adds to `names` those that the user's code uses."""
    kind = type(x)
    if issubclass(kind, FunctionType):
        return _named_by(x, names) if _is_users(x.__module__, package) else ()
    if issubclass(kind, ModuleType | type):
        module = x.__name__ if issubclass(kind, ModuleType) else x.__module__
        return map(vars(x).get, list(names)) if _is_users(module, package) else ()
    if issubclass(kind, np.ndarray):
        return np.asarray(x).ravel().tolist() if x.dtype.kind in "OSUT" else ()
    if issubclass(kind, dict):
        return [*x.keys(), *gc.get_referents(x)]  # The collector leaves out keys that are all text.
    is_machinery = str(kind.__module__).partition(".")[0] in _MACHINERY and not issubclass(kind, _HOLDERS)
    return () if is_machinery else gc.get_referents(x)


def _is_users(module: Any, package: str) -> bool:
    top = str(module).partition(".")[0]
    file = str(getattr(sys.modules.get(top), "__file__", ""))
    return top == package or not (top in _MACHINERY or "site-packages" in file or "dist-packages" in file)


def _named_by(function: FunctionType, names: set[str]) -> Iterator[Any]:
    yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
    for code in (codes := [function.__code__]):
        codes += [each for each in code.co_consts if type(each) is CodeType]
        names.update(code.co_names)
        yield from code.co_consts
        used = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        yield from map(function.__globals__.get, used)
