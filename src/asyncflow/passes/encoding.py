"""Holds each large matrix of a loaded program once, in the form that its products read.

`encode_weights` swaps such constants for `Encoded` ones, one for one and one at a time, so memory never holds
two models, and a save or a fingerprint gives what it would have. It takes only a matrix whose every use can
read the new form. Lowering then replaces those uses, and decodes a constant that has gained any other.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.heap import TRIM_BYTES, trim_heap
from asyncflow.ir import INT64, Array, Graph, Op, Program, TensorType, Value
from asyncflow.ir.dtypes import FLOAT32, INT32, Seal, sealed
from asyncflow.ir.encoded import Encoded, Form
from asyncflow.ir.graph import once_per_graph
from asyncflow.ops.arrays.narrow import narrow_cost
from asyncflow.ops.registry import Trait, define_internal
from asyncflow.passes.rewrite.quantisation import are_whole
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter, rewritten

# A second copy of a smaller matrix costs little, and a narrower one has other kernels.
MIN_ELEMENTS = 2**15
MIN_COLUMNS = 64


class Panels(NamedTuple):
    """A float32 matrix as `[panel, row, column]`, with zeros after its last column."""

    words: Array
    shape: tuple[int, ...]

    def widened(self) -> Array:
        return self.words.swapaxes(0, 1).reshape(self.shape[0], -1)[:, : self.shape[1]]


class _Use(NamedTuple):
    is_table: bool
    # Whether the constant is the transpose of the product's matrix, as a table is.
    is_transposed: bool


def encode_weights(program: Program, encode: Callable[[Array, bool], Form | None]) -> None:
    """Changes the program's graphs in place.

    `encode` gets a matrix, and whether it is a table too. To make a form, it may spoil a writeable one.
    """
    makers: dict[int, list[Op]] = defaultdict(list)
    uses: dict[int, set[_Use | None]] = defaultdict(set)
    for graph in program.graphs():
        graph.derived.clear()
        for op, use in _constants_and_uses(graph):
            makers[id(op.attributes["value"])].append(op)
            uses[id(op.attributes["value"])].add(use)
    for trace in (trace for signature in program.signatures.values() for trace in signature.traces):
        for key in (id(array) for parameter in trace.parameters for array in parameter.default or ()):
            uses[key].add(None)
    freed = 0
    for key, own in makers.items():
        is_transposed, is_table = _Use(False, True) in uses[key], _Use(True, True) in uses[key]
        if uses[key] - {_Use(True, is_transposed)} == {_Use(False, is_transposed)}:
            freed += _replace(own, _Use(is_table, is_transposed), encode)
        if freed >= TRIM_BYTES:
            trim_heap()
            freed = 0


def _replace(makers: list[Op], use: _Use, encode: Callable[[Array, bool], Form | None]) -> int:
    """Returns the bytes that the program has let go of."""
    columns = makers[0].attributes["value"].shape[not use.is_transposed]
    # Whole numbers may be a quantised model's, which has kernels of its own.
    if columns < MIN_COLUMNS or are_whole(makers[0].attributes["value"]):
        return 0
    array = _taken_from(makers)
    form = encode(array.T if use.is_transposed else array, use.is_table)
    kept = None if form else sealed(array) if array.flags.writeable else array
    attributes = {"value": Encoded(form, use.is_transposed) if form else kept}
    for op in makers:
        op.attributes, op.result.constant = attributes, kept
    return array.nbytes if form else 0


def _taken_from(makers: list[Op]) -> Array:
    """Their array, which is writeable if it turns out that nothing else had it."""
    seal = array = makers[0].attributes["value"]
    while isinstance(seal, np.ndarray):
        seal = seal.base
    if not isinstance(seal, Seal) or seal.memory.nbytes != array.nbytes:
        return np.asarray(array)
    own, watched = seal.memory.view(FLOAT32).reshape(array.shape), weakref.ref(seal)
    del seal, array
    for op in makers:
        op.attributes, op.result.constant = {}, None
    return own if (seal := watched()) is None else np.asarray(seal).view(FLOAT32).reshape(own.shape)


def _constants_and_uses(graph: Graph) -> Iterator[tuple[Op, _Use | None]]:
    """None is a use that needs the elements."""
    matrices: dict[Value, tuple[Op, bool]] = {}
    for op in graph.ops:
        array = op.result.constant if op.name == ops.constant.name else None
        if array is not None and array.dtype == FLOAT32 and array.ndim == 2 and array.size >= MIN_ELEMENTS:
            matrices[op.result] = op, False
        for at, operand in enumerate(op.operands):
            if operand in matrices:
                maker, is_transposed = matrices[operand]
                if op.name == "transpose" and op.attributes["axes"] == (1, 0) and not is_transposed:
                    op.result.constant = None  # A tied copy is made again if lowering needs it.
                    matrices[op.result] = maker, True
                elif op.name == "matmul" and at == 1 and _is_plain_factor(op.operands[0]):
                    yield maker, _Use(False, is_transposed)
                else:
                    looks_up = at == 0 and not is_transposed and takes_rows(op)
                    yield maker, _Use(True, True) if looks_up else None
    yield from ((matrices[result][0], None) for result in graph.results if result in matrices)


def _is_plain_factor(x: Value) -> bool:
    return x.constant is None and x.ranked and isinstance(x.shape[-1], int) and x.shape[-1] > 1


def takes_rows(op: Op) -> bool:
    """Whether it looks up rows of a matrix."""
    is_take = op.name == "take" and all(x.ranked for x in op.operands)
    return is_take and op.operands[0].ndim == 2 and op.attributes["axis"] in (0, -2)


def encoded_form(rewriter: Rewriter, value: Value, is_transposed: bool = False) -> Form | None:
    """The form of the matrix that a value is, or is the transpose of."""
    if (turn := rewriter.maker(value, "transpose")) and turn.attributes["axes"] == (1, 0):
        value, is_transposed = turn.operands[0], not is_transposed
    held = maker.attributes["value"] if (maker := rewriter.maker(value, ops.constant.name)) else None
    return held.form if isinstance(held, Encoded) and held.is_transposed == is_transposed else None


def places_in_panels(indices: Value, count: int, width: int) -> tuple[Any, Any]:
    """Each index's panel and its column there, with an axis to spare. It fails where `take` would."""
    checked = ops.take(np.arange(count, dtype=INT32), indices, axis=0)
    columns = ops.expand_dims(ops.cast(checked, dtype=INT64), axes=(-1,))
    return ops.UFUNCS[np.floor_divide](columns, width), ops.UFUNCS[np.remainder](columns, width)


