"""Imports a `.mlir` file: TensorFlow's dialects through TensorFlow's converters, or StableHLO."""

import re
from pathlib import Path

from asyncflow.errors import FormatError, UnsupportedError
from asyncflow.importers.common.files import read_file, text_of
from asyncflow.importers.common.folding import importing
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.mlir.entries import entries_of
from asyncflow.importers.mlir.lowering import Library
from asyncflow.importers.mlir_syntax.parser import Parser
from asyncflow.importers.stablehlo.opening import BYTECODE_MAGIC, opened
from asyncflow.importers.stablehlo.program import program_of
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.program import build_program
from asyncflow.ir import Program

_TENSORFLOW_OP = re.compile(r'"tf\.\w+"\(|tf_executor\.graph')
_STABLEHLO = re.compile(r"\b(?:stablehlo|chlo|mhlo|vhlo)\.")


def read(path: Path) -> Program:
    with importing(path):
        try:
            return _program(path, read_file(path))
        except UnicodeDecodeError as error:
            raise FormatError(f"{path}: byte {error.start} isn't text; save the file as UTF-8") from None
        except (ValueError, OverflowError) as error:
            raise FormatError(f"{path}: not sound MLIR: {error}") from None
        except RecursionError:
            raise FormatError(f"{path}: its brackets or its calls are nested too deeply") from None
        except Unsupported as error:
            raise UnsupportedError(f"{path}: {error}") from None


def _program(path: Path, data: bytes) -> Program:
    if data.startswith(BYTECODE_MAGIC):
        if b"\0tf\0" in data or b"\0tf_executor\0" in data:
            raise FormatError(f"{path}: this is MLIR bytecode in TensorFlow's dialects; print it as text")
        return program_of(opened(data, path.name))
    if BYTECODE_MAGIC in data and b"\0" in data[:8]:
        raise FormatError(
            f"{path}: this holds a module among other things, as JAX's `Exported.serialize` writes it. "
            "Save `jax.export.deserialize(data).mlir_module_serialized` instead"
        )
    text = text_of(data)
    if not _TENSORFLOW_OP.search(text) and _STABLEHLO.search(text):
        return program_of(opened(text.encode(), path.name))
    return build_program(Conversion(path.name, path), entries_of(Library(path.name, Parser(text))))
