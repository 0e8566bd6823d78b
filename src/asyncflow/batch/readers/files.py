"""`--format files`: each file is a row, with the columns `path` and `data`."""

import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from asyncflow.batch.readers.source import DataFile, Needs, Rows, Source, Unparsed, batch_of, printable

# Arrow's limit for one value.
MAX_FILE_BYTES = 2**31 - 2
_TYPES = {"path": pa.string(), "data": pa.large_binary()}


class FilesSource(Source):
    names = paths = tuple(_TYPES)

    def __init__(self, files: Sequence[DataFile]) -> None:
        self._files = files
        self.name, self.rows = files[0].place.parent.name or ".", len(files)
        self.sizes = range(len(files) + 1), [0, *itertools.accumulate(file.status.size for file in files)]

    def choose(self, needs: Needs) -> Mapping[str, Any]:
        self._columns = needs.columns
        return {name: _TYPES[name] for name in needs.kept}

    def read(self, start: int, stops: Iterable[int]) -> Generator[Unparsed, None, None]:
        for stop in stops:
            yield partial(self._rows, self._files[start:stop])
            start = stop

    def origin(self, row: int) -> tuple[str, int]:
        return self._files[row].place.name, 1

    def _rows(self, files: Sequence[DataFile]) -> Rows:
        problems = {}
        values: dict[str, list[Any]] = {"path": [printable(file.place.name) for file in files]}
        values["data"] = [None] * len(files)
        for at, file in enumerate(files if "data" in self._columns else ()):
            if file.status.size > MAX_FILE_BYTES:
                problems[at] = "it is larger than the limit of 2 GiB"
                continue
            try:
                values["data"][at] = file.place.read()
            except (FileNotFoundError, PermissionError) as error:  # Any other failure is not this row's.
                problems[at] = f"it can't be read: {error.strerror or error}"
        columns = {name: pa.array(values[name], _TYPES[name]) for name in self._columns}
        return Rows(batch_of(columns, len(files)), problems)
