"""The ops whose NumPy kernels run on CuPy's arrays, which NumPy hands to CuPy's function of the same name.

Only those are listed on which the two agree. CuPy wraps an index that is out of range, for one, so indexing
is either fused, and checked, or left to the host.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from asyncflow.ir import DType
from asyncflow.ops.registry import Trait, all_definitions
from asyncflow.ops.rules import ints

# By the kinds of dtype that the operands may have.
_AGREED = {
    "biufc": """add broadcast_to concatenate ensure_shape equal expand_dims multiply not_equal reshape slice
        squeeze transpose where""",
    "biuf": """cast greater greater_equal less less_equal logical_and logical_not logical_or logical_xor
        maximum minimum reduce_max reduce_min""",
    "iufc": "absolute cumprod cumsum negative reduce_prod reduce_sum square subtract",
    "iuf": "argsort sort",
    "biu": "argmax argmin bitwise_and bitwise_or bitwise_xor invert",
    "fc": "conjugate cos divide exp log matmul sin sqrt tanh",
    "f": """arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt ceil copysign cosh deg2rad degrees exp2
        expm1 floor hypot isfinite isinf isnan log10 log1p log2 power rad2deg radians rint signbit sinh tan
        trunc""",
    "c": "imag real",
    "b": "reduce_all reduce_any",
}
KINDS = {name: kinds for kinds, names in _AGREED.items() for name in names.split()}


def _method(name: str) -> Callable[..., Any]:
    return lambda x, *, axes, keepdims: getattr(x, name)(axis=axes, keepdims=keepdims)


def _sort(x: Any, *, axis: int) -> Any:
    result = x.copy()
    result.sort(axis)
    return result


# Their NumPy kernels use what CuPy lacks: `np.asarray`, most ufuncs' `reduce`, or `stable=` (it always is).
_RESPELLED: dict[str, Callable[..., Any]] = {
    "argsort": lambda x, *, axis: x.argsort(axis),
    "matmul": lambda a, b: a @ b,
    "reduce_all": _method("all"),
    "reduce_any": _method("any"),
    "reduce_max": _method("max"),
    "reduce_min": _method("min"),
    "reshape": lambda x, *sizes: x.reshape(tuple(ints(sizes))),
    "sort": _sort,
}


def cupy_kernel(op: str, attributes: Mapping[str, Any], dtypes: Sequence[DType]) -> Callable[..., Any] | None:
    """What computes an op from CuPy's arrays, if anything does. The result may be a view of one."""
    if op not in KINDS or len(set(dtypes[op == "where" :])) > 1 or dtypes[-1].kind not in KINDS[op]:
        return None
    definition = all_definitions()[op]
    compute = partial(_RESPELLED.get(op, definition.kernel), **attributes)
    if dtypes[0] == np.float16 and definition.combine in ("add", "multiply"):
        # CuPy would round at each step. NumPy does in a running total too, but in another order.
        is_total = Trait.REDUCTION in definition.traits
        return (lambda x: compute(x.astype(np.float32)).astype(np.float16)) if is_total else None
    return compute
