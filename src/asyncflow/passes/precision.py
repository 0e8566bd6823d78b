"""`precision=`: rewrites a function's products and convolutions to narrower numbers.

It runs once, on the function with its calls inlined and its constants folded, and its result is what a file
stores. Each op is replaced by ops that treat rows apart, so whatever was proved of the rows still holds.
"""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import Error
from asyncflow.ir import Array, Graph, Op, Program, Signature, Value
from asyncflow.ir.dtypes import BFLOAT16, DTYPES, FLOAT32, FLOAT64, UINT32
from asyncflow.ops.arrays.narrow import STRIP, narrow_conv, narrow_matmul, round_to_bfloat16
from asyncflow.ops.arrays.products import is_movable_scale
from asyncflow.passes.encoding import decoded, encode_weights, encoded_form, places_in_panels, takes_rows
from asyncflow.passes.inline import inlined
from asyncflow.passes.rewrite.quantisation import are_whole
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter, rewritten
from asyncflow.passes.rounding import (
    Rounded,
    evened_out,
    fits_integers,
    is_worth_narrowing,
    rounded_weights,
    to_bytes,
)
from asyncflow.passes.simplify import without_unused_captures

BITS = {"bfloat16": 16, "int8": 8, "int4": 4}
_FLOATS = FLOAT32, FLOAT64, DTYPES["float16"], BFLOAT16
# Filters of fewer elements than this take no room worth saving.
_SMALL_FILTERS = 4096
# Each group of a convolution becomes a convolution of its own.
_MAX_GROUPS = 32
_SAMPLES = 64

_subtract, _multiply, _and, _left_shift, _right_shift = (
    ops.UFUNCS[ufunc] for ufunc in (np.subtract, np.multiply, np.bitwise_and, np.left_shift, np.right_shift)
)


def require_precision(precision: object) -> None:
    if precision is not None and not (isinstance(precision, str) and precision in BITS):
        raise Error(f"precision must be None or one of {', '.join(map(repr, BITS))}, not {precision!r:.60}")


def narrowed(graph: Graph, precision: str | None) -> Graph:
    return graph if precision is None else _Narrowing(BITS[precision]).graph(graph)


def narrowed_program(program: Program, precision: str | None) -> Program:
    """Its functions share their narrow weights. A trace for overriding such weights is left out."""
    if precision is None:
        return program
    narrowing, signatures = _Narrowing(BITS[precision]), {}
    for name, signature in program.signatures.items():
        traces = [replace(trace, graph=narrowing.graph(trace.graph)) for trace in signature.traces]
        traces[1:] = [
            trace
            for trace in traces[1:]
            if not any(narrowing.has_rounded(x) for each in trace.parameters for x in each.default or ())
        ]
        signatures[name] = Signature(tuple(traces), signature.attributes)
    return Program(signatures, program.initialisers)


def round_in_place(program: Program, precision: str) -> None:
    """Lets a program that nothing else has drop each large matrix once it is rounded. Narrow it next."""
    bits = BITS[precision]
    encode_weights(
        program, ["matmul"], lambda array, users: _rounded(array, bits, any(map(takes_rows, users)))
    )


def _rounded(array: Array, bits: int, is_table: bool) -> Rounded | None:
    # Every token's own vector comes from a tied table, which nibbles would blur too much.
    bits = max(bits, 8) if is_table else bits
    suits = is_worth_narrowing(array.shape, bits) and (bits == 16 or fits_integers(array))
    if not suits:
        return None
    return Rounded(rounded_weights(array, bits), None) if bits == 16 or is_table else evened_out(array, bits)


