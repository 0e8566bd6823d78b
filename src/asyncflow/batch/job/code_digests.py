"""A digest of what a kernel computes, so that a job can tell whether it resumes with the same code.

It covers the kernel's code, its `needs=`, and the user's functions, classes and constants that those reach.
A module's variable counts by the statements that assign it, not by its value, so that a cache or a connection
doesn't change the digest. Comments, line numbers, timeouts and installed packages don't count.
"""

import ast
import functools
import hashlib
import inspect
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from asyncflow.runtime.waiting.kernels import RegisteredKernel

_CONSTANTS = (int, float, complex, str, bytes, type(None))


def code_digest(kernel: RegisteredKernel) -> str:
    walk = _Walk(str(getattr(kernel.function, "__module__", "")).partition(".")[0])
    parts = [str(kernel.text), *walk.value(kernel.function), *walk.value(kernel.needs)]
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()


class _Walk:
    def __init__(self, package: str) -> None:
        self._package = package
        self._seen: dict[Any, Any] = {}
        self._assignments = functools.cache(_assignments)

    def value(self, value: Any, names: Collection[str] = ()) -> Iterator[str]:
        """`names` are the attributes that may be read, if it is a module."""
        if isinstance(value, _CONSTANTS):
            yield repr(value)
        elif isinstance(value, tuple):
            yield from (part for item in value for part in self.value(item))
        elif isinstance(value, frozenset):
            yield from sorted(part for item in value for part in self.value(item))
        elif isinstance(value, ModuleType):
            if self._is_users(vars(value)):
                yield from self._variables(vars(value), names)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[str]:
        if isinstance(value, CodeType):
            yield from (value.co_code.hex(), *value.co_names, *self.value(value.co_consts))
        elif isinstance(value, functools.partial):
            yield from self.value((value.func, value.args, *value.keywords.items()))
        elif inspect.ismethod(value):
            yield from self.value((value.__func__, value.__self__))
        elif isinstance(value, FunctionType) and self._is_users(value.__globals__):
            names = sorted(set(_names_in(value.__code__)))
            yield from self.value((value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items()))
            yield from self._variables(value.__globals__, names)
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # It is empty.
                    yield from self.value(cell.cell_contents, names)
        elif isinstance(value, type):
            if self._is_users(getattr(sys.modules.get(value.__module__), "__dict__", {})):
                members = [each for name, each in vars(value).items() if callable(each) or name[:2] != "__"]
                yield from self.value((*value.__bases__, *members))
        elif isinstance(value, property):
            yield from self.value(value.fget)
        else:
            yield from self.value((type(value), inspect.getattr_static(value, "__wrapped__", None)))
            if isinstance(value, staticmethod | classmethod):
                yield from self.value(value.__func__)

    def _variables(self, module: dict[str, Any], names: Collection[str]) -> Iterator[str]:
        for name in names:
            if name not in module or name.startswith("__") or (id(module), name, *names) in self._seen:
                continue
            self._seen[id(module), name, *names] = module
            value, statements = module[name], self._assignments(module.get("__file__")).get(name, ())
            for statement in statements:
                yield ast.dump(statement)
                yield from self._variables(module, _names_read(statement))
            if not statements and isinstance(value, dict | list | set):
                yield from self._imported(module, value)
            elif not (statements and isinstance(value, (*_CONSTANTS, tuple))):
                yield from self.value(value, names)

    def _imported(self, module: dict[str, Any], table: Any) -> Iterator[str]:
        """A table that came by `from other import table` counts by its statements over there."""
        for source in self._assignments(module.get("__file__")).get("<imports>", ()):
            other = getattr(sys.modules.get(getattr(source, "module", None) or ""), "__dict__", {})
            if other is not module and self._is_users(other):
                yield from self._variables(other, [name for name, each in other.items() if each is table])

    def _is_users(self, module: dict[str, Any]) -> bool:
        package, file = str(module.get("__name__")).partition(".")[0], module.get("__file__") or ""
        if not module or package == "asyncflow" or package in sys.stdlib_module_names - {"__main__"}:
            return False
        return package == self._package or {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)


def _names_read(statement: ast.stmt) -> list[str]:
    nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name | ast.Attribute)]
    return sorted({node.id if isinstance(node, ast.Name) else node.attr for node in nodes})


def _assignments(file: str | None) -> dict[str, list[ast.stmt]]:
    """By variable, the statements at the top of a file that assign it, or an item or attribute of it."""
    found: dict[str, list[ast.stmt]] = {}
    with suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse(Path(file).read_bytes()).body if file else ():
            if isinstance(statement, ast.ImportFrom):
                found.setdefault("<imports>", []).append(statement)
            elif isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                for node in (node for target in targets for node in ast.walk(target)):
                    if isinstance(node, ast.Name):
                        found.setdefault(node.id, []).append(statement)
    return found
