"""The folder in which finished rows wait until the output is whole: see docs/reference/checkpoint.md.

Every later release must open it: add keys if need be, and never change what one means.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from asyncflow.batch.outcomes import JobError, Reject, Scored
from asyncflow.batch.storage import Place
from asyncflow.batch.writers.drafts import writing
from asyncflow.errors import Error

FORMAT = "asyncflow batch checkpoint"
VERSION = 1
MANIFEST = "job.json"
PUBLISHING = "publishing"
_PIECE = re.compile(r"([0-9]+)-([0-9]+)-([0-9a-f]{8})\.arrows")


class Piece(NamedTuple):
    """A file that has the rows from `start` to `stop`, and perhaps more."""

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
    # The kept columns. An earlier release may have seen fewer, or other types, and its pieces are made again.
    kept: Mapping[str, Any]
    columns: int

    @staticmethod
    def folder_of(output: Place) -> Place:
        return output.beside(f".{output.base}.checkpoint")

    def begin(self, identity: Mapping[str, Any]) -> None:
        with writing(self.folder):
            self.remove()
            self.folder.make_folder()
        self.record({"format": FORMAT, "version": VERSION, "token": self.token, **identity})

    def record(self, manifest: Mapping[str, Any]) -> None:
        with writing(self.folder):
            (self.folder / MANIFEST).write(json.dumps(manifest, indent=1).encode(), durable=True)

    def is_visible(self) -> bool:
        try:
            return bool(manifest_in(self.folder).get("token") == self.token)
        except Error:
            return False

    def spans(self, start: int, stop: int, *, checked: bool = True) -> list[Piece | Gap]:
        """Sound pieces and the gaps between them, which together hold each of these rows once."""
        spans: list[Piece | Gap] = []
        for piece in pieces_in(self.folder):
            first, last = max(start, piece.start), min(stop, piece.stop)
            if first < last and not (checked and self._read(piece) is None):
                spans += [Gap(start, first), Piece(first, last, piece.name)]
                start = last
        return [span for span in (*spans, Gap(start, stop)) if span.start < span.stop]

    def save(self, scored: Scored) -> Piece:
        """It isn't synced: after a power cut its checksum tells whether it must be made again."""
        rejects = json.dumps([reject._asdict() for reject in scored.rejects])
        notes = {"token": self.token, "rejects": rejects, "recovered": json.dumps(list(scored.recovered))}
        table = scored.table.replace_schema_metadata(notes)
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
        return scored.between(piece.start, piece.stop)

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
        """The manifest goes last, so that whatever an interruption leaves is still a checkpoint."""
        self.folder.remove_children([piece.name for piece in pieces_in(self.folder)])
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
        start, stop = map(int, piece.name.split("-")[:2])
        if metadata[b"token"].decode() != self.token or len(table) + len(rejects) != stop - start:
            return None
        types = dict(zip(table.column_names, table.schema.types))
        if len(types) != self.columns or any(types.get(name) != type for name, type in self.kept.items()):
            return None
        recovered = json.loads(metadata.get(b"recovered", b"[]"))
        return Scored(start, stop, table.replace_schema_metadata(), rejects, recovered)


def pieces_in(folder: Place) -> list[Piece]:
    """By their first rows, the longer first. They may overlap, or be damaged."""
    matches = filter(None, map(_PIECE.fullmatch, folder.children()))
    pieces = [Piece(int(match[1]), int(match[2]), match[0]) for match in matches]
    return sorted(pieces, key=lambda piece: (piece.start, -piece.stop))


def manifest_in(folder: Place) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read())
    except (FileNotFoundError, ValueError):
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Error(f"its {MANIFEST} is damaged or gone")
    if manifest.get("version") != VERSION:
        raise Error(f"it has version {manifest.get('version')}, which needs a later release of asyncflow")
    return manifest
