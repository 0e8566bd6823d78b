"""Tensor types as users write them."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from asyncflow.ir import Dim, DType, TensorType, dims, tensor
from asyncflow.ir.dtypes import as_dtype, dtype_name


@dataclass(frozen=True, init=False)
class Spec:
    """A tensor type. A size is an int, a name (equal names are equal sizes), or None for any size.

    `shape=None` allows any rank. `dtype` is NumPy's, `"bfloat16"` or `"string"`.
    """

    shape: tuple[int | str | None, ...] | None
    dtype: DType

    def __init__(self, shape: Iterable[int | str | None] | None, dtype: Any) -> None:
        if isinstance(shape, str | int):
            raise TypeError(f"a shape is a list of sizes: write [{shape!r}]")
        object.__setattr__(self, "shape", None if shape is None else tuple(map(_checked_size, shape)))
        object.__setattr__(self, "dtype", as_dtype(dtype))

    def __repr__(self) -> str:
        return f"Spec({None if self.shape is None else list(self.shape)}, {dtype_name(self.dtype)!r})"


def _checked_size(size: Any) -> int | str | None:
    if size is None or (isinstance(size, str) and size):
        return size
    if operator.index(size) < 0:
        raise ValueError(f"a size can't be {size}; use None or a name for one that varies")
    return operator.index(size)


def type_of_spec(spec: Spec) -> TensorType:
    if spec.shape is None:
        return TensorType(None, spec.dtype)
    return tensor((dims.symbol(size) if isinstance(size, str) else size for size in spec.shape), spec.dtype)


def spec_of_type(type: TensorType) -> Spec:
    if type.shape is None:
        return Spec(None, type.dtype)
    return Spec((size.name if isinstance(size, Dim) else size for size in type.shape), type.dtype)
