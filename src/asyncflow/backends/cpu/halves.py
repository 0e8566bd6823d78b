"""float16 as NumPy does it: each op works in float32, and rounds its result."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from asyncflow.backends.cpu.launches import RULES
from asyncflow.ir import Op, TensorType, Value
from asyncflow.ir.dtypes import FLOAT32, FLOAT64, INT16
from asyncflow.loops.lowering import Lowering
from asyncflow.loops.views import View

FLOAT16 = np.dtype(np.float16)
# These look at the bits, or round at every step.
_NEED_REAL_HALVES = frozenset(["append", "bitcast", "cumprod", "cumsum", "scatter"])


def is_half(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype == FLOAT16


def _as_float32(value: Value) -> Value:
    """Its constant is still float16."""
    return replace(value, type=replace(value.tensor, dtype=FLOAT32)) if is_half(value) else value


def has_halves(op: Op) -> bool:
    return any(map(is_half, RULES.viewed(op)))


def _widened(op: Op, widen: Callable[[Value], Value]) -> Op:
    attributes = {"dtype": FLOAT32} if op.name == "cast" and is_half(op.result) else op.attributes
    operands, results = (tuple(map(widen, values)) for values in (op.operands, op.results))
    return replace(op, operands=operands, attributes=attributes, results=results)


def is_supported_with_halves(op: Op) -> bool:
    if not has_halves(op):
        return RULES.supports(op)
    rounds_twice = op.name == "cast" and op.operands[0].dtype == FLOAT64
    if rounds_twice or op.graphs or op.name in _NEED_REAL_HALVES:
        return False
    return RULES.supports(_widened(op, _as_float32))


def lower_with_halves(lowering: Lowering, ops: Sequence[Op], values: dict[Value, Value]) -> None:
    """`Lowering.run`, after which `values` has float32 in place of float16."""
    for value, own in list(values.items()):
        if is_half(own):
            bits = lowering.view(own)._replace(dtype=INT16)
            values[value] = lowering.value_of(lowering.apply("from_half", FLOAT32, bits))

    @cache
    def stand_in(value: Value) -> Value:
        wide = _as_float32(value)
        if is_half(value) and value.constant is not None:
            wide.constant = value.constant.astype(np.float32)
        elif value in values:
            values[wide] = values[value]
        return wide

    for op in ops:
        wide = _widened(op, stand_in) if has_halves(op) else op
        lowering.run([wide], values)
        for result, own in zip(op.results, wide.results):
            if is_half(result):
                if not RULES[op.name].is_free:
                    rounded = lowering.apply("round_to_half", FLOAT32, lowering.view(values[own]))
                    values[own] = lowering.value_of(rounded)
                values[result] = values[own]


def stored_form(lowering: Lowering, declared: Value, own: Value) -> View:
    """What goes in the memory of a result."""
    view = lowering.view(own)
    return lowering.apply("to_half", INT16, view) if is_half(declared) else view
