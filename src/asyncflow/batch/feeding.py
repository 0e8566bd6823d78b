"""Rows to a function's arguments. Rows that can't share a call are grouped apart, and bad ones are named."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow.batch.columns import Converter
from asyncflow.batch.numerals import AmbiguousNumber
from asyncflow.batch.outcomes import BadValue
from asyncflow.batch.readers.delimited import DelimitedSource
from asyncflow.batch.readers.source import Rows, Source
from asyncflow.errors import Error
from asyncflow.frontend.interface import Port
from asyncflow.ir import STRING, Array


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
    def joined(groups: Sequence[Group]) -> Group:
        if len(groups) == 1:
            return groups[0]
        arrays = {name: np.concatenate([group.arrays[name] for group in groups]) for name in groups[0].arrays}
        return Group(np.concatenate([group.positions for group in groups]), arrays)


class Feeder:
    def __init__(self, inputs: Mapping[str, Port], batched: frozenset[str], nulls_as_nan: bool) -> None:
        self._inputs, self._batched, self._nulls_as_nan = inputs, batched, nulls_as_nan

    def groups(self, source: Source, rows: Rows) -> list[Group]:
        """Each has rows of one shape, which agree in the inputs that have no axis of rows.

        The rows that are left out are added to `rows.problems`.
        """
        alike: dict[Any, list[Group]] = {}
        for before, stop in itertools.pairwise([-1, *sorted(rows.problems), rows.count]):
            for run in self._runs(source, rows, before + 1, stop):
                shapes = tuple(array.shape[1:] for array in run.arrays.values())
                alike.setdefault(shapes, []).append(run)
        return [group for runs in alike.values() for group in self._agreeing(Group.joined(runs))]

    def _runs(self, source: Source, rows: Rows, start: int, stop: int) -> Iterator[Group]:
        """Conversion is quick for many rows at once but fails for all of them, so a failure is halved."""
        if start == stop:
            return
        try:
            arrays = {
                name: self._array(source, rows, name, slice(start, stop)) for name in source.selection.feeds
            }
        except (BadValue, AmbiguousNumber) as error:
            if stop - start > 1:
                yield from self._runs(source, rows, start, (start + stop) // 2)
                yield from self._runs(source, rows, (start + stop) // 2, stop)
            elif isinstance(error, AmbiguousNumber):
                raise AmbiguousRow(start, str(error)) from None
            else:
                rows.problems[start] = str(error)
        else:
            yield Group(np.arange(start, stop), arrays)

    def _array(self, source: Source, rows: Rows, name: str, span: slice) -> Array:
        port, columns = self._inputs[name], source.selection.feeds[name]
        shape = port.spec.shape and port.spec.shape[name in self._batched :]
        # A cell of text that feeds one string is that string, whatever it begins with.
        is_one_string = port.spec.dtype == STRING and all(size == 1 for size in shape or ())
        lists = isinstance(source, DelimitedSource) and not is_one_string
        converter = Converter(port.spec.dtype, source.numerals, self._nulls_as_nan, lists)
        parts = []
        for column in columns:
            try:
                parts.append(converter.array(rows.columns[column][span]))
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
            members.setdefault(tuple(_key(array[at : at + 1]) for array in whole), []).append(at)
        return [group[rows] for rows in members.values()]


def _key(array: Array) -> Any:
    return tuple(array.flat) if array.dtype == STRING else array.tobytes()


def _gathered(parts: Sequence[Array]) -> Array:
    """Side by side. One transposed copy is quicker than a strided one for each column."""
    return np.ascontiguousarray(np.concatenate([part.reshape(len(part), -1).T for part in parts]).T)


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
