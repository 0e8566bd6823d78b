"""JSON Lines: an object on each line.

pyarrow's parser reads a block whose values all have the types of the first rows. It gives up on a whole
block for one bad line, so Python's reads the others.
"""

import json
import logging
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.json

from asyncflow.batch.outcomes import BadValue
from asyncflow.batch.readers.source import ReadOptions, Rows, printable
from asyncflow.batch.readers.text import SAMPLE_RECORDS, Lines, Records, TextSource, is_unicode
from asyncflow.batch.selection import Selection, Wanted, plain
from asyncflow.batch.storage import Place
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

# For a kept column whose values no one Arrow type holds exactly.
JSON_TEXT = pa.json_()
_ABSENT = object()


class JsonLinesSource(TextSource):
    def __init__(self, file: Place, wanted: Wanted, options: ReadOptions) -> None:
        super().__init__(file, options)
        with self._lines(self._start) as lines:
            sample = self._take(lines, SAMPLE_RECORDS)
        objects = _objects(sample, ())
        self.selection = _select(sample, objects, wanted)
        if not sample:
            log.warning("%s is empty", file)
        kinds = {name: _kinds_in(objects, name) for name in self.selection.columns}
        kept = self.selection.kept
        for records in self._scan():
            if kept and _by_arrow(records, {name: _type_for(kinds[name]) for name in kept.values()}) is None:
                objects = _objects(records, ())
                for name in kept.values():
                    kinds[name] |= _kinds_in(objects, name)
        self._types = {name: _type_for(found) for name, found in kinds.items()}
        self.kept_types = self.selection.kept_from(self._types)
        self.rows = max(0, self.rows - (options.footer_rows or 0))

    def _take(self, lines: Lines, count: int) -> Records:
        records = Records()
        while len(records) < count and (block := lines.take(count - len(records))):
            records.add_filled(block, lines.number - len(block) + 1, " \t\r\n\x1a")
        return records

    def _parse(self, records: Records) -> Rows:
        columns = _by_arrow(records, self._types)
        if columns is not None:
            return Rows(
                len(records), columns, self.selection.kept_from(columns), {}, records.lines, records.texts
            )
        objects = _objects(records, {key for name in self._types for key in (name, *name.split("."))})
        fed = set(self.selection.fed)
        columns = {}
        for name in self.selection.columns:
            values = [each[name] if name in each else _find(each, name) for each in objects]
            for at in [at for at, value in enumerate(values) if value is _ABSENT]:
                values[at] = None
                if name in fed:
                    records.problems.setdefault(at, f"it has no key {name!r}")
            columns[name] = values
        kept = {name: _kept(columns[own], self.kept_types[name]) for name, own in self.selection.kept.items()}
        return Rows(len(records), columns, kept, records.problems, records.lines, records.texts)


def _by_arrow(records: Records, types: Mapping[str, pa.DataType]) -> dict[str, Any] | None:
    """None unless every record has every key, with a value that its type holds exactly."""
    if records.problems or JSON_TEXT in types.values():
        return None
    # With one object that starts on each line and as many in all, none spans lines.
    if not all(text.startswith("{") and text.rstrip().endswith("}") for text in records.texts):
        return None
    try:
        data = "".join(records.texts).encode()
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(
                explicit_schema=pa.schema(types.items()), unexpected_field_behavior="ignore"
            ),
        )
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    columns = {name: table[name].combine_chunks() for name in types}
    return columns if len(table) == len(records) and all(map(_is_plain, columns.values())) else None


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


def _select(sample: Records, objects: list[dict[str, Any]], wanted: Wanted) -> Selection:
    if sample and _is_one_array(sample):
        raise Error("it is a JSON array, not an object on each line. Convert it, as with: jq -c '.[]'")
    if sample and len(sample.problems) == len(sample):
        raise Error(f"line {sample.lines[0]}: {sample.problems[0]}. JSON Lines has an object on each line")
    if not sample:
        return Selection(wanted.feeds, {name: name for name in wanted.keep})
    keys = list(dict.fromkeys(key for each in objects for key in each))
    return wanted.select_nested(keys, _distinct_paths(objects))


def _is_one_array(sample: Records) -> bool:
    """As against a first line that is merely a bad row among objects."""
    if not sample.texts[0].lstrip().startswith("["):
        return False
    return len(sample) == 1 or not sample.texts[0].rstrip().endswith("]")


def _objects(records: Records, used: Container[str]) -> list[dict[str, Any]]:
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
    for at, text in enumerate(records.texts):
        try:
            # Files that were joined have a byte-order mark where each began.
            value = {} if at in records.problems else decoder.decode(text.lstrip("\ufeff").rstrip("\r\n"))
            if not isinstance(value, dict):
                raise BadValue("it is not a JSON object")
        except json.JSONDecodeError as error:
            value, records.problems[at] = {}, f"it is not valid JSON ({error.msg}: column {error.colno})"
        except (BadValue, ValueError, RecursionError) as error:
            value, records.problems[at] = {}, str(error)
        objects.append(value)
    return objects


def _distinct_paths(objects: list[dict[str, Any]]) -> Iterator[str]:
    """A generator, as most files never need their paths."""
    yield from dict.fromkeys(path for each in objects for path in _paths(each))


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
    elif isinstance(value, list) or (isinstance(value, str) and not is_unicode(value)):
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
