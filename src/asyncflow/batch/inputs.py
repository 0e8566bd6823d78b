"""Which files the inputs name, and how to tell that one has changed."""

import hashlib
import logging
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from asyncflow.batch.storage import KNOWN_SUFFIXES, Place
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

# Part of the checkpoint's format. A file up to twice this size is known by its contents alone.
SAMPLED_BYTES = 4 << 20
# What fsspec's file systems call a file's version, the most telling first.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "updated", "created")


def find_files(locations: Iterable[Place]) -> list[Place]:
    """In the order given. The files of a folder or a glob are sorted by path."""
    files: dict[tuple[Any, str], Place] = {}
    for location in locations:
        try:
            found = list(_expanded(location))
        except OSError as error:
            raise Error(f"can't read {location}: {error.strerror or error}") from error
        if not found:
            raise Error(f"{location} holds no data file. A name must end in {KNOWN_SUFFIXES}")
        for file in found:
            key = file.system, file.real_path
            if key in files:
                raise Error(f"{file} is among the inputs twice, so its rows would be too. Name it once")
            files[key] = file
    if not files:
        raise Error("there is no input")
    return list(files.values())


def _expanded(location: Place) -> Iterator[Place]:
    system = location.system
    if system.isfile(location.path):
        yield location
    elif system.isdir(location.path):
        yield from _inside(location)
    elif location.is_local and location.exists():
        raise Error(f"{location} is not a regular file. A job reads its input twice, so save it first")
    else:
        matches = sorted(system.glob(location.path)) if set("*?[") & set(location.path) else []
        # As in a shell, a wildcard doesn't match what is hidden.
        matches = [path for path in matches if path.count("/.") <= location.path.count("/.")]
        if not matches:
            raise Error(f"{location}: there is no such file")
        for path in matches:
            match = Place(system, path, path if location.is_local else system.unstrip_protocol(path))
            yield from _inside(match) if system.isdir(path) else [match]


def _inside(folder: Place) -> Iterator[Place]:
    found = folder.system.find(folder.path, withdirs=False)
    for path in sorted(found):
        relative = posixpath.relpath(path, folder.path)
        # Spark, Hive and this runner keep their own records under such names.
        if any(part.startswith((".", "_")) for part in relative.split("/")):
            continue
        file = folder / relative
        if file.system.isdir(path):  # A link, which `find` doesn't follow.
            yield from _inside(file)
        elif file.format is None:
            log.warning("Leaving out %s: its name is not that of a data file", file)
        else:
            yield file


def version_of(file: Place) -> tuple[int, str]:
    """The size, and the ETag or the time of the last change."""
    info = file.system.info(file.real_path)
    return int(info["size"]), next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")


def stamp_of(file: Place) -> dict[str, Any]:
    """A large file isn't read in full just for this, so its version stands in for its middle."""
    size, version = version_of(file)
    with file.open("rb") as stream:
        digest = hashlib.sha256(stream.read(SAMPLED_BYTES))
        if size > SAMPLED_BYTES:
            stream.seek(max(SAMPLED_BYTES, size - SAMPLED_BYTES))
            digest.update(stream.read(SAMPLED_BYTES))
    return {
        "bytes": size,
        "sha256": digest.hexdigest(),
        "version": version if size > 2 * SAMPLED_BYTES else "",
    }
