"""`af.grad` and `af.value_and_grad`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import TraceError
from asyncflow.frontend import nests
from asyncflow.frontend.calling.compiled_function import Function
from asyncflow.frontend.calling.python_function import TracedFunction
from asyncflow.frontend.gradients import cotangents
from asyncflow.frontend.gradients.tape import Slot, Tape
from asyncflow.frontend.rebinding import rebound
from asyncflow.frontend.trace.recording import trace_error
from asyncflow.frontend.trace.tracer import type_of
from asyncflow.ir import TensorType, Type
from asyncflow.ir.dtypes import is_float
from asyncflow.runtime import Options


def grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Function:
    """The gradient of `f`, which returns one float, with respect to the positional arguments `argnums`.

    It has the structure of that argument, or is a tuple of them if `argnums` is.
    """
    return _derived(f, argnums, "grad", lambda value, gradient: gradient)


def value_and_grad(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Function:
    """As `grad`, but the function returns `(f's result, the gradient)`."""
    return _derived(f, argnums, "value_and_grad", lambda value, gradient: (value, gradient))


def _derived(
    f: Callable[..., Any], argnums: int | Sequence[int], prefix: str, package: Callable[[Any, Any], Any]
) -> Function:
    positions = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    if not callable(f) or not all(isinstance(at, int | np.integer) for at in positions):
        raise TraceError(f"af.{prefix} takes a function, and the position of an argument or a tuple of them")
    name = getattr(f, "__name__", "function")

    def derivative(*args: Any, **kwargs: Any) -> Any:
        value, gradients = _differentiate(functools.partial(rebound(f), **kwargs), name, args, positions)
        return package(value, gradients if isinstance(argnums, Sequence) else gradients[0])

    if isinstance(f, TracedFunction) or inspect.isfunction(f) or inspect.ismethod(f):
        functools.update_wrapper(derivative, f, assigned=(), updated=())  # It takes the same arguments.
    derivative.__name__ = f"{prefix}_{name}"
    static = f._static if isinstance(f, TracedFunction) else ()
    return TracedFunction(derivative, static, f._options if isinstance(f, Function) else Options())


def _differentiate(
    f: Callable[..., Any], name: str, args: Sequence[Any], positions: list[int]
) -> tuple[Any, tuple[Any, ...]]:
    for at in positions:
        if not -len(args) <= at < len(args):
            raise trace_error(f"argnums has {at}, but '{name}' was given {len(args)} positional arguments")
        for leaf in nests.split(args[at])[0]:
            if not _is_real(type_of(leaf)):
                raise trace_error(
                    f"a gradient is taken with respect to floats, but argument {at} of '{name}' holds "
                    f"{type_of(leaf)}. Convert it, or choose another with argnums"
                )
    leaves, tree = nests.split({at % len(args): args[at] for at in positions})

    def flat(*values: Any) -> list[Any]:
        chosen = nests.unflatten(tree, iter(values))
        return [_scalar_result(f(*(chosen.get(at, argument) for at, argument in enumerate(args))), name)]

    tape, inputs = Tape(), [Slot(leaf, active=True) for leaf in leaves]
    (result,) = tape.trace(flat, inputs)
    tape.backward([result], [np.ones((), result.value.dtype)])
    gradients = nests.unflatten(tree, (cotangents.or_zeros(slot.cotangent, slot.value) for slot in inputs))
    return result.value, tuple(gradients[at % len(args)] for at in positions)


def _is_real(type: Type) -> bool:
    return isinstance(type, TensorType) and is_float(type.dtype)


def _scalar_result(result: Any, name: str) -> Any:
    type = None if result is None or isinstance(result, tuple | list | dict) else type_of(result)
    if not (isinstance(type, TensorType) and _is_real(type)) or type.shape:
        raise trace_error(
            f"a gradient needs one float, but '{name}' returns {type or nests.describe(result)}. "
            "Pick the result to differentiate, and sum it"
        )
    return ops.ensure_shape(result) if type.shape is None else result
