"""Which files the inputs name. A file that may hold data is never left out in silence."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import unquote

import pyarrow as pa

from asyncflow.batch.inputs.commits import disowned_parts, streamed_parts
from asyncflow.batch.inputs.dataset import for_each_file
from asyncflow.batch.inputs.delta import DELTA_LOG, DeltaTables
from asyncflow.batch.readers import reading
from asyncflow.batch.readers.source import DataFile
from asyncflow.batch.storage import KNOWN_SUFFIXES, LocalPlace, Place, Status
from asyncflow.errors import Error

# How Hive and Spark name the folder of a partition whose value is null.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_PARTITION = re.compile(r"[^=]+=.*", re.DOTALL)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice|changelog)(\.(txt|rst))?|.*\.(md|crc|md5|sha256|metadata)|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# What Spark, Hive, Impala, Delta Lake and Hadoop's committers keep beside the data, and macOS in an archive.
_MARKERS = re.compile(
    r"_(SUCCESS|(common_|spark_)?metadata|(committed|started)_\w+|temporary|logs|(task_)?tmp\.[-0-9].*"
    r"|impala_insert_staging|delta_log|change_data|symlink_format_manifest|_magic(_job-.*)?|_MACOSX)"
)
_ICEBERG_METADATA = re.compile(r".*\.metadata\.json(\.gz)?")


def find_files(locations: Iterable[Place], format: str | None, tables: DeltaTables) -> list[DataFile]:
    """In the order given. The files of a folder or a glob are sorted by path."""
    finder, files = _Finder(format, tables), dict[str, DataFile]()
    for location in locations:
        with reading(location, Error):
            found = sorted(finder.expanded(location), key=lambda file: file.place.path)
        if not found:
            raise Error(f"{location} holds no data file. A name must end in {KNOWN_SUFFIXES}")
        for file in found:
            if files.setdefault(file.place.address, file) is not file:
                raise Error(f"{file.place} is among the inputs twice, so its rows would be too. Name it once")
    if not files:
        raise Error("there is no input")
    found = list(files.values())
    return found if format == "files" else for_each_file(_looked_at, found, found)


def _looked_at(file: DataFile) -> DataFile:
    """A store's listing may spell a version otherwise than its answer about one file does."""
    if file.delta is not None and file.delta.empty:
        return file
    with reading(file.place, Error):
        return file._replace(status=file.place.status())


