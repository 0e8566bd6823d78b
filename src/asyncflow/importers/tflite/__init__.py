"""Imports TFLite (LiteRT) flatbuffers."""

from pathlib import Path

from asyncflow.errors import FormatError
from asyncflow.importers.common.files import read_file
from asyncflow.importers.common.folding import importing
from asyncflow.importers.tflite import builtins, model
from asyncflow.importers.tflite.conversion import Conversion
from asyncflow.importers.tflite.flatbuffer import Damage
from asyncflow.ir import Program

__all__ = ["builtins", "read"]


def read(path: Path, keep_state: bool = False) -> Program:
    try:
        with importing(path):
            return Conversion(path, model.parse(read_file(path)), keep_state).program()
    except Damage as error:
        raise FormatError(f"{path}: it is not a TFLite model, or is damaged or cut short: {error}") from error
