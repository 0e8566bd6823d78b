"""Gradients that the author of a function or of a model gives, in place of those of its ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from asyncflow import ops
from asyncflow.frontend import nests
from asyncflow.frontend.gradients import cotangents
from asyncflow.frontend.gradients.dependence import GRADIENT, NO_GRADIENT, is_differentiable
from asyncflow.frontend.rebinding import rebound
from asyncflow.frontend.trace.recording import Tracing, active_tracing, current_tracing, trace_error
from asyncflow.frontend.trace.tracer import Tracer, snapshot, type_of
from asyncflow.ir import Attributes, Op, TensorType, Value
from asyncflow.ir.types import conflicts


def custom_gradient(function: Callable[..., tuple[Any, Callable[..., Any]]]) -> Callable[..., Any]:
    """Gives a function its own gradient. It returns `(result, backward)`, and callers get `result`.

    `backward(g)` takes the result's cotangent, and returns one for each positional argument: a tuple if
    there are several, with None for zero.
    """
    name = getattr(function, "__name__", "function")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tracing = current_tracing()
        given, tree = nests.split(args)
        own = list(map(_apart, given))
        if any(a is not b for a, b in zip(own, given)):
            args = nests.unflatten(tree, iter(own))
        versions = [getattr(leaf, "version", None) for leaf in own]
        start = len(tracing.builder.ops) if tracing else 0
        # As they are now: the function may update them in place.
        inputs = list(map(snapshot, own))
        traced = [at for at, leaf in enumerate(inputs) if isinstance(leaf, Tracer)]
        declared = [inputs[at] for at in traced]
        returned = rebound(function)(*args, **kwargs)
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise trace_error(f"'{name}' has a custom gradient, so it must return (result, backward)")
        for leaf, copy, version in zip(given, own, versions):
            if copy is not leaf and copy.version != version:
                leaf[...] = copy
        result, backward = returned
        if tracing is None:
            return result
        leaves, result_tree = nests.split(result)
        outputs = list(map(snapshot, leaves))

        def rule(*given: Any) -> list[Any]:
            found = rebound(backward)(nests.unflatten(result_tree, iter(given)))
            leaves = _argument_cotangents(name, args, found)
            return [leaves[at] for at in traced]

        hidden = _hidden_inputs(tracing, tracing.builder.ops[start:], outputs, declared)
        reason = f"'{name}' has a custom gradient, but uses a value that is not a positional argument"
        marked = with_gradient(outputs, declared, rule)
        return nests.unflatten(result_tree, (without_gradient(leaf, hidden, reason) for leaf in marked))

    return call


def _apart(leaf: Any) -> Any:
    """The same as a value of its own, so that a use of it by a closure or a keyword can be told from this."""
    if type(leaf) is not Tracer or leaf.known is not None or not is_differentiable(leaf.type):
        return leaf
    (copy,) = _marked([leaf], [], {})
    copy.is_array, copy.layout = leaf.is_array, leaf.layout
    return copy


def stop_gradient(value: Any) -> Any:
    """`value`, as a constant to `af.grad`."""
    leaves, tree = nests.split(value)
    traced = [leaf for leaf in leaves if isinstance(leaf, Tracer)]
    stopped = iter(with_gradient(traced, [], lambda *given: []) if traced else [])
    return nests.unflatten(tree, (next(stopped) if isinstance(leaf, Tracer) else leaf for leaf in leaves))


def with_gradient(outputs: Sequence[Any], inputs: Sequence[Any], rule: Callable[..., Any]) -> list[Any]:
    """`outputs`, whose derivative is `rule(*their cotangents)`: a cotangent or None for each of `inputs`."""
    outer = active_tracing()
    tracing = Tracing(f"{outer.builder.name}_gradient", outer)
    with tracing.active():
        found = rule(*(tracing.parameter(outer.value_of(output).type) for output in outputs))
        graph = tracing.finish([_checked(*pair) for pair in zip(found, inputs, strict=True)])
    captured = [Tracer(outer, value) for value in tracing.captures]
    return _marked(outputs, [*inputs, *captured], {GRADIENT: graph})


def without_gradient(value: Any, sources: Sequence[Any], reason: str) -> Any:
    """`value`, which also depends on `sources` in a way that can't be differentiated."""
    sources = [source for source in sources if isinstance(source, Tracer) and is_differentiable(source.type)]
    if not sources or not is_differentiable(type_of(value)):
        return value
    return _marked([value], sources, {NO_GRADIENT: reason})[0]


def _marked(values: Sequence[Any], others: Sequence[Any], attributes: Attributes) -> list[Any]:
    outer = active_tracing()
    tracing = Tracing(f"{outer.builder.name}_identity", outer)
    parameters = [tracing.parameter(outer.value_of(value).type) for value in (*values, *others)]
    results = ops.call(*values, *others, function=tracing.finish(parameters[: len(values)], attributes))
    return [
        Tracer(outer, result.value, weak=True) if isinstance(value, Tracer) and value.weak else result
        for result, value in zip(results, values)
    ]


def _checked(cotangent: Any, value: Any) -> Any:
    type = type_of(value)
    if not is_differentiable(type):
        return 0
    if cotangent is None:
        return cotangents.zeros(value)
    given = type_of(cotangent)
    if isinstance(type, TensorType) and isinstance(given, TensorType):
        if given.shape == () and type.shape:
            cotangent = ops.broadcast_to(cotangent, *value.shape)
        elif conflicts(type, TensorType(given.shape, type.dtype)):
            raise trace_error(f"a custom gradient returns {given} for an argument that is {type}")
    return cotangents.fitted(cotangent, value)


def _argument_cotangents(name: str, args: tuple[Any, ...], found: Any) -> list[Any]:
    """One for each leaf of the arguments. None stands for the zeros of a whole argument."""
    if len(args) == 1 and (isinstance(args[0], tuple | list) or not isinstance(found, tuple | list)):
        found = (found,)
    if not isinstance(found, tuple | list) or len(found) != len(args):
        raise trace_error(
            f"the gradient of '{name}' must return one cotangent for each of {len(args)} arguments"
        )
    leaves: list[Any] = []
    for at, (argument, cotangent) in enumerate(zip(args, found)):
        own, tree = nests.split(argument)
        try:
            matched = [] if cotangent is None else nests.leaves_like(tree, cotangent, f"cotangent {at}")
        except ValueError as error:
            raise trace_error(f"the gradient of '{name}': {error}") from None
        leaves += [leaf for _, _, leaf in matched] or [None] * len(own)
    return leaves


def _hidden_inputs(tracing: Tracing, body: list[Op], outputs: list[Any], declared: list[Any]) -> list[Tracer]:
    """The values from outside `body` that reach the outputs, other than the declared ones."""
    stops = {tracing.value_of(leaf) for leaf in declared}
    reached: dict[Value, None] = dict.fromkeys(tracing.value_of(x) for x in outputs if isinstance(x, Tracer))
    for op in reversed(body):
        used = [result for result in op.results if result in reached and result not in stops]
        if used and op.operands:
            for result in used:
                del reached[result]
            reached.update({operand: None for operand in op.operands if is_differentiable(operand.type)})
    return [Tracer(tracing, value) for value in reached if value not in stops and value.constant is None]
