"""Matrix products and `einsum`, all lowered to `matmul`."""

import operator
import string
from collections import Counter
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import (
    as_strong,
    as_tuple,
    astype,
    axes_in,
    check,
    conjugated,
    implements,
    product,
    promoted,
    result_type,
    sizes_of,
)
from asyncflow.frontend.numpy.joining import stack
from asyncflow.frontend.numpy.shapes import (
    diagonal,
    expand_dims,
    flat,
    moveaxis,
    squeeze,
    transpose,
    with_rank,
)
from asyncflow.frontend.numpy.ufuncs import COMPOSED
from asyncflow.frontend.trace.aliasing import view_or_copy
from asyncflow.frontend.trace.tracer import Tracer, rank_of, snapshot


def _is_vector(x: Any) -> bool:
    return rank_of(x) == 1


@implements(np.linalg.matmul, memory="ordered")
def matmul(a: Any, b: Any, /, *, dtype: Any = None) -> Any:
    a, b = as_strong(a), as_strong(b)
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[0] if dtype is None else dtype
    a, b = astype(a, dtype), astype(b, dtype)
    vectors = [-2] * _is_vector(a) + [-1] * _is_vector(b)
    a, b = expand_dims(a, [0] * _is_vector(a)), expand_dims(b, [1] * _is_vector(b))
    return squeeze(ops.matmul(a, b), vectors)


@implements(np.linalg.vecdot)
def vecdot(a: Any, b: Any, /, *, axis: int = -1) -> Any:
    a, b = moveaxis(conjugated(a), axis, -1), moveaxis(as_strong(b), axis, -1)
    return squeeze(matmul(expand_dims(a, -2), expand_dims(b, -1)), (-2, -1))


COMPOSED[np.matmul] = matmul
COMPOSED[np.vecdot] = vecdot
COMPOSED[np.matvec] = lambda a, b: squeeze(matmul(a, expand_dims(b, -1)), -1)
COMPOSED[np.vecmat] = lambda a, b: squeeze(matmul(expand_dims(conjugated(a), -2), b), -2)


def _shaped(x: Any, *sizes: Any) -> Any:
    """A reshape, with no op if the sizes are the same."""
    wanted = tuple(
        np.asarray(size.value.sizes).item() if isinstance(size, Tracer) else size for size in sizes
    )
    return x if wanted == sizes_of(x) else ops.reshape(x, *sizes)


def _contracted(a: Any, b: Any, stacked: int, summed: int) -> Any:
    """The product of `a[stack, rows, summed]` and `b[stack, summed, columns]`, each any number of axes."""
    rows, columns = a.shape[stacked : a.ndim - summed], b.shape[stacked + summed :]
    depths = a.shape[a.ndim - summed :], b.shape[stacked : stacked + summed]
    for own, other in zip(*depths) if summed > 1 else ():
        check(own == other, "the sizes of the summed axes differ")
    # Against one matrix, the rows can stay a stack.
    merged = rows if rows and not stacked else [product(rows)]
    left = _shaped(a, *a.shape[:stacked], *merged, product(depths[0]))
    result = ops.matmul(left, _shaped(b, *b.shape[:stacked], product(depths[1]), product(columns)))
    return _shaped(result, *result.shape[:stacked], *rows, *columns)


@implements(np.tensordot, np.linalg.tensordot, memory="ordered")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = promoted(as_strong(a), as_strong(b))
    if not isinstance(axes, tuple | list):
        axes = range(-operator.index(axes), 0), range(axes)
    own, other = axes_in(a, axes[0]), axes_in(b, axes[1])
    if len(own) != len(other):
        raise ValueError("as many axes of each array must be summed")
    a, b = moveaxis(a, own, range(-len(own), 0)), moveaxis(b, other, range(len(other)))
    return _contracted(a, b, 0, len(own))


@implements(np.dot, method="dot", memory="ordered")
def dot(a: Any, b: Any) -> Any:
    a, b = as_strong(a), as_strong(b)
    return a * b if 0 in (a.ndim, b.ndim) else tensordot(a, b, (-1, max(b.ndim - 2, 0)))


@implements(np.inner)
def inner(a: Any, b: Any, /) -> Any:
    a, b = as_strong(a), as_strong(b)
    return a * b if 0 in (a.ndim, b.ndim) else tensordot(a, b, (-1, -1))


implements(np.vdot)(lambda a, b: dot(conjugated(flat(a)), flat(b)))
implements(np.outer, np.linalg.outer, memory="ordered")(lambda a, b: expand_dims(flat(a), 1) * flat(b))


implements(np.linalg.multi_dot)(lambda arrays: reduce(dot, arrays))


@implements(np.kron)
def kron(a: Any, b: Any) -> Any:
    rank = max(as_strong(a).ndim, as_strong(b).ndim)
    a, b = with_rank(a, rank), with_rank(b, rank)
    blocks = expand_dims(a, range(1, 2 * rank, 2)) * expand_dims(b, range(0, 2 * rank, 2))
    return ops.reshape(blocks, *(m * n for m, n in zip(a.shape, b.shape)))


