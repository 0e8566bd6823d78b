"""Imports the user's Python: `--ops`, and the file of `file.py:function`."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import click

from asyncflow.cli.shared.exits import in_users_code, users_files
from asyncflow.errors import Error
from asyncflow.runtime.waiting.kernel_scope import PROCESS, KernelScope, active_scope

ops_option = click.option(
    "--ops",
    multiple=True,
    metavar="FILE.py|MODULE",
    help="Import this first, to register its @af.op kernels. May be repeated.",
)


def import_ops(sources: Iterable[str]) -> None:
    for source in sources:
        import_source(source)


def import_source(source: str) -> ModuleType:
    """Imports a `.py` file or a module by name, once for the active kernel scope. May raise `af.Error`."""
    if (scope := active_scope()) is not PROCESS:
        return _import_afresh(scope, source)
    try:
        return _import_file(Path(source)) if source.endswith(".py") else _import_module(source)
    except Error:
        raise
    except (Exception, SystemExit) as error:
        reason = in_users_code(error) or f"{type(error).__name__}: {error}"
        raise Error(f"can't import {source}: {reason}") from error


def _import_afresh(scope: KernelScope, source: str) -> ModuleType:
    try:
        return scope.import_source(source)
    finally:
        users_files().update(scope.files)
        # For a neighbour that a kernel asks `importlib` for, later on.
        folder = os.path.dirname(os.path.realpath(source)) if source.endswith(".py") else os.getcwd()
        if folder not in sys.path:
            sys.path.append(folder)


def _import_module(name: str) -> ModuleType:
    # The installed command, unlike `python -m`, doesn't look in the current folder.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    spec = importlib.util.find_spec(name) if all(map(str.isidentifier, name.split("."))) else None
    if spec is None:
        raise Error(f"can't import {name}: there is no such module, and a file's name must end in .py")
    users_files().add(spec.origin or name)
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise Error(f"{path}: there is no such file")
    file = str(path.resolve())
    users_files().add(file)
    # The module gets the name that its neighbours would import it by, so that it runs only once.
    name = path.stem
    while name in sys.modules:
        if os.path.realpath(getattr(sys.modules[name], "__file__", None) or "") == file:
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    if os.path.dirname(file) not in sys.path:
        sys.path.insert(0, os.path.dirname(file))
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
