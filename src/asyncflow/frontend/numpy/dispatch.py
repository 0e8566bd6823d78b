"""How an implementation is registered, and how its arguments are promoted."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from asyncflow import ops
from asyncflow.frontend.tracer import FUNCTIONS, METHODS, Tracer, as_operand, is_weak
from asyncflow.ir import DType
from asyncflow.ir.dtypes import as_dtype

F = TypeVar("F", bound=Callable[..., Any])


def implements(*functions: Any, method: str | None = None) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        if method is not None:
            METHODS[method] = implementation
        return implementation

    return register


@implements(np.astype, method="astype")
def astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    dtype = as_dtype(dtype)
    if not isinstance(x, Tracer):
        return np.asarray(x, dtype) if is_weak(x) else as_operand(x).astype(dtype, copy=False)
    return Tracer(x.tracing, x.value) if x.dtype == dtype else ops.cast(x, dtype=dtype)


def result_type(*operands: Any) -> DType:
    return np.result_type(
        *(as_operand(x).dtype.type(0).item() if is_weak(x) else as_operand(x).dtype for x in operands)
    )


def promoted(*operands: Any) -> list[Any]:
    dtype = result_type(*operands)
    return [astype(x, dtype) for x in operands]


def as_tuple(items: Any) -> tuple[Any, ...]:
    """An axis or a size, or several of them, as a tuple."""
    return tuple(items) if isinstance(items, tuple | list | range) or np.ndim(items) else (items,)
