"""The loops that ops are lowered to, before they are fused."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from asyncflow.ir import BOOL, Attributes, DType, Shape
from asyncflow.loops.views import Buffer, View


class Literal(NamedTuple):
    """A scalar that is built into the kernel, where knowing it gives better code."""

    dtype: DType
    data: bytes


Source: TypeAlias = View | Literal


@dataclass(eq=False)
class Node:
    """Computes each element of `target`. Its class says how, and `op` with what."""

    op: str
    target: View
    # Read at the same index, and so they may come straight from a register.
    sources: tuple[Source, ...] = ()
    # Read at other indices too, and so they must be in memory.
    arrays: tuple[View, ...] = ()
    # For a node that brings its own loops: its op's, as those loops need them.
    attributes: Attributes = field(default_factory=dict)

    kind: ClassVar[str] = ""

    @property
    def shape(self) -> Shape:
        """The indices that it runs over."""
        return self.target.shape

    @property
    def can_fail(self) -> bool:
        return self.op in ("pick", "require", "scatter")

    @property
    def views(self) -> list[View]:
        return [*(source for source in self.sources if isinstance(source, View)), *self.arrays]

    @property
    def written(self) -> Buffer:
        return self.target.memory


class Map(Node):
    """An elementwise op of its sources; or `copy`; or `require`, which fails where its source is false."""


class Pick(Node):
    """Indexes the further axes of its one array by its sources."""


class Reduce(Node):
    """Combines the last axis of its source, which `target` lacks."""

    kind = "reduce"

    @property
    def shape(self) -> Shape:
        return self.views[0].shape


class Fold(Node):
    """Combines the further axes of its array, or of the product of its two."""

    kind = "fold"


class Producer(Node):
    """Makes rows by loops of its own, and the nodes that follow are applied to each as it is finished."""

    kind = "product"


class Product(Producer):
    """Multiplies arrays of shapes `[*stack, *rows, *depth]` and `[*stack, depth, columns]`."""


class Routine(Node):
    """A kernel of its own, which nothing fuses with."""

    kind = "routine"


def identity(operation: str, dtype: DType) -> float:
    """What a reduction by that operation starts from."""
    if operation in ("add", "logical_or", "multiply", "logical_and"):
        return int(operation in ("multiply", "logical_and"))
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if operation == "maximum" else np.iinfo(dtype).max
    lowest, highest = (0, 1) if dtype == BOOL else (-math.inf, math.inf)
    return lowest if operation == "maximum" else highest
