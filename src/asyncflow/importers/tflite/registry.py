"""The converter of each builtin, and what a converter is told."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, TypeVar

from asyncflow.errors import needs_extra
from asyncflow.importers.common.limits import ITEMS_PER_STEP, spend_steps
from asyncflow.importers.tensorflow import model
from asyncflow.importers.tensorflow.registry import all_converters
from asyncflow.importers.tflite.flatbuffer import Damage
from asyncflow.importers.tflite.model import Model, Operator
from asyncflow.importers.tflite.tensors import Tensor
from asyncflow.ir import Resource

# (node, *operands) -> a result, or a list or tuple of them. An operand that is left out is None.
Converter = TypeVar("Converter", bound=Callable[..., Any])


class Importer(Protocol):
    """What a converter may use of the import in progress."""

    path: Path
    model: Model
    resources: dict[object, Resource]

    def call(self, index: int, operands: Sequence[Any]) -> list[Any]: ...

    def call_at_load(self, index: int) -> None: ...


@dataclass(frozen=True)
class Invocation:
    operator: Operator
    conversion: Importer
    # The subgraph's tensors so far. A recurrent op replaces its state here.
    values: dict[Tensor, Any]

    @property
    def options(self) -> SimpleNamespace:
        return self.operator.options

    @property
    def output(self) -> Tensor:
        return self.operator.outputs[0]

    def input(self, index: int) -> Tensor:
        tensor = self.operator.inputs[index]
        if tensor is None:
            raise Damage(f"operand {index} is missing")
        return tensor

    def custom_options(self, lists: Collection[str] = ()) -> dict[str, Any]:
        """A custom op's options, which are a FlexBuffer: its numbers, and the named lists of integers."""
        with needs_extra("tensorflow", "A custom TFLite op"):
            from flatbuffers import flexbuffers
        # Nothing deeper is read: it may lead to the same bytes any number of times.
        options = flexbuffers.GetRoot(self.operator.custom_options).AsMap
        spend_steps(len(options), len(options) * len(self.operator.custom_options) // ITEMS_PER_STEP)
        values = {options.Keys[at].AsKey: options.Values[at] for at in range(len(options))}
        numbers = {key: value.Value for key, value in values.items() if value.IsNumeric or value.IsBool}
        for name in lists:
            items = values[name].AsTypedVector if values[name].IsTypedVector else values[name].AsVector
            spend_steps(len(items))
            numbers[name] = [items[at].AsInt for at in range(len(items))]
        return numbers


class Builtin(NamedTuple):
    convert: Callable[..., Any]
    takes_stored: bool


BUILTINS: dict[str, Builtin] = {}
# By name, and by the bits of the first operand if that matters.
INTEGER_FORMS: dict[tuple[str, int | None], Callable[..., Any]] = {}


def builtin(*names: str, stored: bool = False) -> Callable[[Converter], Converter]:
    """Registers a converter.

    It works on real numbers: quantised operands are dequantised for it, and its results are quantised.
    With `stored`, it takes and returns the elements as they are stored.
    """

    def register(convert: Converter) -> Converter:
        BUILTINS.update(dict.fromkeys(names, Builtin(convert, stored)))
        return convert

    return register


def integer_form(*names: str, bits: int | None = None) -> Callable[[Converter], Converter]:
    """Registers what a builtin does to stored integers, for when its first operand is quantised.

    An op needs one if real arithmetic would round otherwise than LiteRT's fixed point does.
    """

    def register(convert: Converter) -> Converter:
        INTEGER_FORMS.update({(name, bits): convert for name in names})
        return convert

    return register


def integer_form_of(operator: Operator) -> Callable[..., Any] | None:
    first = next(iter(operator.inputs), None)
    if first is None or first.quantisation is None:
        return None
    name = operator.name
    return INTEGER_FORMS.get((name, 8 * first.dtype.itemsize)) or INTEGER_FORMS.get((name, None))


def as_tensorflow(op: str, *operands: Any, **attributes: Any) -> Any:
    """What the TensorFlow op of that name gives."""
    converter = all_converters()[op]
    given = {**attributes, "node": model.Node(op, op, attributes=attributes)}
    returned = converter.function(
        *operands, **{name: given[name] for name in converter.keywords if name in given}
    )
    return list(returned.values()) if isinstance(returned, dict) else returned


def same_as_tensorflow(ops: dict[str, str], stored: bool = False) -> None:
    """Registers builtins that have no options, and the operands and meaning of a TensorFlow op."""

    def converter(op: str) -> Callable[..., Any]:
        return lambda node, *operands: as_tensorflow(op, *operands)

    for name, op in ops.items():
        builtin(name, stored=stored)(converter(op))
