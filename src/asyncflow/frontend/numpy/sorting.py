"""Sorting, searching and sets."""

import operator
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import (
    as_strong,
    astype,
    axis_in,
    check,
    dtype_of,
    implements,
    one_of,
    product,
    promoted,
)
from asyncflow.frontend.numpy.indexing import getitem, nonzero, updated
from asyncflow.frontend.numpy.joining import concatenate
from asyncflow.frontend.numpy.shapes import flat, moveaxis, roll, with_rank
from asyncflow.frontend.trace.aliasing import overwrite
from asyncflow.frontend.trace.tracer import Tracer, as_operand, snapshot
from asyncflow.ir import INT64, STRING
from asyncflow.ops.arrays import searching

# Comparing with each of this many constants costs less than a search, and fuses.
MAX_COMPARED_MEMBERS = 8


def _along(a: Any, axis: Any) -> tuple[Any, int]:
    return (flat(a), 0) if axis is None else (as_operand(a), operator.index(axis))


@implements(np.sort, memory="ordered")
def sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = _along(a, axis)
    return ops.sort(a, axis=axis)


def argsort(a: Any, axis: Any = -1) -> Any:
    a, axis = _along(a, axis)
    return ops.argsort(a, axis=axis)


@implements(np.argsort, method="argsort")
def _argsort_of_kind(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    one_of("kind", kind, None, "quicksort", "mergesort", "stable")
    if stable or kind in ("mergesort", "stable"):
        return argsort(a, axis)
    a, axis = _along(a, axis)
    return searching.quick_argsort(a, axis=axis)


@implements(np.sort_complex)
def sort_complex(a: Any) -> Any:
    return astype(sort(a), np.sort_complex(np.zeros(1, dtype_of(a))).dtype)


@implements(np.partition)
def partition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Any:
    a, axis = _along(a, axis)
    return searching.partition(a, as_operand(kth), axis=axis)


@implements(np.argpartition, method="argpartition")
def argpartition(a: Any, kth: Any, axis: Any = -1, kind: str = "introselect") -> Any:
    a, axis = _along(a, axis)
    return searching.argpartition(a, as_operand(kth), axis=axis)


@implements(method="sort", memory="writes")
def _sort_in_place(a: Any, *args: Any, **options: Any) -> None:
    overwrite(a, sort(snapshot(a), *args, **options))


@implements(method="partition", memory="writes")
def _partition_in_place(a: Any, *args: Any, **options: Any) -> None:
    overwrite(a, partition(snapshot(a), *args, **options))


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Any:
    first, *others = map(as_operand, keys)
    order = argsort(first, axis)
    for key in others:
        order = ops.take_along_axis(
            order, argsort(ops.take_along_axis(key, order, axis=axis), axis), axis=axis
        )
    return order


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    one_of("side", side, "left", "right")
    a = as_strong(a) if sorter is None else ops.take(a, sorter, axis=0)
    return searching.searchsorted(*promoted(a, as_strong(v)), side=side)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins, side = as_operand(bins), "left" if right else "right"
    rising = ~np.any(bins[1:] < bins[:-1])
    check(rising | ~np.any(bins[1:] > bins[:-1]), "the bins must rise or fall monotonically")
    if not isinstance(rising, Tracer) and rising:
        return searchsorted(bins, x, side)
    found = searchsorted(np.where(rising, bins, bins[::-1]), x, side)
    return np.where(rising, found, bins.shape[0] - found)


class _Groups:
    """The runs of equal items, once an array is sorted along its first axis."""

    def __init__(self, items: Any, equal_nan: bool) -> None:
        self.count = items.shape[0]
        if items.ndim == 1:
            self.order, ordered = argsort(items), sort(items)
        else:
            rows = ops.reshape(items, self.count, product(items.shape[1:]))
            self.order = lexsort(rows.T[::-1]) if rows.shape[1] else ops.iota(self.count)
            ordered = ops.take(items, self.order, axis=0)
        previous = roll(ordered, 1, 0)
        differs = ordered != previous
        if equal_nan and items.ndim == 1 and items.dtype != STRING and items.dtype.kind not in "biu":
            differs = differs & ~np.isnan(previous)
        self.begins = np.any(differs, tuple(range(1, items.ndim))) | (ops.iota(self.count) == 0)
        (self.starts,) = nonzero(self.begins)
        self.values = ops.take(ordered, self.starts, axis=0)

    def indices(self) -> Any:
        return ops.take(self.order, self.starts, axis=0)

    def inverse(self) -> Any:
        return updated(self.order, self.order, np.cumsum(self.begins) - 1)

    def counts(self) -> Any:
        last = ops.iota(self.starts.shape[0]) == self.starts.shape[0] - 1
        return np.where(last, self.count, roll(self.starts, -1, 0)) - self.starts


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    a = as_strong(ar)
    groups = _Groups(flat(a) if axis is None else moveaxis(a, axis, 0), equal_nan)
    results = [groups.values if axis is None else moveaxis(groups.values, 0, axis_in(a, axis))]
    if return_index:
        results.append(groups.indices())
    if return_inverse:
        results.append(ops.reshape(groups.inverse(), *a.shape) if axis is None else groups.inverse())
    if return_counts:
        results.append(groups.counts())
    return tuple(results) if len(results) > 1 else results[0]


def _named_unique(native: Any, *flags: bool) -> None:
    record: type[NamedTuple] = type(native(np.zeros(0)))
    implements(native)(lambda x: record(*unique(x, *flags, equal_nan=False)))


_named_unique(np.unique_all, True, True, True)
_named_unique(np.unique_inverse, False, True, False)
_named_unique(np.unique_counts, False, False, True)
implements(np.unique_values)(lambda x: unique(x, equal_nan=False))


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Any:
    x, members = as_strong(element), flat(test_elements)
    found = np.zeros_like(x, bool)
    if not isinstance(members, Tracer) and members.size <= MAX_COMPARED_MEMBERS:
        for member in members:
            found = found | (x == member)
    else:
        x, members = promoted(x, members)
        members = sort(members)
        position = searchsorted(members, x)
        # One more element, for those that sort after every member to read.
        padded = concatenate([members, np.full(1, b"" if dtype_of(x) == STRING else 0, x.dtype)])
        found = (ops.take(padded, position, axis=0) == x) & (position < members.shape[0])
    return ~found if invert else found


implements(np.union1d)(lambda ar1, ar2: unique(concatenate([ar1, ar2], None)))


@implements(np.setdiff1d)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values = flat(ar1) if assume_unique else unique(ar1)
    return getitem(values, isin(values, ar2, invert=True))


@implements(np.setxor1d)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    return sort(concatenate([setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)]))


@implements(np.intersect1d)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False) -> Any:
    (own, first), (other, second) = (unique(x, True) for x in promoted(with_rank(ar1, 1), with_rank(ar2, 1)))
    (shared,) = nonzero(isin(own, other))
    values = ops.take(own, shared, axis=0)
    if not return_indices:
        return values
    return values, getitem(first, shared), getitem(second, astype(searchsorted(other, values), INT64))
