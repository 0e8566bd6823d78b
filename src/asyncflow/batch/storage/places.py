"""A file or a folder, and what its name says of its format. Whatever goes wrong is an `OSError`."""

from __future__ import annotations

import gzip
import os
import posixpath
import secrets
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from glob import glob
from typing import IO, NamedTuple, Self, cast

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
# An empty file that shows whether a store needs a folder to be made. A job that is killed may leave it.
TRIAL = ".asyncflow-trial"
_GZIP_MAGIC = b"\x1f\x8b\x08"


class Status(NamedTuple):
    # "file", "folder" or "other".
    kind: str
    size: int
    # The ETag, or the time of the last change. Checkpoints store it.
    version: str


@dataclass(frozen=True)
class Place(ABC):
    """It pickles, and means the same in a worker with another current folder."""

    path: str
    # As the user would write it.
    name: str

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, child: str) -> Self:
        return replace(self, path=posixpath.join(self.path, child), name=posixpath.join(self.name, child))

    @property
    def base(self) -> str:
        return posixpath.basename(self.path)

    @property
    def format(self) -> str | None:
        return FORMATS.get(posixpath.splitext(self.base.lower().removesuffix(".gz"))[1])

    @property
    def parent(self) -> Self:
        name = posixpath.dirname(self.name.rstrip("/"))
        return replace(self, path=posixpath.dirname(self.path), name=name)

    def resolved(self) -> Self:
        """What it links to, so that a rename can take the place of that."""
        return self

    def beside(self, base: str) -> Self:
        return self.resolved().parent / base

    @property
    def address(self) -> str:
        """Equal for two names of one thing."""
        return self.resolved().path

    def holds(self, other: Place) -> bool:
        """Whether that is this, or inside it."""
        return f"{other.address}/".startswith(f"{self.address.rstrip('/')}/")

    def kind(self) -> str | None:
        try:
            return self.status().kind
        except (FileNotFoundError, NotADirectoryError):
            return None

    def exists(self) -> bool:
        return self.kind() is not None

    def read(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    @contextmanager
    def unzipped(self) -> Iterator[IO[bytes]]:
        """The contents decide, because browsers and servers unzip a file and leave its name."""
        with self.open("rb") as file:
            zipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
            file.seek(0)
            yield cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if zipped else file

    def remove_children(self, names: Iterable[str]) -> None:
        for name in names:
            (self / name).remove()

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def children(self) -> dict[str, Status]:
        """There are none in a folder that doesn't exist."""

    @abstractmethod
    def matches(self) -> list[Self]:
        """What it names as a glob."""

    @abstractmethod
    def open(self, mode: str) -> IO[bytes]: ...

    @abstractmethod
    def write(self, data: bytes | memoryview, *, durable: bool = False) -> None:
        """Readers see all of it or none, here and in an object store."""

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def move_to(self, target: Place) -> None: ...

    @abstractmethod
    def sync(self) -> None:
        """Waits until it is on the disk."""

    @abstractmethod
    def remove(self) -> None:
        """With all that is in it. It needn't exist."""


@dataclass(frozen=True)
class LocalPlace(Place):
    def resolved(self) -> Self:
        return replace(self, path=os.path.realpath(self.path))

    def status(self) -> Status:
        found = os.stat(self.path)
        kind = "file" if stat.S_ISREG(found.st_mode) else "folder" if stat.S_ISDIR(found.st_mode) else "other"
        return Status(kind, found.st_size, str(found.st_mtime or found.st_ctime))

    def children(self) -> dict[str, Status]:
        children = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for name in os.listdir(self.path):
                try:
                    children[name] = (self / name).status()
                except FileNotFoundError:  # A broken link, or a file that has just been renamed.
                    children[name] = Status("other", 0, "")
        return children

    def matches(self) -> list[Self]:
        found = glob(os.path.expanduser(self.name.removeprefix("file://")), recursive=True)
        return [replace(self, path=os.path.abspath(name), name=name) for name in found]

    def open(self, mode: str) -> IO[bytes]:
        return open(self.path, mode)

    def write(self, data: bytes | memoryview, *, durable: bool = False) -> None:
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

    def make_folder(self) -> None:
        os.makedirs(self.path, exist_ok=True)

    def move_to(self, target: Place) -> None:
        with suppress(OSError):  # There may be no old file, or no modes on this file system.
            shutil.copymode(target.path, self.path)
        os.replace(self.path, target.resolved().path)

    def sync(self) -> None:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            if os.path.isdir(self.path):
                shutil.rmtree(self.path, ignore_errors=True)
            else:
                os.unlink(self.path)
