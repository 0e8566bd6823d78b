"""What each kind of loop tests and runs, and when one with real bounds is worth rolling."""

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

from asyncflow import ops
from asyncflow.frontend.flow.branches import Block
from asyncflow.frontend.flow.frames import Variables
from asyncflow.frontend.flow.iterables import Indexed
from asyncflow.frontend.flow.loops import MAX_WINDOW, WINDOW, Loop
from asyncflow.frontend.flow.slots import Held, Slot
from asyncflow.frontend.numpy.dispatch import larger, sizes_of
from asyncflow.frontend.trace import size_guards
from asyncflow.frontend.trace.recording import Tracing
from asyncflow.frontend.trace.tracer import Tracer
from asyncflow.ir import TensorType, Type

# A loop with real bounds is rolled if it has more iterations than this, or would unroll to more ops.
MAX_UNROLLED_TRIPS = 16
MAX_UNROLLED_OPS = 500
# A loop with a Python kernel can't be native, and scheduling its iterations doubles what each kernel costs.
MAX_OPS_WITH_KERNELS = 10_000
# A loop of up to so many iterations, each with a matrix this large of its own, is taken for a model's layers.
MAX_LAYERS, MIN_WEIGHT = 128, 2**14

_END = object()


def is_weight(type: Type) -> bool:
    shape = type.shape or () if isinstance(type, TensorType) else ()
    return math.prod(size for size in shape if isinstance(size, int)) >= MIN_WEIGHT


class While(Loop):
    def __init__(self, frame: Variables, live: Collection[str], test: Block | None, body: Block) -> None:
        super().__init__(frame, live)
        self.condition, self.body = test, body

    def test(self, position: Any) -> Any:
        # A guard for each iteration would make a trace for each size.
        with size_guards.guarded_by(None):
            return self.condition is None or self.condition()

    def step(self, position: Any) -> None:
        self.body()

    def is_endless(self) -> bool:
        return self.condition is None

    def needs_loop(self) -> bool:
        return self.is_endless() and self.skippable > 0

    def is_long(self) -> bool:
        return not self.done or self.skippable > 0 or (self.ops > 0 and self.done >= MAX_UNROLLED_TRIPS)

    def pays(self, again: Any, ops: int) -> bool:
        return isinstance(again, Tracer) or (ops > 0 and self.done >= MAX_UNROLLED_TRIPS)


class Counted(Loop):
    def __init__(
        self, frame: Variables, live: Collection[str], items: Indexed, body: Callable[[Any], Any]
    ) -> None:
        super().__init__(frame, live)
        self.items, self.body = items, body
        self.first_count, self.stays_unrolled = items.count(), False

    def test(self, position: Any) -> Any:
        return position < self.items.count()

    def again(self, position: Any) -> Any:
        more, way = self.test(position), self.frame.exit.way
        return more & (way == 0) if isinstance(way, Tracer) and more is not False else more

    def step(self, position: Any) -> None:
        self.body(self.items.at(position))

    def is_long(self) -> bool:
        left = self.items.count() - self.done
        if not self.items.is_uniform or self.stays_unrolled:
            return False
        if isinstance(left, Tracer):  # Only a lower bound says that there is another iteration.
            return self.done >= MAX_UNROLLED_TRIPS
        return left >= 3 and (
            left * self.ops > MAX_UNROLLED_OPS
            or (left > MAX_UNROLLED_TRIPS and (self.ops > 0 or not self.done))
        )

    def is_better_unrolled(self, body: Tracing) -> bool:
        """Whether each iteration calls a Python kernel, or picks weights that could then be packed."""
        if type(self.first_count) is not int:
            return False
        if any(op.name == ops.python.name for op in body.builder.ops):
            self.stays_unrolled = self.first_count * len(body.builder.ops) <= MAX_OPS_WITH_KERNELS
        if self.first_count <= MAX_LAYERS and not self.stays_unrolled:
            picked = {op.result for op in body.builder.ops if op.name == "take" and is_weight(op.result.type)}
            picked |= {
                op.result for op in body.builder.ops if op.name == "transpose" and op.operands[0] in picked
            }
            self.stays_unrolled = any(
                op.name == "matmul" and op.operands[1] in picked for op in body.builder.ops
            )
        return self.stays_unrolled

    def window(self) -> int:
        """Unrolled, all its lookups would have overlapped."""
        return min(max(self.first_count, WINDOW), MAX_WINDOW) if type(self.first_count) is int else WINDOW

    def with_length(self, result: Any, slot: Slot, parameter: Tracer, first: Any) -> Any:
        """An array that gains as many rows in each iteration has a length that follows from the count."""
        end = slot.sides[-1]
        if slot.is_sequence or not slot.shape or slot.shape[0] is not None or type(end) is not Held:
            return result
        growth = isinstance(end.contents, Tracer) and sizes_of(end.contents)[0] - sizes_of(parameter)[0]
        if type(growth) is not int or growth < 0 or not self.items.is_fixed:
            return result
        trips = self.first_count - self.done
        trips = larger(trips, 0) if isinstance(trips, Tracer) else trips
        return ops.ensure_shape(result, first.shape[0] + growth * trips, *[-1] * (result.ndim - 1))


class Iterated(Loop):
    """Over something that only Python can go through."""

    def __init__(
        self, frame: Variables, live: Collection[str], items: Any, body: Callable[[Any], Any]
    ) -> None:
        super().__init__(frame, live)
        self.iterator: Iterator[Any] = iter(items)
        self.body, self.item = body, _END

    def test(self, position: Any) -> Any:
        self.item = next(self.iterator, _END)
        return self.item is not _END

    def step(self, position: Any) -> None:
        self.body(self.item)
