"""Object code on disk. The cache is only ever a shortcut: any fault in it costs a recompile."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_BYTES = 128 * 2**20
# A trim lists the whole folder, so it runs for one new entry in this many, chosen by the key.
TRIM_ONE_IN = 64
_BLOCK_BYTES = 4096
_DIGEST_BYTES = 32


def folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "asyncflow" / "kernels"


def read(key: str) -> bytes | None:
    with suppress(OSError, RuntimeError), _private_folder() as directory:
        with open(os.open(key, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW, dir_fd=directory), "rb") as file:
            entry = file.read()
        code = entry[_DIGEST_BYTES:]
        if entry[:_DIGEST_BYTES] == _digest(key, code):
            with suppress(OSError):
                os.utime(key, dir_fd=directory)  # Entries leave in order of last use.
            return code
    return None


def write(key: str, code: bytes) -> None:
    with suppress(OSError, RuntimeError):
        path = folder()
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _private_folder():
            # Renamed into place, so that another process sees all of an entry or none.
            descriptor, partial = tempfile.mkstemp(dir=path)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_digest(key, code) + code)
                os.replace(partial, path / key)
            except OSError:
                os.unlink(partial)
                raise
            if int(key[:8], 16) % TRIM_ONE_IN == 0:
                _trim(path)


@contextmanager
def _private_folder() -> Iterator[int]:
    """The open folder. Its entries get executed, so nobody else may be able to write there."""
    if os.name != "posix":
        raise OSError("only POSIX modes can show that a folder is private")
    descriptor = os.open(folder(), os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise PermissionError("the compile cache is not private")
        yield descriptor
    finally:
        os.close(descriptor)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _trim(path: Path) -> None:
    entries = []
    for entry in path.iterdir():
        with suppress(OSError):  # Another process may be trimming too.
            status = entry.stat()
            entries.append((status.st_mtime, -(-status.st_size // _BLOCK_BYTES) * _BLOCK_BYTES, entry))
    kept = 0
    for _, size, entry in sorted(entries, reverse=True):
        kept += size
        if kept > MAX_BYTES:
            with suppress(OSError):
                entry.unlink()
