"""Calls, ops that hand their inputs on, and assertions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.errors import Error
from asyncflow.frontend.gradients import stop_gradient, with_gradient
from asyncflow.frontend.gradients.custom import without_gradient
from asyncflow.frontend.trace.recording import Tracing, current_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.operands import is_constant, zero
from asyncflow.importers.common.registry import Unsupported
from asyncflow.importers.tensorflow.conversion import Conversion
from asyncflow.importers.tensorflow.converters.shapes import fill
from asyncflow.importers.tensorflow.lists import Stacked, TensorList
from asyncflow.importers.tensorflow.model import (
    CAPTURES,
    GRADIENT,
    HAS_GRADIENT,
    Function,
    Node,
    StaticShape,
    Tensor,
)
from asyncflow.importers.tensorflow.operands import checked, filled, is_array
from asyncflow.importers.tensorflow.registry import converts
from asyncflow.importers.tensorflow.resources import dereferenced
from asyncflow.importers.tensorflow.schedule import FORWARD
from asyncflow.ir import STRING, DType
from asyncflow.ir.dtypes import is_float
from asyncflow.ops.flow.checks import check_reporting

converts(FORWARD, access="forward")(lambda *values: list(values))
converts("RefIdentity", "RefEnter", "RefNextIteration", "RefExit", access="forward")(lambda value: value)
converts("Snapshot", "DeepCopy", "GuaranteeConst", "PreventGradient")(lambda value: value)
converts("PlaceholderWithDefault", "Enter", "Exit", "NextIteration", "LoopCond")(lambda value: value)
converts("NoOp", "ControlTrigger", "PrintV2")(lambda *unused: None)
converts("Print")(lambda value, *unused: value)


@converts("Identity", access="forward")
def identity(value: Tensor, *, node: Node) -> Tensor:
    """TensorFlow 1 reads a variable through one Identity, which shares its memory and sees later writes."""
    return dereferenced(value) if node.after else value


@converts("StopGradient")
def stopped(value: Tensor) -> Tensor:
    return stop_gradient(value) if _is_differentiable(value) else value


def _is_differentiable(value: Tensor) -> bool:
    return isinstance(value, Tracer) and (is_float(value.dtype) or value.dtype.kind == "c")


@converts("IdentityN")
def identities(*values: Tensor, node: Node, conversion: Conversion) -> list[Tensor]:
    """tf.custom_gradient passes its results, and then its arguments, through one of these."""
    if GRADIENT not in node.attributes:
        return list(values)
    captures = node.attributes.get(CAPTURES, 0)
    own, captured = values[: len(values) - captures], values[len(values) - captures :]

    def gradient(*given: Tensor) -> list[Tensor]:
        found = conversion.call(node.attributes[GRADIENT], [*given, *captured])
        rest, wanted = iter(found), node.attributes.get(HAS_GRADIENT)
        if wanted is None or sum(wanted) != len(found):
            return found
        return [next(rest) if has else zeros_like(value) for has, value in zip(wanted, own)]

    return _with_gradient(own, own, gradient)


def _with_gradient(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], gradient: Callable[..., list[Tensor]]
) -> list[Tensor]:
    """A gradient function that can't be converted is an error only for `af.grad`."""
    marked = [at for at, output in enumerate(outputs) if _is_differentiable(output)]
    sources = [at for at, value in enumerate(inputs) if _is_differentiable(value)]
    if not marked or not sources:
        return list(outputs)

    def rule(*cotangents: Tensor) -> list[Tensor]:
        given = dict(zip(marked, cotangents))
        found = gradient(
            *(given[at] if at in given else zeros_like(value) for at, value in enumerate(outputs))
        )
        if len(found) != len(inputs):
            raise Error("its gradient function doesn't return a gradient for each input")
        return [found[at] for at in sources]

    chosen, differentiated = [outputs[at] for at in marked], [inputs[at] for at in sources]
    try:
        changed = with_gradient(chosen, differentiated, rule)
    except (Error, ValueError, Unsupported) as error:
        reason = f"the model's own gradient can't be used: {str(error).rpartition(': ')[2]}"
        changed = [without_gradient(output, differentiated, reason) for output in chosen]
    replaced = dict(zip(marked, changed))
    return [replaced.get(at, output) for at, output in enumerate(outputs)]


