"""`af.load`, `af.from_torch` and `af.save`: which reader a model needs."""

import contextvars
import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncflow import bytecode
from asyncflow.errors import Error, FormatError, needs_extra
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.module import Module, program_to_save
from asyncflow.ir import Program
from asyncflow.ops.registry import RECORDER
from asyncflow.passes.precision import narrowed_program, round_in_place
from asyncflow.runtime import Options
from asyncflow.scopes import setting

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
# By suffix: the importer, the extra that it needs, and the options of `load` that it takes.
_SAVED_MODEL = ("tensorflow.saved_model", "tensorflow", {"tags"})
_GRAPH_DEF = ("tensorflow.graph_def", "tensorflow", {"inputs", "outputs"})
_IMPORTERS: dict[str, tuple[str, str, set[str]]] = {
    ".onnx": ("onnx", "onnx", set()),
    ".pb": _GRAPH_DEF,
    ".pbtxt": _GRAPH_DEF,
    ".tflite": ("tflite", "tensorflow", {"keep_state"}),
    ".mlir": ("mlir", "tensorflow", set()),
    ".mlirbc": ("mlir", "stablehlo", set()),
}


class MissingFile(Error, FileNotFoundError):
    pass


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    threads: int | None = None,
    jit: bool = True,
    keep_on_device: bool = False,
    precision: str | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    tags: Sequence[str] | None = None,
    keep_state: bool = False,
) -> Module:
    """Opens bytecode, its text form, or an ONNX, TensorFlow, TFLite or TF-dialect MLIR model.

    `precision` narrows its products and convolutions to "bfloat16", "int8" or "int4".
    `inputs` and `outputs` are a GraphDef's feeds and fetches; `tags` choose a SavedModel's graph.
    With `keep_state`, a TFLite model's recurrent layers start each call where the last one left them.
    """
    options = Options(device, threads, jit, keep_on_device, precision)
    given = {"inputs": inputs, "outputs": outputs, "tags": tags}
    chosen: dict[str, Any] = {
        name: [items] if isinstance(items, str) else list(items)
        for name, items in given.items()
        if items is not None
    }
    if keep_state:
        chosen["keep_state"] = True
    # A model that is loaded while a function is being traced is no part of that trace.
    try:
        program = contextvars.Context().run(_read, Path(path), chosen)
    except FormatError:
        from asyncflow.importers.common.other_formats import advice_on  # Start-up loads no importer.

        if advice := advice_on(Path(path)):
            raise FormatError(advice) from None
        raise
    with setting(RECORDER, None):
        if precision is not None:
            round_in_place(program, precision)
            program = narrowed_program(program, precision)
        return Module(options.adopt(program), options)


def _read(path: Path, options: dict[str, Any]) -> Program:
    if not path.exists():
        raise MissingFile(f"{path}: there is no such file or folder")
    if path.name in SAVED_MODEL_FILES:
        path = path.parent
    suffix = path.suffix.lower()
    importer = _SAVED_MODEL if path.is_dir() else _IMPORTERS.get(suffix)
    if importer is None and suffix not in (".afb", ".aft"):
        known = ", ".join([".afb", ".aft", *_IMPORTERS])
        raise FormatError(f"{path}: expected a SavedModel folder, or a file that ends in one of {known}")
    for name in options.keys() - (importer[2] if importer else set()):
        raise Error(f"{path}: '{name}' doesn't apply to this kind of model")
    if importer is None:
        return bytecode.read(path)
    with needs_extra(importer[1], f"Loading {path}"):
        module = importlib.import_module(f"asyncflow.importers.{importer[0]}")
    program: Program = module.read(path, **options)
    return program


def from_torch(module: Any, /, *specs: Any, **named_specs: Any) -> Function:
    """A PyTorch module, in evaluation mode, as a function with its arguments and results.

    Call this as you would the module, with a Spec for each tensor. PyTorch is needed only here.
    """
    with needs_extra("torch", "af.from_torch"):
        from asyncflow.importers import torch_modules
    with setting(RECORDER, None):
        return torch_modules.convert(module, specs, named_specs)


def save(path: str | os.PathLike[str], functions: Mapping[str, Function] | Function) -> None:
    """Writes a module, or a dict of functions, to one `.afb` or `.aft` file. A lone function is "main".

    Variables are saved with their current values, and Python kernels by name only.
    """
    if not isinstance(functions, Mapping):
        functions = {"main": functions}
    bytecode.write(Path(path), program_to_save(functions))
