"""Computes with a model's constants, within the import's budget.

In a trace, what the budget can't spare is recorded as an op, and waits until the model runs. Outside one,
the model is being initialised, and is refused.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend import control
from asyncflow.frontend.trace.recording import INTERCEPTOR, current_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.estimates import broadcast_bytes, broadcast_size, bytes_for
from asyncflow.importers.common.limits import (
    ITEMS_PER_STEP,
    affords_folding,
    budgeted,
    spend_bytes,
    spend_steps,
)
from asyncflow.ir import Array, Attributes, Op
from asyncflow.ir.dtypes import frozen
from asyncflow.ops.builder import RULE_ERRORS, infer_results
from asyncflow.ops.registry import RECORDER, OpDef, constant_value, plain
from asyncflow.passes.simplify import MAX_FOLDED_ELEMENTS, is_worth_folding
from asyncflow.scopes import setting

# Shapes and axes, which converters need as constants, fold whatever has been spent.
_ALWAYS_FOLDED_BYTES = 512

# NumPy's functions that broadcast, and those that may do still more with a few numbers.
_BROADCASTING = (np.where, np.clip)
_UNPREDICTABLE = (np.einsum, np.cross, np.repeat)
_UNPREDICTABLE_MODULES = ("numpy.fft", "numpy.linalg")

_MAY_GROW: ContextVar[bool] = ContextVar("may_grow", default=False)


@contextmanager
def importing(path: Path, size: int = 0) -> Iterator[None]:
    """Goes round the whole of an import. `size` is that of a model which is in no file."""
    with budgeted(path, size), setting(INTERCEPTOR, _record), untraced():
        yield


@contextmanager
def untraced() -> Iterator[None]:
    """Ops inside run at once."""
    with setting(RECORDER, _Initialiser()):
        yield


def at_load(compute: Callable[..., Any], *inputs: Any) -> Any:
    """`compute(*inputs)`, done now if they are constants. Ordinary folding stops at results that grow."""
    with setting(_MAY_GROW, True):
        return compute(*inputs)


class Constant(np.ndarray):
    """An array in a converter's hands. NumPy would otherwise compute with it at once, at any size."""

    # The plain array that this is the whole of. A trace tells its constants apart by identity.
    source: Array | None = None

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__":
            return _broadcast(ufunc, operands, options)
        given = list(map(_plain, operands)) if _may_fold(self.size, grows=False) else _deferred(operands)
        return _result(getattr(ufunc, method)(*given, **options))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _BROADCASTING:
            return _broadcast(function, args, kwargs)
        if function in _UNPREDICTABLE or function.__module__.startswith(_UNPREDICTABLE_MODULES):
            return function(*_deferred(args), **kwargs)
        return super().__array_function__(function, types, args, kwargs)

    @property
    def T(self) -> Any:
        return ops.transpose(self, axes=tuple(reversed(range(self.ndim))))

    def astype(self, dtype: Any) -> Any:  # type: ignore[override]
        return self if self.dtype == dtype else ops.cast(self, dtype=np.dtype(dtype))

    def tolist(self) -> Any:
        spend_steps(0, self.size)
        return super().tolist()


def metered(value: Any) -> Any:
    """A node's input or result, as converters get it. Only an array or a string can make something larger."""
    if type(value) is not np.ndarray or not (value.ndim or value.dtype.hasobject):
        return value
    source = stored(value)
    constant = source.view(Constant)
    constant.source = source
    return constant


def stored(array: Array) -> Array:
    """A constant as a program holds it."""
    array = _plain(array)
    _pay_for_copy(array)
    return frozen(array)


def _pay_for_copy(array: Array) -> None:
    if array.flags.writeable or not (array.flags.c_contiguous and array.flags.aligned):
        spend_bytes(array.nbytes, f"a constant of shape {array.shape}")


def _plain(value: Any) -> Any:
    if not isinstance(value, Constant):
        return value
    return value.view(np.ndarray) if value.source is None else value.source


def _result(value: Any) -> Any:
    """Something just computed, and paid for already."""
    if isinstance(value, tuple):
        return tuple(map(_result, value))
    if type(value) is not np.ndarray or not value.ndim:
        return metered(value)
    if value.base is None:
        value.flags.writeable = False
    return metered(frozen(value))


def _deferred(operands: Sequence[Any]) -> list[Any]:
    """The operands with an array traced, if there is a trace, so that nothing is computed from them now."""
    given = list(map(_plain, operands))
    for at, operand in enumerate(given):
        if isinstance(operand, np.ndarray):
            _pay_for_copy(operand)
            given[at] = control.constant(operand)
            break
    return given


def _broadcast(function: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]) -> Any:
    given = list(map(_plain, operands))
    if not any(isinstance(operand, Tracer) for operand in given):
        arrays = [np.asarray(operand) for operand in given]
        count, size = broadcast_size(arrays), broadcast_bytes(arrays)
        if current_tracing() is None:
            spend_bytes(size, f"the result of {function.__name__}")
        elif not _may_fold(size, count > max(sum(array.size for array in arrays), MAX_FOLDED_ELEMENTS)):
            given = _deferred(given)
    return _result(function(*given, **options))


def _may_fold(size: int, grows: bool) -> bool:
    return size <= _ALWAYS_FOLDED_BYTES or ((not grows or _MAY_GROW.get()) and affords_folding(size))


def _paid_operands(operands: Sequence[Any]) -> list[Any]:
    """Spends an op's step. Each op goes through the strings that it is given, in Python."""
    given = list(map(_plain, operands))
    strings = sum(x.size for x in given if isinstance(x, np.ndarray) and x.dtype.hasobject)
    spend_steps(1, len(given) + strings // ITEMS_PER_STEP)
    return given


def _on_constants(definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Op:
    values = tuple(map(constant_value, operands))
    return Op(definition.name, values, attributes, infer_results(definition, values, attributes), None, None)


def _record(
    record: Callable[..., Any], definition: OpDef, operands: Sequence[Any], attributes: Attributes
) -> Any:
    """Takes the place of a trace's own folding."""
    given = _paid_operands(operands)
    is_known = definition.is_pure and given and not any(isinstance(operand, Tracer) for operand in given)
    if is_known and (folded := _folded(definition, given, attributes)) is not None:
        return _result(folded)
    for operand in given:
        if isinstance(operand, np.ndarray):
            _pay_for_copy(operand)
    if is_known:
        given[0] = control.constant(given[0])
    return _result(record(definition, given, attributes))


def _folded(definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Any:
    if ops.Trait.PREDICTABLE not in definition.traits or ops.Trait.UNPACKS in definition.traits:
        return None
    # An op that fails may be in a branch that never runs, so it fails only if it does.
    with suppress(*RULE_ERRORS, ArithmeticError):
        op = _on_constants(definition, operands, attributes)
        grows = not is_worth_folding(op.operands, op.results)
        if all(result.ranked for result in op.results) and _may_fold(bytes_for(op), grows):
            return definition.compute([value.constant for value in op.operands], attributes)
    return None


class _Initialiser:
    """Runs ops as they come."""

    def record(self, definition: OpDef, operands: Sequence[Any], attributes: Attributes) -> Any:
        given = _paid_operands(operands)
        op = _on_constants(definition, given, attributes)
        spend_bytes(bytes_for(op), f"the result of {definition.name}")
        if ops.Trait.PREDICTABLE not in definition.traits and definition is not ops.variable_assign:
            # Tables and text are handled in Python, an element at a time.
            spend_steps(0, sum(np.size(operand) for operand in given if isinstance(operand, np.ndarray)))
        return _result(definition.compute(list(map(plain, given)), attributes))