packed_matmul = define_internal(
    "packed_matmul",
    lambda x, words, *, shape: ops.matmul.infer(x, Value(TensorType(shape, FLOAT32))),
    lambda x, words, *, shape: ops.matmul.kernel(x, Panels(words, shape).widened()),
    cost=narrow_cost,
    traits=Trait.SIMPLE,
)


def _multiply(rewriter: Rewriter, op: Op) -> Any:
    form = encoded_form(rewriter, op.operands[1])
    return packed_matmul(op.operands[0], form.words, shape=form.shape) if isinstance(form, Panels) else None


def _look_up(rewriter: Rewriter, op: Op) -> Any:
    form = encoded_form(rewriter, op.operands[0], is_transposed=True) if takes_rows(op) else None
    if not isinstance(form, Panels):
        return None
    panel, column = places_in_panels(op.operands[1], form.shape[1], form.words.shape[-1])
    return ops.gather(form.words, panel, np.arange(form.shape[0]), column)


@once_per_graph
def _has_encoded(graph: Graph) -> bool:
    return any(
        isinstance(op.attributes["value"], Encoded)
        if op.name == ops.constant.name
        else any(map(_has_encoded, op.graphs))
        for op in graph.ops
    )


def reading_panels(graph: Graph) -> Graph:
    """A graph without calls, whose products and look-ups read the panels where they lie."""
    uses = [Rewrite(("matmul",), _multiply), Rewrite(("take",), _look_up)]
    return rewritten(graph, uses) if _has_encoded(graph) else graph


def decoded(graph: Graph, kind: type = object) -> Graph:
    """A graph without calls, with an array for each constant that has a form of that kind."""

    def decode(rewriter: Rewriter, op: Op) -> Any:
        held = op.attributes["value"]
        is_wanted = isinstance(held, Encoded) and isinstance(held.form, kind)
        return rewriter.unfolded(ops.constant, value=np.asarray(held)) if is_wanted else None

    def fold(rewriter: Rewriter, op: Op) -> Any:
        return None if op.operands[0].constant is None else ops.transpose(*op.operands, **op.attributes)

    rewrites = [Rewrite((ops.constant.name,), decode), Rewrite(("transpose",), fold)]
    return rewritten(graph, rewrites) if _has_encoded(graph) else graph
