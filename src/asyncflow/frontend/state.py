"""`af.Variable` and `af.Table`: state that functions share, and that is saved with them."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import Error, SignatureError
from asyncflow.frontend.numpy.dispatch import astype
from asyncflow.frontend.trace.recording import current_tracing, trace_error
from asyncflow.frontend.trace.tracer import Tracer, snapshot
from asyncflow.ir import STRING, Array, DType, Resource, TensorType
from asyncflow.ir.dtypes import as_array, conformed, dtype_name, frozen, is_float
from asyncflow.ops.builder import RULE_ERRORS
from asyncflow.runtime import turns


class Variable:
    """An array of fixed shape and dtype that keeps its value between calls. Each operation is atomic."""

    def __init__(self, initial: Any) -> None:
        array = _initial(initial, "a variable's initial value")
        self._resource = Resource("variable", (TensorType(array.shape, array.dtype),), (array,))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._resource.state[0].shape)

    @property
    def dtype(self) -> DType:
        return self._resource.types[0].dtype

    def read(self) -> Any:
        return _apply(ops.variable_read, resource=self._resource)

    def assign(self, value: Any) -> Any:
        """Replaces the value, and returns the new one."""
        return self._update(value, "set")

    def assign_add(self, value: Any) -> Any:
        """Adds to the value, and returns the sum."""
        return self._update(value, "add")

    def _update(self, value: Any, combine: str) -> Any:
        value = _converted(value, self.dtype, "the variable")
        update = partial(_apply, ops.variable_assign, value, resource=self._resource, combine=combine)
        if current_tracing() is not None:
            return update()
        return turns.Claim(turns.Access(frozenset([self._resource]))).run(False, update)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if current_tracing() is not None:
            raise trace_error("use .read() for a variable's value; NumPy would freeze the one it has now")
        return np.asarray(self.read(), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Variable, self._resource.state

    def __repr__(self) -> str:
        return f"<asyncflow variable {self._resource.types[0]}>"


class Table:
    """Maps string or integer keys to values. Row `i` of `values` belongs to `keys[i]`."""

    def __init__(self, keys: Any, values: Any, default: Any) -> None:
        keys, values = _initial(keys, "a table's keys"), _initial(values, "a table's values")
        if keys.ndim != 1 or not (keys.dtype == STRING or keys.dtype.kind in "iu"):
            raise Error(f"a table's keys must be a vector of strings or integers, not {_type(keys)}")
        if values.shape[:1] != keys.shape:
            raise Error(f"a table needs one value for each of its {len(keys)} keys, not {_type(values)}")
        for key, count in Counter(keys.tolist()).most_common(1):
            if count > 1:
                raise Error(f"a table's keys must differ, but {key!r} is there {count} times")
        self._default = frozen(_converted(default, values.dtype, "each of the table's values"))
        try:
            np.broadcast_to(self._default, values.shape[1:])
        except ValueError:
            raise Error(f"the default {_type(self._default)} doesn't fit values {_type(values)}") from None
        self._resource = Resource("table", (_type(keys), _type(values)), (keys, values))

    def lookup(self, keys: Any) -> Any:
        """The value for each key, or the default."""
        if not isinstance(keys, Tracer) and np.size(keys) == 0:
            keys = np.empty(np.shape(keys), self._resource.types[0].dtype)
        return _apply(ops.table_lookup, keys, self._default, resource=self._resource)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (*self._resource.state, self._default)

    def __repr__(self) -> str:
        return f"<asyncflow table from {self._resource.types[0]} to {self._resource.types[1]}>"


def _type(array: Array) -> TensorType:
    return TensorType(array.shape, array.dtype)


def _initial(data: Any, what: str) -> Array:
    data = snapshot(data)
    if isinstance(data, Tracer):
        raise trace_error(f"{what} can't be a traced value; make it outside the function")
    try:
        return frozen(as_array(data))
    except (TypeError, ValueError) as error:
        raise Error(f"{what} must be an array: {error}") from None


def _converted(value: Any, dtype: DType, what: str) -> Any:
    """`value` in `dtype`, by the rule of NumPy's `+=`: it may lose precision, but not its kind."""
    try:
        value = value if isinstance(value, Tracer) else conformed(value, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise _misuse(f"{what} is {dtype_name(dtype)}: {error}") from None
    keeps_kind = np.can_cast(value.dtype, np.float64 if is_float(dtype) else dtype, "same_kind")
    if not keeps_kind or (dtype == STRING) != (value.dtype == STRING):
        raise _misuse(f"{what} is {dtype_name(dtype)}, not {dtype_name(value.dtype)}; use .astype()")
    return astype(value, dtype)


def _misuse(message: str) -> Error:
    return SignatureError(message) if current_tracing() is None else trace_error(message)


def _apply(definition: ops.OpDef, *operands: Any, **attributes: Any) -> Any:
    if current_tracing() is not None:
        return definition(*operands, **attributes)
    try:
        return np.array(definition(*operands, **attributes))
    except RULE_ERRORS as error:
        raise _misuse(str(error)) from None
