"""Functions as straight-line lists of ops over values that are each assigned once."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Literal, TypeAlias, TypeVar

from asyncflow.errors import Location
from asyncflow.ir.dims import Dim, symbols_of
from asyncflow.ir.dtypes import Array, DType
from asyncflow.ir.types import Shape, TensorType, Type

# An attribute is None, a bool, int, float, str or bytes, a dtype, an array, a Type, a Graph,
# a Resource, or a tuple of attributes.
Attributes: TypeAlias = Mapping[str, Any]

T = TypeVar("T")


@dataclass(eq=False, slots=True)
class Value:
    """A parameter, or an op's result. All but its type is derived, never stored in a file."""

    type: Type
    constant: Array | None = None
    # The elements of a small integer or boolean tensor that is computed from shapes: an object array
    # of ints, `Dim`s, and None where unknown. This is how a reshape's result gets its type.
    sizes: Array | None = None
    # For a loop's state that is appended to: the axis along which its memory may have room to spare.
    grows: int | None = None

    @property
    def tensor(self) -> TensorType:
        if not isinstance(self.type, TensorType):
            raise TypeError(f"expected an array, got a {self.type}")
        return self.type

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def ranked(self) -> bool:
        return self.tensor.shape is not None

    @property
    def shape(self) -> Shape:
        shape = self.tensor.shape
        if shape is None:
            raise TypeError("the operand's rank must be known; give its input a shape")
        return shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False, slots=True)
class Op:
    name: str
    operands: tuple[Value, ...]
    attributes: Attributes
    results: tuple[Value, ...]
    location: Location | None = None
    device: str | None = None
    # The chains that order this op among effects. They are derived at load, never stored in a file.
    waits: tuple[Value, ...] = ()

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.operands + self.waits

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """The functions that this op calls."""
        return graphs_in(self.attributes)

    def with_graphs(self, graphs: Iterable[Graph], **changes: Any) -> Op:
        """A copy that calls these in place of its own `graphs`."""
        others = iter(graphs)

        def renewed(attribute: Any) -> Any:
            if type(attribute) is tuple:
                return tuple(map(renewed, attribute))
            return next(others) if isinstance(attribute, Graph) else attribute

        return replace(self, attributes={name: renewed(x) for name, x in self.attributes.items()}, **changes)


@dataclass(eq=False, slots=True)
class Graph:
    """A function. It sees only its parameters, and the names of its sizes are its own."""

    name: str
    parameters: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]
    attributes: Attributes = field(default_factory=dict)
    # What each `once_per_graph` function gave. A copy that `replace` makes starts afresh.
    derived: dict[Callable[[Graph], Any], Any] = field(default_factory=dict, init=False, repr=False)


@dataclass(eq=False)
class Resource:
    """State that outlives a call: a variable holds one array, a table its keys and its values.

    An array that was read from `state` never changes: an update replaces `state`, under `lock` if it reads
    it first.
    """

    kind: Literal["variable", "table"]
    types: tuple[TensorType, ...]
    # None while an update, which has the lock, may be writing to the arrays.
    held: tuple[Array, ...] | None
    name: str = ""
    lock: threading.Lock = field(default_factory=threading.Lock, repr=False)
    # A table's hash index, with the keys that it was built from.
    index: tuple[Array, dict[Any, int]] | None = field(default=None, repr=False)

    @property
    def state(self) -> tuple[Array, ...]:
        while (held := self.held) is None:
            with self.lock:
                pass
        return held

    @state.setter
    def state(self, arrays: tuple[Array, ...]) -> None:
        self.held = arrays


def once_per_graph(derive: Callable[[Graph], T]) -> Callable[[Graph], T]:
    """Keeps a fact about a whole function with that function, so that nested calls stay linear."""

    @wraps(derive)
    def remembered(graph: Graph) -> T:
        if derive not in graph.derived:
            graph.derived[derive] = derive(graph)
        fact: T = graph.derived[derive]
        return fact

    return remembered


@once_per_graph
def makers_of(graph: Graph) -> Mapping[Value, Op]:
    return {result: op for op in graph.ops for result in op.results}


@once_per_graph
def op_names(graph: Graph) -> frozenset[str]:
    """Those of a function, and of all that it calls."""
    called = (op_names(each) for op in graph.ops if op.attributes for each in op.graphs)
    return frozenset(op.name for op in graph.ops).union(*called)


def symbols_in(*values: Value) -> set[Dim]:
    """Those in the arrays' shapes, and in what is known of their elements."""
    sizes = [size for x in values if isinstance(x.type, TensorType) for size in x.type.shape or ()]
    return symbols_of(*sizes, *(size for x in values if x.sizes is not None for size in x.sizes.flat))


def inputs_of(ops: Sequence[Op]) -> list[Value]:
    """What some ops need from others, but for constants."""
    made = {result for op in ops for result in op.results}
    return [*dict.fromkeys(x for op in ops for x in op.inputs if x not in made and x.constant is None)]


def tally(names: Iterable[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} ×{count}" for name, count in Counter(names).items())


def flat_attributes(attributes: Iterable[Any]) -> Iterator[Any]:
    for attribute in attributes:
        if isinstance(attribute, tuple):
            yield from flat_attributes(attribute)
        else:
            yield attribute


def graphs_in(attributes: Attributes) -> tuple[Graph, ...]:
    return tuple(item for item in flat_attributes(attributes.values()) if isinstance(item, Graph))


def reachable(roots: Iterable[Graph]) -> list[Graph]:
    """The roots and every function that they refer to, each after those that it needs."""
    order: dict[Graph, None] = {}

    def visit(graph: Graph) -> None:
        if graph not in order:
            for attributes in (graph.attributes, *(op.attributes for op in graph.ops)):
                for callee in graphs_in(attributes):
                    visit(callee)
            order[graph] = None

    for root in roots:
        visit(root)
    return list(order)
