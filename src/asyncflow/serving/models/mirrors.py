"""A local copy of models that are behind an fsspec URL, so that all else sees only folders.

Each poll lists the URL once. Every version gets a folder, but its files come only if it is to be served.
"""

import hashlib
import os
import posixpath
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from asyncflow.errors import Error, needs_extra, without_secrets

# What fsspec's file systems call the facts that change with a file's contents.
_MARKS = {"size", "etag", "generation", "mtime", "lastmodified", "last_modified", "updated", "created"}


def is_url(location: object) -> bool:
    return isinstance(location, str) and re.match(r"(?!file://)[\w+.:-]+://", location) is not None


@dataclass
class _State:
    lock: threading.Lock = field(default_factory=threading.Lock)
    # By local path: the remote path with its marks, as it was last listed and as it was last copied.
    listed: dict[Path, tuple[str, str]] = field(default_factory=dict)
    copied: dict[Path, tuple[str, str]] = field(default_factory=dict)
    folders: set[Path] = field(default_factory=set)


@dataclass(frozen=True)
class Mirror:
    """Making one touches nothing, as a request may name a URL that is then refused."""

    url: str

    @property
    def root(self) -> Path:
        name = posixpath.basename(self.url.rstrip("/")).strip(".") or "model"
        return Path(_scratch().name, hashlib.sha256(self.url.encode()).hexdigest()[:16], name)

    def require_driver(self) -> None:
        with needs_extra("serve", f"Serving {without_secrets(self.url)}"):
            import fsspec
        with self._explained():
            fsspec.get_filesystem_class(fsspec.utils.get_protocol(self.url))

    def sync(self) -> None:
        """Brings everything up to date but the versions' files."""
        root, state = self.root, _state(self.url)
        with self._explained():
            system, base = self._system()
            found = system.find(base, detail=True)
            listed = {}
            for path, facts in found.items():
                parts = [part for part in path.removeprefix(base).split("/") if part]
                if not any(part.startswith(".") for part in parts):
                    marks = sorted((name, str(facts[name])) for name in facts if name.lower() in _MARKS)
                    # A console makes a folder as an empty object whose name ends in a slash.
                    listed[root.joinpath(*parts, *[".folder"] * path.endswith("/"))] = path, repr(marks)
            folders = {folder for file in listed for folder in file.parents if folder.is_relative_to(root)}
            listed = {file: listed[file] for file in listed if file.name != ".folder" and file not in folders}
            with state.lock:
                for file in state.copied.keys() - listed.keys():
                    del state.copied[file]
                    file.unlink(missing_ok=True)
                for folder in state.folders - folders - {root}:
                    shutil.rmtree(folder, ignore_errors=True)
                for folder in folders - state.folders:
                    folder.mkdir(parents=True, exist_ok=True)
                state.listed, state.folders = listed, folders
            numbered = {folder for folder in folders - {root} if re.fullmatch("[0-9]+", folder.name)}
            versions = numbered - {folder.parent for folder in numbered}
            self._copy([file for file in listed if versions.isdisjoint(file.parents)])

    def fetch(self, version: Path) -> None:
        with self._explained():
            self._copy([file for file in _state(self.url).listed if version in file.parents])

    def drop(self, version: Path) -> None:
        """Frees the disk of a version that is no longer served."""
        state = _state(self.url)
        with state.lock:
            for file in [file for file in state.copied if version in file.parents]:
                del state.copied[file]
                file.unlink(missing_ok=True)

    def _copy(self, files: list[Path]) -> None:
        state = _state(self.url)
        for file in files:
            remote = state.listed.get(file)
            if remote is not None and state.copied.get(file) != remote:
                file.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=_scratch().name) as staging:
                    self._system()[0].get_file(remote[0], partial := os.path.join(staging, "part"))
                    with state.lock:
                        os.replace(partial, file)
                        state.copied[file] = remote

    def _system(self) -> tuple[Any, str]:
        import fsspec

        system, base = fsspec.core.url_to_fs(self.url, use_listings_cache=False)
        return system, base.rstrip("/")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Each driver has exceptions of its own."""
        try:
            yield
        except Exception as error:
            raise Error(without_secrets(f"can't read {self.url}: {type(error).__name__}: {error}")) from None


@cache
def _state(_: str) -> _State:
    return _State()


@cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    """Each worker has its own."""
    return tempfile.TemporaryDirectory(prefix="asyncflow-models-", ignore_cleanup_errors=True)
