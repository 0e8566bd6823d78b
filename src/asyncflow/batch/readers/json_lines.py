"""JSON Lines: an object on each line.

Python's parser reads them, because pyarrow's gives up on a whole block for one bad line, and turns text
that looks like a date into a timestamp.
"""

import json
import logging
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from asyncflow.batch.outcomes import BadValue
from asyncflow.batch.readers.source import ReadOptions, Rows, printable
from asyncflow.batch.readers.text import SAMPLE_RECORDS, Lines, Records, TextSource, is_unicode
from asyncflow.batch.selection import MissingColumn, Selection, Wanted, plain
from asyncflow.batch.storage import Place
from asyncflow.errors import Error

log = logging.getLogger("asyncflow.batch")

# For a kept column whose values no one Arrow type holds exactly.
JSON_TEXT = pa.json_()
_ABSENT = object()


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise BadValue(f"it has the key {next(key for key in found if keys.count(key) > 1)!r:.60} twice")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


class JsonLinesSource(TextSource):
    def __init__(self, file: Place, wanted: Wanted, options: ReadOptions) -> None:
        super().__init__(file, options)
        with self._lines(self._start) as lines:
            sample = self._take(lines, SAMPLE_RECORDS)
        self.selection = _select(sample, wanted)
        if not sample:
            log.warning("%s is empty", file)
        kinds: dict[str, set[tuple[int, str]]] = {name: set() for name in self.selection.kept}
        for records in self._scan():
            objects = _objects(records) if kinds else []
            for name, own in self.selection.kept.items():
                kinds[name].update(kind for each in objects for kind in _kinds(_find(each, own)))
        self.kept_types = {name: _type_for(found) for name, found in kinds.items()}
        self.rows = max(0, self.rows - (options.footer_rows or 0))

    def _take(self, lines: Lines, count: int) -> Records:
        records = Records()
        while len(records) < count and (block := lines.take(count - len(records))):
            records.add_filled(block, lines.number - len(block) + 1, " \t\r\n\x1a")
        return records

    def _parse(self, records: Records) -> Rows:
        objects = _objects(records)
        fed = {column for columns in self.selection.feeds.values() for column in columns}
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


def _select(sample: Records, wanted: Wanted) -> Selection:
    objects = _objects(sample)
    if sample and _is_one_array(sample):
        raise Error("it is a JSON array, not an object on each line. Convert it, as with: jq -c '.[]'")
    if sample and len(sample.problems) == len(sample):
        raise Error(f"line {sample.lines[0]}: {sample.problems[0]}. JSON Lines has an object on each line")
    if not sample:
        return Selection(wanted.feeds, {name: name for name in wanted.keep})
    try:
        selection = wanted.select(list(dict.fromkeys(key for each in objects for key in each)))
        if selection.feeds.keys() == wanted.feeds.keys():
            return selection
    except MissingColumn:
        pass
    return wanted.select(list(dict.fromkeys(path for each in objects for path in _paths(each))))


def _is_one_array(sample: Records) -> bool:
    """As against a first line that is merely a bad row among objects."""
    if not sample.texts[0].lstrip().startswith("["):
        return False
    return len(sample) == 1 or not sample.texts[0].rstrip().endswith("]")


def _objects(records: Records) -> list[dict[str, Any]]:
    """An empty one for each bad record, whose problem is noted."""
    objects = []
    for at, text in enumerate(records.texts):
        try:
            # Files that were joined have a byte-order mark where each began.
            value = {} if at in records.problems else _DECODER.decode(text.lstrip("\ufeff").rstrip("\r\n"))
            if not isinstance(value, dict):
                raise BadValue("it is not a JSON object")
        except json.JSONDecodeError as error:
            value, records.problems[at] = {}, f"it is not valid JSON ({error.msg}: column {error.colno})"
        except (BadValue, ValueError, RecursionError) as error:
            value, records.problems[at] = {}, str(error)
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
