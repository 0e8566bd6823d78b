"""The operators and properties of a tracer, each of which only looks up its traced form."""

from collections.abc import Callable
from typing import Any

import numpy as np

# The traced form of each NumPy function and `ndarray` method; `frontend.numpy` fills these.
# A name in angle brackets is a hook, for a module that can't import the one that has it.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args: METHODS[name](self, *args)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return METHODS["<operator>"](name, *(operands[::-1] if reflected else operands))

    return method


def _operators(name: str) -> tuple[Callable[..., Any], ...]:
    """`x + y`, `y + x` and `x += y`."""
    return _operator(name), _operator(name, True), lambda x, y: METHODS["<in place>"](name, x, y)


class Forwarding:
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return METHODS["<ufunc>"](ufunc, method, *operands, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return METHODS["<function>"](function, *args, **kwargs)

    def __round__(self, digits: int | None = None) -> Any:
        return METHODS["<round>"](self, digits)

    T = property(_method("transpose"))
    mT = property(lambda self: self.swapaxes(-1, -2))
    flat = property(_method("<flat>"), lambda self, value: self.flat.__setitem__(slice(None), value))
    strides = property(_method("<strides>"))
    real = property(_method("<real>"), lambda self, value: self.real.__setitem__(..., value))
    imag = property(_method("<imag>"), lambda self, value: self.imag.__setitem__(..., value))
    item, tolist = _method("<item>"), _method("<tolist>")
    __getitem__, __setitem__ = _method("__getitem__"), _method("__setitem__")
    __neg__, __pos__ = _operator("neg"), _operator("pos")
    __abs__, __invert__ = _operator("abs"), _operator("invert")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __divmod__, __rdivmod__ = _operator("divmod"), _operator("divmod", True)
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floordiv")
    __mod__, __rmod__, __imod__ = _operators("mod")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("and")
    __or__, __ror__, __ior__ = _operators("or")
    __xor__, __rxor__, __ixor__ = _operators("xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("lshift")
    __rshift__, __rrshift__, __irshift__ = _operators("rshift")
