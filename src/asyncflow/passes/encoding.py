"""Holds each large matrix or filter of a loaded program once, in the form that its products read.

`encode_weights` swaps such constants for `Encoded` ones, one for one and one at a time, so memory never holds
two models, and a save or a fingerprint gives what it would have. It takes only weights whose every use can
read the new form. Lowering then replaces those uses, and decodes a constant that has gained any other.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from asyncflow import ops
from asyncflow.heap import TRIM_BYTES, trim_heap
from asyncflow.ir import INT64, Array, DType, Graph, Op, Program, TensorType, Value
from asyncflow.ir.dtypes import FLOAT32, INT32, Seal, sealed
from asyncflow.ir.encoded import Encoded, Form
from asyncflow.ir.graph import once_per_graph
from asyncflow.ops.registry import define_internal
from asyncflow.passes.rewrite.quantisation import are_whole
from asyncflow.passes.rewrite.rewriter import Rewrite, Rewriter, rewritten

# A second copy of smaller weights costs little, and narrower ones have other kernels.
MIN_ELEMENTS = 2**15
MIN_COLUMNS = 64

# Gets weights, with columns last, and the ops that read them. To make a form, it may spoil writeable ones.
Encode = Callable[[Array, list[Op]], Form | None]


@dataclass(frozen=True, eq=False, repr=False)
class Panels:
    """Weights as `[panel, row, column]`, with zeros after their last column. Groups have an axis in front."""

    words: Array
    shape: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return np.dtype(self.words.dtype)

    def widened(self) -> Array:
        groups = self.words.reshape(-1, *self.words.shape[-3:])
        rows = np.moveaxis(groups, 2, 0).reshape(groups.shape[2], len(groups), -1)
        return rows[..., : self.shape[-1] // len(groups)].reshape(self.shape)


class _Use(NamedTuple):
    op: Op
    # Whether the constant is the transpose of the product's matrix, as a table is.
    is_transposed: bool


def encode_weights(program: Program, products: Container[str], encode: Encode) -> None:
    """For the weights of the ops with these names. Changes the program's graphs in place."""
    makers: dict[int, list[Op]] = defaultdict(list)
    uses: dict[int, list[_Use | None]] = defaultdict(list)
    for graph in program.graphs():
        graph.derived.clear()
        for op, use in _constants_and_uses(graph, products):
            makers[id(op.attributes["value"])].append(op)
            uses[id(op.attributes["value"])].append(use)
    for trace in (trace for signature in program.signatures.values() for trace in signature.traces):
        for key in (id(array) for parameter in trace.parameters for array in parameter.default or ()):
            uses[key].append(None)
    freed = 0
    for key, own in makers.items():
        ways = {use and use.is_transposed for use in uses[key]}
        users = [use.op for use in uses[key] if use]
        if ways in ({False}, {True}) and not all(map(takes_rows, users)):
            freed += _replace(own, True in ways, users, encode)
        if freed >= TRIM_BYTES:
            trim_heap()
            freed = 0


def _is_worth_encoding(array: Array, is_transposed: bool) -> bool:
    # Floats that are whole numbers may be a quantised model's, which has kernels of its own.
    is_quantised = array.dtype == FLOAT32 and are_whole(array)
    return not is_quantised and array.shape[0 if is_transposed else -1] >= MIN_COLUMNS


def _replace(makers: list[Op], is_transposed: bool, users: list[Op], encode: Encode) -> int:
    """Returns the bytes that the program has let go of."""
    if not _is_worth_encoding(makers[0].attributes["value"], is_transposed):
        return 0
    array = _taken_from(makers)
    form = encode(array.T if is_transposed else array, users)
    kept = None if form else sealed(array) if array.flags.writeable else array
    attributes = {"value": Encoded(form, is_transposed) if form else kept}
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
    own: Array = seal.memory.view(array.dtype).reshape(array.shape)
    watched = weakref.ref(seal)
    del seal, array
    for op in makers:
        op.attributes, op.result.constant = {}, None
    return own if (seal := watched()) is None else np.ndarray(own.shape, own.dtype, np.asarray(seal))


