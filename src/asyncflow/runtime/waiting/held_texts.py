"""Finds the text that a kernel holds only as `str`, wherever it keeps it."""

import dis
import functools
import gc
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import compress, filterfalse, islice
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
# The search holds up the kernel. Strings and numbers are sifted quickly, and don't count.
_MAX_HOLDERS = 10_000
_PLAIN = {str, np.str_, bytes, int, float, bool, type(None)}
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
        kinds = list(map(type, level))
        strings = _of_kinds({str, np.str_}, level, kinds)
        texts.update(x.encode("utf-8", "replace") for x in filterfalse(str.isascii, strings))
        raw.update(filterfalse(bytes.isascii, _of_kinds({bytes}, level, kinds)))
        below: list[Any] = []
        for x in islice(_of_kinds(set(kinds) - _PLAIN, level, kinds), _MAX_HOLDERS - len(seen)):
            if id(x) not in seen:
                seen[id(x)] = x
                below += _held_by(x, package, names)
        level = below
    return set() if names & {"decode", "encode", "str"} else texts - raw


def _of_kinds(wanted: set[Any], values: list[Any], kinds: list[type]) -> Iterator[Any]:
    return compress(values, map(wanted.__contains__, kinds)) if not wanted.isdisjoint(kinds) else iter(())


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
