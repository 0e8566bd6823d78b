"""The least and greatest that integers can be, and the clamps and tests that therefore change nothing."""

from collections.abc import Sequence
from dataclasses import replace

from asyncflow import ops
from asyncflow.ir import Op, Size, TensorType, Value, dims
from asyncflow.ops.registry import Trait, definition_of
from asyncflow.ops.rules import contents
from asyncflow.passes.rows.facts import BATCH, Fact, Kind, Role, Span, longest_row, varies

_ORDERS = {"less": (0, 1, 1), "less_equal": (0, 1, 0), "greater": (1, 0, 1), "greater_equal": (1, 0, 0)}
_CLAMPS = ("minimum", "maximum")


def span_of(fact: Fact) -> Span:
    value = fact.value
    if not isinstance(value.type, TensorType) or value.dtype.kind not in "iu":
        return None, None
    if value.constant is not None and value.constant.size:
        return int(value.constant.min()), int(value.constant.max())
    if (size := only_size(value)) is not None:
        return size, size
    if fact.kind is Kind.POSITIONS:
        return 0, fact.extent - 1
    if fact.role is Role.OWNERS:
        return fact.shift, BATCH - 1 + fact.shift
    if fact.role in (Role.PLACES, Role.ACROSS):
        return 0, longest_row(fact) - 1
    if fact.role in (Role.LENGTHS, Role.PAIRS, Role.TRUE_CELLS):
        return 0, None
    return fact.span


def only_size(value: Value) -> Size | None:
    """What the one element of a small integer tensor is known to be."""
    known = contents(value)
    return None if known is None or known.size != 1 else known.item()


def number_of(value: Value) -> Size | None:
    """The same, for a scalar alone."""
    return only_size(value) if value.tensor.shape == () else None


def at_most(a: Size | None, b: Size | None) -> bool:
    return a is not None and b is not None and dims.is_nonnegative(b - a)


def keeps_integers(op: Op) -> bool:
    """Whether the result holds nothing but elements of the first operand."""
    definition = definition_of(op)
    is_wide = definition is ops.cast and op.result.dtype.kind in "iu" and op.result.dtype.itemsize >= 4
    return is_wide or Trait.VIEW in definition.traits


def with_span(op: Op, operands: Sequence[Fact], fact: Fact) -> Fact:
    """An op's result, with what the op says of its span."""
    if fact.kind not in (Kind.SHARED, Kind.ROWS) or len(op.results) > 1 or not operands:
        return fact
    if op.name == ops.iota.name:
        return replace(fact, span=(0, op.result.shape[0] - 1))
    if op.name in ("argmax", "argmin") and op.attributes["axis"] is not None and op.operands[0].ranked:
        return replace(fact, span=(0, op.operands[0].shape[op.attributes["axis"]] - 1))
    if keeps_integers(op):
        return replace(fact, span=span_of(operands[0]))
    if op.name == "add" and op.result.dtype.itemsize >= 4:
        low, high = (None if a is None or b is None else a + b for a, b in zip(*map(span_of, operands)))
        return replace(fact, span=(low, high))
    return fact


def settled_fact(op: Op, operands: Sequence[Fact]) -> Fact | None:
    """For a test or a clamp of values that know of the whole batch, if their spans decide it."""
    if op.name not in (*_ORDERS, *_CLAMPS, "equal") or {x.kind for x in operands} <= {Kind.SHARED, Kind.ROWS}:
        return None
    spans = [span_of(fact) for fact in operands]
    if op.name in _CLAMPS:
        return _clamped(op, operands, spans)
    if op.name == "equal":
        holds = at_most(spans[0][1], spans[1][0]) and at_most(spans[1][1], spans[0][0])
    else:
        lower, upper, gap = _ORDERS[op.name]
        top = spans[lower][1]
        holds = top is not None and at_most(top + gap, spans[upper][0])
    # Broadcasting could still fail for some batches.
    if not holds or all(value.tensor.shape != () for value in op.operands):
        return None
    if op.result.tensor.shape == ():
        return Fact(Value(op.result.type, op.result.dtype.type(True)[...]))
    shaped = next(fact for fact in operands if fact.value.tensor.shape != ())
    return Fact(op.result, Kind.RAGGED, role=Role.TRUE) if shaped.kind is Kind.RAGGED else None


def _clamped(op: Op, operands: Sequence[Fact], spans: Sequence[Span]) -> Fact | None:
    for kept, other in ((0, 1), (1, 0)):
        lower, upper = (kept, other) if op.name == "minimum" else (other, kept)
        fits = op.operands[other].tensor.shape == () and op.operands[kept].type == op.result.type
        if fits and at_most(spans[lower][1], spans[upper][0]):
            return operands[kept]
    floor = next((low for low, _ in spans if low is not None and varies(low)), None)
    is_summary = Kind.MIXED in (fact.kind for fact in operands) and op.result.tensor.shape == ()
    is_floored = op.name == "maximum" and is_summary and floor
    return Fact(op.result, Kind.MIXED, span=(floor, None)) if is_floored else None
