"""Delta tables. `deltalake` says which files and rows a version has, and they are then read as Parquet."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from asyncflow.batch.readers.source import DataFile, DeltaLayout
from asyncflow.batch.storage import LocalPlace, Place, Status
from asyncflow.errors import Error, needs_extra
from asyncflow.ir import Array

DELTA_LOG = "_delta_log"
# What this reader does itself, or what changes nothing for it.
_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint"}
_FEATURES |= {"vacuumProtocolCheck", "variantType"}
_CHECKPOINT = re.compile(r"([0-9]{20})\.checkpoint\.parquet")
_DOWNLOADS_AT_ONCE = 16


class DeltaTables:
    """Reads each table at the version that `pinned` has for its number and id, or else at the latest."""

    def __init__(self, pinned: Mapping[str, int]) -> None:
        self._pinned = pinned
        self._numbers: dict[str, int] = {}
        self.versions: dict[str, int] = {}

    def files(self, folder: Place) -> list[DataFile]:
        with needs_extra("batch", f"The Delta table {folder}"):
            import deltalake
        try:
            with _local(folder, None) as path:
                table = deltalake.DeltaTable(path)
                # A copy of a table has the same id.
                key = f"{self._numbers.setdefault(folder.address, len(self._numbers))}-{table.metadata().id}"
                latest = table.version()
                version = self.versions.setdefault(key, self._pinned.get(key, latest))
                if version == latest:
                    return _files_of(table, folder, path)
            with _local(folder, version) as path:
                return _files_of(deltalake.DeltaTable(path, version), folder, path)
        except (deltalake.exceptions.DeltaError, pa.ArrowException) as error:
            raise Error(f"can't read the Delta table {folder}: {error}") from error


@contextmanager
def _local(folder: Place, version: int | None) -> Iterator[str]:
    """A store's log is copied, so that fsspec alone needs its address and its keys."""
    if isinstance(folder, LocalPlace):
        yield folder.path
        return
    names = [name for name, status in (folder / DELTA_LOG).children().items() if status.kind == "file"]
    checkpoints = [int(match[1]) for match in map(_CHECKPOINT.fullmatch, names) if match]
    first = max((each for each in checkpoints if version is None or each <= version), default=0)
    needed = [f"{DELTA_LOG}/{name}" for name in names if name[:20].isdecimal() and int(name[:20]) >= first]
    needed += [f"{DELTA_LOG}/_sidecars/{name}" for name in (folder / DELTA_LOG / "_sidecars").children()]
    with tempfile.TemporaryDirectory(prefix="asyncflow-") as path:
        _copy(folder, needed, path)
        yield path


def _copy(folder: Place, names: list[str], path: str) -> None:
    def copy(name: str) -> None:
        target = LocalPlace(path, path) / name
        target.parent.make_folder()
        target.write((folder / name).read())

    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        list(threads.map(copy, names))


def _files_of(table: Any, folder: Place, path: str) -> list[DataFile]:
    unknown = set(table.protocol().reader_features or ()) - _FEATURES
    if table.metadata().configuration.get("delta.columnMapping.mode") == "id":
        unknown.add("columnMapping by id")
    if unknown:
        raise Error(f"the Delta table {folder} uses {', '.join(sorted(unknown))}. Export it to Parquet first")
    schema, keys = pa.schema(table.schema().to_arrow()), table.metadata().partition_columns
    stored = pa.schema(field for field in schema if field.name not in keys)
    actions = pa.table(table.get_add_actions())
    if not len(actions):
        log = folder / DELTA_LOG
        return [DataFile(log, Status("file", 0, ""), {}, DeltaLayout(schema, np.zeros(0, int), empty=True))]
    has_vectors = "deletion_vector" in actions.column_names
    has_vectors = has_vectors and actions["deletion_vector"].null_count < len(actions)
    deleted = _deleted_rows(table, folder, path) if has_vectors else {}
    files = []
    for at, name in enumerate(map(unquote, actions["path"].to_pylist())):
        if re.search(r"^/|^\w+:/|\0", name) or ".." in name.split("/"):
            raise Error(f"the Delta table {folder} has a file outside its folder: {name}. Make a deep clone")
        values = {key: actions["partition"][at][key].cast(schema.field(key).type) for key in keys}
        is_masked = has_vectors and actions["deletion_vector"][at].is_valid
        gone = deleted[os.path.basename(name)] if is_masked else np.zeros(0, int)
        files.append(DataFile(folder / name, Status("file", 0, ""), values, DeltaLayout(stored, gone)))
    return files


def _deleted_rows(table: Any, folder: Place, path: str) -> dict[str, Array]:
    """By the file's name, which has a UUID in it."""
    if not isinstance(folder, LocalPlace):
        _copy(folder, list(_vector_files(folder)), path)
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"]):
            deleted[os.path.basename(unquote(uri))] = np.flatnonzero(~np.asarray(kept.values))
    return deleted


def _vector_files(folder: Place, prefix: str = "") -> Iterator[str]:
    """They lie in the table's folder, or in one of a short random name."""
    for name, status in folder.children().items():
        if name.startswith("deletion_vector_"):
            yield prefix + name
        elif status.kind == "folder" and name.isalnum() and not prefix:
            yield from _vector_files(folder / name, f"{name}/")
