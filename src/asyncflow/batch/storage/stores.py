"""A place behind an fsspec URL.

Only fsspec's methods for one file are used. `mv` and `rm` take a name for a glob, `makedirs` tries to create
the bucket, and `exists` and `isdir` answer no when the store is down.
"""

from __future__ import annotations

import io
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Self, cast

import fsspec

from asyncflow.batch.storage.places import TRIAL, Place, Status
from asyncflow.errors import Error, without_secrets

REQUESTS_AT_ONCE = 16
# What fsspec's file systems call a file's version, the most telling first.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "updated", "created")
# SFTP and FTP have one connection, which threads can't share.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class StorePlace(Place):
    system: Any

    @classmethod
    def of(cls, url: str) -> Self:
        name = without_secrets(url)
        try:
            kind = fsspec.get_filesystem_class(re.split("://|::", url)[0])
            # Other processes write to the checkpoint, so a remembered listing would be wrong. The file
            # systems that aren't async may refuse the option, and are told to forget at each call.
            options = {"use_listings_cache": False} if kind.async_impl else {}
            system, path = fsspec.core.url_to_fs(url, **options)
        except Exception as error:
            raise Error(f"can't open {name}: {without_secrets(error)}") from error
        return cls(path if name.startswith("http") else path.rstrip("/") or path, name, system)

    @property
    def address(self) -> str:
        return f"{self.system.protocol}:{self.path}"

    def ask(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls the store's library, whose errors are seldom `OSError`."""
        with nullcontext() if self.system.async_impl else _ONE_AT_A_TIME:
            try:
                if not self.system.async_impl:
                    self.system.dircache.clear()
                return method(*arguments, **options)
            except NotImplementedError as error:
                raise io.UnsupportedOperation("its file system is read-only") from error
            except OSError as error:
                error.args = tuple(without_secrets(x) if isinstance(x, str) else x for x in error.args)
                raise
            except Exception as error:
                raise failure(error) from error

    def status(self) -> Status:
        return status_of(self.ask(self.system.info, self.path))

    def children(self) -> dict[str, Status]:
        try:
            entries = self.ask(self.system.ls, self.path, detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        # A file lists itself, and so does the empty object that some tools make for a folder.
        inside = [entry for entry in entries if entry["name"].strip("/") != self.path.strip("/")]
        return {posixpath.basename(entry["name"].rstrip("/")): status_of(entry) for entry in inside}

    def matches(self) -> list[Self]:
        # As in a shell, a wildcard doesn't match what is hidden.
        paths = [p for p in self.ask(self.system.glob, self.path) if p.count("/.") <= self.path.count("/.")]
        return [replace(self, path=path, name=self.system.unstrip_protocol(path)) for path in paths]

    def read(self) -> bytes:
        return cast(bytes, self.ask(self.system.cat_file, self.path))

    def open(self, mode: str) -> IO[bytes]:
        stream = _Stream(self, self.ask(self.system.open, self.path, mode), mode)
        return cast(IO[bytes], io.BufferedReader(stream) if mode == "rb" else stream)

    def write(self, data: bytes | memoryview, *, durable: bool = False) -> None:
        self.ask(self.system.pipe_file, self.path, bytes(data))

    def make_folder(self) -> None:
        """An object store needs none, and even its `mkdir` asks about the whole bucket."""
        try:
            (self / TRIAL).write(b"")
        except FileNotFoundError:
            self.ask(self.system.mkdir, self.path, create_parents=False)
        else:
            self.remove_children([TRIAL])

    def move_to(self, target: Place) -> None:
        try:
            self.ask(self.system.cp_file, self.path, target.path)
        except io.UnsupportedOperation:  # One that can't copy has a real rename.
            self.ask(self.system.mv, self.path, target.path)
        else:
            self.ask(self.system.rm_file, self.path)

    def sync(self) -> None:
        """A store has it once it is closed."""

    def remove(self) -> None:
        kind = self.kind()
        if kind == "file":
            self._remove_file()
        elif kind == "folder":
            children = self.children()
            self.remove_children(name for name, status in children.items() if status.kind == "file")
            for name in [name for name, status in children.items() if status.kind == "folder"]:
                (self / name).remove()
            # In an object store it went with its last file.
            if self.exists():
                with suppress(OSError):
                    self.ask(self.system.rmdir, self.path)

    def remove_children(self, names: Iterable[str]) -> None:
        """They are files."""
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
            list(threads.map(lambda name: (self / name)._remove_file(), names))

    def _remove_file(self) -> None:
        with suppress(FileNotFoundError):
            self.ask(self.system.rm_file, self.path)


def failure(error: BaseException) -> OSError:
    return OSError(f"{type(error).__name__}: {without_secrets(error)}")


def status_of(info: Mapping[str, Any]) -> Status:
    version = next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")
    return Status("folder" if info["type"] == "directory" else "file", int(info.get("size") or 0), version)


class _Stream(io.RawIOBase):
    """An open file whose every call goes through `ask`."""

    def __init__(self, place: StorePlace, file: Any, mode: str) -> None:
        self._ask, self._file, self._mode = place.ask, file, mode
        # `memory://` gives all readers one file, so each keeps its own position.
        self._at = 0

    def readable(self) -> bool:
        return self._mode == "rb"

    seekable = readable

    def writable(self) -> bool:
        return not self.readable()

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._ask(self._move, offset, whence)
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._ask(self._read, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return cast(bytes, self._ask(self._read, -1))

    def write(self, data: Any) -> int:
        data = bytes(data)
        self._ask(self._file.write, data)
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._ask(self._file.close)

    def _move(self, offset: int, whence: int) -> None:
        self._file.seek(*((self._at + offset,) if whence == io.SEEK_CUR else (offset, whence)))
        self._at = self._file.tell()

    def _read(self, size: int) -> bytes:
        if self._file.tell() != self._at:
            self._file.seek(self._at)
        data: bytes = self._file.read(size)
        self._at += len(data)
        return data
