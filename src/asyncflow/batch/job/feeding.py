"""Rows to a function's arguments. Rows that can't share a call are grouped apart, and bad ones are named."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from asyncflow.batch.columns import is_list
from asyncflow.batch.conversion import Converter
from asyncflow.batch.numerals import AmbiguousNumber
from asyncflow.batch.outcomes import BadValue
from asyncflow.batch.readers.delimited import DelimitedSource
from asyncflow.batch.readers.source import Column, Rows, Source
from asyncflow.errors import Error
from asyncflow.frontend.interface import Port
from asyncflow.ir import STRING, Array
from asyncflow.ir.dtypes import contents_key


class AmbiguousRow(Error):
    def __init__(self, at: int, reason: str) -> None:
        super().__init__(reason)
        self.at = at


@dataclass(frozen=True)
class Group:
    """Some of a chunk's rows, by their ascending positions in it, and arrays with a row for each."""

    positions: Array
    arrays: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Group:
        return Group(self.positions[index], {name: array[index] for name, array in self.arrays.items()})

    @staticmethod
    def by_shape(groups: Iterable[Group]) -> list[Group]:
        """Those whose rows have the same shapes, joined."""
        alike: dict[Any, list[Group]] = {}
        for group in groups:
            alike.setdefault(tuple(array.shape[1:] for array in group.arrays.values()), []).append(group)
        return [each[0] if len(each) == 1 else _joined(each) for each in alike.values()]


class Feeder:
    def __init__(self, inputs: Mapping[str, Port], batched: frozenset[str], nulls_as_nan: bool) -> None:
        self._inputs, self._batched, self._nulls_as_nan = inputs, batched, nulls_as_nan

    def groups(self, source: Source, rows: Rows) -> list[Group]:
        """Each has rows of one shape, which agree in the inputs that have no axis of rows.

        The rows that are left out are added to `rows.problems`.
        """
        positions = np.delete(np.arange(rows.count), list(rows.problems))
        runs = self._runs(source, rows, positions, by_length=True) if len(positions) else ()
        return [group for alike in Group.by_shape(runs) for group in self._agreeing(alike)]

    def _runs(self, source: Source, rows: Rows, positions: Array, by_length: bool = False) -> Iterator[Group]:
        """Conversion is quick for many rows at once but fails for all of them, so a failure is split up."""
        try:
            arrays = {name: self._array(source, rows, name, positions) for name in source.selection.feeds}
        except (BadValue, AmbiguousNumber) as error:
            if len(positions) > 1:
                for part in (
                    _by_length(source, rows, positions) if by_length else np.array_split(positions, 2)
                ):
                    yield from self._runs(source, rows, part)
            elif isinstance(error, AmbiguousNumber):
                raise AmbiguousRow(int(positions[0]), str(error)) from None
            else:
                rows.problems[int(positions[0])] = str(error)
        else:
            yield Group(positions, arrays)

    def _array(self, source: Source, rows: Rows, name: str, positions: Array) -> Array:
        port, columns = self._inputs[name], source.selection.feeds[name]
        shape = port.spec.shape and port.spec.shape[name in self._batched :]
        # A cell of text that feeds one string is that string, whatever it begins with.
        is_one_string = port.spec.dtype == STRING and all(size == 1 for size in shape or ())
        lists = isinstance(source, DelimitedSource) and not is_one_string
        converter = Converter(port.spec.dtype, source.numerals, self._nulls_as_nan, lists)
        parts = []
        for column in columns:
            try:
                parts.append(converter.array(_taken(rows.columns[column], positions)))
            except (BadValue, AmbiguousNumber) as error:
                raise type(error)(f"column {column!r} {error}") from None
        array = parts[0] if len(parts) == 1 else _gathered(parts)
        fitted = array.shape[1:] if shape is None else _fitted_shape(array.shape[1:], shape)
        if fitted is None:
            subject = f"column {columns[0]!r} has" if len(columns) == 1 else f"{len(columns)} columns give"
            raise BadValue(f"{subject} {_amount(array.shape[1:])}, but input '{name}' is {port.type}")
        return array.reshape(len(array), *fitted)

    def _agreeing(self, group: Group) -> list[Group]:
        whole = [array for name, array in group.arrays.items() if name not in self._batched]
        if not (whole and self._batched):
            return [group]
        members: dict[Any, list[int]] = {}
        for at in range(len(group)):
            members.setdefault(tuple(contents_key(array[at : at + 1]) for array in whole), []).append(at)
        return [group[rows] for rows in members.values()]


def _joined(groups: Sequence[Group]) -> Group:
    arrays = {name: np.concatenate([group.arrays[name] for group in groups]) for name in groups[0].arrays}
    positions = np.concatenate([group.positions for group in groups])
    joined = Group(positions, arrays)
    return joined[np.argsort(positions)] if (positions[1:] < positions[:-1]).any() else joined


def _taken(column: Column, positions: Array) -> Column:
    if positions[-1] - positions[0] < len(positions):
        return column[int(positions[0]) : int(positions[-1]) + 1]
    return [column[at] for at in positions.tolist()] if isinstance(column, list) else column.take(positions)


def _by_length(source: Source, rows: Rows, positions: Array) -> list[Array]:
    """Halving alone would take ragged rows one at a time."""
    lengths = np.stack([_lengths(rows.columns[column])[positions] for column in source.selection.fed], axis=1)
    _, kinds, counts = np.unique(lengths, axis=0, return_inverse=True, return_counts=True)
    return np.split(positions[np.argsort(kinds, kind="stable")], np.cumsum(counts)[:-1])


def _lengths(column: Column) -> Array:
    """It need only tend to differ between lists of different lengths."""
    if isinstance(column, list):
        return np.array([len(value) if isinstance(value, list) else 0 for value in column])
    if is_list(column.type):
        return np.asarray(pc.list_value_length(column).fill_null(0))
    if pa.types.is_string(column.type):
        commas = pc.if_else(pc.starts_with(column, "["), pc.count_substring(column, ","), 0)
        return np.asarray(commas.fill_null(0))
    return np.zeros(len(column), int)


def _gathered(parts: Sequence[Array]) -> Array:
    """Side by side. pyarrow transposes in blocks, several times faster than NumPy."""
    if parts[0].dtype.char in "fdilq" and all(part.ndim == 1 for part in parts):
        table = pa.record_batch(list(map(pa.array, parts)), names=list(map(str, range(len(parts)))))
        return np.asarray(table.to_tensor().to_numpy())
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def _fitted_shape(given: tuple[int, ...], wanted: Sequence[int | str | None]) -> tuple[int, ...] | None:
    """Axes of one may come or go, and a flat list may fill a fixed shape. Values never move."""
    long_given = tuple(size for size in given if size != 1)
    long_wanted = [size for size in wanted if size != 1]
    for sizes in (given, long_given, given or (1,)):
        for pattern in (wanted, long_wanted):
            if len(sizes) == len(pattern) and all(
                a == b for a, b in zip(sizes, pattern) if isinstance(b, int)
            ):
                rest = iter(sizes)
                return (
                    sizes if pattern is wanted else tuple(1 if size == 1 else next(rest) for size in wanted)
                )
    fixed = tuple(size for size in wanted if isinstance(size, int))
    is_flat = len(given) == 1 and len(fixed) == len(wanted)
    return fixed if is_flat and given[0] == math.prod(fixed) else None


def _amount(shape: tuple[int, ...]) -> str:
    if len(shape) > 1:
        return f"the shape {list(shape)}"
    return "one value" if shape in ((), (1,)) else f"{shape[0]} values"
