"""Imports users' files afresh, so that several versions of one module can live in a process.

The modules keep their own names, as pickles and loggers expect. While one set is importing, `sys.modules`
shows that set alone. Afterwards its code finds its own modules through an `__import__` of its own, so an
`import` inside a kernel gives the right version. Each module is compiled from the very bytes that were
digested: a `.pyc` can't tell two edits of one size within a second apart.
"""

from __future__ import annotations

import ast
import builtins
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from asyncflow.errors import Error

_IMPORTING = threading.RLock()
_NEVER_FRESH = sys.stdlib_module_names | {"asyncflow", "__main__"}


class FreshLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, modules: FreshModules) -> None:
        super().__init__(name, path)
        self.modules = modules

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.modules.source(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self.modules.builtins
        super().exec_module(module)


class FreshModules:
    """The modules of some files, and those of their neighbours that they import."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.builtins = {**vars(builtins), "__import__": self._import}
        # The SHA-256 of each file that has been read.
        self.digests: dict[str, str] = {}
        self._sources: dict[str, bytes] = {}
        self._modules: dict[str, ModuleType] = {}
        self._folders: list[str] = []
        # By top-level name, its file or package if it is one of these modules, else None.
        self._specs: dict[str, ModuleSpec | None] = {}

    def import_source(self, source: str) -> ModuleType:
        """A `.py` file, or a module by name."""
        try:
            with _IMPORTING:
                importlib.invalidate_caches()
                self._specs = {name: spec for name, spec in self._specs.items() if spec}
                name = self._add_file(source) if source.endswith(".py") else self._add_module(source)
                with self._showing():
                    return importlib.import_module(name)
        except Error:
            raise
        except (Exception, SystemExit) as error:
            frames = [at for at in traceback.extract_tb(error.__traceback__) if at.filename in self.digests]
            place = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
            raise Error(f"can't import {source}: {place}{type(error).__name__}: {error}") from error

    def forget(self) -> None:
        for name, module in list(self._modules.items()):
            if sys.modules.get(name) is module:
                del sys.modules[name]

    def source(self, path: str) -> bytes:
        """Also reads the neighbours that it names, since an import inside a kernel may run much later."""
        if path not in self._sources:
            data = self._sources[path] = Path(path).read_bytes()
            self.digests[path] = hashlib.sha256(data).hexdigest()
            for file in self._files_named(ast.parse(data, path), path):
                with suppress(OSError, SyntaxError, ValueError):
                    self.source(file)
        return self._sources[path]

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """As an entry of `sys.meta_path`."""
        if not self._top_level(name.partition(".")[0]):
            return None
        found = self._specs[name] if path is None else PathFinder.find_spec(name, path)
        if found is None or not (found.origin or "").endswith(".py"):
            return found
        return importlib.util.spec_from_file_location(
            name, found.origin, loader=FreshLoader(name, str(found.origin), self)
        )

    def _add_file(self, source: str) -> str:
        if not os.path.isfile(source):
            raise Error(f"{source}: there is no such file")
        file = Path(source).resolve()
        self._add_folder(str(file.parent))
        # The module gets the name that its neighbours would import it by, so that it runs only once.
        name = file.stem.replace(".", "_")
        while name in _NEVER_FRESH or ((spec := self._top_level(name)) and spec.origin != str(file)):
            name += "_"
        if not self._top_level(name):
            self._specs[name] = importlib.util.spec_from_file_location(name, file)
        return name

    def _add_module(self, name: str) -> str:
        top = name.partition(".")[0]
        if all(map(str.isidentifier, name.split("."))) and not self._top_level(top):
            spec = PathFinder.find_spec(top, [*sys.path, os.getcwd()])
            if spec is not None and PathFinder.find_spec(top, [os.getcwd()]) == spec:
                self._add_folder(os.getcwd())
            elif top not in _NEVER_FRESH:
                spec = spec or importlib.util.find_spec(top)
            self._specs[top] = None if top in _NEVER_FRESH else spec
        if not self._specs.get(top) and top not in _NEVER_FRESH:
            raise Error(f"can't import {name}: there is no such module, and a file's name must end in .py")
        return name

    def _add_folder(self, folder: str) -> None:
        if folder not in self._folders and os.path.basename(folder) not in ("site-packages", "dist-packages"):
            self._folders.insert(0, folder)
            self._specs = {name: spec for name, spec in self._specs.items() if spec}

    def _top_level(self, name: str) -> ModuleSpec | None:
        if name not in self._specs:
            spec = None if name in _NEVER_FRESH else PathFinder.find_spec(name, self._folders)
            # A folder of data may have the name of an installed package.
            if spec is not None and spec.origin is None and (other := PathFinder.find_spec(name)):
                spec = None if other.origin else spec
            self._specs[name] = spec
        return self._specs[name]

    def _files_named(self, tree: ast.AST, path: str) -> Iterator[str]:
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package, level = getattr(node, "module", None), getattr(node, "level", 0)
                for alias in node.names:
                    parts = [*(package.split(".") if package else ()), *alias.name.split(".")]
                    if level:
                        place = Path(path).joinpath(*[".."] * level)
                    elif (spec := self._top_level(parts[0])) and spec.origin:
                        place = Path(spec.origin).parents[spec.submodule_search_locations is not None]
                    else:
                        continue
                    for part in parts:
                        place /= part
                        files = [os.path.normpath(f"{place}{end}") for end in (".py", "/__init__.py")]
                        yield from filter(os.path.isfile, files)

    @contextmanager
    def _showing(self) -> Iterator[None]:
        """Other sets' modules are left out of `sys.modules` for good. The program's own come back."""
        if sys.meta_path[0] is self:
            yield
            return
        displaced = {}
        for name, module in list(sys.modules.items()):
            owner = _owner(module)
            if owner is not self and (owner is not None or self._top_level(name.partition(".")[0])):
                displaced[name] = sys.modules.pop(name)
        sys.modules.update(self._modules)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name, module in list(sys.modules.items()):
                if self._specs.get(name.partition(".")[0]):
                    self._modules[name] = module
                    _mark(module, self)
            sys.modules.update({name: each for name, each in displaced.items() if _owner(each) is None})

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        if not level and not self._top_level(name.partition(".")[0]):
            return builtins.__import__(name, globals, locals, fromlist, level)
        full = importlib.util.resolve_name("." * level + name, globals["__package__"]) if level else name
        module = self._modules.get(full)
        if module is not None and all(hasattr(module, each) for each in fromlist or ()):
            # A kernel on the event loop mustn't wait for another version's import.
            if _IMPORTING.acquire(blocking=False):
                if full not in sys.modules or _owner(sys.modules[full]) is not None:
                    sys.modules[full] = module  # `pickle` looks here next.
                _IMPORTING.release()
            return module if fromlist else self._modules[full.partition(".")[0]]
        with _IMPORTING, self._showing():
            return builtins.__import__(name, globals, locals, fromlist, level)


def _mark(module: Any, modules: FreshModules) -> None:
    if (spec := _spec_of(module)) is not None:
        spec.fresh_modules = modules


def _owner(module: Any) -> FreshModules | None:
    return getattr(_spec_of(module), "fresh_modules", None)


def _spec_of(module: Any) -> Any:
    """Without waking a module that loads itself when it is first touched."""
    return (
        object.__getattribute__(module, "__dict__").get("__spec__")
        if issubclass(type(module), ModuleType)
        else None
    )
