"""Files on this machine or behind an fsspec URL, and what their names say of their format."""

from __future__ import annotations

import gzip
import io
import os
import posixpath
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, cast

import fsspec
from fsspec.implementations.local import LocalFileSystem

from asyncflow.errors import Error

FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrows",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".npy": "npy",
    ".npz": "npz",
}
KNOWN_SUFFIXES = ".parquet, .arrow, .csv, .tsv, .jsonl, .npy or .npz, with .gz after it for gzip"
_GZIP_MAGIC = b"\x1f\x8b\x08"


@dataclass(frozen=True)
class Place:
    """A file or folder. It pickles, and means the same in a worker with another current folder."""

    system: Any
    path: str
    # As the user would write it.
    name: str

    @staticmethod
    def of(location: str | os.PathLike[str]) -> Place:
        name = os.fspath(location)
        if "://" not in name:
            return Place(LocalFileSystem(), os.path.abspath(os.path.expanduser(name)), name)
        try:
            # Other processes write to the checkpoint, so a remembered listing would be wrong.
            system, path = fsspec.core.url_to_fs(name, use_listings_cache=False)
        except (ImportError, ValueError, OSError) as error:
            raise Error(f"can't open {name}: {error}") from error
        return Place(system, path, name)

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> Place:
        return Place(self.system, posixpath.join(self.path, child), posixpath.join(self.name, child))

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, LocalFileSystem)

    @property
    def base(self) -> str:
        is_web = self.path.startswith(("http://", "https://"))
        return posixpath.basename(self.path.partition("?")[0] if is_web else self.path)

    @property
    def format(self) -> str | None:
        return FORMATS.get(posixpath.splitext(self.base.lower().removesuffix(".gz"))[1])

    @property
    def real_path(self) -> str:
        return os.path.realpath(self.path) if self.is_local else self.path

    def beside(self, base: str) -> Place:
        """Beside the file itself, if this is a link, so that a rename can take its place."""
        path = posixpath.join(posixpath.dirname(self.real_path), base)
        return Place(self.system, path, posixpath.join(posixpath.dirname(self.name), base))

    def same_as(self, other: Place) -> bool:
        return self.system.protocol == other.system.protocol and self.real_path == other.real_path

    def exists(self) -> bool:
        return bool(self.system.exists(self.path))

    def children(self) -> list[str]:
        try:
            return [posixpath.basename(path.rstrip("/")) for path in self.system.ls(self.path, detail=False)]
        except FileNotFoundError:
            return []

    def read(self) -> bytes:
        return cast(bytes, self.system.cat_file(self.path))

    def open(self, mode: str) -> IO[bytes]:
        if self.is_local:
            return open(self.path, mode)
        file = self.system.open(self.path, mode)
        # fsspec's own `readline` takes no limit.
        is_partial = mode == "rb" and isinstance(file, fsspec.spec.AbstractBufferedFile)
        return cast(IO[bytes], io.BufferedReader(file) if is_partial else file)

    @contextmanager
    def unzipped(self) -> Iterator[IO[bytes]]:
        """The contents decide, because browsers and servers unzip a file and leave its name."""
        with self.open("rb") as file:
            zipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if zipped else file

    def write(self, data: bytes | memoryview, *, durable: bool = False) -> None:
        """Readers see all of it or none, here and in an object store."""
        if not self.is_local:
            self.system.pipe_file(self.path, bytes(data))
            return
        partial = self.beside(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("wb") as file:
                file.write(data)
            if durable:
                partial.sync()
            os.replace(partial.path, self.path)
        except BaseException:
            with suppress(OSError):
                partial.remove()
            raise

    def move_to(self, target: Place) -> None:
        if not self.is_local:
            self.system.mv(self.path, target.path)
            return
        with suppress(OSError):  # There may be no old file, or no modes on this file system.
            shutil.copymode(target.path, self.path)
        os.replace(self.path, target.real_path)

    def sync(self) -> None:
        """Waits until a local file or folder is on the disk."""
        if self.is_local:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if not self.is_local:
                self.system.rm(self.path, recursive=True)
            elif os.path.isdir(self.path):
                shutil.rmtree(self.path, ignore_errors=True)
            else:
                os.unlink(self.path)
