"""The folder in which finished rows wait until the output is whole. docs/batch.md specifies its format.

Every later release must open it: add keys if need be, and never change what one means.
"""

from __future__ import annotations

import json
import logging
import re
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from asyncflow.batch.outcomes import JobError, Reject, Scored
from asyncflow.batch.storage import Place
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

FORMAT = "asyncflow batch checkpoint"
VERSION = 1
MANIFEST = "job.json"
PUBLISHING = "publishing"
_PIECE = re.compile(r"([0-9]+)-([0-9]+)-([0-9a-f]{8})\.arrows")
_START_AGAIN = "To start again from the first row, add --overwrite"


class Piece(NamedTuple):
    """The file of the rows from `start` to `stop`."""

    start: int
    stop: int
    name: str


class Gap(NamedTuple):
    start: int
    stop: int


@dataclass(frozen=True)
class Checkpoint:
    folder: Place
    # Random. A Dask worker may still be writing for a job that has been started again.
    token: str

    @staticmethod
    def folder_of(output: Place) -> Place:
        return output.beside(f".{output.base}.checkpoint")

    @staticmethod
    def open(folder: Place, identity: Mapping[str, Any], overwrite: bool, resumable: bool) -> Checkpoint:
        """The one that is there if it belongs to this job, or else a new one."""
        if resumable and pieces_in(folder):
            try:
                return Checkpoint(folder, _matching_token(folder, identity))
            except Error as error:
                if not overwrite:
                    raise Error(f"can't resume from {folder}: {error}. {_START_AGAIN}") from None
                log.warning("Starting again from the first row: %s", error)
        checkpoint = Checkpoint(folder, secrets.token_hex(16))
        manifest = {"format": FORMAT, "version": VERSION, "token": checkpoint.token, **identity}
        with writing(folder):
            checkpoint.remove()
            folder.system.makedirs(folder.path, exist_ok=True)
            (folder / MANIFEST).write(json.dumps(manifest, indent=1).encode(), durable=True)
        return checkpoint

    def is_visible(self) -> bool:
        try:
            return bool(_manifest(self.folder).get("token") == self.token)
        except Error:
            return False

    def spans(self, start: int, stop: int) -> list[Piece | Gap]:
        """Sound pieces and the gaps between them, which together hold each of these rows once."""
        spans: list[Piece | Gap] = []
        for piece in pieces_in(self.folder):
            if start <= piece.start and piece.stop <= stop and self._read(piece) is not None:
                spans += [Gap(start, piece.start), piece]
                start = piece.stop
        return [span for span in (*spans, Gap(start, stop)) if span.start < span.stop]

    def save(self, scored: Scored) -> Piece:
        """It isn't synced: after a power cut its checksum tells whether it must be made again."""
        rejects = json.dumps([reject._asdict() for reject in scored.rejects])
        table = scored.table.replace_schema_metadata({"token": self.token, "rejects": rejects})
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        data = memoryview(sink.getvalue())
        name = f"{scored.start:012}-{scored.stop:012}-{zlib.crc32(data):08x}.arrows"
        with writing(self.folder):
            (self.folder / name).write(data)
        return Piece(scored.start, scored.stop, name)

    def load(self, piece: Piece) -> Scored:
        scored = self._read(piece)
        if scored is None:
            raise JobError(f"{self.folder / piece.name} is damaged or gone. Run the same command to resume")
        return scored

    def forget_kernel_failures(self) -> None:
        """So that the next run tries those rows again."""
        for piece in pieces_in(self.folder):
            scored = self._read(piece)
            if scored is not None and any(reject.from_kernel for reject in scored.rejects):
                (self.folder / piece.name).remove()

    def begin_publishing(self) -> None:
        """From here on, an output that exists may be this job's own."""
        with writing(self.folder):
            (self.folder / PUBLISHING).write(b"", durable=True)

    def remove(self) -> None:
        """Pieces go first, so that whatever an interruption leaves is still a checkpoint."""
        for piece in pieces_in(self.folder):
            (self.folder / piece.name).remove()
        self.folder.remove()

    def _read(self, piece: Piece) -> Scored | None:
        try:
            data = (self.folder / piece.name).read()
        except FileNotFoundError:
            return None
        if not data or not piece.name.endswith(f"-{zlib.crc32(data):08x}.arrows"):
            return None
        table = pa.ipc.open_stream(data).read_all()
        metadata = table.schema.metadata
        rejects = [
            Reject(*(each[key] for key in Reject._fields)) for each in json.loads(metadata[b"rejects"])
        ]
        if metadata[b"token"].decode() != self.token or len(table) + len(rejects) != piece.stop - piece.start:
            return None
        return Scored(piece.start, piece.stop, table.replace_schema_metadata(), rejects)


def pieces_in(folder: Place) -> list[Piece]:
    """By their first rows, the longer first. They may overlap, or be damaged."""
    matches = filter(None, map(_PIECE.fullmatch, folder.children()))
    pieces = [Piece(int(match[1]), int(match[2]), match[0]) for match in matches]
    return sorted(pieces, key=lambda piece: (piece.start, -piece.stop))


@contextmanager
def writing(place: Place) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise JobError(
            f"can't write {place}: {reason}. Put that right, and the same command resumes"
        ) from error


def _manifest(folder: Place) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read())
    except (FileNotFoundError, ValueError):
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Error(f"its {MANIFEST} is damaged or gone")
    if manifest.get("version") != VERSION:
        raise Error(f"it has version {manifest.get('version')}, which needs a later release of asyncflow")
    return manifest


def _matching_token(folder: Place, identity: Mapping[str, Any]) -> str:
    manifest = _manifest(folder)
    try:
        for difference in _differences(manifest, json.loads(json.dumps(identity))):
            raise Error(difference)
        return str(manifest["token"])
    except (KeyError, TypeError, AttributeError):
        raise Error(f"its {MANIFEST} is damaged") from None


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    same_files = new["model_files"] is not None and old.get("model_files") == new["model_files"]
    if old["model"] != new["model"] and not same_files:
        yield "the model has changed since the job began"
    if len(old["inputs"]) != len(new["inputs"]):
        yield f"the input has changed: it had {len(old['inputs'])} files, and now has {len(new['inputs'])}"
    for before, now in zip(old["inputs"], new["inputs"]):
        if any(before[key] != now[key] for key in ("bytes", "sha256", "version")):
            yield f"the input {now['name']} has changed since the job began"
    for name, value in new["settings"].items():
        if old["settings"].get(name) != value:
            before = json.dumps(old["settings"].get(name))
            yield f"--{name.replace('_', '-')} has changed: it was {before}, and is now {json.dumps(value)}"
    for before, now in zip(old["inputs"], new["inputs"]):
        if before["rows"] != now["rows"]:
            yield f"{now['name']} was read as {before['rows']:,} rows, and now as {now['rows']:,}"