@converts("PartitionedCall", "StatefulPartitionedCall", "BatchFunction", access="forward")
def call(*arguments: Tensor, f: Function, conversion: Conversion) -> list[Tensor]:
    name = f.attributes.get("_implements") or conversion.aliases.get(f.name)
    is_traced = current_tracing() is not None and not is_constant(*arguments)
    results = (
        _named_call(conversion, f, name, arguments) if name and is_traced else conversion.call(f, arguments)
    )
    if GRADIENT not in f.attributes:
        return results
    return _with_gradient(
        results, arguments, lambda *given: conversion.call(f.attributes[GRADIENT], [*arguments, *given])
    )


def _named_call(
    conversion: Conversion, function: Function, name: str, arguments: Sequence[Tensor]
) -> list[Tensor]:
    """Keeps a function that has an alias, or says what it implements, as one in the program."""
    outer = current_tracing()
    assert outer is not None
    tracing = Tracing(name, outer)
    with tracing.active():
        inner = [tracing.parameter(outer.value_of(x).type) if isinstance(x, Tracer) else x for x in arguments]
        results = [dereferenced(result) for result in conversion.call(function, inner)]
        attributes = {"implements": name, "with": ()} if "_implements" in function.attributes else {}
        graph = tracing.finish(results, attributes) if all(map(is_array, results)) else None
    if graph is None:
        return conversion.call(function, arguments)
    captured = (Tracer(outer, value) for value in tracing.captures)
    return list(ops.call(*(x for x in arguments if isinstance(x, Tracer)), *captured, function=graph))


@converts("Merge", "RefMerge", access="forward")
def merge(*values: Tensor) -> dict[str, Tensor]:
    """One whose inputs are all live. Those that end conditionals and head loops have been rewritten."""
    return {"output": values[0], "value_index": np.int32(0)}


@converts("Switch", "RefSwitch", access="forward")
def switch(value: Tensor, predicate: Tensor) -> dict[str, Tensor]:
    """One that leads to no Merge. To use its dead side is an error."""
    value, predicate = dereferenced(value), dereferenced(predicate)
    message = "it needs the side of a Switch that was not taken"
    return {
        "output_false": checked(value, ~predicate, message),
        "output_true": checked(value, predicate, message),
    }


@converts("ZerosLike")
def zeros_like(x: Tensor) -> Tensor:
    if isinstance(x, TensorList):
        return Stacked(x.dtype, x.declared, zeros_like(x.stacked()))
    return fill(ops.shape(x), zero(x.dtype)) if is_array(x) else x


@converts("FakeParam")
def fake_parameter(*, dtype: DType | str, shape: StaticShape) -> Tensor:
    """What one branch returns in place of a value that only the other's gradient needs."""
    return (
        Optional(None) if isinstance(dtype, str) else filled(zero(dtype), [size or 0 for size in shape or ()])
    )


@dataclass(frozen=True)
class Optional:
    components: tuple[Tensor, ...] | None


converts("OptionalNone")(lambda: Optional(None))
converts("OptionalFromValue", access="forward")(lambda *components: Optional(components))
converts("OptionalHasValue")(lambda optional: optional.components is not None)


@converts("OptionalGetValue")
def optional_value(optional: Optional) -> list[Tensor]:
    if optional.components is None:
        raise ValueError("the optional has no value")
    return list(optional.components)


@converts("DeviceIndex")
def device_index(*, device_names: Sequence[str]) -> Tensor:
    return np.int32(device_names.index("CPU") if "CPU" in device_names else len(device_names))


@converts("Assert")
def assertion(condition: Tensor, *data: Tensor) -> None:
    if is_constant(condition) and np.all(condition):
        return
    texts = [item for item in data if item.dtype == STRING]
    if not is_constant(*texts):
        check_reporting(condition, np.array(b"assertion failed:", object), *texts)
        return
    shown = (_shown(item) if is_constant(item) else "…" for item in data)
    ops.check(condition, message=" ".join(["assertion failed:", *shown]))


def _shown(item: Any) -> str:
    elements = np.ravel(item)[:3].tolist()
    return " ".join(e.decode("utf-8", "replace") if isinstance(e, bytes) else str(e) for e in elements)


@converts("CheckNumerics", "CheckNumericsV2")
def check_numerics(x: Tensor, *, message: str) -> Tensor:
    return checked(x, np.isfinite(x), f"{message}: the tensor holds NaN or infinity")
