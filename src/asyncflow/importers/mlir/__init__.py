"""Imports MLIR text in TensorFlow's dialects, through TensorFlow's converters."""

from pathlib import Path

from asyncflow.errors import FormatError, UnsupportedError
from asyncflow.importers.common.files import read_file, text_of
from asyncflow.importers.common.folding import importing
from asyncflow.importers.mlir.entries import entries_of
from asyncflow.importers.mlir.lowering import Library
from asyncflow.importers.mlir.parser import Parser
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.model import Entry
from asyncflow.importers.tensorflow.program import build_program
from asyncflow.importers.tensorflow.registry import Unsupported
from asyncflow.ir import Program

_BYTECODE_MAGIC = b"ML\xefR"


def read(path: Path) -> Program:
    with importing(path):
        return build_program(Conversion(path.name, path), _entries(path))


def _entries(path: Path) -> dict[str, Entry]:
    try:
        return entries_of(Library(path.name, Parser(_text(path))))
    except (ValueError, OverflowError) as error:
        raise FormatError(f"{path}: not sound MLIR text: {error}") from None
    except RecursionError:
        raise FormatError(f"{path}: its brackets or its calls are nested too deeply") from None
    except Unsupported as error:
        raise UnsupportedError(f"{path}: {error}") from None


def _text(path: Path) -> str:
    data = read_file(path)
    if data.startswith(_BYTECODE_MAGIC):
        raise FormatError(f"{path}: this is MLIR bytecode; print the module as text")
    try:
        return text_of(data)
    except UnicodeDecodeError as error:
        raise FormatError(f"{path}: it isn't text: byte {error.start} is no {error.encoding}") from None
