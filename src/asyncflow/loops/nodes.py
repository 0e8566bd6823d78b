"""The loops that ops are lowered to, before they are fused."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from asyncflow.ir import DType, Shape
from asyncflow.loops.views import Buffer, View

if TYPE_CHECKING:
    from asyncflow.backends.cpu.launches import Launch, LaunchBuilder


class Literal(NamedTuple):
    """A scalar that is built into the kernel, where knowing it gives better code."""

    dtype: DType
    data: bytes


Source: TypeAlias = View | Literal


@dataclass(eq=False, slots=True)
class Node:
    """Computes an element of `target` at each index of `shape`.

    `op` is an elementwise op's name, or `copy`, or one of these (see `kernels.terms.Term`):

    - `reduce` combines the last axis of `shape`, which `target` lacks.
    - `fold` combines the further axes of its `arrays`.
    - `pick` indexes the further axes of its one array by its sources.
    - `product` multiplies `arrays` of shapes `[*stack, *rows, *depth]` and `[*stack, depth, columns]`.
    - `require` fails where its source is false.
    - `routine` is a kernel of its own, which nothing fuses with. `combine` is its name.
    """

    op: str
    shape: Shape
    target: View
    # Read at the same index, and so they may come straight from a register.
    sources: tuple[Source, ...] = ()
    # Read at other indices too, and so they must be in memory.
    arrays: tuple[View, ...] = ()
    combine: str = ""
    # For a `routine`, or a `product` whose rows come from a kernel of its own. It says what `arrays` mean.
    method: "Callable[[LaunchBuilder], Launch] | None" = None

    @property
    def can_fail(self) -> bool:
        return self.op in ("pick", "require") or self.combine == "scatter"

    @property
    def views(self) -> list[View]:
        return [*(source for source in self.sources if isinstance(source, View)), *self.arrays]

    @property
    def written(self) -> Buffer:
        assert self.target.buffer is not None
        return self.target.buffer
