"""Reads a model's files, with the same errors in every format."""

import codecs
from pathlib import Path

from asyncflow.errors import FormatError
from asyncflow.importers.common.limits import count_file

_GIT_LFS_POINTER = b"version https://git-lfs"


def read_file(path: Path) -> bytes:
    count_file(path)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FormatError(
            f"{path}: it can't be read ({error.strerror}); copy the whole model again"
        ) from None
    if data.startswith(_GIT_LFS_POINTER):
        raise FormatError(f"{path}: it is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return data


def text_of(data: bytes) -> str:
    """Text however an editor saved it. Raises UnicodeDecodeError."""
    # PowerShell's redirection writes UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
