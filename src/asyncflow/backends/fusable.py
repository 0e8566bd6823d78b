"""Which ops the built-in devices fuse. They agree, so that `stream:N` runs the plans that a GPU would."""

from dataclasses import replace

from asyncflow import ops
from asyncflow.ir import Op
from asyncflow.jit.lowering import is_supported
from asyncflow.jit.lowering.context import is_plain

# These have rules of their own on a device, where the host's pack weights for its caches.
PRODUCTS = frozenset(["conv", "matmul", "pool"])
# These may fail on their data, however well their shapes fit.
CHECKED = frozenset(["check", "ensure", "gather", "take", "take_along_axis"])
UNCHECKED = PRODUCTS.union(
    (definition.name for definition in ops.UFUNCS.values()),
    ["bitcast", "cast", "erf", "erfc", "where", "argmax", "argmin"],
    ["reduce_all", "reduce_any", "reduce_max", "reduce_min", "reduce_prod", "reduce_sum"],
    ["broadcast_to", "concatenate", "ensure_shape", "expand_dims", "iota", "pad", "reshape", "reshape_to"],
    ["slice", "squeeze", "transpose", "update_slice"],
)


def is_fusable(op: Op) -> bool:
    if op.name in PRODUCTS:
        return all(map(is_plain, op.operands + op.results)) and op.result.dtype.kind != "b"
    return (op.name in CHECKED or op.name in UNCHECKED) and is_supported(replace(op, device=None))
