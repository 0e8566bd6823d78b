"""The function that a job runs, and what tells that it is the same when the job resumes."""

import hashlib
import json
import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from asyncflow import bytecode
from asyncflow.errors import Error
from asyncflow.frontend.calling.compiled_function import Function, signature_of
from asyncflow.frontend.interface import default_signature
from asyncflow.frontend.module import program_of
from asyncflow.importers.common.files import external_data_of
from asyncflow.ir.graph import reachable
from asyncflow.loading import SAVED_MODEL_FILES, load
from asyncflow.runtime import KernelScope
from asyncflow.runtime.waiting.kernel_scope import PROCESS
from asyncflow.runtime.waiting.kernels import RegisteredKernel

# A TensorFlow op that reads a file from anywhere.
_READS_A_FILE = b"InitializeTableFromTextFile"


class Chosen(NamedTuple):
    function: Function
    # The model that it was loaded from, and the feeds, fetches and tags that `af.load` was given.
    path: Path | None = None
    options: Sequence[Sequence[str]] = ((), (), ())

    def identity(self) -> dict[str, str | None]:
        """A later release may import a model as other ops, so its files vouch for it too."""
        fingerprint = bytecode.fingerprint(program_of({"main": self.function}))
        files = None if self.path is None else _files_of(self.path)
        if files is None:
            return {"model": fingerprint, "model_files": None}
        narrowing = filter(None, [self.function._options.precision])
        record = json.dumps([self.function.__name__, self.options, list(map(_digest, files)), *narrowing])
        return {"model": fingerprint, "model_files": hashlib.sha256(record.encode()).hexdigest()}


def choose(model: object, signature: str | None) -> Chosen:
    """Its function is fixed as it is now, and belongs to a scope of kernels that is the job's own."""
    chosen = _named(model, signature)
    function, options = chosen.function, chosen.function._options
    frozen = Function(function.__name__, signature_of(function), options)
    if options.scope is PROCESS and _has_needs(frozen):
        frozen = Function(frozen.__name__, signature_of(frozen), replace(options, scope=KernelScope()))
    return chosen._replace(function=frozen)


def kernels_of(function: Function) -> dict[str, RegisteredKernel]:
    return function._options.scope.kernels_of(
        reachable([trace.graph for trace in signature_of(function).traces])
    )


@contextmanager
def needs_held(function: Function) -> Iterator[None]:
    """Opens what the kernels need before the first row, so that a failure is the job's and not each row's."""
    if not _has_needs(function):
        yield
        return
    from asyncflow.runtime.waiting.event_loops import run_blocking  # trio is slow to import.

    scope = function._options.scope
    try:
        run_blocking(scope.open)
        yield
    finally:
        run_blocking(scope.close)


def _has_needs(function: Function) -> bool:
    return any(kernel.needs is not None for kernel in kernels_of(function).values())


def _named(model: object, signature: str | None) -> Chosen:
    if isinstance(model, Chosen):
        return model
    if isinstance(model, Function):
        return Chosen(model)
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    functions = model if path is None else load(path)
    if not isinstance(functions, Mapping):
        raise Error(f"expected a model's path, a module or an @af.function, not {model!r:.80}")
    name = default_signature(functions) if signature is None else signature
    if name is None or name not in [*functions, *getattr(functions, "refused", ())]:
        raise Error(f"choose a function with `signature`. The model has: {', '.join(functions) or 'none'}")
    return Chosen(functions[name], path)


def _files_of(path: Path) -> list[Path] | None:
    """All that loading it reads, or None if that can't be told."""
    if path.name in SAVED_MODEL_FILES:
        path = path.parent
    if path.is_dir():
        parts = [*path.glob("saved_model.pb*"), *path.glob("variables/**/*"), *path.glob("assets/**/*")]
        return sorted(part for part in parts if part.is_file())
    if path.suffix.lower() == ".onnx":
        files = [path, *(path.parent / name for name in external_data_of(path))]
        return files if all(map(os.path.isfile, files)) else None
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return None if data.find(_READS_A_FILE) >= 0 else [path]


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
