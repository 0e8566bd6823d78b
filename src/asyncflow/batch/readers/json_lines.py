"""JSON Lines: an object on each line.

pyarrow's parser reads a block whose values all have the types of the first rows. It gives up on a whole
block for one bad line, so Python's reads the others.
"""

import json
import logging
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from asyncflow.batch.inputs.selection import Wanted, plain
from asyncflow.batch.outcomes import BadValue
from asyncflow.batch.readers.records import Records, is_utf8
from asyncflow.batch.readers.source import DataFile, Needs, ReadOptions, Rows, batch_of, printable
from asyncflow.batch.readers.text import TextSource
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

# For a kept column whose values no one Arrow type holds exactly.
JSON_TEXT = pa.json_()
# The types that pyarrow tries are those of this many records.
SAMPLE_RECORDS = 1000
# Where keys are data, pyarrow would make a column for each.
MAX_TYPED_PATHS = 1000
_BLANK = " \t\r\n\x1a"
_ABSENT = object()


class JsonLinesSource(TextSource):
    def __init__(self, file: DataFile, wanted: Wanted, options: ReadOptions) -> None:
        super().__init__(file.place, options)
        keys = _Keys()
        with self._opened() as text:
            for at, records in enumerate(self._scan(text)):
                if not at:
                    self._check_start(records[:SAMPLE_RECORDS])
                    keys.add(records[:SAMPLE_RECORDS])
                # Any line may bring a key that a glob takes, or that an input with a default is named after.
                if not wanted.is_named_in([*keys.paths, *wanted.besides]):
                    keys.add(records)
        self.names, self.paths = list(keys.outermost), list(keys.paths)
        if not self.rows:
            log.warning("%s is empty", self.name)
            self.names = self.paths = list(dict.fromkeys(wanted.terms))
        self.rows = max(0, self.rows - (options.footer_rows or 0))

    def _check_start(self, sample: Records) -> None:
        first = sample.text(0)
        if "\0" in first:
            raise Error(f"line {sample.lines[0]}: {self._not_text}")
        # As against a first line that is merely a bad row among objects.
        if first.lstrip().startswith("[") and (len(sample) == 1 or not first.rstrip().endswith("]")):
            raise Error("it is a JSON array, not an object on each line. Convert it, as with: jq -c '.[]'")
        problems: dict[int, str] = {}
        if not any(_objects(sample, (), problems)) and len(problems) == len(sample):
            raise Error(f"line {sample.lines[0]}: {problems[0]}. JSON Lines has an object on each line")

    def choose(self, needs: Needs) -> Mapping[str, Any]:
        for name in needs.kept:
            if printable(name) != name:
                raise Error(f"the key {name!r:.60} is not text. Give --encoding, or --keep only the others")
        kinds: dict[str, set[tuple[int, str]]] = {name: set() for name in needs.columns}
        with self._opened() as text:
            for at, block in enumerate(self._blocks if needs.kept else self._blocks[:1]):
                records = self._records(text, block)
                if not at:
                    objects = _objects(records[:SAMPLE_RECORDS], (), {})
                    kinds = {name: _kinds_in(objects, name) for name in kinds}
                if (
                    needs.kept
                    and _by_arrow(records, {name: _type_for(kinds[name]) for name in needs.kept}) is None
                ):
                    objects = _objects(records, (), {})
                    for name in needs.kept:
                        kinds[name] |= _kinds_in(objects, name)
        self._types = {name: _type_for(found) for name, found in kinds.items()}
        self._kept_types = {name: type for name, type in self._types.items() if name in needs.kept}
        return self._kept_types

    def _split(self, lines: Records, has_more: bool) -> tuple[Records, int]:
        return lines.without_blanks(_BLANK, lambda text: not text.strip(_BLANK)), len(lines)

    def _parse(self, records: Records) -> Rows:
        table = _by_arrow(records, self._types)
        if table is not None:
            return Rows(table, {}, records)
        problems = dict.fromkeys(records.not_text(), self._not_text)
        objects = _objects(
            records, {key for name in self._types for key in (name, *name.split("."))}, problems
        )
        loose, absent = {}, {}
        for name in self._types:
            values = [each[name] if name in each else _find(each, name) for each in objects]
            absent[name] = np.array([value is _ABSENT for value in values])
            loose[name] = [None if value is _ABSENT else value for value in values]
        kept = {name: _kept(loose[name], type) for name, type in self._kept_types.items()}
        return Rows(batch_of(kept, len(records)), problems, records, loose, absent)


class _Keys:
    """All that records have, in the order in which they first come."""

    def __init__(self) -> None:
        self.outermost: dict[str, None] = {}
        self.paths: dict[str, None] = {}
        self._schema: Any = None

    def add(self, records: Records) -> None:
        if self._schema is not None and _read(records, self._schema, unexpected="error") is not None:
            return
        objects = _objects(records, (), {})
        self.outermost |= dict.fromkeys(key for each in objects for key in each)
        self.paths |= dict.fromkeys(path for each in objects for path in _paths(each))
        if len(self.paths) <= MAX_TYPED_PATHS:
            with suppress(pa.ArrowException, OverflowError, UnicodeError, TypeError):
                self._schema = pa.schema(pa.infer_type(objects).fields)


