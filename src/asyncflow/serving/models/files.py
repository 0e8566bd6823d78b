"""The files that a version reads, and whether their contents have changed.

Sizes and times are cheap to look at, but change when a file is touched or copied over itself. So they only
say when to take a digest again.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import TypeAlias

from asyncflow.errors import Error
from asyncflow.importers.common.files import external_data_of
from asyncflow.loading import SAVED_MODEL_FILES
from asyncflow.serving.models.own_writes import own_writes
from asyncflow.serving.models.sources import model_file

CODE_FILE = "kernels.py"

_SAVED_MODEL_PARTS = (*SAVED_MODEL_FILES, "variables", "assets", "assets.extra")


# By file: its size, times and inode.
Stamps: TypeAlias = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Survey:
    """A version's files just now."""

    needed: Stamps = field(default_factory=dict)
    # The rest of a folder that brings its own code, which may read any of it.
    beside: Stamps = field(default_factory=dict)

    def watched(self, known: Iterable[str]) -> Stamps:
        """A file that has appeared since the load, such as a marker, is none of the version's."""
        return {**{file: self.beside[file] for file in known if file in self.beside}, **self.needed}


@dataclass(frozen=True)
class Contents:
    stamps: Stamps = field(default_factory=dict)
    digests: Mapping[str, bytes] = field(default_factory=dict)

    def updated(self, stamps: Stamps) -> "Contents":
        digests = {
            file: self.digests[file] if self.stamps.get(file) == stamp else _digest(file)
            for file, stamp in stamps.items()
        }
        return Contents(stamps, digests)


def survey(version: Path, file_name: str, with_code: bool) -> Survey:
    """A model may lie among unrelated files, such as this server's log."""
    try:
        model = model_file(version, file_name)
    except (Error, OSError):
        return Survey(_stamps([version]))
    if model.is_dir():
        parts = [model / name for name in _SAVED_MODEL_PARTS]
    else:
        parts = [model, model.with_name("assets.extra")]
        if model.suffix.lower() == ".onnx":
            parts += _weights_of(model, _stamp(model))
    if not (with_code and (version / CODE_FILE).is_file()):
        return Survey(_stamps(parts))
    written = own_writes(version)
    beside = {
        file: stamp for file, stamp in _stamps([version]).items() if os.path.realpath(file) not in written
    }
    return Survey(
        {**_stamps(parts), **{file: beside[file] for file in beside if file.endswith(".py")}}, beside
    )


@lru_cache(1024)
def _weights_of(model: Path, _: object) -> frozenset[Path]:
    """Those inside its folder. The model's stamp is given, so that it is read again only if it changes."""
    with suppress(OSError):
        names = map(Path, external_data_of(model))
        inside = (name for name in names if name.parts and not name.is_absolute() and ".." not in name.parts)
        return frozenset(model.parent / name for name in inside)
    return frozenset()


def _stamps(paths: Iterable[Path]) -> Stamps:
    return {file: stamp for path in paths for file in _files_under(path) if (stamp := _stamp(file))}


def _stamp(file: str | Path) -> tuple[int, ...]:
    with suppress(OSError, ValueError):
        if os.path.isfile(file):
            stat = os.stat(file)
            return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino
    return ()


def _files_under(path: Path) -> Iterator[str]:
    yield str(path)
    seen = set()
    for folder, folders, names in os.walk(path, followlinks=True) if os.path.isdir(path) else ():
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = [name for name in folders if is_new and not name.startswith((".", "__pycache__"))]
        yield from (os.path.join(folder, name) for name in names if is_new and not name.startswith("."))


def _digest(path: str) -> bytes:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
    return b""