class _Contents:
    """An array as a key. Folding makes a new copy of a weight for each graph that transposes it."""

    def __init__(self, array: Array) -> None:
        self.array = array
        samples = array.flat[np.linspace(0, array.size - 1, min(array.size, _SAMPLES), dtype=int)]
        self._hash = hash((array.shape, array.dtype, samples.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents) or self._hash != other._hash:
            return False
        a, b = (each.array.view(f"u{each.array.itemsize}") for each in (self, other))
        return self.array is other.array or (a.shape == b.shape and all(map(np.array_equal, a, b)))


def _all_ops(graph: Graph) -> Iterator[Op]:
    for op in graph.ops:
        yield op
        for body in op.graphs:
            yield from _all_ops(body)


def _is_real(op: Op) -> bool:
    return op.operands[0].dtype in _FLOATS and all(x.ranked and 0 not in x.shape for x in op.operands)


def _table_of(op: Op) -> Array | None:
    """The constant matrix whose rows a `take` looks up."""
    return op.operands[0].constant if takes_rows(op) and _is_real(op) else None


def _as(dtype: Any, x: Value) -> Any:
    return x if x.dtype == dtype else ops.cast(x, dtype=dtype)


def _swapped(x: Value) -> Any:
    return ops.transpose(x, axes=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


class _Narrowing:
    def __init__(self, bits: int) -> None:
        self.bits = bits
        self._rounded: dict[Hashable, Rounded | None] = {}
        # The matrices that are also tables, as an embedding is when it is the output layer too.
        self._tied: set[Hashable] = set()

    def graph(self, graph: Graph) -> Graph:
        flat = decoded(inlined(graph, keeps_marks=True), but=Rounded)
        every = list(_all_ops(flat))
        tables = {_Contents(table.T) for op in every if (table := _table_of(op)) is not None}
        factors = (op.operands[1].constant for op in every if op.name == "matmul" and _is_real(op))
        self._tied |= tables.intersection(_Contents(x) for x in factors if x is not None)
        rewrites = [
            Rewrite(("matmul",), self._matmul),
            Rewrite(("conv",), self._conv),
            Rewrite(("conv_transpose",), self._conv),
            Rewrite(("take",), self._take),
            *(Rewrite((each.name,), self._rounding_rows) for each in (narrow_matmul, narrow_conv)),
        ]
        flat = without_unused_captures(rewritten(flat, rewrites))
        return Graph(graph.name, flat.parameters, flat.ops, flat.results, graph.attributes)

    def has_rounded(self, array: Array) -> bool:
        """Whether it has rounded this weight, in any order of its axes."""
        shapes = (weights.shape for weights in self._rounded.values() if weights is not None)
        return array.dtype in _FLOATS and sorted(array.shape) in map(sorted, shapes)

    def _weights(self, array: Array) -> Rounded | None:
        key = (contents := _Contents(array)), (is_table := contents in self._tied)
        if key not in self._rounded:
            self._rounded[key] = _rounded(array, self.bits, is_table)
        return self._rounded[key]

    def _product(self, product: ops.OpDef, x: Value, rounded: Rounded, **attributes: Any) -> Any:
        weights, gains = rounded
        rows = _as(FLOAT32, x) if gains is None else _multiply(_as(FLOAT32, x), gains)
        attributes.update(weights.attributes, rounds=self.bits < 16)
        return _as(x.dtype, product(rows, weights.words, *weights.tables, **attributes))

    def _matmul(self, rewriter: Rewriter, op: Op) -> Any:
        a, b = op.operands
        # With a depth of 1 nothing is added up. Rotary embeddings multiply their positions so.
        if not _is_real(op) or a.shape[-1] == 1 or _is_of_whole_numbers(rewriter, op):
            return None
        if isinstance(form := encoded_form(rewriter, b), Rounded):
            return self._product(narrow_matmul, a, form)
        if (matrix := _lone_matrix(b, a)) is not None and (weights := self._weights(matrix)):
            return self._product(narrow_matmul, a, weights)
        if (matrix := _lone_matrix(a, b)) is not None and (weights := self._weights(matrix.T)):
            return _swapped(self._product(narrow_matmul, _swapped(b), weights))
        is_attention = all(x.constant is None and x.ndim > 2 for x in op.operands)
        if self.bits != 16 and not (self.bits == 8 and is_attention):
            return None
        # PyTorch scales all the keys. Rounding them first lets a product read a cache where it lies.
        if (scaling := rewriter.maker(b, "multiply")) and is_movable_scale(scaling.operands[1].constant):
            return _multiply(
                _in_bfloat16(replace(op, operands=(a, scaling.operands[0]))), scaling.operands[1]
            )
        return _in_bfloat16(op)

    def _conv(self, rewriter: Rewriter, op: Op) -> Any:
        (x, filters), attributes = op.operands, dict(op.attributes)
        if not _is_real(op) or _is_of_whole_numbers(rewriter, op):
            return None
        known, groups = filters.constant, attributes.pop("groups")
        is_dense = known is not None and op.name == "conv"
        if is_dense and (result := self._narrow_conv(x, known, groups, attributes)) is not None:
            return result
        if known is None or known.size < _SMALL_FILTERS or not fits_integers(known):
            return _in_bfloat16(op) if self.bits == 16 else None
        # These have no narrow kernel. They are narrow in a file, and widened when the function is planned.
        if self.bits == 16:
            wide = rewriter.unfolded(ops.cast, known.astype(BFLOAT16), dtype=FLOAT32)
            x = round_to_bfloat16(_as(FLOAT32, x))
        elif known.shape[-2] > 1:
            codes, scales = to_bytes(known.reshape(-1, known.shape[-1]).astype(FLOAT32))
            signed = (codes ^ 128).view(np.int8).reshape(known.shape)
            wide, x = (
                _multiply(rewriter.unfolded(ops.cast, signed, dtype=FLOAT32), scales[0]),
                _as(FLOAT32, x),
            )
        else:
            return None
        return _as(op.result.dtype, ops.definition_of(op)(x, wide, **op.attributes))

    def _narrow_conv(self, x: Value, filters: Any, groups: int, geometry: dict[str, Any]) -> Any:
        depth, axis = filters.shape[-2], x.ndim - 1
        # A pixel's channels are padded to whole blocks, which would multiply the work for a few of them.
        if depth < 16 or groups > _MAX_GROUPS or (groups > 1 and x.shape[-1] != groups * depth):
            return None
        parts = [rounded for own in np.split(filters, groups, -1) if (rounded := self._weights(own))]
        if len(parts) < groups:
            return None
        if groups == 1:
            return self._product(narrow_conv, x, parts[0], **geometry)
        pieces = (ops.slice_axis(x, at * depth, (at + 1) * depth, axis=axis, step=1) for at in range(groups))
        return ops.concatenate(
            *(self._product(narrow_conv, *pair, **geometry) for pair in zip(pieces, parts)), axis=axis
        )

    def _rounding_rows(self, rewriter: Rewriter, op: Op) -> Any:
        """For weights that were narrow already."""
        if (
            self.bits == 16
            or op.attributes["bits"] == 16
            or op.attributes.get("rounds")
            or op.attributes.get("levels")
        ):
            return None
        return ops.definition_of(op)(*op.operands, **{**op.attributes, "rounds": True})

    def _take(self, rewriter: Rewriter, op: Op) -> Any:
        """Reads a tied table's rows from the columns of the product's weights."""
        form = encoded_form(rewriter, table := op.operands[0], is_transposed=True)
        if (known := _table_of(op)) is not None and _Contents(known.T) in self._tied:
            form = self._weights(known.T)
        if not isinstance(form, Rounded) or not takes_rows(op):
            return None
        weights = form.weights
        strip, column = places_in_panels(op.operands[1], weights.shape[1], STRIP)
        line, field = np.divmod(np.arange(weights.shape[0]), 32 // weights.bits)
        words = ops.gather(weights.words, strip, line, column)
        codes = _right_shift(words, (field * weights.bits).astype(UINT32))
        if weights.bits == 16:
            return _as(table.dtype, ops.bitcast(_left_shift(codes, np.uint32(16)), dtype=FLOAT32))
        steps = _subtract(_as(FLOAT32, _and(codes, np.uint32(255))), np.float32(128))
        return _as(table.dtype, _multiply(steps, ops.gather(weights.tables[0], strip, 0, column)))


def _lone_matrix(x: Value, other: Value) -> Array | None:
    if x.constant is None or x.ndim > other.ndim or set(x.shape[:-2]) - {1}:
        return None
    return x.constant if x.ndim == 2 else x.constant.reshape(x.constant.shape[-2:])


def _is_of_whole_numbers(rewriter: Rewriter, op: Op) -> bool:
    """Whether it is a quantised model's product, which is written in floats but must stay exact."""
    x, weights = op.operands
    while (maker := rewriter.maker(x, ops.Trait.VIEW, "take", "cast", "subtract")) is not None:
        x = maker.operands[0]
    return x.dtype.kind in "iu" and weights.constant is not None and are_whole(weights.constant)


def _in_bfloat16(op: Op) -> Any:
    factors = (round_to_bfloat16(_as(FLOAT32, x)) for x in op.operands)
    return _as(op.result.dtype, ops.definition_of(op)(*factors, **op.attributes))