def _constants_and_uses(graph: Graph, products: Container[str]) -> Iterator[tuple[Op, _Use | None]]:
    """None is a use that needs the elements."""
    weights: dict[Value, tuple[Op, bool]] = {}
    for op in graph.ops:
        array = op.result.constant if op.name == ops.constant.name else None
        if array is not None and array.ndim > 1 and array.size >= MIN_ELEMENTS:
            weights[op.result] = op, False
        for at, operand in enumerate(op.operands):
            if operand not in weights:
                continue
            maker, is_transposed = weights[operand]
            is_first = at == 0 and operand.dtype == FLOAT32 and not is_transposed
            if is_first and op.name == "transpose" and op.attributes["axes"] == (1, 0):
                op.result.constant = None  # A tied copy is made again if lowering needs it.
                weights[op.result] = maker, True
            elif at == 1 and op.name in products and _is_plain_product(op):
                yield maker, _Use(op, is_transposed)
            else:
                yield maker, _Use(op, True) if is_first and takes_rows(op) else None
    yield from ((weights[result][0], None) for result in graph.results if result in weights)


def _is_plain_product(op: Op) -> bool:
    x, weights = op.operands[:2]
    if x.constant is not None or not x.ranked or (op.name.endswith("matmul") and weights.ndim != 2):
        return False
    is_exact = weights.dtype == FLOAT32 or op.name.startswith("integer_")
    return is_exact and (op.name != "matmul" or (isinstance(x.shape[-1], int) and x.shape[-1] > 1))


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


def _stand_in(weights: Form) -> Value:
    return Value(TensorType(weights.shape, weights.dtype))


def unpacked(op: Op) -> Op:
    """The product that one of `PACKED` stands for, with weights whose elements aren't known."""
    (x, *others), attributes = op.operands, dict(op.attributes)
    operands = x, _stand_in(attributes.pop("weights")), *others
    return replace(op, name=attributes.pop("op"), operands=operands, attributes=attributes)


def _packed(product: ops.OpDef) -> ops.OpDef:
    cost = product.cost
    assert cost is not None
    return define_internal(
        f"packed_{product.name}",
        lambda x, *others, weights, op, **how: product.infer(x, _stand_in(weights), *others, **how),
        lambda x, *others, weights, op, **how: product.kernel(x, weights.widened(), *others, **how),
        cost=lambda op: cost(unpacked(op)),
        traits=product.traits,
    )


# By a product's name: the same op, with the form of its weights as an attribute in their place.
# Its errors go by the name in its attribute `op`.
PACKED = {each.name: _packed(each) for each in (ops.matmul, ops.conv, ops.integer_matmul, ops.integer_conv)}


def _multiply(rewriter: Rewriter, op: Op) -> Any:
    x, weights, *others = op.operands
    form = encoded_form(rewriter, weights)
    return form and PACKED[op.name](x, *others, weights=form, op=op.name, **op.attributes)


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


def reading_forms(graph: Graph) -> Graph:
    """A graph without calls, whose products and look-ups read encoded weights where they lie."""
    uses = [*(Rewrite((name,), _multiply) for name in PACKED), Rewrite(("take",), _look_up)]
    return rewritten(graph, uses) if _has_encoded(graph) else graph


def decoded(graph: Graph, but: type | tuple[()] = ()) -> Graph:
    """A graph without calls, with an array for each encoded constant whose form isn't of that kind."""

    def decode(rewriter: Rewriter, op: Op) -> Any:
        held = op.attributes["value"]
        is_wanted = isinstance(held, Encoded) and not isinstance(held.form, but)
        return rewriter.unfolded(ops.constant, value=np.asarray(held)) if is_wanted else None

    def fold(rewriter: Rewriter, op: Op) -> Any:
        is_known = all(operand.constant is not None for operand in op.operands)
        return ops.definition_of(op)(*op.operands, **op.attributes) if is_known else None

    # A gradient turns its weights round, which is done once here and not on every call.
    rewrites = [
        Rewrite((ops.constant.name,), decode),
        *(Rewrite((x,), fold) for x in ("transpose", "reshape")),
    ]
    return rewritten(graph, rewrites) if _has_encoded(graph) else graph
