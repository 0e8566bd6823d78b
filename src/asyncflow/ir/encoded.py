"""Weights that a loaded program holds only in the form that its products read."""

import weakref
from typing import Any, Protocol

import numpy as np

from asyncflow.ir.dtypes import Array, DType, frozen


class Form(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    def widened(self) -> Array: ...


class Encoded:
    """The `value` of a `constant` op, whose result then has no `Value.constant`.

    Whoever needs the elements gets them from `np.asarray`, which decodes them unless somebody still has them.
    """

    def __init__(self, form: Form, is_transposed: bool = False) -> None:
        self.form, self.dtype, self.is_transposed = form, form.dtype, is_transposed
        self.shape = form.shape[::-1] if is_transposed else form.shape
        self._decoded: weakref.ref[Array] | None = None

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        if self._decoded is None or (array := self._decoded()) is None:
            matrix = self.form.widened()
            array = frozen(matrix.T if self.is_transposed else matrix)
            self._decoded = weakref.ref(array)
        return np.array(array, dtype, copy=copy)
