"""Functions that implement a named op, and what may run in their place."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import TraceError
from asyncflow.frontend import nests
from asyncflow.frontend.rebinding import rebound
from asyncflow.frontend.trace.recording import Tracing, active_tracing, current_tracing, trace_error
from asyncflow.frontend.trace.tracer import is_weak
from asyncflow.ir import Graph, Type
from asyncflow.ir.graph import reachable
from asyncflow.passes import composites
from asyncflow.passes.composites import IMPLEMENTS, SETTINGS


def composite(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares that a function implements the op `name`. The claim is saved with the function.

    Its positional arguments are the op's operands. Its keyword-only ones are settings: numbers, text, None,
    or tuples of them. The function itself runs wherever nothing has replaced it.
    """
    if not isinstance(name, str) or not name:
        raise TraceError('af.composite takes the name of an op: write @af.composite("name")')

    def declare(function: Callable[..., Any]) -> Callable[..., Any]:
        defaults = getattr(function, "__kwdefaults__", None) or {}

        @functools.wraps(function)
        def call(*args: Any, **given: Any) -> Any:
            if current_tracing() is None:
                return function(*args, **given)
            settings = {key: _setting(name, key, value) for key, value in {**defaults, **given}.items()}
            return call_composite(name, settings, functools.partial(rebound(function), **given), *args)

        return call

    return declare


def call_composite(name: str, settings: Mapping[str, Any], body: Callable[..., Any], *args: Any) -> Any:
    """Records `body(*args)` as a call of a function that implements the op `name`."""
    outer = active_tracing()
    leaves, tree = nests.split(args)
    tracing = Tracing(name, outer)
    with tracing.active():
        operands = [tracing.parameter(outer.value_of(leaf).type, is_weak(leaf)) for leaf in leaves]
        results, result_tree = nests.split(body(*nests.unflatten(tree, iter(operands))))
        graph = tracing.finish(results, {IMPLEMENTS: name, SETTINGS: tuple(sorted(settings.items()))})
    if tracing.captures:
        raise trace_error(
            f"the composite '{name}' uses a traced value that isn't an argument. Pass it as one"
        )
    return nests.unflatten(result_tree, iter(ops.call(*leaves, function=graph)))


def replace_composite(name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Runs `replacement(*operands, **settings)` for the op `name`, in what is traced or loaded from now on.

    It is traced, so it may be NumPy or call an `@af.op`; it returns NotImplemented to decline these operands.
    Returns a function that withdraws it.
    """

    def build(types: Sequence[Type], settings: Mapping[str, Any], device: str | None) -> Graph | None:
        # Under a parent, the operands' sizes get names of the function's own.
        tracing = Tracing(name, Tracing(name))
        with tracing.active():
            results = rebound(replacement)(*map(tracing.parameter, types), **settings)
            graph = None if results is NotImplemented else tracing.finish(nests.split(results)[0])
        if graph and any(callee.attributes.get(IMPLEMENTS) == name for callee in reachable([graph])):
            raise TraceError(f"the replacement for '{name}' calls that op. Return NotImplemented to keep it")
        return graph

    return composites.register(name, build)


def _setting(name: str, key: str, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(_setting(name, key, item) for item in value)
    value = value.item() if isinstance(value, np.generic) else value
    if value is not None and not isinstance(value, bool | int | float | str | bytes):
        raise trace_error(
            f"'{key}' is a setting of the composite '{name}', so it can't be {nests.describe(value)}. "
            "Pass arrays by position"
        )
    return value
