"""The op registry, and the core primitives. Rarer families are imported from their own modules."""

from asyncflow.ops.arrays.elementwise import UFUNCS, bitcast, cast, erf, erfc, imag, real, where
from asyncflow.ops.arrays.indexing import (
    BEFORE_START,
    END,
    argwhere,
    concatenate,
    gather,
    pad,
    scatter,
    slice_axis,
    take,
    take_along_axis,
    update_slice,
)
from asyncflow.ops.arrays.products import matmul
from asyncflow.ops.arrays.quantised import dequantise, integer_conv, integer_matmul, quantise, rescale
from asyncflow.ops.arrays.reductions import (
    argmax,
    argmin,
    argsort,
    cumprod,
    cumsum,
    reduce_all,
    reduce_any,
    reduce_max,
    reduce_min,
    reduce_prod,
    reduce_sum,
    sort,
)
from asyncflow.ops.arrays.shapes import (
    broadcast_to,
    constant,
    dim,
    ensure_shape,
    expand_dims,
    iota,
    reshape,
    reshape_to,
    shape,
    squeeze,
    transpose,
)
from asyncflow.ops.arrays.windows import conv, conv_transpose, pool
from asyncflow.ops.flow.checks import check, fail
from asyncflow.ops.flow.control import after, call, join, loop, python, recover, switch
from asyncflow.ops.flow.state import table_lookup, variable_assign, variable_read
from asyncflow.ops.registry import (
    Effects,
    Form,
    OpDef,
    Trait,
    define,
    definition_of,
    effects_of,
    has_trait,
    having,
)

__all__ = [
    "BEFORE_START", "END", "UFUNCS", "Effects", "Form", "OpDef", "Trait", "after", "argmax", "argmin",
    "argsort", "argwhere", "bitcast", "broadcast_to", "call", "cast", "check", "concatenate", "constant",
    "conv", "conv_transpose", "cumprod", "cumsum", "define", "definition_of", "dequantise", "dim",
    "effects_of", "ensure_shape", "erf", "erfc", "expand_dims", "fail", "gather", "has_trait", "having",
    "imag", "integer_conv", "integer_matmul", "iota", "join", "loop", "matmul", "pad", "pool", "python",
    "quantise", "real", "recover", "reduce_all", "reduce_any", "reduce_max", "reduce_min", "reduce_prod",
    "reduce_sum", "rescale", "reshape", "reshape_to", "scatter", "shape", "slice_axis", "sort", "squeeze",
    "switch", "table_lookup", "take", "take_along_axis", "transpose", "update_slice", "variable_assign",
    "variable_read", "where",
]  # fmt: skip
