"""Scalars that sum up the whole batch, and the two ways in which they can leave every row as it is.

A bound on the greatest integer of all is a check of each row. And one that is clamped to a single number is
that number. Keras does both in its categorical layers.
"""

from collections.abc import Sequence

import numpy as np

from asyncflow.ir import Op, TensorType, Value
from asyncflow.passes.rows.facts import Fact, Kind, Unproved

_SUMMARIES = {Kind.ALL_ROWS, Kind.PADDED, Kind.GREATEST, Kind.LEAST, Kind.MIXED}
_EXTREMES = {"reduce_max": Kind.GREATEST, "reduce_min": Kind.LEAST}
_BELOW, _ABOVE = ("less", "less_equal"), ("greater", "greater_equal")
# None of these can fail on integers.
_ARITHMETIC = ("add", "subtract", "multiply", "maximum", "minimum")


def summary_fact(op: Op, operands: Sequence[Fact]) -> Fact | None:
    """None if the op neither makes a summary nor takes one."""
    kinds = [fact.kind for fact in operands]
    if len(op.results) == 1 and isinstance(op.result.type, TensorType):
        found = _made(op, operands, kinds) or _used(op, operands, kinds)
        if found is not None:
            return found
    if _SUMMARIES.isdisjoint(kinds):
        return None
    raise Unproved("uses a value that depends on all the rows of the batch")


def _made(op: Op, operands: Sequence[Fact], kinds: list[Kind]) -> Fact | None:
    is_scalar, is_integer = op.result.tensor.shape == (), op.result.dtype.kind in "iu"
    if op.name == "reduce_all" and kinds == [Kind.ROWS] and is_scalar:
        return Fact(op.result, Kind.ALL_ROWS)
    if op.name in _EXTREMES and kinds[0] in (Kind.ROWS, Kind.PADDED) and is_scalar and is_integer:
        return Fact(op.result, _EXTREMES[op.name])
    if op.name == "pad" and op.attributes["mode"] == "constant" and is_integer:
        plain = kinds[0] is Kind.ROWS and set(kinds[1:]) == {Kind.SHARED}
        if plain and op.result.shape[operands[0].axis] != operands[0].row_size:
            return Fact(op.result, Kind.PADDED)
    return None


def _used(op: Op, operands: Sequence[Fact], kinds: list[Kind]) -> Fact | None:
    if _SUMMARIES.isdisjoint(kinds) or any(value.tensor.shape != () for value in op.operands):
        return None
    if op.name in ("logical_and", "bitwise_and") and set(kinds) <= {Kind.ALL_ROWS, Kind.SHARED}:
        return Fact(op.result, Kind.ALL_ROWS)
    if op.name in _BELOW + _ABOVE:
        ascending = kinds if op.name in _BELOW else kinds[::-1]
        holds_for_each = ascending in ([Kind.GREATEST, Kind.SHARED], [Kind.SHARED, Kind.LEAST])
        return Fact(op.result, Kind.ALL_ROWS) if holds_for_each else None
    if op.name not in _ARITHMETIC or op.result.dtype.kind not in "iu":
        return None
    floors = [x.span[0] for x in operands if x.kind is Kind.MIXED and isinstance(x.span[0], int)]
    numbers = [int(value.constant) for value in op.operands if value.constant is not None]
    if op.name == "minimum" and floors and numbers and floors[0] >= numbers[0]:
        return Fact(Value(op.result.type, np.array(numbers[0], op.result.dtype)))
    return Fact(op.result, Kind.MIXED, span=(numbers[0] if op.name == "maximum" and numbers else None, None))
