"""Files as one data set, whose columns are those of them all."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from asyncflow.batch.inputs.selection import Header, MissingColumn, Selection, Wanted
from asyncflow.batch.readers import survey, surveying
from asyncflow.batch.readers.files import FilesSource
from asyncflow.batch.readers.source import DataFile, Needs, ReadOptions, Rows, Source, Unparsed
from asyncflow.batch.storage import LocalPlace
from asyncflow.batch.values.fitting import takes_fractions
from asyncflow.errors import Error
from asyncflow.frontend.interface import Port
from asyncflow.ir import STRING, DType
from asyncflow.ir.dtypes import is_float

T = TypeVar("T")
U = TypeVar("U")

# In a store, a survey is mostly waiting.
SURVEYS_AT_ONCE = 8


class Surveyed(NamedTuple):
    source: Source
    # One, but for `--format files`.
    files: Sequence[DataFile]

    @property
    def partition(self) -> Mapping[str, Any]:
        return self.files[0].partition if self.files else {}

    def names(self) -> list[str]:
        return _with(self.source.names, self.partition)

    def paths(self) -> list[str]:
        return _with(self.source.paths, self.partition)


@dataclass(frozen=True)
class Member:
    """A file, with the columns that a job takes from it, under the file's own names."""

    source: Source
    selection: Selection
    # Columns with one value: those of its partition, and nulls for those that only other files have.
    constants: Mapping[str, Any]
    kept_types: Mapping[str, Any]

    def read(self, start: int, stops: Iterable[int]) -> Generator[Unparsed, None, None]:
        with closing(self.source.read(start, stops)) as parts:
            for unparsed in parts:
                yield partial(self._completed, unparsed)

    def _completed(self, unparsed: Unparsed) -> Rows:
        rows = unparsed()
        for name, value in self.constants.items():
            rows.table = rows.table.append_column(name, pa.repeat(value, len(rows)))
        return rows


def for_each_file(work: Callable[[T], U], items: Sequence[T], files: Iterable[DataFile]) -> list[U]:
    if all(isinstance(file.place, LocalPlace) for file in files):
        return list(map(work, items))
    with ThreadPoolExecutor(SURVEYS_AT_ONCE) as threads:
        return list(threads.map(work, items))


def surveyed(files: Sequence[DataFile], wanted: Wanted, options: ReadOptions) -> list[Surveyed]:
    if options.format == "files":
        groups = [list(group) for _, group in itertools.groupby(files, lambda file: file.partition)]
        return [Surveyed(FilesSource(group), group) for group in groups]

    def one(file: DataFile) -> Surveyed:
        own = replace(wanted, besides=tuple(file.partition)) if file.partition else wanted
        return Surveyed(survey(file, own, options), [file])

    return for_each_file(one, files, files)


def selected(found: Sequence[Surveyed], wanted: Wanted) -> Selection:
    """A file without rows has no say, unless all are empty."""
    found = [each for each in found if each.source.rows] or found
    names, paths = Header(), Header()
    for own in dict.fromkeys(tuple(each.names()) for each in found):
        names.extend(own)
    for own in dict.fromkeys(tuple(each.paths()) for each in found):
        paths.extend(own)
    with surveying(found[0].source.name):
        try:
            return wanted.select_nested(names.names, paths.names)
        except MissingColumn as error:
            raise Error(f"{error}. {found[0].source.hint}".removesuffix(". ")) from None


def with_fills(
    whole: Selection, ports: Mapping[str, Port], fill: Mapping[str, str], nulls_as_nan: bool
) -> Selection:
    named, header = dict[str, str](), Header(whole.fed if fill else ())
    for term, value in fill.items():
        try:
            named |= {column: value for _, column in header.matches(term)}
        except MissingColumn:
            raise Error(f"--fill names {term!r}, which feeds no input. {header.listed()}") from None
    fills = {}
    for name, columns in whole.feeds.items():
        usual = dict.fromkeys(columns if nulls_as_nan and is_float(ports[name].spec.dtype) else (), "nan")
        fills[name] = usual | {column: named[column] for column in columns if column in named}
    return replace(whole, fills=fills)


def members_of(found: Sequence[Surveyed], whole: Selection, ports: Mapping[str, Port]) -> list[Member]:
    @cache
    def own_names(paths: tuple[str, ...]) -> dict[str, str]:
        header = Header(paths)
        return {column: own for column in whole.columns if (own := header.find(column)) is not None}

    def one(each: Surveyed) -> Member:
        with surveying(each.source.name):
            return _member(each, own_names(tuple(each.paths())), whole, ports)

    return for_each_file(one, found, (file for each in found for file in each.files[:1]))


def _member(found: Surveyed, own: Mapping[str, str], whole: Selection, ports: Mapping[str, Port]) -> Member:
    source, feeds = found.source, {}
    for name, columns in whole.feeds.items():
        absent = [column for column in columns if column not in own]
        if ports[name].optional and len(absent) == len(columns):
            continue
        unfilled = [column for column in absent if column not in whole.fills[name] or not own]
        if unfilled and source.rows:
            raise Error(
                f"there is no column {unfilled[0]!r} for input '{name}', though other files have it. "
                f"{Header(source.names).listed()}. To give its rows a value, add --fill {unfilled[0]}=VALUE"
            )
        feeds[name] = tuple(own.get(column, column) for column in columns)
    if not feeds and source.rows:
        raise Error(f"no column is named after an input. {Header(source.names).listed()}")
    fills = {name: {own.get(key, key): value for key, value in whole.fills[name].items()} for name in feeds}
    selection = Selection(
        feeds, {name: own.get(column, column) for name, column in whole.kept.items()}, fills
    )
    stored = set(source.paths)
    constants = {name: found.partition.get(name, pa.NA) for name in selection.columns if name not in stored}
    numeric: dict[str, Any] = {}
    texts = {
        column for name, columns in feeds.items() if ports[name].spec.dtype == STRING for column in columns
    }
    for name, columns in feeds.items():
        type = _parsed_type(ports[name].spec.dtype)
        for column in (each for each in columns if each in stored and each not in texts):
            # If it feeds two dtypes, only a whole number is exact for both.
            numeric[column] = type if numeric.get(column, type) == type else pa.int64()
    read = [name for name in selection.columns if name in stored]
    types = source.choose(Needs(read, stored.intersection(selection.kept.values()), numeric))
    types = {**types, **{name: value.type for name, value in constants.items()}}
    return Member(
        source, selection, constants, {name: types[column] for name, column in selection.kept.items()}
    )


def _parsed_type(dtype: DType) -> Any:
    return pa.float32() if dtype == "float32" else pa.float64() if takes_fractions(dtype) else pa.int64()


def kept_types_of(members: Sequence[Member]) -> dict[str, Any]:
    first, *others = [member for member in members if member.source.rows] or members
    schema = pa.schema(first.kept_types.items())
    for member in others:
        try:
            schema = pa.unify_schemas(
                [schema, pa.schema(member.kept_types.items())], promote_options="permissive"
            )
        except pa.ArrowException as error:
            raise Error(
                f"{member.source.name}: a kept column has another type than in earlier files ({error}). "
                "Score the files apart, or leave the column out of --keep"
            ) from None
    return {field.name: field.type for field in schema}


def _with(names: Sequence[str], partition: Mapping[str, Any]) -> list[str]:
    """A file's own column comes before a folder's of the same name."""
    return Header(names).extend(partition).names if partition else list(names)