class _Finder:
    def __init__(self, format: str | None, tables: DeltaTables) -> None:
        self._format, self._tables = format, tables
        self._tables_around: dict[str, dict[str, DataFile] | None] = {}

    def expanded(self, location: Place) -> Iterable[DataFile]:
        try:
            return list(self._named(location, location.status()))
        except (FileNotFoundError, NotADirectoryError):
            if location.exists():
                raise
        matches = location.matches() if set("*?[") & set(location.path) else []
        if not matches:
            raise Error(f"{location}: there is no such file")
        # `**` matches a folder and what is in it.
        files: dict[str, DataFile] = {}
        fixed = len(re.split(r"[*?[]", location.path)[0].split("/")) - 1
        for match in matches:
            with reading(match, Error):
                status, folders = match.status(), match.path.split("/")[fixed:-1]
            is_named = status.kind == "file" and match.format is not None
            if not any(map(_is_hidden, folders)) and (is_named or self._takes(match, status)):
                files |= {file.place.path: file for file in self._named(match, status)}
        return files.values()

    def _named(self, place: Place, status: Status) -> Iterator[DataFile]:
        """The `key=value` folders just above it count, so that naming some partitions gives their values."""
        if status.kind == "other":
            raise Error(f"{place} is not a regular file. A job reads its input twice, so save it first")
        folder = place if status.kind == "folder" else place.parent
        above = list(itertools.takewhile(_PARTITION.fullmatch, reversed(folder.name.rstrip("/").split("/"))))
        partition = _partition_of(reversed(above))
        files = self._inside(place, partition) if place is folder else [DataFile(place, status, partition)]
        while _PARTITION.fullmatch(folder.base):
            folder = folder.parent
        for file in files:
            is_parquet = file.delta is None and (self._format or file.place.format) == "parquet"
            yield self._current(file, folder) if is_parquet else file

    def _current(self, file: DataFile, root: Place) -> DataFile:
        """The user may name a part of a table, whose folder keeps the files of its old versions."""
        if root.address not in self._tables_around:
            self._tables_around[root.address] = self._table_at(root)
        current = self._tables_around[root.address]
        if current is not None and file.place.address not in current:
            raise Error(f"{file.place} holds old rows of the Delta table {root.path}. Name that folder")
        return file if current is None else current[file.place.address]

    def _table_at(self, root: Place) -> dict[str, DataFile] | None:
        with suppress(PermissionError):
            if (root / DELTA_LOG).children():
                return {file.place.address: file for file in self._tables.files(root)}
            _refuse_other_tables(root.parent if root.base == "data" else root)
        return None

    def _inside(self, folder: Place, partition: Mapping[str, pa.Scalar]) -> Iterator[DataFile]:
        children = folder.children()
        if self._format != "files" and DELTA_LOG in children:
            yield from self._tables.files(folder)
            return
        if self._format != "files" and children.keys() & {"metadata", ".hoodie"}:
            _refuse_other_tables(folder)
        streamed, disowned = streamed_parts(folder, children), disowned_parts(folder, children)
        for name, status in sorted(children.items()):
            child = folder / name
            if not self._takes(child, status):
                continue
            if status.kind == "other":
                raise Error(f"{child} is a broken link, or not a regular file. Mend it, or remove it")
            files: Iterable[DataFile] = [DataFile(child, status, partition)]
            if status.kind == "folder":
                files = self._inside(child, {**partition, **_partition_of([name])})
            for file in files:
                # Nothing tells whether such a name sets rows aside. A camera's _DSC0001.JPG doesn't.
                if name.startswith("_") and "=" not in name and self._format != "files":
                    raise Error(
                        f"{file.place} may hold rows, though Spark leaves out a name such as {name}. To "
                        "score it, name the files with a glob, such as 'FOLDER/**/*.csv'. If not, move it"
                    )
                if name in disowned or (streamed is not None and file.place.base not in streamed):
                    raise Error(
                        f"{file.place} isn't among the parts that Spark has committed to {folder}, so its "
                        "rows may be stale or repeated. Wait for the write to end, or remove the file; or "
                        "name the files to score with a glob"
                    )
                yield file

    def _takes(self, place: Place, status: Status) -> bool:
        """Whether something that a folder or a glob holds is part of the data."""
        name = place.base
        if _is_hidden(name):
            return False
        if status.kind == "folder" or self._format == "files" or place.format is not None:
            return True
        if (status.kind == "file" and not status.size) or _NOT_DATA.fullmatch(name):
            return False
        if self._format is None:
            raise Error(
                f"can't tell the format of {place}. If it holds rows, give --format. "
                "If not, name the other files with a glob, such as 'FOLDER/**/*.parquet'"
            )
        return True


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or _MARKERS.fullmatch(name) is not None


def _partition_of(folders: Iterable[str]) -> dict[str, pa.Scalar]:
    """Values stay text, so `007` is `007`."""
    pairs = (folder.split("=", 1) for folder in folders if _PARTITION.fullmatch(folder))
    return {
        unquote(key): pa.scalar(None if value == _NULL_PARTITION else unquote(value), pa.string())
        for key, value in pairs
    }


def _is_hudi(folder: Place) -> bool:
    hoodie = folder / ".hoodie"
    return hoodie.exists() if isinstance(folder, LocalPlace) else bool(hoodie.children())


def _refuse_other_tables(folder: Place) -> None:
    """Their folders hold the files of old versions too, and only their own records tell which."""
    is_iceberg = any(map(_ICEBERG_METADATA.fullmatch, (folder / "metadata").children()))
    if is_iceberg or _is_hudi(folder):
        kind = "an Iceberg" if is_iceberg else "a Hudi"
        raise Error(
            f"{folder.name or folder.path} is {kind} table, which can't be "
            "read: its files include deleted and replaced rows. Export it to Parquet or Delta first"
        )
