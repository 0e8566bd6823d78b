"""Reads a model's files, with the same errors in every format."""

import io
import os
import re
from pathlib import Path

from asyncflow.errors import FormatError
from asyncflow.importers.common.limits import count_file

_GIT_LFS_POINTER = b"version https://git-lfs"
# How ONNX stores the name of a file of weights: the key "location", then the value after its length.
_ONNX_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x01-\x7f])")
_BLOCK_BYTES, _OVERLAP_BYTES = 2**20, 2**12


def read_file(path: Path) -> bytes:
    count_file(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        remedy = (
            "let this user read it" if isinstance(error, PermissionError) else "copy the whole model again"
        )
        raise FormatError(f"{path}: it can't be read ({error.strerror}); {remedy}") from None
    refuse_pointer(path, data)
    return data


def refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_GIT_LFS_POINTER):
        raise FormatError(f"{path}: it is a Git LFS pointer, not the file itself; run `git lfs pull`")


def text_of(data: bytes) -> str:
    """UTF-8, with or without a byte order mark, and any line ending. Raises UnicodeDecodeError."""
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()


def external_data_of(model: Path) -> list[str]:
    """The files that an ONNX model names, found without parsing it, which would hold the GIL."""
    names, block = set(), b""
    with open(model, "rb") as file:
        while more := file.read(_BLOCK_BYTES):
            block = block[-_OVERLAP_BYTES:] + more
            for match in _ONNX_LOCATION.finditer(block):
                length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(match[1]))
                if len(name := block[match.end() : match.end() + length]) == length:
                    names.add(os.fsdecode(name))
    return sorted(names)
