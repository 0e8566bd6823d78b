"""The stand-in for an array while a function is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncflow.errors import TraceError
from asyncflow.ir import DType, Type, Value
from asyncflow.ir.dtypes import as_array
from asyncflow.ops.registry import constant_value

if TYPE_CHECKING:
    from asyncflow.frontend.tracing import Tracing

# The traced form of each NumPy function and `ndarray` method; `frontend.numpy` fills these.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
METHODS: dict[str, Callable[..., Any]] = {}


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args: METHODS[name](self, *args)


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        return METHODS["<operator>"](ufunc, *(operands[::-1] if reflected else operands))

    return method


class Tracer:
    """A value in the graph being traced. A `weak` one stands for a Python number."""

    __slots__ = ("tracing", "value", "weak")

    def __init__(self, tracing: Tracing, value: Value, weak: bool = False) -> None:
        self.tracing = tracing
        self.value = value
        self.weak = weak

    def __repr__(self) -> str:
        return f"<traced {self.value.type}>"

    @property
    def type(self) -> Type:
        return self.value.type

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        if not self.value.ranked:
            raise self._error("the rank of this value is unknown; give its input a shape")
        return self.value.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        """Ints where the sizes are static, and traced numbers elsewhere."""
        return tuple(self.tracing.size(self.value.shape[axis]) for axis in range(self.ndim))

    @property
    def size(self) -> Any:
        total: Any = 1
        for size in self.shape:
            total = total * size
        return total

    @property
    def T(self) -> Any:
        return np.transpose(self)

    def __getattr__(self, name: str) -> Any:
        if name not in METHODS:
            raise AttributeError(f"a traced array has no attribute '{name}'")
        return METHODS[name].__get__(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return METHODS["<ufunc>"](ufunc, method, *operands, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in FUNCTIONS:
            raise self._error(f"np.{function.__name__} can't be traced; wrap it in an @af.op")
        return FUNCTIONS[function](*args, **kwargs)

    def _error(self, message: str) -> TraceError:
        from asyncflow.frontend.tracing import trace_error

        return trace_error(message)

    def _unknown(self, *args: Any, **kwargs: Any) -> Any:
        raise self._error(
            f"{self!r} has no value until the function runs. Use np.where or af.cond to choose, "
            "af.while_loop to repeat, or make the argument static"
        )

    __bool__ = __int__ = __float__ = __complex__ = __index__ = __array__ = _unknown

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    __hash__ = None  # type: ignore[assignment]
    __getitem__ = _method("__getitem__")
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __floordiv__, __rfloordiv__ = _operator(np.floor_divide), _operator(np.floor_divide, True)
    __mod__, __rmod__ = _operator(np.remainder), _operator(np.remainder, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __matmul__, __rmatmul__ = _operator(np.matmul), _operator(np.matmul, True)
    __and__, __rand__ = _operator(np.bitwise_and), _operator(np.bitwise_and, True)
    __or__, __ror__ = _operator(np.bitwise_or), _operator(np.bitwise_or, True)
    __xor__, __rxor__ = _operator(np.bitwise_xor), _operator(np.bitwise_xor, True)
    __lshift__, __rlshift__ = _operator(np.left_shift), _operator(np.left_shift, True)
    __rshift__, __rrshift__ = _operator(np.right_shift), _operator(np.right_shift, True)


def is_weak(x: Any) -> bool:
    """Whether `x` is a Python number, which takes on the dtype of the arrays that it meets."""
    return x.weak if isinstance(x, Tracer) else type(x) in (bool, int, float, complex)


def weakened(x: Any) -> Any:
    """A scalar as a Python number, traced or not."""
    return Tracer(x.tracing, x.value, weak=True) if isinstance(x, Tracer) else x.item()


def as_operand(x: Any) -> Any:
    """A tracer as it is, and anything else as an array."""
    return x if isinstance(x, Tracer) else as_array(x)


def type_of(x: Any) -> Type:
    """The type of a tracer, an array or a number. Its sizes are ints and `Dim`s."""
    return x.type if isinstance(x, Tracer) else constant_value(x).type