@implements(np.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = promoted(as_strong(a), as_strong(b))
    u, v = list(moveaxis(a, axisa, 0)), list(moveaxis(b, axisb, 0))
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError("the vectors must have 2 or 3 components")
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = (parts + [np.zeros((), a.dtype)] * (3 - len(parts)) for parts in (u, v))
    return stack([u[at - 2] * v[at - 1] - u[at - 1] * v[at - 2] for at in range(3)], axisc)


implements(np.linalg.cross)(lambda x1, x2, *, axis=-1: cross(x1, x2, axis=axis))


class _Term(NamedTuple):
    """An operand of `einsum`, with a label for each axis. The axes of `...` get negative numbers."""

    array: Any
    labels: list[Any]

    def arranged(self, labels: list[Any]) -> Any:
        return transpose(self.array, [self.labels.index(label) for label in labels])

    def summed_to(self, kept: set[Any]) -> "_Term":
        axes = tuple(at for at, label in enumerate(self.labels) if label not in kept)
        array = ops.reduce_sum(self.array, axes=axes, keepdims=False) if axes else self.array
        return _Term(array, [label for label in self.labels if label in kept])


@implements(np.einsum, memory="view")
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False) -> Any:
    subscripts, arrays = _subscripts(operands)
    dtype = result_type(*arrays) if dtype is None else dtype
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    if len(given.split(",")) != len(arrays):
        raise ValueError(f"'{subscripts}' doesn't describe {len(arrays)} operands")
    terms = [_Term(astype(x, dtype), _labels(text, x.ndim)) for x, text in zip(arrays, given.split(","))]
    counts = Counter(label for term in terms for label in term.labels)
    spread = sum(isinstance(label, int) for label in counts)
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in counts if isinstance(c, str) and counts[c] == 1))
    output = _labels(wanted, len(wanted.replace("...", "")) + spread)
    if len(set(output)) != len(output) or not set(output) <= set(counts):
        raise ValueError(f"the output of '{subscripts}' repeats a label, or has one that no operand has")
    terms = [_without_repeats(term) for term in terms]
    while len(terms) > 1:
        # The neighbour with most labels in common keeps the intermediate small.
        first = terms.pop(0)
        second = terms.pop(max(range(len(terms)), key=lambda at: len({*terms[at].labels} & {*first.labels})))
        terms.insert(0, _multiplied(first, second, {*output, *(c for term in terms for c in term.labels)}))
    result = snapshot(terms[0].summed_to(set(output)).arranged(output))
    shares = len(arrays) == 1 and set(output) == set(counts)
    return view_or_copy(arrays[0] if shares else result, result)


def _subscripts(operands: tuple[Any, ...]) -> tuple[str, list[Any]]:
    """Both of `einsum`'s forms, as the one with a string."""
    if isinstance(operands[0], str):
        return operands[0], list(map(as_strong, operands[1:]))

    def text(labels: Any) -> str:
        letters = string.ascii_uppercase + string.ascii_lowercase
        return "".join("..." if label is ... else letters[label] for label in as_tuple(labels))

    output = f"->{text(operands[-1])}" if len(operands) % 2 else ""
    inputs = operands[1::2]
    return ",".join(map(text, inputs)) + output, list(map(as_strong, operands[: 2 * len(inputs) : 2]))


def _labels(text: str, rank: int) -> list[Any]:
    before, dots, after = text.partition("...")
    spread = rank - len(before + after)
    if spread < 0 or (spread and not dots) or not set(before + after) <= set(string.ascii_letters):
        raise ValueError(f"the subscripts '{text}' don't fit {rank} axes")
    return [*before, *range(-spread, 0), *after]


def _without_repeats(term: _Term) -> _Term:
    for label, count in Counter(term.labels).items():
        if count > 1:
            first, second = [at for at, other in enumerate(term.labels) if other == label][:2]
            check(term.array.shape[first] == term.array.shape[second], f"the sizes of '{label}' differ")
            others = [other for at, other in enumerate(term.labels) if at not in (first, second)]
            return _without_repeats(_Term(diagonal(term.array, 0, first, second), [*others, label]))
    return term


def _multiplied(a: _Term, b: _Term, needed: set[Any]) -> _Term:
    a, b = a.summed_to(needed | set(b.labels)), b.summed_to(needed | set(a.labels))
    shared = [label for label in a.labels if label in b.labels]
    stacked, summed = [c for c in shared if c in needed], [c for c in shared if c not in needed]
    rows, columns = ([label for label in term.labels if label not in shared] for term in (a, b))
    left, right = a.arranged(stacked + rows + summed), b.arranged(stacked + summed + columns)
    labels = stacked + rows + columns
    if summed:
        return _Term(_contracted(*_broadcast_depths(left, right, len(stacked), len(summed))), labels)
    left = expand_dims(left, range(left.ndim, len(labels)))
    return _Term(left * expand_dims(right, range(len(stacked), len(stacked + rows))), labels)


def _broadcast_depths(a: Any, b: Any, stacked: int, summed: int) -> tuple[Any, Any, int, int]:
    """In `einsum`, even a summed axis of size 1 broadcasts."""
    own, other = slice(a.ndim - summed, None), slice(stacked, stacked + summed)
    for m, n, at in zip(sizes_of(a)[own], sizes_of(b)[other], range(summed)):
        if m == 1 != n:
            a = np.repeat(a, b.shape[stacked + at], at - summed)
        elif n == 1 != m:
            b = np.repeat(b, a.shape[at - summed], stacked + at)
    return a, b, stacked, summed
