"""Which ops the built-in devices fuse. They agree, so that `stream:N` runs the plans that a GPU would."""

from collections.abc import Container
from dataclasses import replace

from asyncflow import ops
from asyncflow.backends.cpu.rules import is_supported
from asyncflow.backends.cuda.expressions import C_TYPES, has_expression
from asyncflow.ir import Op, Value
from asyncflow.loops.lowering import arrays, is_plain

_UFUNCS = frozenset(definition.name for definition in ops.UFUNCS.values())
_VIEWS = frozenset(["broadcast_to", "ensure_shape", "iota", "reshape", "reshape_to", "slice"])
# These have rules of their own on a device, where the host's pack weights for its caches.
PRODUCTS = frozenset(["conv", "matmul", "pool"])
# These may fail on their data, however well their shapes fit.
CHECKED = frozenset(["check", "ensure", "gather", "take", "take_along_axis"])
UNCHECKED = PRODUCTS.union(
    _UFUNCS,
    ["bitcast", "cast", "erf", "erfc", "where", "argmax", "argmin"],
    ["reduce_all", "reduce_any", "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"],
    ["broadcast_to", "concatenate", "ensure_shape", "expand_dims", "iota", "pad", "reshape", "reshape_to"],
    ["slice", "squeeze", "transpose", "update_slice"],
)


def is_fusable(op: Op, sizes: Container[Value] = ()) -> bool:
    """`sizes` are values that will be constants once the shapes are known, whatever their types can tell."""
    values = arrays(op.operands + op.results)
    if not all(is_plain(value) and value.dtype in C_TYPES for value in values):
        return False
    if op.name in PRODUCTS:
        return op.result.dtype.kind != "b"
    if op.name in _VIEWS and all(
        x.constant is not None or x in sizes for x in op.operands[ops.definition_of(op).first_size :]
    ):
        return True
    if op.name in _UFUNCS:
        dtypes = {operand.dtype for operand in op.operands}
        # The JIT turns the small powers of an integer into products.
        if len(dtypes) > 1 or not (has_expression(op.name, *dtypes) or op.name == "power"):
            return False
    return (op.name in CHECKED or op.name in UNCHECKED) and is_supported(replace(op, device=None))
