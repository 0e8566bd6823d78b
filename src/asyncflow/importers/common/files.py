"""Reads a model's files, with the same errors in every format."""

import io
from pathlib import Path

from asyncflow.errors import FormatError
from asyncflow.importers.common.limits import count_file

_GIT_LFS_POINTER = b"version https://git-lfs"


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