def _read(records: Records, schema: Any, unexpected: str) -> Any:
    data = records.whole()
    try:
        return pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=unexpected),
        )
    except pa.ArrowException:
        return None


def _by_arrow(records: Records, types: Mapping[str, pa.DataType]) -> Any:
    """None unless every record has every key, with a value that its type holds exactly."""
    if not types or JSON_TEXT in types.values() or not is_utf8(records.data):
        return None
    codes, last = np.frombuffer(records.data, np.uint8), records.stops - 1
    for end in b"\n\r":
        last = last - (codes[last] == end)
    # With one object that starts on each line and as many in all, none spans lines.
    if (codes[records.starts] != ord("{")).any() or (codes[last] != ord("}")).any():
        return None
    try:
        table = _read(records, pa.schema(types.items()), unexpected="ignore")
        if table is None or len(table) != len(records):
            return None
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    batch = table.combine_chunks().to_batches()[0]
    return batch if all(map(_is_plain, batch.columns)) else None


def _is_plain(column: Any) -> bool:
    """Without nulls, or numbers so large that it matters whether they were integers."""
    if column.null_count:
        return False
    if pa.types.is_list(column.type):
        return _is_plain(column.flatten())
    if column.type not in (pa.int64(), pa.float64()):
        return True
    numbers = column.to_numpy()
    return not ((numbers >= 2**53) | (numbers <= -(2**53))).any()


def _objects(records: Records, used: Container[str], problems: dict[int, str]) -> list[dict[str, Any]]:
    """An empty one for each bad record, whose problem is noted. A key that is `used` may come only once."""

    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(pairs)
        if len(found) < len(pairs):
            for key, count in Counter(key for key, _ in pairs).items():
                if count > 1 and key in used:
                    raise BadValue(f"it has the key {key!r:.60} twice")
        return found

    decoder = json.JSONDecoder(object_pairs_hook=checked, strict=False)
    objects = []
    for at, text in enumerate(records.texts()):
        try:
            # Files that were joined have a byte-order mark where each began.
            value = {} if at in problems else decoder.decode(text.lstrip("\ufeff").rstrip("\r\n"))
            if not isinstance(value, dict):
                raise BadValue("it is not a JSON object")
        except json.JSONDecodeError as error:
            value, problems[at] = {}, f"it is not valid JSON ({error.msg}: column {error.colno})"
        except (BadValue, ValueError, RecursionError) as error:
            value, problems[at] = {}, str(error)
        objects.append(value)
    return objects


def _paths(value: dict[str, Any]) -> Iterator[str]:
    for key, item in value.items():
        yield key
        if isinstance(item, dict):
            yield from (f"{key}.{path}" for path in _paths(item))


def _find(value: dict[str, Any], name: str) -> Any:
    """The value under a key, a key spelt a little otherwise, or a path such as `features.age`."""
    if name in value:
        return value[name]
    for key, item in value.items():
        if isinstance(item, dict) and name.startswith(f"{key}."):
            found = _find(item, name[len(key) + 1 :])
            if found is not _ABSENT:
                return found
    alike = [item for key, item in value.items() if plain(key) == plain(name)]
    return alike[0] if len(alike) == 1 else _ABSENT


def _kinds_in(objects: list[dict[str, Any]], name: str) -> set[tuple[int, str]]:
    return {kind for each in objects for kind in _kinds(_find(each, name))}


def _kinds(value: Any, depth: int = 0) -> Iterator[tuple[int, str]]:
    """What a value is made of, and inside how many lists."""
    if isinstance(value, list) and depth < 32:
        yield depth, "list"
        for item in value:
            yield from _kinds(item, depth + 1)
    elif type(value) is int and abs(value) > 2**53:
        yield depth, "long" if -(2**63) <= value < 2**63 else "other"
    elif isinstance(value, list) or (isinstance(value, str) and printable(value) != value):
        yield depth, "other"
    elif value is not None and value is not _ABSENT:
        yield depth, type(value).__name__


def _type_for(kinds: set[tuple[int, str]], depth: int = 0) -> pa.DataType:
    here = {kind for at, kind in kinds if at == depth}
    if here == {"list"}:
        item = _type_for(kinds, depth + 1)
        return item if item == JSON_TEXT else pa.list_(item)
    holders = [
        (set(), pa.null()),
        ({"str"}, pa.string()),
        ({"bool"}, pa.bool_()),
        ({"int", "long"}, pa.int64()),
        ({"int", "float"}, pa.float64()),
    ]
    return next((type for held, type in holders if here <= held), JSON_TEXT)


def _kept(values: list[Any], type: pa.DataType) -> Any:
    if type != JSON_TEXT:
        return pa.array(values, type)
    texts = [None if value is None else printable(json.dumps(value, ensure_ascii=False)) for value in values]
    return pa.ExtensionArray.from_storage(JSON_TEXT, pa.array(texts, pa.string()))
