"""What generated code knows of Python's objects. NumPy's array struct is stable in NumPy 2."""

import ctypes
from collections.abc import Iterable

from asyncflow.backends.cpu.llvm.values import Val

# The words of an array after its object header, which ends with its type.
TYPE, DATA, RANK, SIZES, _STRIDES, _BASE, DTYPE, FLAGS = range(-1, 7)


def field(array: Val, index: int) -> Val:
    return (array + object.__basicsize__).pointer()[index]


def addresses_of(functions: Iterable[str]) -> dict[str, int]:
    return {name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in functions}
