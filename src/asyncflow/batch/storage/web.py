"""A file on a web server. It is read in ranges if the server gives them, and otherwise downloaded once."""

from __future__ import annotations

import hashlib
import os
import posixpath
import tempfile
import threading
import weakref
from dataclasses import dataclass, field
from typing import IO, Any

from asyncflow.batch.storage.places import Status
from asyncflow.batch.storage.stores import StorePlace, failure, status_of


class _Download:
    """A temporary copy. Each process makes its own, and must get what the first one got."""

    def __init__(self, digest: str | None = None) -> None:
        self.digest, self.path, self._lock = digest, "", threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Download, (self.digest,)

    def fetch(self, place: WebPlace) -> str:
        with self._lock:
            if not self.path:
                descriptor, path = tempfile.mkstemp(prefix="asyncflow-")
                os.close(descriptor)
                weakref.finalize(self, os.unlink, path)
                place.ask(place.system.get_file, place.path, path)
                with open(path, "rb") as file:
                    digest = hashlib.file_digest(file, "sha256").hexdigest()
                if self.digest not in (None, digest):
                    raise OSError("the server sends other contents each time. Save it to a file first")
                self.digest, self.path = digest, path
            return self.path


@dataclass(frozen=True)
class WebPlace(StorePlace):
    _download: _Download = field(default_factory=_Download, init=False, compare=False)

    @property
    def base(self) -> str:
        return posixpath.basename(self.path.partition("?")[0])

    def status(self) -> Status:
        try:
            info = self.ask(self.system.info, self.path)
        except FileNotFoundError as error:
            # fsspec calls every failure that.
            cause = error.__cause__
            if cause is not None and getattr(cause, "status", None) != 404:
                raise failure(cause) from cause
            raise
        if info["size"] is None:  # The reply is chunked or compressed.
            return Status("file", os.path.getsize(self._download.fetch(self)), str(self._download.digest))
        return status_of(info)

    def children(self) -> dict[str, Status]:
        return {}

    def open(self, mode: str) -> IO[bytes]:
        if mode == "rb" and (self._download.digest or not self._gives_ranges()):
            return open(self._download.fetch(self), mode)
        return super().open(mode)

    def _gives_ranges(self) -> bool:
        try:
            with self.ask(self.system.open, self.path, cache_type="none") as file:
                self.ask(file.seek, 1)
                return len(self.ask(file.read, 1)) == 1
        except OSError:
            return False
