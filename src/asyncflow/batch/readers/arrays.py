"""NumPy's files, read a batch at a time. Each array of an .npz, or field of a record array, is a column."""

import io
import math
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from asyncflow.batch.inputs.selection import Wanted
from asyncflow.batch.readers.source import DataFile, Needs, ReadOptions, Rows, Source, Unparsed, batch_of
from asyncflow.batch.values.columns import column_of
from asyncflow.errors import Error
from asyncflow.ir import Array

# Room for some thousands of fields. NumPy reads a header as Python, which is slow if it is long.
MAX_HEADER_BYTES = 1 << 17


class _Stored:
    """One array in an open file."""

    def __init__(self, stream: IO[bytes], stack: ExitStack) -> None:
        head = io.BytesIO(stream.read(MAX_HEADER_BYTES))
        version, _ = np.lib.format.read_magic(head)
        header = np.lib.format.read_array_header_1_0 if version == 1 else np.lib.format.read_array_header_2_0
        try:
            self.shape, self._by_column, self.dtype = header(head, MAX_HEADER_BYTES)
        except (SyntaxError, TokenError, TypeError) as error:
            raise Error("its header is damaged") from error
        if version == 3 and self.dtype.names:  # Its header is in UTF-8, and is otherwise as in version 2.
            self.dtype.names = tuple(name.encode("latin-1").decode() for name in self.dtype.names)
        self._stream, self._offset, self._stack = stream, head.tell(), stack
        self._mapped: Array | None = None

    def checked_size(self) -> int:
        if self.dtype.hasobject:
            raise Error("it holds pickled objects, which are never loaded. Save text with dtype=str")
        if not self.shape:
            raise Error("it holds a scalar, not an array of rows")
        size = math.prod(self.shape) * self.dtype.itemsize
        if min(self.shape) < 0 or size > sys.maxsize - self._offset:
            raise Error("its header is damaged")
        self._stream.seek(self._offset + size - 1)
        if not self._stream.read(1):
            raise EOFError(f"it ends before the {self.shape[0]:,} rows that its header promises")
        return size

    def rows(self, start: int, count: int) -> Array:
        if self._by_column and count:
            return np.ascontiguousarray(self._map()[start : start + count])
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._stream.seek(self._offset + start * row_bytes)
        data = self._stream.read(count * row_bytes)
        if len(data) < count * row_bytes:
            raise EOFError("it has been cut short")
        return np.ndarray((count, *self.shape[1:]), self.dtype, data)

    def _map(self) -> Array:
        """In Fortran order a row is spread over the whole file, which may be compressed or far away."""
        if self._mapped is None:
            copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._stream.seek(self._offset)
            shutil.copyfileobj(self._stream, copy)
            copy.flush()
            self._mapped = np.memmap(copy, self.dtype, "r", shape=self.shape, order="F")
        return self._mapped


def _holds_characters(text: Array) -> bool:
    codes = np.frombuffer(text.tobytes(), np.dtype(np.uint32).newbyteorder(text.dtype.byteorder))
    return bool(codes.max(initial=0) <= sys.maxunicode)


class ArraySource(Source):
    def __init__(self, file: DataFile, wanted: Wanted, options: ReadOptions) -> None:
        self.name, self._file = file.place.name, file.place
        self._zipped = (options.format or file.place.format) == "npz"
        # A lone array has no name. It takes that of the only input, or else that of its file.
        required = [terms for name, terms in wanted.feeds.items() if name not in wanted.optional]
        self._lone_name = required[0][0] if len(required) == 1 else file.place.base.partition(".")[0]
        with ExitStack() as stack:
            arrays = self._arrays(stack)
        self.names = self.paths = list(arrays)
        self.rows = max((stored.shape[0] for stored, _ in arrays.values() if stored.shape), default=0)

    def choose(self, needs: Needs) -> Mapping[str, Any]:
        self._columns = needs.columns
        with ExitStack() as stack:
            arrays = self._arrays(stack)
            chosen = {name: arrays[name][0] for name in needs.columns}
            size = sum(stored.checked_size() for stored in set(chosen.values()))
            schema = self._table(arrays, 0, 0).schema
        if len({stored.shape[0] for stored in chosen.values()}) > 1:
            listed = ", ".join(f"'{name}' has {stored.shape[0]:,}" for name, stored in chosen.items())
            raise Error(f"its arrays must have the same number of rows, but {listed}")
        self.rows = next((stored.shape[0] for stored in chosen.values()), self.rows)
        self.sizes = [0, self.rows], [0, size]
        return {name: schema.field(name).type for name in needs.kept}

    def read(self, start: int, stops: Iterable[int]) -> Generator[Unparsed, None, None]:
        with ExitStack() as stack:
            arrays = self._arrays(stack)
            for stop in stops:
                yield partial(Rows, self._table(arrays, start, stop - start))
                start = stop

    def _table(self, arrays: dict[str, tuple[_Stored, str | None]], start: int, count: int) -> Any:
        loaded: dict[_Stored, Array] = {}
        columns: dict[str, Any] = {}
        for name in self._columns:
            stored, field = arrays[name]
            if stored not in loaded:
                loaded[stored] = stored.rows(start, count)
            array = loaded[stored] if field is None else loaded[stored][field]
            if array.dtype.kind == "U" and not _holds_characters(array):
                raise ValueError(f"the text of '{name}' is damaged")
            columns[name] = column_of(array)
        return batch_of(columns, count)

    def _arrays(self, stack: ExitStack) -> dict[str, tuple[_Stored, str | None]]:
        stream = stack.enter_context(self._file.unzipped())
        if not self._zipped:
            stored = _Stored(stream, stack)
            return {field or self._lone_name: (stored, field) for field in stored.dtype.names or [None]}
        try:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            return {
                name.removesuffix(".npy"): (_Stored(stack.enter_context(archive.open(name)), stack), None)
                for name in archive.namelist()
                if name.endswith(".npy")
            }
        except RuntimeError as error:  # It has a password, or is packed in a way that zipfile lacks.
            raise Error(f"{error}. Save it again with np.savez") from error
