"""Rows to a function's arguments. Rows that can't share a call are grouped apart, and bad ones are named."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from asyncflow.batch.inputs.dataset import Member
from asyncflow.batch.job.settings import Settings
from asyncflow.batch.outcomes import BadValue, InDoubt
from asyncflow.batch.readers.source import Column, Rows
from asyncflow.batch.values.columns import is_list, is_text, list_lengths, row_bytes
from asyncflow.batch.values.conversion import Converter, text_parser
from asyncflow.batch.values.fitting import fitted_to
from asyncflow.batch.values.numerals import Numerals
from asyncflow.batch.values.times import NEEDS_UNIT, spells_time
from asyncflow.errors import Error
from asyncflow.frontend.interface import Port
from asyncflow.ir import STRING, Array
from asyncflow.ir.dtypes import contents_key

# More columns than this are converted as one, since each call has a cost.
MANY_COLUMNS = 32
# A column is one of dates if this many of its first cells are. One date among numbers is a bad row.
DATES_IN_A_COLUMN = 3
BYTES_PER_WORD = 4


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
            alike.setdefault(
                tuple((name, array.shape[1:]) for name, array in group.arrays.items()), []
            ).append(group)
        return [each[0] if len(each) == 1 else _joined(each) for each in alike.values()]


class Feeder:
    """For the rows of one file."""

    def __init__(
        self, member: Member, inputs: Mapping[str, Port], batched: frozenset[str], settings: Settings
    ) -> None:
        self._member, self._inputs, self._batched = member, inputs, batched
        self._time_unit, self._date_order = settings.time_unit, settings.date_order
        self._feeds, self._fills = member.selection.feeds, member.selection.fills

    def groups(self, rows: Rows) -> list[Group]:
        """Each has rows of one shape, which agree in the inputs that have no axis of rows.

        The rows that are left out are added to `rows.problems`.
        """
        runs = (
            run
            for names, positions in self._by_inputs(rows)
            for run in self._runs(rows, names, positions, True)
        )
        return [group for alike in Group.by_shape(runs) for group in self._agreeing(alike)]

    def check_fills(self) -> None:
        for name, fills in self._fills.items():
            for column in {value: column for column, value in fills.items()}.values():
                try:
                    self._converter(name, column).filler  # noqa: B018
                except (BadValue, InDoubt) as error:
                    raise Error(f"--fill for column {column!r} {error}") from None

    def _by_inputs(self, rows: Rows) -> Iterator[tuple[Sequence[str], Array]]:
        """The rows that give each set of inputs. A line of JSON may leave out one that has a default."""
        gives = {}
        for name, columns in self._feeds.items() if rows.absent else ():
            lacks = {
                own: rows.absent[own]
                for own in columns
                if own in rows.absent and own not in self._fills[name]
            }
            if self._inputs[name].optional and len(lacks) == len(columns) and len(self._feeds) > 1:
                gives[name] = ~np.logical_and.reduce(list(lacks.values()))
            for column, mask in lacks.items():
                for at in np.flatnonzero(mask & gives.get(name, True)).tolist():
                    rows.problems.setdefault(at, f"it has no key {column!r}")
        positions = np.delete(np.arange(len(rows)), list(rows.problems))
        for part in _alike_in(list(gives.values()), positions) if len(positions) else ():
            names = [name for name in self._feeds if name not in gives or gives[name][part[0]]]
            if names:
                yield names, part
            else:
                rows.problems |= dict.fromkeys(part.tolist(), "it has no key that is named after an input")

    def _runs(
        self, rows: Rows, names: Sequence[str], positions: Array, is_whole: bool = False
    ) -> Iterator[Group]:
        """Conversion is quick for many rows at once but fails for all of them, so a failure is split up."""
        try:
            arrays = {name: self._array(rows, name, positions) for name in names}
        except (BadValue, InDoubt) as error:
            if is_whole:
                self._refuse_dates(rows, positions)
            if len(positions) > 1:
                # Halving alone would take ragged rows one at a time.
                fed = self._member.selection.fed if is_whole else []
                lengths = [_lengths(rows.column(column)) for column in fed[:MANY_COLUMNS]]
                for part in _alike_in(lengths, positions) if is_whole else np.array_split(positions, 2):
                    yield from self._runs(rows, names, part)
            elif isinstance(error, InDoubt):
                raise AmbiguousRow(int(positions[0]), str(error)) from None
            else:
                rows.problems[int(positions[0])] = str(error)
        else:
            yield Group(positions, arrays)

    def _refuse_dates(self, rows: Rows, positions: Array) -> None:
        numeric = [name for name in self._feeds if self._inputs[name].spec.dtype != STRING]
        for name in () if self._time_unit else (own for fed in numeric for own in self._feeds[fed]):
            column = _taken(rows.column(name), positions[:DATES_IN_A_COLUMN])
            cells = (
                column if isinstance(column, list) else column.to_pylist() if is_text(column.type) else [0]
            )
            if all(map(spells_time, cells)):
                raise AmbiguousRow(
                    int(positions[0]), f"column {name!r} has times, such as {cells[0]!r}. {NEEDS_UNIT}"
                )

    def _array(self, rows: Rows, name: str, positions: Array) -> Array:
        port, columns, shape = self._inputs[name], self._feeds[name], self._row_shape(name)
        array = self._gathered_at_once(rows, name, positions) if len(columns) > 1 and not rows.loose else None
        if array is None:
            parts = []
            for column in columns:
                try:
                    parts.append(self._converter(name, column).array(_taken(rows.column(column), positions)))
                except (BadValue, InDoubt) as error:
                    raise type(error)(f"column {column!r} {error}") from None
            array = (
                parts[0] if len(parts) == 1 else np.hstack([part.reshape(len(part), -1) for part in parts])
            )
        fitted = array.shape[1:] if shape is None else _fitted_shape(array.shape[1:], shape)
        if fitted is None:
            subject = f"column {columns[0]!r} has" if len(columns) == 1 else f"{len(columns)} columns give"
            raise BadValue(f"{subject} {_amount(array.shape[1:])}, but input '{name}' is {port.type}")
        return array.reshape(len(array), *fitted)

    def _gathered_at_once(self, rows: Rows, name: str, positions: Array) -> Array | None:
        """Columns of one type, side by side. None if they must be taken one by one."""
        columns, dtype = self._feeds[name], self._inputs[name].spec.dtype
        table = _taken(rows.table.select(columns), positions)
        type, *others = types = table.schema.types
        if others != types[:-1] or pa.types.is_nested(type):
            return None
        try:
            if (
                (pa.types.is_integer(type) or pa.types.is_floating(type))
                and dtype != STRING
                and dtype.kind != "c"
            ):
                # pyarrow transposes in blocks, several times faster than NumPy. It refuses a null.
                with suppress(pa.ArrowTypeError):
                    return fitted_to(table.to_tensor().to_numpy(), dtype)
            if len(columns) <= MANY_COLUMNS or len(set(map(self._fills[name].get, columns))) > 1:
                return None
            values = self._converter(name, columns[0]).array(pa.concat_arrays(table.columns))
        except (BadValue, InDoubt):
            if len(positions) > 1:
                raise
            return None  # So that the message names the column.
        return (
            values.reshape(len(columns), len(positions), -1).swapaxes(0, 1).reshape(len(positions), -1).copy()
        )

    def _row_shape(self, name: str) -> Sequence[int | str | None] | None:
        shape = self._inputs[name].spec.shape
        return shape and shape[name in self._batched :]

    def _converter(self, name: str, column: str) -> Converter:
        dtype, shape, source = self._inputs[name].spec.dtype, self._row_shape(name), self._member.source
        fixed = [size for size in shape or () if isinstance(size, int)]
        numerals = Numerals() if column in self._member.constants else source.numerals
        return Converter(
            dtype,
            replace(numerals, date_order=self._date_order) if self._date_order else numerals,
            self._time_unit,
            self._fills[name].get(column),
            fixed if shape is not None and len(fixed) == len(shape) and len(self._feeds[name]) == 1 else None,
            source.is_untyped,
            # A cell of text that feeds one string is that string, whatever it begins with.
            takes_lists=not (dtype == STRING and all(size == 1 for size in shape or ())),
        )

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


def _alike_in(keys: Sequence[Array], positions: Array) -> list[Array]:
    if not keys:
        return [positions]
    table = np.stack([key[positions] for key in keys], axis=1)
    _, kinds, counts = np.unique(table, axis=0, return_inverse=True, return_counts=True)
    return np.split(positions[np.argsort(kinds, kind="stable")], np.cumsum(counts)[:-1])


def _lengths(column: Column) -> Array:
    """It need only tend to differ between lists of different lengths."""
    if isinstance(column, list):
        return np.array([len(value) if isinstance(value, list) else 0 for value in column])
    if is_list(column.type):
        return list_lengths(column)
    lengths: Array = (
        text_parser().list_lengths_in(column) if is_text(column.type) else np.zeros(len(column), int)
    )
    return lengths


def varying_lengths(column: Column, port: Port) -> Array:
    """For each row, about the longest size that it gives the function's tensors. A text gives its words."""
    if port.spec.dtype != STRING:
        return _lengths(column)
    if isinstance(column, list):
        return np.array([len(str(value)) // BYTES_PER_WORD for value in column])
    return row_bytes(column) // BYTES_PER_WORD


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
