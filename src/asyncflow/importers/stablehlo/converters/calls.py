"""Calls, branches, tuples, assertions, and ops that hand their operands on."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from asyncflow.frontend import control
from asyncflow.frontend.composites import call_composite
from asyncflow.frontend.trace.recording import current_tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.importers.common.operands import integer, is_constant
from asyncflow.importers.stablehlo.conversion import Conversion, Region
from asyncflow.importers.stablehlo.idioms import matches
from asyncflow.importers.stablehlo.module import Operation
from asyncflow.importers.stablehlo.registry import all_converters, converts
from asyncflow.importers.stablehlo.values import Value, at_least_zero, known_size, leaves_of, with_arrays
from asyncflow.ir import DType
from asyncflow.ops.flow.checks import ensure

# Hints for a compiler, or for sharing the work between devices.
_HINTS = (
    "optimization_barrier", "copy", "sdy.sharding_constraint", "sdy.reshard", "@Sharding",
    "@LayoutConstraint", "@annotate_device_placement", "@xla.sdy.FuncResultSharding",
)  # fmt: skip
converts(*_HINTS, takes="values")(lambda *values: list(values))
converts("create_token", "after_all", "tuple", takes="values")(lambda *items: Value(None))


@converts("get_tuple_element", takes="values")
def tuple_element(items: Value, *, index: int) -> Value:
    return items.operands[index]


@converts("@AllocateBuffer")
def allocate(*, shape: tuple[Any, ...], dtype: DType) -> Value:
    return Value(np.zeros((), dtype), shape)


@converts("call", takes="values")
def call(*arguments: Value, callee: str, conversion: Conversion) -> list[Value]:
    return conversion.call(callee, arguments)


@converts("composite", takes="values")
def composite(
    *arguments: Value,
    name: str,
    decomposition: str,
    conversion: Conversion,
    operation: Operation,
    composite_attributes: dict[str, Any] | None = None,
) -> list[Any]:
    """One of CHLO's becomes our op. Any other stays a function, for `af.replace_composite`."""
    settings = composite_attributes or {}
    if name.startswith("chlo.") and name in all_converters():
        return conversion.convert(replace(operation, name=name, attributes=settings), arguments, {})
    # Sizes are followed only within one function.
    data = [at for at, argument in enumerate(arguments) if _is_data(argument)]
    if len(data) < len(arguments) or not data or name.startswith("chlo."):
        return conversion.call(decomposition, arguments)

    def body(*arrays: Any) -> list[Any]:
        return [result.array for result in conversion.call(decomposition, list(map(Value, arrays)))]

    plain = {key: value for key, value in settings.items() if isinstance(value, bool | int | float | str)}
    if len(plain) < len(settings) or any(type.shape is None for type in operation.result_types):
        return conversion.call(decomposition, arguments)
    return list(call_composite(name, plain, body, *(argument.array for argument in arguments)))


def _is_data(value: Value) -> bool:
    x = value.compact
    if isinstance(x, Tracer):
        return x.value.sizes is None
    return x is not None and current_tracing() is not None and (x.dtype.kind not in "iu" or x.size > 1)


@converts("case", takes="values")
def case(index: Value, *, regions: list[Region]) -> list[Value]:
    number = integer(index.compact)
    if is_constant(number):
        return regions[number if 0 <= number < len(regions) else -1]()
    returned: list[Value] = []

    def branch(region: Region) -> list[Any]:
        returned[:] = region()
        return [leaf.array for leaf in leaves_of(returned)]

    arrays = control.switch(number, [partial(branch, region) for region in regions])
    return with_arrays(returned, iter(arrays))


@converts("if", takes="values")
def choose(condition: Value, *, regions: list[Region]) -> list[Value]:
    return case(condition, regions=regions[::-1])


@converts("@shape_assertion", takes="values")
def shape_assertion(holds: Value, *shown: Value, error_message: str, conversion: Conversion) -> list[Value]:
    if not conversion.checks_shapes or holds.uniform is True:
        return []
    known = [value.uniform if isinstance(value.uniform, int) else "?" for value in shown]
    message = re.sub(r"\{(\d+)\}", lambda field: str(known[int(field[1])]), _without_details(error_message))
    control.check(holds.compact, message)
    _equate(holds, message)
    return []


def _without_details(message: str) -> str:
    """The sizes that JAX would fill in are known only at run time."""
    brief = re.split(r"\s*(?:Obtained dimension variables|Please see)", message)[0]
    return re.sub(r" \(= \{\d+\}\)", "", brief)


def _equate(test: Value, message: str) -> None:
    """Gives an input the size that it is checked to have, so that types show which sizes are the same."""
    found: dict[str, Value] = {}
    if not matches(test, ("EQ", "size", "wanted"), found):
        return
    size = found["size"]
    while size.made_by("convert"):
        size = size.operands[0]
    if not (size.origin and size.origin.name == "get_dimension_size"):
        return
    (x,), wanted = size.operands, integer(found["wanted"].compact)
    if (
        known_size(wanted) is not None
        and isinstance(x.compact, Tracer)
        and x.compact.tracing is current_tracing()
    ):
        # This fails first, with the message that names the input.
        x.compact = ensure(x.compact, test.compact, message=message)
        axis = size.origin.attributes["dimension"]
        x.require_sizes([at_least_zero(wanted) if at == axis else None for at in range(x.ndim)])
