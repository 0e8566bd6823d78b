"""An array or number that differs between the sides: a result of the switch, or part of the loop's state."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from asyncflow import ops
from asyncflow.frontend.numpy.dispatch import as_common, is_too_long
from asyncflow.frontend.trace.aliasing import is_scalar, layout_of, sharing
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import Layout, Tracer, is_weak, snapshot, type_of
from asyncflow.frontend.varying import columns
from asyncflow.ir import STRING, DType, SequenceType, Size, TensorType, Type, dims, tensor
from asyncflow.ops.flow import sequences

# The column of a list that has no items.
NO_ROWS: Any = type("NoRows", (), {})()


@dataclass(eq=False)
class Held:
    """What one side has in a slot."""

    contents: Any
    dtype: DType
    # In terms of the sizes outside, with None for any other. That of an item, for a sequence.
    shape: tuple[Size | None, ...] | None
    weak: bool
    is_sequence: bool = False
    is_array: bool = False
    layout: Layout = Layout.CONTIGUOUS
    refusal: str | None = None
    stands_for: type | None = None
    # The roots whose memory it may be, its own first.
    roots: list[Tracer] = field(default_factory=list)
    # As a tracer has it; -1 if it shares no argument's memory, and None if it may share a part.
    which_argument: Any = -1

    @classmethod
    def of(cls, x: Any, side: Tracing, outer: Tracing) -> "Held":
        """The side must be active."""
        contents = snapshot(x)
        if isinstance(contents, Tracer):
            contents = Tracer(side, side.value_of(contents), contents.weak)
        type: Any = type_of(contents)
        item: Any = type.item if isinstance(type, SequenceType) else type
        if not isinstance(item, TensorType):
            raise columns.Mismatch(f"a {type}")
        shape = None if item.shape is None else tuple(_outside(size, side, outer) for size in item.shape)
        held = cls(contents, item.dtype, shape, is_weak(x), item is not type)
        if isinstance(x, Tracer) and (held.is_sequence or not is_scalar(x)):
            held.is_array, held.refusal, held.roots = True, x.root.refusal, sharing(x)
            if any(isinstance(root.which_argument, int) for root in held.roots):
                held.which_argument = x.which_argument
        held.is_array |= isinstance(x, np.ndarray)
        held.layout = layout_of(x)
        held.stands_for = (
            x.stands_for if isinstance(x, Tracer) else x.__class__ if item.dtype == STRING else None
        )
        return held


def _outside(size: Size, side: Tracing, outer: Tracing) -> Size | None:
    found = size if side is outer else dims.substitute(size, {own: x for x, own in side.local_sizes.items()})
    return found if isinstance(found, int) or (found is not None and outer.has_size(found)) else None


def can_share_slot(values: list[Held]) -> bool:
    try:
        dtype = columns.common_dtype((each.dtype, each.weak) for each in values)
        with np.errstate(over="raise"):
            for each in values:
                if each.weak and not isinstance(each.contents, Tracer):
                    np.asarray(each.contents, dtype)
    except (columns.Mismatch, OverflowError, FloatingPointError):
        return False
    if dtype == np.float64 and any(is_too_long(each.contents) for each in values):
        return False
    return len({(each.shape is None or len(each.shape), each.is_sequence) for each in values}) == 1


class Slot:
    def __init__(self, path: tuple[Any, ...], sides: list[Any], is_column: bool = False) -> None:
        """Each side is a `Held`, UNUSED or NO_ROWS."""
        self.path, self.sides = path, sides
        # The slot that says which argument this array is.
        self.which_argument: Slot | None = None
        own = [each for each in sides if type(each) is Held]
        self.dtype = columns.common_dtype((each.dtype, each.weak) for each in own)
        self.weak = all(each.weak for each in own) and not is_column
        self.is_sequence, self.is_array = own[0].is_sequence, any(each.is_array for each in own)
        self.layout = max(each.layout for each in own)
        self.refusal = next((each.refusal for each in own if each.refusal), None)
        self.stands_for = next((each.stands_for for each in own if each.stands_for), None)
        shapes: list[Any] = [each.shape for each in own]
        self.shape = shapes[0] and tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))
        if self.is_sequence:
            self.shape = self.shape and tuple(size if type(size) is int else None for size in self.shape)
        elif any(each is NO_ROWS for each in sides):
            self.shape = None, *self.shape[1:]

    @property
    def signature(self) -> tuple[Any, ...]:
        return self.path, self.dtype, self.shape, self.weak, self.is_array, self.layout, self.refusal

    @property
    def type(self) -> Type:
        item = tensor(self.shape, self.dtype)
        return SequenceType(item) if self.is_sequence else item

    def value_on(self, at: int, outer: Tracing) -> Any:
        """For the graph of that side, which must be active. Where it has no value, any will do."""
        if type(held := self.sides[at]) is Held:
            if self.is_sequence:
                return held.contents
            return as_common(held.contents, self.dtype)
        if self.is_sequence:
            return sequences.sequence(item=tensor(self.shape, self.dtype), optional=False)
        sizes = [0 if size is None else outer.size(size) for size in self.shape or ()]
        return ops.broadcast_to(
            np.array(b"", STRING) if self.dtype == STRING else np.zeros((), self.dtype), *sizes
        )

    def roots_on(self, at: int) -> list[Tracer]:
        return self.sides[at].roots if type(self.sides[at]) is Held else []

    def tracer_for(self, value: Tracer) -> Tracer:
        tracer = Tracer(value.tracing, value.value, self.weak)
        tracer.is_array, tracer.layout = self.is_array, self.layout
        tracer.refusal, tracer.stands_for = self.refusal, None if self.is_array else self.stands_for
        return tracer
