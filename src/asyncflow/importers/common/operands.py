"""What the converters of every format ask of their inputs, which are tracers or constants."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy import dispatch
from asyncflow.frontend.trace.tracer import Tracer, as_operand, type_of
from asyncflow.importers.common.folding import Constant, metered
from asyncflow.ir import INT64, STRING, Array, DType, Shape, TensorType, Value, dims
from asyncflow.ir.dtypes import as_dtype


def is_constant(*values: Any) -> bool:
    return not any(isinstance(value, Tracer) for value in values)


def is_unranked(value: Any) -> bool:
    return isinstance(value, Tracer) and isinstance(value.type, TensorType) and value.type.shape is None


def symbolic_shape(x: Any) -> Shape | None:
    return Value(type_of(x)).tensor.shape


def length_is_known(vector: Any) -> bool:
    shape = symbolic_shape(vector)
    return shape is not None and all(isinstance(size, int) for size in shape)


def same(a: Any, b: Any) -> bool:
    """Whether two numbers, traced or not, are known to be equal."""
    if isinstance(a, Tracer) and isinstance(b, Tracer):
        return a.value is b.value
    return is_constant(a, b) and bool(a == b)


def is_nonnegative(x: Any) -> bool:
    """Whether every element is known to be at least zero."""
    if is_constant(x):
        return bool(np.all(np.asarray(x) >= 0))
    sizes = x.value.sizes
    known = sizes is not None and all(size is not None and dims.is_nonnegative(size) for size in sizes.flat)
    return known or x.dtype.kind == "u"


def astype(x: Any, dtype: Any) -> Any:
    """As in NumPy, it is an error if a Python int doesn't fit."""
    return x.astype(as_dtype(dtype)) if isinstance(x, Constant) else metered(dispatch.astype(x, dtype))


def cast(x: Any, dtype: DType) -> Any:
    """Any number that doesn't fit wraps round."""
    x = x if isinstance(x, np.ndarray) else as_operand(x)
    if x.dtype != dtype:
        return ops.cast(x, dtype=dtype)
    return Tracer(x.tracing, x.value) if isinstance(x, Tracer) else x


def zero(dtype: DType) -> Array:
    return np.array(b"", object) if dtype == STRING else np.zeros((), dtype)


def blank(type: TensorType) -> Array:
    """Zeros of this type that take no memory. A size that isn't fixed is 0."""
    sizes = [size if isinstance(size, int) else 0 for size in type.shape or ()]
    return np.broadcast_to(zero(type.dtype), sizes)


def scalar(x: Any) -> Any:
    """The one element of `x`."""
    return x if symbolic_shape(x) == () else ops.reshape(x)


def integer(x: Any) -> Any:
    """The one element of `x`, as an int if it is known, and otherwise as an int64 scalar."""
    x = cast(scalar(x), INT64)
    return x if isinstance(x, Tracer) else int(x)


def vector(items: Iterable[Any], dtype: DType = INT64) -> Any:
    """Numbers, traced or not, as one array."""
    parts = [ops.reshape(cast(item, dtype), 1) for item in items]
    return ops.concatenate(*parts, axis=0) if parts else np.zeros(0, dtype)


def product(sizes: Iterable[Any]) -> Any:
    total: Any = 1
    for size in sizes:
        total = size if same(total, 1) else total * size
    return total
