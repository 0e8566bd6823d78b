"""Programs to and from bytes, text and files. All are verified, on the way out as on the way in."""

import io
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from asyncflow.bytecode.container import MAGIC
from asyncflow.bytecode.reader import read_unverified
from asyncflow.bytecode.verifier import verified
from asyncflow.bytecode.writer import file_pieces
from asyncflow.errors import Error, FormatError, UnsupportedError
from asyncflow.ir import Program
from asyncflow.ir.text import decode_text, parse, text_lines


def encode(program: Program) -> bytes:
    with _explained("the program can't be saved"):
        return b"".join(file_pieces(verified(program)))


def decode(data: bytes) -> Program:
    with _explained("the bytecode can't be loaded"):
        return verified(read_unverified(io.BytesIO(data), len(data)))


def to_text(program: Program) -> str:
    with _explained("the program can't be saved"):
        return "".join(text_lines(verified(program)))


def from_text(text: str) -> Program:
    return verified(*parse(text))


def write(path: str | os.PathLike[str], program: Program) -> None:
    """Writes bytecode or text, by the suffix. Whatever happens, `path` is the old file or the new one."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".afb", ".aft"):
        raise Error(f"can't save {path}: the name must end in .afb (bytecode) or .aft (text)")
    with _explained(f"can't save {path}"):
        program = verified(program)
        replace_file(path, file_pieces(program) if suffix == ".afb" else map(str.encode, text_lines(program)))


def read(path: str | os.PathLike[str]) -> Program:
    """Reads bytecode or text into memory, so that what later happens to the file doesn't matter."""
    try:
        with _explained(f"can't load {path}"), open(path, "rb") as file:
            if Path(path).suffix.lower() == ".aft" and not file.peek().startswith(MAGIC):
                return from_text(decode_text(file.read()))
            return verified(read_unverified(file, os.fstat(file.fileno()).st_size))
    except OSError as error:
        raise Error(f"can't load {path}: {error.strerror or error}") from error


def replace_file(path: str | os.PathLike[str], pieces: Iterable[bytes | memoryview]) -> None:
    """Writes beside `path`, and renames once everything is on the disk."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            with suppress(OSError):  # There may be no old file, or no modes on this file system.
                shutil.copymode(target, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise Error(f"can't save {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def _explained(context: str) -> Iterator[None]:
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"{context}: {error}") from None
