"""Imports the user's Python: `--ops`, and the file of `file.py:function`."""

import os
import sys
from collections.abc import Iterable
from types import ModuleType

import click

from asyncflow.runtime.waiting.kernel_scope import active_scope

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
    module = active_scope().import_source(source)
    # For a neighbour that a kernel asks `importlib` for, later on.
    folder = os.path.dirname(os.path.realpath(source)) if source.endswith(".py") else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)
    return module
